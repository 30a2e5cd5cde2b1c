# %% [markdown]
# # EM, label switching, and why the prior decides iris's clusters
#
# A mixture says that each flower comes from one of three Gaussians, its *components*, but not from which. EM
# (expectation–maximisation) finds the three of maximum likelihood.
#
# Open this file as a notebook with Jupytext, or run it as a script.

# %%
from dataclasses import replace

import matplotlib.pyplot as plt
import numpy as np
import pymc as pm
from scipy import stats
from sklearn.datasets import load_iris
from sklearn.metrics import adjusted_rand_score

from bayestwin.analytic import GaussianMixture, Mixture, MixturePrior, gibbs, relabel
from bayestwin.analytic.mixture import e_step, em, m_step
from bayestwin.comparisons import verify_conditionals
from bayestwin.models.numerics.inverse_wishart import InverseWishart

x, species = load_iris(return_X_y=True)
rng = np.random.default_rng(0)

# %% [markdown]
# ## EM increases the likelihood, and its stopping rule matters
#
# The E step gives each flower its *responsibilities*: its probability of belonging to each component. The M step
# refits each component to the flowers, weighted by those. Here both are run by hand, from three flowers as the means.

# %%
start = (np.full(3, 1 / 3), x[[0, 50, 100]], np.tile(np.eye(4), (3, 1, 1)))
weights, means, covariances = start
for iteration in range(4):
    responsibilities, log_likelihood = e_step(x, weights, means, covariances)
    weights, means, covariances = m_step(x, responsibilities)
    print(f"iteration {iteration}: log-likelihood {log_likelihood:.2f}")

# %% [markdown]
# The likelihood never decreases. `em` is that loop with a *tolerance*: it stops when an iteration increases the
# log-likelihood by less than that for each row. scikit-learn's default of 0.001 stops short of the maximum.
# `GaussianMixture` restarts from many initial values, and finds no higher maximum.

# %%
_, early_log_likelihood = em(x, *start, tol=1e-3)[-1]
fit, max_log_likelihood = em(x, *start)[-1]
print(f"stopped early: {early_log_likelihood:.4f}; at the maximum: {max_log_likelihood:.4f}")
responsibilities, _ = e_step(x, *fit)
rand_index = adjusted_rand_score(species, responsibilities.argmax(axis=1))
print(f"adjusted Rand index (1 is a perfect match with the species): {rand_index:.2f}")
assert early_log_likelihood < max_log_likelihood
assert np.isclose(max_log_likelihood, GaussianMixture(3, random_state=0).fit(x).log_likelihood_)

# %% [markdown]
# ## The Bayesian model
#
# A posterior needs a prior for the weights, the means and the covariances. Here is the whole model in PyMC. At EM's
# fit, its log-likelihood equals EM's maximum.

# %%
prior = MixturePrior.default(x.mean(axis=0), x.var(axis=0), 3)
with pm.Model() as model:
    weights = pm.Dirichlet("weights", np.full(3, prior.concentration))
    covariances = InverseWishart("covariances", prior.scale, prior.dof, size=(3,))
    means = pm.MvNormal("means", prior.centre, covariances / prior.count)
    flowers = pm.Mixture("x", weights, pm.MvNormal.dist(means, covariances), observed=x)

fitted_values = {weights: fit.weights, means: fit.means, covariances: fit.covariances}
assert np.isclose(pm.logp(flowers, x).sum().eval(fitted_values, mode="FAST_COMPILE"), max_log_likelihood)

# %% [markdown]
# ## Label switching
#
# A Gibbs sampler draws from that model's posterior: each flower's component given the parameters, then the parameters
# given those, repeatedly. Renumbering the components changes no probability, so the posterior has 3! identical *modes*,
# or local maxima. This is *label switching*. Here eight chains start at the same fit, numbered differently. Averaging
# them mixes the species, until they are relabelled. The sampler takes a `Mixture`, which can hold many chains' values.

# %%
pivot = Mixture.of(*fit)
starts = pivot[np.array([rng.permutation(3) for _ in range(8)])]
draws = gibbs(x, prior, starts, 1000, rng)
print("mean petal lengths, as drawn:  ", draws.means[..., 2].mean(axis=(0, 1)).round(2))
print("mean petal lengths, relabelled:", relabel(draws, pivot).means[..., 2].mean(axis=(0, 1)).round(2))

# %% [markdown]
# ## The prior decides whether there are three clusters
#
# The default prior expects each component to span a third of each column, and the weights to be fairly even.
# A prior that looks more neutral expects each to be as wide as all the data, and allows any weights. Under it two
# species merge, and the third component is left with a few flowers. The sampler is right both times.

# %%
wide_prior = replace(prior, concentration=1.0, scale=np.cov(x.T) * (prior.dof - 1))
min_weights = {
    "default prior": draws.weights.min(axis=2),
    "wide prior": gibbs(x, wide_prior, starts, 1000, rng).weights.min(axis=2),
}

figure, ax = plt.subplots(layout="constrained")
for name, min_weight in min_weights.items():
    ax.hist(150 * min_weight.ravel(), np.arange(52), density=True, alpha=0.6, label=name)
    print(f"{name}: {np.mean(150 * min_weight < 10):.0%} of draws have a component of under 10 flowers")
ax.set(xlabel="flowers in the smallest component", ylabel="posterior density")
ax.legend()
assert np.mean(150 * min_weights["wide prior"] < 10) > 0.3 > np.mean(150 * min_weights["default prior"] < 10)
plt.show()

# %% [markdown]
# ## Exercises
#
# Each has one mistake, on the line that is marked. Run it and read the verdict and its hint, then correct the line
# until the verdict is "agree". The answers are in [answers.md](answers.md).
#
# Both are steps of the Gibbs sampler for this smaller model: ten petal lengths, each short (z = 0) or long (z = 1).
# A step gets the other variables' values in `state`, and returns the distribution of its own given those.

# %%
lengths = x[::15, 2]
with pm.Model() as petals:
    weight = pm.Beta("weight", 2, 2)
    centres = pm.Normal("centres", [2, 5], 1)
    z = pm.Bernoulli("z", weight, shape=10)
    pm.Normal("lengths", centres[z], 1, observed=lengths)

# %% [markdown]
# **1.** The E step: how probable is it that each petal is long?


# %%
def get_label_conditional(state):
    short, long = (stats.norm.pdf(lengths, centre) for centre in state["centres"])
    probability = long / (short + long)  # exercise 1
    return stats.bernoulli(probability)


print(verify_conditionals({"z": get_label_conditional}, petals))

# %% [markdown]
# **2.** Given the labels, `weight`, the probability of a long petal, is a coin's bias.


# %%
def get_weight_conditional(state):
    n_long = state["z"].sum()
    return stats.beta(2 + n_long, 2 + 10)  # exercise 2


print(verify_conditionals({"weight": get_weight_conditional}, petals))
