# %% [markdown]
# # From MLE to MAP to Bayes
#
# Ten noisy points from a sine, and a polynomial of eight terms. We fit it by maximum likelihood, then with a prior,
# and then with the whole posterior. Open this file as a notebook with Jupytext, or run it as a script.

# %%
from dataclasses import replace

import matplotlib.pyplot as plt
import numpy as np
import pymc as pm
from scipy import stats

from bayestwin.analytic import known_noise
from bayestwin.comparisons import verify

rng = np.random.default_rng(1)
noise_sd = 0.2
x = rng.uniform(-5, 5, 60)
y = np.sin(x) + rng.normal(0, noise_sd, 60)


def design(x, terms=8):
    """Return the design matrix Φ: a row for each x, with `terms` powers 1, x/5, (x/5)², ..."""
    return np.vander(x / 5, terms, increasing=True)


# %% [markdown]
# ## Maximum likelihood overfits
#
# The maximum-likelihood estimate (MLE) of the weights is the least-squares fit. Every added term lowers its
# *training error*, on the ten fitted points. Eventually its *test error*, on fifty others, rises: that is
# *overfitting*.

# %%
for terms in (2, 4, 6, 8):
    mle, _ = known_noise.mle(design(x[:10], terms), y[:10])
    squared_errors = (design(x, terms) @ mle - y) ** 2
    training_error = squared_errors[:10].mean() ** 0.5
    test_error = squared_errors[10:].mean() ** 0.5
    print(f"K = {terms}: training error {training_error:.2f}, test error {test_error:.2f}")

# %% [markdown]
# ## The MAP shrinks the weights, and the posterior gives their uncertainty
#
# A normal prior says that large weights are unlikely. The most probable weights are then the MAP (maximum a
# posteriori) estimate. That is still one curve. The posterior is a distribution over curves, and its 90% *credible
# band*, which holds the curve at each x with that probability, widens wherever there are no data.

# %%
prior_sd = 10
prior = known_noise.Normal.of(0, prior_sd**2, terms=8)
posterior = known_noise.posterior(design(x[:10]), y[:10], prior, noise_sd)

grid = np.linspace(-5, 5, 200)
mean, variance = posterior.curve(design(grid))
figure, ax = plt.subplots(layout="constrained")
ax.fill_between(grid, *stats.norm.interval(0.9, mean, np.sqrt(variance)), alpha=0.25, label="posterior, 90%")
ax.plot(grid, mean, label="MAP")
ax.plot(grid, design(grid) @ mle, "--", label="MLE")
ax.plot(x[:10], y[:10], "ko", label="data")
ax.set(xlabel="x", ylabel="y", ylim=(-3, 3))
figure.legend(loc="outside upper center", ncols=4)

# %% [markdown]
# ## Sequential updating
#
# Rows can arrive in batches. We start from the prior above, and use each posterior as the prior for the next ten rows.
# Each row is used once, and the result equals the posterior from all the rows at once.

# %%
sequential = prior
for row_count in range(10, 61, 10):
    batch = slice(row_count - 10, row_count)
    sequential = known_noise.posterior(design(x[batch]), y[batch], sequential, noise_sd)
    _, variance = sequential.curve(design(grid))
    print(f"{row_count} rows: the curve's sd averages {np.sqrt(variance).mean():.2f}")

at_once = known_noise.posterior(design(x), y, prior, noise_sd)
assert np.allclose(sequential.mean, at_once.mean)
assert np.allclose(sequential.covariance, at_once.covariance)

# %% [markdown]
# ## Is the closed form right?
#
# Here is the same model in PyMC. It states only the prior and the likelihood. PyMC's sampler, NUTS, draws from the
# posterior with no formula for it. `sequential` holds the *evidence*, or density of the data, for only the last batch,
# so we leave that out of the claim.

# %%
with pm.Model() as model:
    w = pm.Normal("w", 0, prior_sd, shape=8)
    pm.Normal("y", design(x) @ w, noise_sd, observed=y)

result = verify(replace(sequential, log_evidence=None), model)
print(result)
assert result.verdict == "agree"
plt.show()

# %% [markdown]
# ## Exercises
#
# Each has one mistake, on the line that is marked. Run it and read the verdict and its hint, then correct the line
# until the verdict is "agree". The answers are in [answers.md](answers.md).
#
# **1.** With one term, the curve is a constant. Find its posterior after the first ten rows.

# %%
with pm.Model() as constant:
    pm.Normal("y", pm.Normal("level", 1, 0.5), noise_sd, observed=y[:10])

precision = 1 / 0.5**2 + 10 / noise_sd**2
centre = y[:10].sum() / noise_sd**2 / precision  # exercise 1
print(verify({"level": stats.norm(centre, precision**-0.5)}, constant, "exact"))

# %% [markdown]
# **2.** Reach the posterior of all 60 rows in two batches of 30.

# %%
halfway = known_noise.posterior(design(x[:30]), y[:30], prior, noise_sd)
end = known_noise.posterior(design(x), y, halfway, noise_sd)  # exercise 2
print(verify(replace(end, log_evidence=None), model, "exact"))
