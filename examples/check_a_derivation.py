# %% [markdown]
# # From a wrong derivation to the right one
#
# Counts $y_i \sim \mathrm{Poisson}(t_i \lambda)$ over exposures $t_i$, with $\lambda \sim \mathrm{Gamma}(a, b)$.
# We derive its posterior, and have it checked. Open this file as a notebook with Jupytext, or run it as a script.

# %%
import matplotlib.pyplot as plt
import numpy as np
import pymc as pm
from scipy import special, stats

from bayestwin.comparisons import Claim, assert_agrees, derive, verify, verify_conditionals

a = 3.0
b = 2.0
exposure = np.array([2.0, 5.0, 3.5, 8.0, 6.5, 4.0])
counts = np.array([9, 17, 12, 35, 22, 15])

with pm.Model() as model:
    rate = pm.Gamma("rate", a, b)
    pm.Poisson("counts", exposure * rate, observed=counts)

# %% [markdown]
# ## A first attempt
#
# The posterior is proportional to $\lambda^{a - 1 + \sum y}\, e^{-(b + \sum t) \lambda}$. So we read off a gamma
# distribution, and take the exponent for its shape. The mean is off by under 1%, which a 10% tolerance would pass.
# The exact check compares densities, and draws nothing.

# %%
first_attempt = stats.gamma(a - 1 + counts.sum(), scale=1 / (b + exposure.sum()))
result = verify({"rate": first_attempt}, model, method="exact")
print(result)
assert "shape: claimed 112, is 113" in result.hints[0]

# %% [markdown]
# ## The correction
#
# A gamma's exponent is its shape *minus one*. With that corrected, we can also claim the *evidence* $p(y)$: the ratio
# of the two gammas' normalizing constants, times the Poisson's constant factors. In a test suite, `assert_agrees` is
# the one line that you need. By default it also compares the claim with draws from NUTS, PyMC's sampler.

# %%
shape = a + counts.sum()
inverse_scale = b + exposure.sum()
log_evidence = (
    special.gammaln(shape) - shape * np.log(inverse_scale) - special.gammaln(a) + a * np.log(b)
    + np.sum(counts * np.log(exposure) - special.gammaln(counts + 1))
)  # fmt: skip
corrected = Claim.of({"rate": stats.gamma(shape, scale=1 / inverse_scale)}, log_evidence=log_evidence)
result = assert_agrees(corrected, model)
print(result)
result.plot()

# %% [markdown]
# `derive` reaches the same answer from the model alone.

# %%
derived = derive(model)
print(derived)
assert np.isclose(derived.log_evidence, log_evidence)

# %% [markdown]
# ## A harder model, one step at a time
#
# Now each count has a rate of its own, $\lambda_i \sim \mathrm{Gamma}(a, \beta)$, with
# $\beta \sim \mathrm{Gamma}(1, 1)$. A Gibbs sampler draws each variable from its *full conditional*: its distribution
# given all the others. In that of $\beta$, it is easy to forget that each of the six rates contributes $\beta^a$.

# %%
with pm.Model() as hierarchy:
    beta = pm.Gamma("beta", 1, 1)
    rates = pm.Gamma("rates", a, beta, shape=6)
    pm.Poisson("counts", exposure * rates, observed=counts)

steps = {
    "rates": lambda state: stats.gamma(a + counts, scale=1 / (state["beta"] + exposure)),
    "beta": lambda state: stats.gamma(1 + a, scale=1 / (1 + state["rates"].sum())),
}
result = verify_conditionals(steps, hierarchy)
print(result)
assert "beta: shape: claimed 4, is 19" in result.hints[0]

# %%
steps["beta"] = lambda state: stats.gamma(1 + 6 * a, scale=1 / (1 + state["rates"].sum()))
assert verify_conditionals(steps, hierarchy)

# %% [markdown]
# Here the sampler is not even needed. Given $\beta$ the rates integrate out, which leaves one integral, over $\beta$.

# %%
print(derive(hierarchy))
plt.show()

# %% [markdown]
# ## Exercises
#
# Each has one mistake, on the line that is marked. Run it and read the verdict and its hint, then correct the line
# until the verdict is "agree". The answers are in [answers.md](answers.md).
#
# **1.** Waiting times are exponential, with the same gamma prior on their rate. Find its posterior.

# %%
waits = np.array([0.8, 2.4, 1.1, 0.3, 3.0])
with pm.Model() as queue:
    pm.Exponential("waits", pm.Gamma("rate", a, b), observed=waits)

answer = stats.gamma(a + waits.sum(), scale=1 / (b + len(waits)))  # exercise 1
print(verify({"rate": answer}, queue, "exact"))

# %% [markdown]
# **2.** Measurements are normal, with an unknown mean and precision (1 / variance). Write the Gibbs step for the
# precision.

# %%
heights = np.array([1.62, 1.75, 1.71, 1.83])
with pm.Model() as measured:
    pm.Normal("heights", pm.Normal("mean", 1.7, 1), tau=pm.Gamma("precision", a, b), observed=heights)


def get_precision_conditional(state):
    squares = np.sum((heights - state["mean"]) ** 2)
    return stats.gamma(a + len(heights), scale=1 / (b + squares))  # exercise 2


print(verify_conditionals({"precision": get_precision_conditional}, measured))
