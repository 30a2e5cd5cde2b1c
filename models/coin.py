"""A coin of unknown bias.

p ~ Beta(a, b)
h ~ Binomial(N, p)              `heads`         N: `tosses`
"""

import pymc as pm

from bayestwin.models.numerics.arrays import Array


def model(heads: int | Array, tosses: int, *, a: float, b: float) -> pm.Model:
    """p ~ Beta(a, b), and h ~ Binomial(N, p)."""
    with pm.Model() as coin:
        p = pm.Beta("p", a, b)
        pm.Binomial("heads", tosses, p, observed=heads)
    return coin
