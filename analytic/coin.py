"""A coin of unknown bias.

p ~ Beta(a, b)
h ~ Binomial(N, p)              `heads`         N: `tosses`

The posterior adds the counts to the prior's:

    p | h ~ Beta(a + h, b + N − h)
"""

import numpy as np
import scipy
from scipy.special import betaln

from bayestwin.analytic.numerics.arrays import Array, to_floats
from bayestwin.analytic.numerics.distributions import Beta as Beta  # users write coin.Beta
from bayestwin.analytic.numerics.distributions import FrozenDistribution


def mle(heads: int, tosses: int) -> float:
    """p̂ = h / N."""
    return heads / tosses


def posterior(heads: int, tosses: int, prior: Beta) -> Beta:
    """p | h ~ Beta(a + h, b + N − h).

    p(h) = C(N, h) B(a + h, b + N − h) / B(a, b)
    """
    if not 0 <= heads <= tosses:
        raise ValueError(f"heads must be between 0 and tosses = {tosses}; got {heads}")
    a = prior.a + heads
    b = prior.b + tosses - heads
    log_choose = -np.log(tosses + 1) - betaln(heads + 1, tosses - heads + 1)
    log_evidence = log_choose + betaln(a, b) - betaln(prior.a, prior.b)
    return Beta(a, b, float(log_evidence))


def predictive(tosses: int, fitted: Beta) -> FrozenDistribution:
    """The heads h in n new tosses are beta-binomial: C(n, h) B(a + h, b + n − h) / B(a, b)."""
    return scipy.stats.betabinom(tosses, fitted.a, fitted.b)


def leave_one_out(outcomes: Array, fitted: Beta) -> Array:
    """log p(toss i | the others), for `outcomes` (N,) of 0 and 1. A head has probability (a − 1) / (a + b − 1)."""
    counts = np.where(outcomes == 1, fitted.a, fitted.b)
    return to_floats(np.log((counts - 1) / (fitted.a + fitted.b - 1)))
