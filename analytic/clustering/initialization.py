"""Starting points for EM. No single method finds every best fit, so the `Initializer` alternates among four.

It also makes new starts from a fit, by splitting and merging components (Ueda et al., 2000). `ExplicitStart` is
scikit-learn's alternative: the user's own parameters, with k-means supplying any that are left out.
"""

import functools
import itertools
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import scipy
from numpy.typing import ArrayLike

from bayestwin.analytic.clustering import em
from bayestwin.analytic.clustering.config import SearchConfig, StartMethod
from bayestwin.analytic.clustering.covariance import MAX_SWEEPS, fit_covariances
from bayestwin.analytic.clustering.data_summary import DataSummary
from bayestwin.analytic.clustering.em import EMProblem
from bayestwin.analytic.clustering.parameters import Mixture
from bayestwin.analytic.numerics.arrays import (
    TINY,
    Array,
    Indices,
    Seed,
    compute_outer,
    factor_semidefinite,
    factor_user_matrix,
    to_floats,
)
from bayestwin.analytic.numerics.blocks import Rows
from bayestwin.analytic.numerics.moments import Moments

# Starts:
_RIDGE = 1e-3  # on the correlation matrix, so that nearly equal columns can still be whitened
INITIAL_NOISE_WEIGHT = 0.05  # a noise component's weight; EM soon finds a larger or a smaller one
_INITIAL_GROUP_COUNT = 24  # that agglomeration starts from, and so the largest K that it can give
_HIERARCHY_COUNT = 4
WIDE_TABLE_COLUMNS = 24  # from this many, one matrix product per group is faster, and merging is too slow
# Partitions:
_SEED_CANDIDATES = 3  # greedy k-means++ keeps the best of this many; scikit-learn's 2 + log K is about the same
_LLOYD_STEPS = 3  # EM does the rest
_PURSUIT_STEPS = 12  # FastICA converges cubically, once it is near a direction
_DISTANCE_DIGITS = 6  # rounding to these breaks ties alike in any units
_COST_DIGITS = 9
# Splits:
_HALF_MEAN = np.sqrt(2 / np.pi)  # in sds, the mean of one half of a Gaussian
_NESTED_WIDTH = 0.2  # of its parent's sd, in one column. In more it is wider, or it would hold no rows
_AXIS_STEPS = 3  # of the power method, which moves a random direction towards the component's principal axis
# Explicit starts:
_SUM_TOLERANCE = 1e-6  # weights that were typed or saved keep about six digits
_MIN_MEMBERSHIP = 1e-100  # so that a cluster which k-means left empty still has a mean
_START_FLOOR = 1e-14  # of a column's variance, so that a cluster of one row still has a factor


class Initializer:
    """Draws starts for one table. None depends on the columns' units or offsets.

    Parameters
    ----------
    summary : DataSummary
    rng : numpy.random.Generator
        The source of all the search's randomness.
    correlated : bool
        If False, the covariances are diagonal, and no method uses correlations.
    config : SearchConfig
    """

    def __init__(self, summary: DataSummary, rng: np.random.Generator, correlated: bool, config: SearchConfig) -> None:
        self._summary = summary
        self._rng = rng
        self._correlated = correlated
        self._config = config

    def draw_starts(self, problem: EMProblem, count: int) -> Mixture:
        """Return up to `count` different mixtures, and at least one from each variant of the rows."""
        count_per_variant = max(count // len(self._row_variants), 1)
        methods = self._config.start_methods
        first, *rest = (
            rows.draw_starts(count_per_variant, problem.n_components, problem.box, methods)
            for rows in self._row_variants
        )
        return first.concatenate(*rest)

    def draw_moves(self, fit: Mixture, count: int) -> Mixture:
        """Return `count` mixtures of K components. In each, two nearby components merge and a random one is split."""
        merged = _merge_pairs(fit, count, self._rng)
        components = self._rng.integers(len(fit.weights) - 1, size=count)
        sd = np.sqrt(self._summary.core_scales[1])
        return _split_components(merged, components, sd, self._rng, self._config.nested_splits)

    @functools.cached_property
    def _row_variants(self) -> list[_StandardizedRows]:
        """The standardized rows to start from. Far rows may be outliers, so if there are any, the first omits them."""
        summary = self._summary
        variants = []
        if summary.far_rows.any() and self._config.omit_far_rows:
            variants.append(_StandardizedRows(summary.core, *summary.core_scales, self._rng, self._correlated))
        all_rows = summary.subsamples[0]
        return [*variants, _StandardizedRows(all_rows, summary.mean, summary.variance, self._rng, self._correlated)]


class _StandardizedRows:
    """Weighted rows with zero mean and unit variance, and the starts that partitions of them give."""

    def __init__(self, rows: Rows, mean: Array, variance: Array, rng: np.random.Generator, correlated: bool) -> None:
        self._mean = mean
        self._rng = rng
        self._sd = np.sqrt(variance)
        self._labels = rows.y
        self._correlated = correlated
        self._x = (rows.x - self._mean) / self._sd
        self._x[np.isnan(self._x)] = 0
        self._weights = to_floats(rows.weights) / to_floats(rows.weights).sum()
        self._pseudo_weight = (len(variance) + 1) / len(self._x)  # the total weight of D + 1 rows
        total_moments = self._compute_moments(np.zeros((1, len(self._x)), dtype=int), 1)
        self._total_covariance = total_moments.scatter[0, 0] + _RIDGE * np.eye(len(variance))

    def draw_starts(
        self, n_starts: int, n_components: int, box: Array | None, methods: Sequence[StartMethod]
    ) -> Mixture:
        """Return up to `n_starts` mixtures, from k-means and the other `methods` in rotation:

        agglomeration       merges of small k-means groups, by Gaussian likelihood
        projection          partitions along a direction in which the rows are far from Gaussian
        random_means        K random rows as means, with broad covariances
        """
        x = self._x
        weights = self._weights
        rng = self._rng
        counts_by_method = Counter(itertools.islice(itertools.cycle(["k_means", *methods]), n_starts))
        merge_count = counts_by_method["agglomeration"]
        random_count = counts_by_method["random_means"]

        partitions = [self._cut_hierarchies(n_components)[:merge_count]] if merge_count else []
        shortfall = merge_count - sum(map(len, partitions))  # k-means replaces any missing hierarchy
        k_means_count = counts_by_method["k_means"] + shortfall
        partitions.insert(0, run_k_means(x, weights, k_means_count, n_components, rng))
        seeds = sample_row_indices(weights, random_count, n_components, rng)
        if counts_by_method["projection"]:
            partitions.append(
                partition_by_projection(self._whitened, weights, counts_by_method["projection"], n_components, rng)
            )
        labels = _deduplicate_partitions(np.concatenate(partitions))
        if self._labels is not None:
            labels = apply_known_labels(labels, self._labels.astype(int), n_components)
            labels = _deduplicate_partitions(labels, renumber=False)

        # Pseudo-rows with a nonsingular covariance keep small groups from starting collapsed.
        groups = self._compute_moments(labels, n_components)
        counts = groups.n + self._pseudo_weight
        pseudo_scatter = self._pseudo_weight * self._total_covariance / n_components**2
        covariances = (groups.scatter + pseudo_scatter) / counts[..., None, None]
        starts = self._unstandardize(counts, groups.mean, covariances, box)
        if random_count and self._labels is None:
            broad_covariances = np.broadcast_to(self._total_covariance, (random_count, *covariances.shape[1:]))
            starts = starts.concatenate(
                self._unstandardize(np.ones(broad_covariances.shape[:2]), x[seeds], broad_covariances, box)
            )
        return starts

    def _cut_hierarchies(self, n_components: int) -> Indices:
        """Return each hierarchy's partition into `n_components` clusters, (S, N). S is 0 if there is none."""
        if self._hierarchies is None or n_components > len(self._hierarchies[1]):
            return np.empty((0, len(self._x)), dtype=int)
        labels, assignments = self._hierarchies
        return np.take_along_axis(assignments[n_components - 1], labels, axis=1)

    @functools.cached_property
    def _hierarchies(self) -> tuple[Indices, list[Indices]] | None:
        """Each row's initial group (S, N), by k-means on standardized and on whitened rows, and the groups' merges."""
        if len(self._sd) >= WIDE_TABLE_COLUMNS:
            return None
        count = min(_INITIAL_GROUP_COUNT, len(self._x))
        variants = (self._x, self._whitened)
        partitions = [run_k_means(x, self._weights, _HIERARCHY_COUNT // 2, count, self._rng) for x in variants]
        labels = np.stack(partitions, axis=1).reshape(_HIERARCHY_COUNT, -1)
        groups = self._compute_moments(labels, count)
        within = groups.scatter.sum(axis=1, keepdims=True) + _RIDGE * self._total_covariance
        regularizer = Moments(to_floats(self._pseudo_weight), to_floats(0), self._pseudo_weight * within)
        return labels, merge_groups(groups, regularizer)

    @functools.cached_property
    def _whitened(self) -> Array:
        return self._x @ np.linalg.inv(np.linalg.cholesky(self._total_covariance)).T if self._correlated else self._x

    def _compute_moments(self, labels: Indices, n_groups: int) -> Moments:
        """Return the groups' moments (S, K). The rows are standardized, so plain sums are accurate enough."""
        x = self._x
        column_count = len(self._sd)
        membership = to_indicators(labels, n_groups) * self._weights
        n = membership.sum(axis=-1)
        means = membership @ x / np.maximum(n, TINY)[..., None]
        if not self._correlated:
            squares = np.maximum(membership @ (x * x) - n[..., None] * means**2, 0)
            return Moments(n, means, squares[..., None] * np.eye(column_count))
        if column_count < WIDE_TABLE_COLUMNS:
            products = membership.reshape(-1, len(x)) @ compute_outer(x).reshape(len(x), -1)
        else:
            scaled = (x[row > 0] * np.sqrt(row[row > 0, None]) for row in membership.reshape(-1, len(x)))
            products = np.array([rows.T @ rows for rows in scaled])
        products = products.reshape(*n.shape, column_count, column_count)
        return Moments(n, means, products - n[..., None, None] * compute_outer(means))

    def _unstandardize(self, counts: Array, means: Array, covariances: Array, box: Array | None) -> Mixture:
        """Return mixtures (S,) in the data's units, from `counts`, `means` and `covariances` of standardized rows."""
        weights = counts / counts.sum(axis=1, keepdims=True) * (1 if box is None else 1 - INITIAL_NOISE_WEIGHT)
        factors = np.linalg.cholesky(covariances) if self._correlated else np.sqrt(covariances)
        return Mixture(weights, self._mean + means * self._sd, self._sd[:, None] * factors, box)


def apply_known_labels(partitions: Indices, known: Indices, n_groups: int) -> Indices:
    """Renumber each of the `partitions` (S, N) into `n_groups` to match the `known` labels (N,), which override it.

    The result is (1 + S, N). Its first partition holds only the labelled rows.
    """
    overlaps = to_indicators(partitions, n_groups) @ to_indicators(known[None], n_groups)[0].T
    numbers = np.array([scipy.optimize.linear_sum_assignment(overlap, maximize=True)[1] for overlap in overlaps])
    return np.vstack([known, np.where(known >= 0, known, np.take_along_axis(numbers, partitions, axis=1))])


def _deduplicate_partitions(labels: Indices, renumber: bool = True) -> Indices:
    """Return the distinct rows of `labels` (S, N). With `renumber`, two that differ only in numbering are equal."""
    unique: dict[bytes, Indices] = {}
    for partition in labels:
        _, first, inverse = np.unique(partition, return_index=True, return_inverse=True)
        unique.setdefault((first[inverse] if renumber else partition).tobytes(), partition)
    return np.array(list(unique.values()))


# ---- Partitions: labels (S, N) of N rows in K groups, for S attempts at once ----


def run_k_means(x: Array, weights: Array, attempt_count: int, n_groups: int, rng: np.random.Generator) -> Indices:
    """Return `attempt_count` partitions (S, N) of rows `x` (N, D) with `weights` (N,) into `n_groups`.

    Each uses greedy k-means++ seeding (Arthur and Vassilvitskii, 2007) and a few steps of Lloyd's algorithm.
    """
    squared_norms = np.vecdot(x, x)
    batch = np.arange(attempt_count)
    seeds: list[Indices] = []
    closest = np.full((attempt_count, 1, len(x)), 4 * squared_norms.max())  # no two rows are further apart
    for k in range(n_groups):
        cumulative = np.cumsum(weights * closest, axis=2)
        uniform = rng.random((attempt_count, _SEED_CANDIDATES if k else 1, 1))
        candidates = (cumulative < uniform * cumulative[..., -1:]).sum(axis=2)
        distances = squared_norms + squared_norms[candidates][..., None] - 2 * _compute_dot_products(x[candidates], x)
        distances = np.clip(distances, 0, closest)
        best = np.round(distances @ weights, _COST_DIGITS).argmin(axis=1)
        seeds.append(candidates[batch, best])
        closest = distances[batch, best][:, None]
    return run_lloyd(x, weights, x[np.column_stack(seeds)])


def run_lloyd(x: Array, weights: Array, centres: Array) -> Indices:
    """Return labels (S, N) from a few steps of Lloyd's algorithm on `x` with `weights`, from `centres` (S, K, D)."""
    for _ in range(_LLOYD_STEPS):
        weighted = to_indicators(find_nearest(x, centres), centres.shape[1]) * weights
        centres = _compute_dot_products(weighted, x.T) / np.maximum(weighted.sum(axis=2, keepdims=True), TINY)
    return find_nearest(x, centres)


def find_nearest(x: Array, centres: Array) -> Indices:
    """Return the index of the nearest of `centres` (S, K, D) to each row of `x` (N, D), as an (S, N) array."""
    distances = np.vecdot(centres, centres)[..., None] - 2 * _compute_dot_products(centres, x)
    return np.asarray(np.round(distances, _DISTANCE_DIGITS).argmin(axis=1))


def partition_by_projection(
    whitened: Array, weights: Array, attempt_count: int, n_groups: int, rng: np.random.Generator
) -> Indices:
    """Return `attempt_count` partitions (S, N) of `whitened` rows (N, D) into `n_groups`, by projection pursuit.

    k-means misses clusters that differ in one direction of many. FastICA's step, w ← E[x(wᵀx)³] − 3w, finds it.
    """
    directions = rng.standard_normal((attempt_count, whitened.shape[1]))
    for _ in range(_PURSUIT_STEPS):
        directions /= np.maximum(np.linalg.norm(directions, axis=1, keepdims=True), TINY)
        projections = directions @ whitened.T
        directions = (weights * projections * projections * projections) @ whitened - 3 * directions
    centres = np.quantile(projections, (np.arange(n_groups) + 0.5) / n_groups, axis=1).T
    pairs = zip(projections[..., None], centres[:, None, :, None], strict=True)
    return np.concatenate([run_lloyd(column, weights, initial_centres) for column, initial_centres in pairs])


def sample_row_indices(weights: Array, attempt_count: int, count: int, rng: np.random.Generator) -> Indices:
    """Return `attempt_count` samples (S, count) of row indices, drawn by `weights` (N,) without replacement."""
    return np.argsort(rng.exponential(size=(attempt_count, len(weights))) / weights, axis=1)[:, :count]


def to_indicators(labels: Indices, n_groups: int) -> Array:
    """Return the one-hot encoding (S, K, N) of `labels` (S, N) for K = `n_groups`."""
    return to_floats(labels[:, None] == np.arange(n_groups)[:, None])


def _compute_dot_products(vectors: Array, x: Array) -> Array:
    """Return the dot products (S, K, N) of `vectors` (S, K, D) with the rows of `x` (N, D), in one matrix product."""
    return (vectors.reshape(-1, vectors.shape[-1]) @ x.T).reshape(*vectors.shape[:-1], len(x))


# ---- Model-based agglomeration ----


def merge_groups(groups: Moments, regularizer: Moments) -> list[Indices]:
    """Agglomerate `groups` (S, M), and return each group's cluster (S, M) when 1, 2, … M clusters remain.

    Each merge loses the least Gaussian likelihood (Fraley, 1998). Starting from a few dozen groups instead of single
    rows (Posse, 2001) keeps the cost independent of N.
    Each cluster's covariance also counts the rows of `regularizer` (S, 1), without which a small one's is singular.
    """
    attempt_count, n_groups = groups.n.shape
    batch = np.arange(attempt_count)
    group_indices = np.arange(n_groups)
    groups = Moments(groups.n.copy(), groups.mean.copy(), groups.scatter.copy())
    deviances = _compute_deviance(groups, regularizer)
    losses = np.full((attempt_count, n_groups, n_groups), np.inf)
    first, second = np.triu_indices(n_groups, 1)
    merged_deviances = _compute_deviance(groups[:, first] + groups[:, second], regularizer)
    losses[:, first, second] = losses[:, second, first] = merged_deviances - deviances[:, first] - deviances[:, second]

    assignments = [np.tile(group_indices, (attempt_count, 1))]
    for _ in range(n_groups - 1):
        retained, removed = np.divmod(losses.reshape(attempt_count, -1).argmin(axis=1), n_groups)
        assignments.append(np.where(assignments[-1] == removed[:, None], retained[:, None], assignments[-1]))
        merged = groups[batch, retained] + groups[batch, removed]
        groups.n[batch, retained] = merged.n
        groups.mean[batch, retained] = merged.mean
        groups.scatter[batch, retained] = merged.scatter
        deviances[batch, retained] += deviances[batch, removed] + losses[batch, retained, removed]
        new_losses = (
            _compute_deviance(merged[:, None] + groups, regularizer) - deviances - deviances[batch, retained, None]
        )
        new_losses[(assignments[-1] != group_indices) | (group_indices == retained[:, None])] = np.inf
        losses[batch, retained] = losses[batch, :, retained] = new_losses
        losses[batch, removed] = losses[batch, :, removed] = np.inf
    return [
        np.take_along_axis(np.cumsum(assignment == group_indices, axis=1) - 1, assignment, axis=1)
        for assignment in reversed(assignments)
    ]


def _compute_deviance(groups: Moments, regularizer: Moments) -> Array:
    """Return N log|Σ| for each of the `groups`, which is −2 log-likelihood up to a constant."""
    covariances = (groups.scatter + regularizer.scatter) / (groups.n + regularizer.n)[..., None, None]
    return to_floats(groups.n * np.linalg.slogdet(covariances)[1])


# ---- Split-and-merge moves ----


def _split_components(fits: Mixture, chosen: Indices, sd: Array, rng: np.random.Generator, nested: bool) -> Mixture:
    """Return mixtures (S,) of K + 1 components, by splitting the `chosen` (S,) of `fits` along random directions.

    Every second direction is biased towards the principal axis, as measured in the columns' `sd` (D,).
    With `nested`, every third component stays as wide as it was, and the new one is a narrow one within it.
    """
    batch = np.arange(len(chosen))
    parent = fits[batch, chosen]
    directions = rng.standard_normal(parent.means.shape)
    scaled = parent.cholesky_factors[::2] / sd[:, None]
    for _ in range(_AXIS_STEPS):
        directions[::2] = np.matvec(scaled.mT, np.matvec(scaled, directions[::2]))
        directions /= np.linalg.norm(directions, axis=1, keepdims=True)
    shift = _HALF_MEAN * np.matvec(parent.cholesky_factors, directions)
    half_factors = factor_semidefinite(parent.covariances - compute_outer(shift))
    half = Mixture(parent.weights / 2, parent.means + shift, half_factors)
    grown = fits.map(lambda old, new: np.concatenate([old, new[:, None]], axis=1), half)
    is_nested = nested & (batch % 3 == 2)
    halved_indices = batch[~is_nested]
    nested_indices = batch[is_nested]
    grown.weights[batch, chosen] = half.weights
    grown.means[halved_indices, chosen[halved_indices]] -= shift[halved_indices]
    grown.cholesky_factors[halved_indices, chosen[halved_indices]] = half.cholesky_factors[halved_indices]
    grown.cholesky_factors[nested_indices, -1] = (
        _NESTED_WIDTH ** (1 / np.sqrt(len(sd))) * parent.cholesky_factors[nested_indices]
    )
    return grown


def _merge_pairs(fit: Mixture, count: int, rng: np.random.Generator) -> Mixture:
    """Return mixtures (count,) of K − 1 components. In each, one component merges with a random nearby one."""
    n_components = len(fit.weights)
    batch = np.arange(count)
    removed = rng.permutation(np.resize(np.arange(n_components), count))
    groups = Moments(fit.weights, fit.means, fit.weights[:, None, None] * fit.covariances)
    differences = np.linalg.solve(
        fit.cholesky_factors[:, None], (fit.means - fit.means[:, None])[..., None]
    )  # (from, to, D, 1)
    distances = np.square(differences).sum(axis=(2, 3)) + np.diag(np.full(n_components, np.inf))
    retained = (distances.T[removed] * rng.exponential(size=(count, n_components))).argmin(axis=1)

    merged = groups[removed] + groups[retained]
    fits = fit[None][np.zeros(count, dtype=int)]
    fits.weights[batch, retained] = merged.n
    fits.means[batch, retained] = merged.mean
    fits.cholesky_factors[batch, retained] = factor_semidefinite(merged.scatter / merged.n[:, None, None])
    others = np.nonzero(np.arange(n_components) != removed[:, None])[1].reshape(count, -1)
    return fits[batch[:, None], others]


# ---- Explicit and k-means starts ----


@dataclass(frozen=True)
class ExplicitStart:
    """The estimator's settings for one start in scikit-learn's manner. k-means supplies the parts that are None."""

    weights: ArrayLike | None
    means: ArrayLike | None
    precisions: ArrayLike | None
    n_init: int  # runs of k-means, on the raw columns
    random_state: Seed

    def build_mixture(self, problem: EMProblem) -> Mixture:
        """Return the start as a single mixture. Raise `ValueError` for a setting of the wrong shape or range."""
        n_components = problem.n_components
        column_count = len(problem.summary.mean)
        layout = problem.covariance_type.sklearn_layout
        weights = _validate_array("weights_init", self.weights, (n_components,))
        means = _validate_array("means_init", self.means, (n_components, column_count))
        precisions = _validate_array(
            "precisions_init", self.precisions, layout.get_packed_shape(n_components, column_count)
        )

        noise_weight = 0.0 if problem.box is None else INITIAL_NOISE_WEIGHT
        if weights is not None and noise_weight and 0 < weights.sum() < 1 - _SUM_TOLERANCE:  # the noise has the rest
            noise_weight = 1 - weights.sum()
            weights = weights / weights.sum()
        if weights is not None and (weights.min() <= 0 or abs(weights.sum() - 1) > _SUM_TOLERANCE):
            raise ValueError(f"weights_init must be positive and sum to 1; got {weights}")
        factors = None
        if precisions is not None:
            # With rows and columns reversed, the inverse of the precision's factor is the covariance's.
            matrices = layout.unpack(precisions, n_components, column_count)
            reversed_factors = factor_user_matrix(matrices[:, ::-1, ::-1], "precisions_init")
            factors = np.tril(np.linalg.inv(reversed_factors).mT[:, ::-1, ::-1])
        if weights is None or means is None or factors is None:
            default = self._fit_k_means(problem, means)
            weights = default.weights if weights is None else weights
            means = default.means if means is None else means
            factors = default.cholesky_factors if factors is None else factors

        mixture = Mixture(weights * (1 - noise_weight), means, factors, problem.box)
        if layout == problem.covariance_type:
            return mixture
        return em.constrain_covariances(mixture[None], problem.make_codes(1), MAX_SWEEPS)[0]

    def _fit_k_means(self, problem: EMProblem, means: Array | None) -> Mixture:
        """Return the M step for k-means's partition, which starts from `means` (K, D) if they are given."""
        from sklearn.cluster import KMeans

        problem.require_enough_rows()
        rows = problem.summary.subsamples[-1] if problem.data.delayed else problem.data.parts[0]
        x = np.where(np.isnan(rows.x), problem.summary.mean, rows.x)
        seed = self.random_state
        if not isinstance(seed, int | np.integer):
            seed = int(np.random.default_rng(seed).integers(2**32))
        options = {"n_init": self.n_init} if means is None else {"init": means}
        labels = KMeans(problem.n_components, random_state=seed, **options).fit(x, sample_weight=rows.weights).labels_
        if rows.y is not None:
            labels = apply_known_labels(labels[None], rows.y.astype(int), problem.n_components)[1]
        row_weights = 1.0 if rows.weights is None else rows.weights
        membership = to_indicators(labels[None], problem.n_components)[0] * row_weights
        groups = Moments.from_rows(x, np.maximum(membership, _MIN_MEMBERSHIP))
        groups = groups.add_variance(problem.floor + _START_FLOOR * problem.summary.variance)
        factors = fit_covariances(groups.scatter, groups.n, problem.covariance_type.code)
        return Mixture.from_counts(groups.n, groups.mean, factors, box=None)


def _validate_array(name: str, value: ArrayLike | None, shape: tuple[int, ...]) -> Array | None:
    """Return `value` as floats or None. Raise `ValueError`, with its `name`, unless it is finite with this `shape`."""
    if value is None:
        return None
    if np.shape(value) != shape or not np.isfinite(value).all():
        raise ValueError(f"{name} must be finite and have shape {shape}; got shape {np.shape(value)}")
    return to_floats(value)
