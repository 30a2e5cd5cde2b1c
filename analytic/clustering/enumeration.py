"""The exact posterior of a small mixture: a sum over all Kᴺ labellings of the rows."""

from dataclasses import dataclass

import numpy as np
from scipy import special

from bayestwin.analytic import gaussian
from bayestwin.analytic.clustering.parameters import Mixture, MixturePrior
from bayestwin.analytic.numerics.arrays import LOG_2PI, Array, Indices, to_floats
from bayestwin.analytic.numerics.moments import Moments

MAX_CELLS = 2**25  # Kᴺ · K · N · D: N = 19 for two components in one dimension


def compute_log_joint(x: Array, labels: Indices, concentration: Array, prior: gaussian.NormalInverseWishart) -> float:
    """Return one term of the sum: log p(x, z) for rows `x` (N, D) with `labels` z (N,).

    The weights have the Dirichlet `concentration` α (K,), and each component has the `prior`.
    With B the multivariate beta function,

    p(x, z) = B(α + N)/B(α) · ∏ₖ p(the rows with z = k)
    B(α) = ∏ₖ Γ(αₖ) / Γ(∑ₖ αₖ)
    """
    counts = np.bincount(labels, minlength=len(concentration))
    log_beta_after = special.gammaln(concentration + counts).sum() - special.gammaln(concentration.sum() + len(x))
    log_beta_before = special.gammaln(concentration).sum() - special.gammaln(concentration.sum())
    log_evidences = [gaussian.posterior(x[labels == k], prior).log_evidence for k in range(len(counts))]
    return float(log_beta_after - log_beta_before + to_floats(log_evidences).sum())


@dataclass(frozen=True)
class ExactPosterior:
    """The posterior from `compute_log_joint` for all labellings at once, for any conjugate covariance type."""

    prior: MixturePrior
    membership: Array  # indicators for each of the Z labellings, (Z, K, N)
    groups: Moments  # (Z, K)
    probabilities: Array  # p(labelling | rows), (Z,)
    log_evidence: float

    @classmethod
    def from_data(cls, x: Array, n_components: int, prior: MixturePrior) -> ExactPosterior:
        """Enumerate the labellings of rows `x` (N, D) among `n_components` components with this `prior`.

        p(x, z) = (2π)^(−ND/2) · (the normalizer after z's update) / (the prior's)
        """
        if len(x) * np.log(n_components) + np.log(n_components * x.size) > np.log(MAX_CELLS):
            raise ValueError(
                f"{n_components}^{len(x)} labellings are too many to sum: Kᴺ·K·N·D may be at most {MAX_CELLS:,}"
            )
        labels = np.indices([n_components] * len(x), dtype=np.int8).reshape(len(x), -1).T
        membership = to_floats(labels[:, None] == np.arange(n_components)[:, None])
        groups = Moments.from_rows(x, membership)
        log_ratio = prior.update(groups).log_normalizer - prior.to_distribution(n_components).log_normalizer
        log_joint = log_ratio - x.size * LOG_2PI / 2
        return cls(prior, membership, groups, special.softmax(log_joint), float(special.logsumexp(log_joint)))

    @property
    def co_clustering(self) -> Array:
        """The probability that rows i and j are in the same component, (N, N)."""
        return to_floats(
            np.einsum("z,zki,zkj->ij", self.probabilities, self.membership, self.membership, optimize=True)
        )

    def predictive(self, points: Array) -> Array:
        """Return the posterior predictive density p(x* | rows) at `points` (M, D), as an (M,) array.

        It is the evidence with x* added to each component in turn, divided by the evidence without x*.
        """
        before = self.prior.update(self.groups).log_normalizer
        densities = np.zeros(len(points))
        for index, point in enumerate(points):
            for indicator in np.eye(self.membership.shape[1]):
                after = self.prior.update(self.groups + Moments(indicator, point, np.zeros_like(self.prior.scale)))
                log_densities = after.log_normalizer - before - len(point) * LOG_2PI / 2
                densities[index] += self.probabilities @ np.exp(log_densities)
        return densities

    def sample(self, size: int, rng: np.random.Generator) -> Mixture:
        """Return `size` independent draws, using `rng`: a labelling, and then the parameters given it."""
        indices = rng.choice(len(self.probabilities), size, p=self.probabilities)
        return self.prior.update(self.groups[indices]).sample(rng)
