"""The E step on a table: as sums, which add over threads and over Dask's workers, or row by row.

It is the fast form of `mixture.e_step`, and runs the compiled kernel. The kernel is imported at its first use, since
Numba takes a noticeable time to load.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import NDArray

from bayestwin.analytic.clustering.parameters import Mixture
from bayestwin.analytic.numerics.arrays import LOG_2PI, TINY, Array, Mask, compute_outer, log_det, to_floats
from bayestwin.analytic.numerics.blocks import Partitions, Rows, add
from bayestwin.analytic.numerics.moments import Moments
from bayestwin.analytic.numerics.threads import reduce_in_threads

if TYPE_CHECKING:
    from bayestwin.analytic.numerics.kernel import KernelOutputs

type Data = Partitions[Rows]
"""A row's `y`, if there is one, is its known component, or −1."""

_BLOCK_WORK = 3e6  # rows × `estimate_row_cost`: about a millisecond, which is worth handing to a thread
_ROW_OVERHEAD = 6  # a row's density and responsibility cost a component as much as this many columns
_PRODUCTS_PER_CELL = 6  # multiplications that cost as much as one more column
_MIN_BLOCK_ROWS_PER_COLUMN = 20  # with fewer, adding the blocks' scatters would take the most time
_MIN_BLOCK_ROWS = 300
_MIN_COUNT = 1e-100  # for a component with no rows, which then still has a weight and a covariance


def drop_empty_rows(rows: Rows) -> Rows:
    """Return the `rows` that have at least one observed cell."""
    if not np.isnan(rows.x[:, 0]).any():
        return rows
    return rows.take(np.flatnonzero(~np.isnan(rows.x).all(axis=1)))


def sort_by_missing_cells(rows: Rows) -> Rows:
    """Sort `rows` by their missing cells, since the kernel shares work among consecutive rows of one pattern."""
    if not np.isnan(rows.x.sum()):
        return rows
    return rows.take(np.lexsort(np.packbits(np.isnan(rows.x), axis=1).T))


def prepare_data(x: Array, weights: Array | None = None, labels: Array | None = None) -> Data:
    """Return the E step's `Data` for rows `x` (N, D) in memory, with optional `weights` (N,) and `labels` (N,)."""
    return Partitions.from_rows(Rows(x, labels, weights)).map(sort_by_missing_cells)


@dataclass(frozen=True)
class Sums:
    """The E step's sums over rows, with r the row's weight times its responsibility, and d = x − μ."""

    log_likelihood: Array  # (...)
    log_certainty: Array  # the sum of the logs of each row's largest responsibility, (...)
    n: Array  # Σ r, (..., K), and then the noise component's if there is one
    first: Array  # Σ r d, (..., K, D)
    second: Array  # Σ r ddᵀ, (..., K, D, D)

    def __add__(self, other: Sums) -> Sums:
        return Sums(*map(np.add, vars(self).values(), vars(other).values(), strict=True))

    @property
    def n_noise(self) -> Array:
        """The noise component's total responsibility, (...), which is 0 if there is none."""
        return to_floats(self.n[..., self.first.shape[-2] :].sum(axis=-1))

    def to_moments(self, mixture: Mixture) -> Moments:
        """Return x̄ = μ + d̄ and S = Σ r ddᵀ − n d̄d̄ᵀ, where μ are the means of the `mixture` that gave these sums."""
        n = np.maximum(self.n[..., : self.first.shape[-2]], _MIN_COUNT)
        scatter = compute_outer(self.first / np.sqrt(n)[..., None])
        return Moments(n, mixture.means + self.first / n[..., None], np.subtract(self.second, scatter, out=scatter))


def run_e_step(
    data: Data, mixture: Mixture, rng: np.random.Generator | None = None, correlated: Mask | bool = True
) -> Sums:
    """Run the E step in one pass over the data, and return its sufficient statistics.

    Parameters
    ----------
    data : Data
    mixture : Mixture, (...)
    rng : numpy.random.Generator, optional
        If given, the sums are those of one draw of the labels and missing cells, instead of their expectations.
    correlated : bool or (...) boolean array
        Where False, only the diagonal of `Sums.second` is computed.

    Returns
    -------
    Sums
    """
    return _reduce_sums(data, _Scorer(mixture, correlated), rng, with_moments=True)


def compute_totals(data: Data, mixture: Mixture) -> Sums:
    """Return the sums of `mixture` on `data` with `first` and `second` left empty, which saves a third of the time."""
    return _reduce_sums(data, _Scorer(mixture), None, with_moments=False)


def score_rows[Scalar: np.generic](
    rows: Rows, mixture: Mixture, select: Callable[[Array, Array], NDArray[Scalar]]
) -> NDArray[Scalar]:
    """Apply `select` to each block's E step for these `rows` and `mixture`, and concatenate the results.

    `select` takes the log densities (n, ...) and the responsibilities (n, ..., K), with a noise component's last.
    """
    scorer = _Scorer(mixture)
    blocks = scorer.split_rows(Rows(rows.x, rows.y))
    return np.concatenate(reduce_in_threads(lambda block: [select(*scorer.score_block(block))], blocks, list.__iadd__))


def compute_log_densities(x: Array, mixture: Mixture, labels: Array | None = None) -> Array:
    """Return log p(x) under `mixture` for each row of `x`, (N, ...); or log p(x, label) for a row with `labels`."""
    return to_floats(score_rows(Rows(x, labels), mixture, lambda logs, _: logs))


def compute_responsibilities(x: Array, mixture: Mixture, labels: Array | None = None) -> Array:
    """Return rₙₖ = πₖ N(xₙ | μₖ, Σₖ) / p(xₙ), (N, ..., K), for the rows `x` under `mixture`.

    A noise component's comes last. A row whose entry of `labels` is not −1 has responsibility 1 for that component.
    """
    return to_floats(score_rows(Rows(x, labels), mixture, lambda _, probabilities: probabilities))


def estimate_row_cost(column_count: int, correlated: bool) -> float:
    """Return the E step's time for one row and one component, in units of about a third of a nanosecond."""
    product_count = column_count**2 if correlated else 0
    return _ROW_OVERHEAD + column_count + product_count / _PRODUCTS_PER_CELL


def _reduce_sums(data: Data, scorer: _Scorer, rng: np.random.Generator | None, with_moments: bool) -> Sums:
    """Add the kernel's sums over all blocks of all parts of `data`."""

    def sum_part(rows: Rows) -> Sums:
        blocks = scorer.split_rows(rows)
        generators = [rng] * len(blocks) if rng is None or len(blocks) == 1 else rng.spawn(len(blocks))
        return reduce_in_threads(
            lambda i: scorer.compute_sums(blocks[i], generators[i], with_moments), range(len(blocks)), add
        )

    return data.reduce(sum_part, add)


class _Scorer:
    """Mixtures (...) in the form that the kernel takes. By default, `correlated` is read from their covariances."""

    def __init__(self, mixture: Mixture, correlated: Mask | bool | None = None) -> None:
        from bayestwin.analytic.numerics import kernel

        self._batch_shape = mixture.weights.shape[:-1]
        (n_components, column_count) = mixture.means.shape[-2:]
        factors = _to_contiguous(mixture.cholesky_factors.reshape(-1, n_components, column_count, column_count))
        if correlated is None:
            correlated = np.count_nonzero(factors.reshape(len(factors), -1), axis=1) > n_components * column_count
        correlated = np.broadcast_to(np.ravel(correlated), len(factors))
        inverse_factors = np.zeros_like(factors)
        kernel.invert(
            factors.reshape(-1, column_count, column_count), inverse_factors.reshape(-1, column_count, column_count)
        )

        log_widths = np.empty(0) if mixture.box is None else np.log(mixture.box)
        log_constants = np.log(np.maximum(mixture.all_weights, TINY)).reshape(len(factors), -1)
        log_constants[:, :n_components] -= log_det(factors) + column_count * LOG_2PI / 2
        log_constants[:, n_components:] -= log_widths.sum()
        means = _to_contiguous(mixture.means.reshape(factors.shape[:3]))
        self._components = kernel.Components(
            means, inverse_factors, _to_contiguous(log_constants), log_widths, ~correlated
        )
        self._cost = len(factors) * n_components * estimate_row_cost(column_count, bool(correlated.any()))

    def split_rows(self, rows: Rows) -> list[Rows]:
        """Split `rows` into equal blocks, independently of the thread count, so that the sums round identically."""
        n_rows, column_count = rows.x.shape
        count = min(
            n_rows * self._cost / _BLOCK_WORK, n_rows / max(_MIN_BLOCK_ROWS_PER_COLUMN * column_count, _MIN_BLOCK_ROWS)
        )
        if count <= 1:
            return [rows]
        length = math.ceil(n_rows / (2 * math.ceil(count / 2)))
        return [rows.take(slice(start, start + length)) for start in range(0, n_rows, length)]

    def compute_sums(self, rows: Rows, rng: np.random.Generator | None, with_moments: bool) -> Sums:
        out = self._run(rows, rng, with_moments=with_moments)
        totals = self._reshape(out.totals)
        return Sums(
            totals[..., 0], totals[..., 1], self._reshape(out.n), self._reshape(out.first), self._reshape(out.second)
        )

    def score_block(self, rows: Rows) -> tuple[Array, Array]:
        """Return the log densities (n, ...) and the responsibilities (n, ..., K) of the `rows`."""
        out = self._run(rows, None, each_row=True)
        logs = np.moveaxis(self._reshape(out.log_densities), -1, 0)
        probabilities = np.moveaxis(self._reshape(out.responsibilities), -1, 0)
        return logs, probabilities

    def _run(
        self, rows: Rows, rng: np.random.Generator | None, with_moments: bool = False, each_row: bool = False
    ) -> KernelOutputs:
        from bayestwin.analytic.numerics import kernel

        (n_mixtures, width) = self._components.log_constants.shape
        n_rows = len(rows.x)
        n_components, column_count = self._components.means.shape[1:]
        uniforms = np.empty((n_mixtures, 0))
        normals = np.empty((n_mixtures, 0, 0))
        if rng is not None:
            uniforms = rng.random((n_mixtures, n_rows))
            normals = rng.standard_normal((n_mixtures, n_rows, np.isnan(rows.x).sum(axis=1).max(initial=0)))
        weights = np.empty(0) if rows.weights is None else _to_contiguous(rows.weights)
        labels = np.empty(0) if rows.y is None else _to_contiguous(rows.y)
        moment_size = column_count if with_moments else 0
        output_rows = n_rows if each_row else 0
        out = kernel.KernelOutputs(
            np.zeros((n_mixtures, 2)),
            np.zeros((n_mixtures, width)),
            np.zeros((n_mixtures, n_components, moment_size)),
            np.zeros((n_mixtures, n_components, moment_size, moment_size)),
            np.empty((n_mixtures, output_rows)),
            np.empty((n_mixtures, width, output_rows)),
        )
        kernel.sweep(to_floats(rows.x), kernel.RowInputs(weights, labels, uniforms, normals), self._components, out)
        return out

    def _reshape(self, array: Array) -> Array:
        return array.reshape(*self._batch_shape, *array.shape[1:])


def _to_contiguous(array: Array) -> Array:
    """Return `array` as writable C-ordered float64, the one layout for which the kernel is compiled."""
    return to_floats(np.require(array, np.float64, ["C", "W"]))
