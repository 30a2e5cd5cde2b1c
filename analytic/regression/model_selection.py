"""Choosing the curves' sizes by evidence: first one size for all, then, under a formula, by coordinate ascent.

`select_best_fit` ranks the sizes on a sketch of the rows if they are many, and otherwise fits each size.
"""

import bisect
from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial
from typing import NamedTuple

from bayestwin.analytic.numerics.blocks import Partitions, Rows
from bayestwin.analytic.numerics.qr import QRFactor
from bayestwin.analytic.regression.basis import Basis, Sizes
from bayestwin.analytic.regression.extent import Repeats
from bayestwin.analytic.regression.fit import RegressionFit
from bayestwin.analytic.regression.least_squares import summarize_rows
from bayestwin.analytic.regression.sketch import Sketch

SIZES = (*range(20), 22, 25, 29, 34, 39, 49, 59, 79, 99)  # the candidate function counts
_MAX_CANDIDATE_TERMS = 400  # over all inputs
_MAX_CANDIDATE_DEGREE = 19
_MIN_SCANNED_SIZE = 19  # a smaller non-polynomial basis can miss a high frequency entirely, so no scan stops earlier
_MAX_STALLED_SIZES = 6
_MAX_SWEEPS = 3
_SEARCH_RADIUS = 2  # in `SIZES`, after the first sweep: one curve's best size depends little on the others'
_MIN_SKETCH_ROWS = 3000  # with fewer, a pass for each size is as fast
_SKETCH_TOLERANCE = 1.0  # an error in the log evidence that can only reorder sizes that are about equally good
_GAP_SIZE = 10  # with fewer functions, a spline is too rigid for its intervals to widen across a gap


class Curve(NamedTuple):
    """An open curve: one whose size the evidence is to choose."""

    family: str
    max_size: int  # one less than its input's number of distinct values
    min_size: int = 0

    def clamp_size(self, size: int) -> int:
        """Return the valid size nearest to `size`. A sine gets its cosine, or the fit would depend on the phase."""
        size = max(size, self.min_size)
        if self.family == "fourier":
            size += size % 2
        elif self.family == "polynomial":
            size = min(size, _MAX_CANDIDATE_DEGREE)
        return min(size, self.max_size)


class SizeCandidate(NamedTuple):
    """The result of one choice of sizes."""

    term_count: int  # of the whole model
    log_evidence: float


def _search_sizes(
    fit_sizes: Callable[[Sizes], RegressionFit], curves: list[Curve], min_size: int, allow_unequal_sizes: bool
) -> dict[Sizes, SizeCandidate]:
    """Return every candidate that the search evaluates: equal sizes from `min_size` up, then one curve at a time."""
    candidates: dict[Sizes, SizeCandidate] = {}
    _scan_sizes(fit_sizes, curves, (min_size,) * len(curves), set(range(len(curves))), SIZES[min_size:], candidates)
    if not allow_unequal_sizes or len(curves) == 1:
        return candidates
    for sweep in range(_MAX_SWEEPS):
        previous_best = get_best_sizes(candidates)
        for index in range(len(curves)):
            start = get_best_sizes(candidates)
            steps = SIZES[min_size:]
            if sweep > 0:
                position = bisect.bisect_left(SIZES, start[index])
                steps = SIZES[max(position - _SEARCH_RADIUS, min_size) : position + _SEARCH_RADIUS + 1]
            _scan_sizes(fit_sizes, curves, start, {index}, steps, candidates)
        if get_best_sizes(candidates) == previous_best:
            break
    return candidates


def get_best_sizes(candidates: Mapping[Sizes, SizeCandidate]) -> Sizes:
    """Return the sizes with the highest evidence among the `candidates`."""
    return max(candidates, key=lambda sizes: candidates[sizes].log_evidence)


def _scan_sizes(
    fit_sizes: Callable[[Sizes], RegressionFit],
    curves: list[Curve],
    start: Sizes,
    indices: set[int],
    steps: tuple[int, ...],
    candidates: dict[Sizes, SizeCandidate],
) -> None:
    """Give the curves at these `indices` each size in `steps`, with the rest at `start`, and add to the `candidates`.

    The scan stops once `_MAX_STALLED_SIZES` sizes have not raised the evidence, the fit is exact, or the distinct rows
    would leave fewer than two residual degrees of freedom.
    """
    is_first_scan = not candidates
    evidences: dict[Sizes, float] = {}
    for size in steps:
        sizes = tuple(curve.clamp_size(size) if i in indices else start[i] for i, curve in enumerate(curves))
        if sizes not in candidates:
            fit = fit_sizes(sizes)
            max_terms = min(fit.data.n_rows - 2, fit.extent.repeats.distinct_count - 2, _MAX_CANDIDATE_TERMS)
            if (size > 1 or not is_first_scan) and (fit.data.terms > max_terms or _is_improper(fit)):
                return
            candidates[sizes] = SizeCandidate(fit.data.terms, _compute_log_evidence(fit))
            if fit.is_noiseless:
                return
        evidences[sizes] = candidates[sizes].log_evidence
        stalled_count = list(reversed(evidences.values())).index(max(evidences.values()))
        can_stop = size >= _MIN_SCANNED_SIZE or all(curves[i].family == "polynomial" for i in indices)
        if stalled_count >= _MAX_STALLED_SIZES and can_stop:
            return


def _is_improper(fit: RegressionFit) -> bool:
    """Return whether the `fit` has a noninformative prior and a rank-deficient design, and so no posterior."""
    return fit.is_noninformative and bool(fit.data.find_redundant_terms())


def _compute_log_evidence(fit: RegressionFit) -> float:
    """Return the log evidence by which sizes are compared. Duplicate rows are discounted."""
    if fit.effective_weight_fraction < 1:
        row_count = max(fit.effective_weight_fraction * fit.data.n_rows, 1 + fit.basis.intercept)
        data = QRFactor(fit.data.factor * (row_count / fit.data.n_rows) ** 0.5, row_count)
        fit = replace(fit, data=data, extent=replace(fit.extent, repeats=Repeats()))
    if isinstance(fit.choice, str):
        return fit.auto_prior.log_evidence
    return float(fit.predictor.posterior.log_evidence or 0)


def raise_min_sizes(
    curves: dict[int, Curve], inputs: set[int], build_basis: Callable[[Sizes], Basis], row_count: float
) -> dict[int, Curve]:
    """Return the `curves` with a minimum size for those of these `inputs`, while `row_count` allows two rows a term.

    The evidence cannot choose this size, as it depends only on the curve where there are rows.
    """
    for min_size in range(2, _GAP_SIZE + 1):
        raised = curves | {index: curves[index]._replace(min_size=min_size) for index in inputs}
        sizes = tuple(curve.clamp_size(1) for curve in raised.values())
        if build_basis(sizes).term_count > min(row_count / 2, _MAX_CANDIDATE_TERMS):
            break
        curves = raised
    return curves


def select_best_fit(
    table: Partitions[Rows],
    build_basis: Callable[[Sizes], Basis],
    build_fit: Callable[[Basis, QRFactor], RegressionFit],
    curves: dict[int, Curve],
    y_centre: float,
    row_count: int,
    allow_unequal_sizes: bool,
) -> tuple[RegressionFit, dict[Sizes, SizeCandidate]]:
    """Choose the sizes of the open curves by evidence.

    Parameters
    ----------
    table
        The encoded rows.
    build_basis
        Returns the basis for a size of each open curve.
    build_fit
        Returns the fit for a basis and its QR factor.
    curves
        The open curves, by input index.
    y_centre
        Subtracted from y before the QR.
    row_count
        The number of rows, which decides whether a sketch is used.
    allow_unequal_sizes
        Whether each curve gets its own size.

    Returns
    -------
    fit, candidates
        The fit with the highest evidence, and every candidate that was evaluated.
    """
    smallest = build_basis((1,) * len(curves))

    def fit_exactly(sizes: Sizes) -> RegressionFit:
        basis = build_basis(sizes)
        return build_fit(basis, summarize_rows(table, basis, y_centre).triangle)

    def fit_sketch(sketch: Sketch, sizes: Sizes) -> RegressionFit:
        basis = build_basis(sizes)
        return build_fit(basis, sketch.approximate_factor(basis))

    def search(fit_sizes: Callable[[Sizes], RegressionFit]) -> dict[Sizes, SizeCandidate]:
        min_size = 0 if smallest.intercept else 1
        return _search_sizes(fit_sizes, list(curves.values()), min_size, allow_unequal_sizes)

    sketch = None
    if row_count >= _MIN_SKETCH_ROWS:
        sketch = Sketch.from_table(table, smallest, list(curves), y_centre, SIZES[-1], _MAX_CANDIDATE_TERMS)
    if sketch:
        candidates = search(partial(fit_sketch, sketch))
        fit = fit_exactly(get_best_sizes(candidates))
        highest, *others = sorted((candidate.log_evidence for candidate in candidates.values()), reverse=True)
        error = _compute_log_evidence(fit) - highest
        margin = highest - max(others, default=highest)
        if not fit.is_noiseless and not _is_improper(fit) and abs(error) <= max(_SKETCH_TOLERANCE, margin):
            return fit, {
                sizes: SizeCandidate(terms, estimate + error) for sizes, (terms, estimate) in candidates.items()
            }
    candidates = search(fit_exactly)
    return fit_exactly(get_best_sizes(candidates)), candidates
