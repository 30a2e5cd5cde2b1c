"""A mixture's E step as one pass over the rows, compiled by Numba. `mixture.e_step` is its plain form.

Rows come in blocks that stay in the processor's cache, laid out columns × rows. Each inner loop runs along a block's
rows t, so the compiler gives it vector instructions. All sums are of d = x − μₖ, which loses no digits to an offset.
Quadratic features would save work, but lose digits when clusters lie far apart.

This is one file because Numba's cache notices a change only in the file of the function that is called.
"""

import math
from collections.abc import Callable
from typing import Any, NamedTuple, cast

import numba
import numpy as np
from numba.extending import register_jitable
from numpy.typing import NDArray

from bayestwin.analytic.numerics.arrays import Array, Mask

_BLOCK_ROWS = 240  # rows; with a power of two, the columns would compete for the same lines of the cache
_WIDE_TABLE_COLUMNS = 12  # from this many, it is faster to skip rows of negligible responsibility
_NEGLIGIBLE_RESPONSIBILITY = 1e-20  # a responsibility that changes no digit of a sum
_LOG_TINY = -300.0  # below this, exp is taken as 0, which avoids slow subnormal numbers
_MIN_PIVOT = 1e-15  # relative to the diagonal entry; it keeps a collapsing component's factor finite

_LOG_2 = math.log(2)
_LOG_2PI = math.log(2 * math.pi)
_PADE_EVEN = (1 / 665280, 1 / 792, 5 / 44, 1.0)  # the approximant of exp is accurate to 2e-16 within ±(log 2)/2
_PADE_ODD = (1 / 15840, 1 / 66, 1 / 2)
_ATANH_SERIES = tuple(1 / power for power in range(19, 0, -2))  # accurate to 2e-16 within ±0.172
_EXPONENT_IN_LOW_BITS = 2.0**52 + 1023  # after adding an integer k, its low bits are the exponent of 2ᵏ
_BITS_OF_2_TO_THE_52 = np.uint64(0x4330000000000000)
_SQRT_HALF_BIT_OFFSET = np.uint64(0x3FF0000000000000 - 0x3FE6A09E667F3BCD)


_OPTIONS: dict[str, Any] = {"error_model": "numpy", "fastmath": {"contract"}}


def _compile[Function: Callable[..., Any]](function: Function) -> Function:
    """Register `function` for compilation within the entry points that call it."""
    return cast(Function, register_jitable(**_OPTIONS)(function))


def _compile_reduction[Function: Callable[..., Any]](function: Function) -> Function:
    """Register `function` as `_compile` does, and allow reordered additions, which a vectorized sum needs."""
    return cast(Function, register_jitable(**_OPTIONS | {"fastmath": {"contract", "reassoc"}})(function))


class Components(NamedTuple):
    """The parameters of S mixtures of K components in D columns, as the kernel takes them."""

    means: Array  # μ, (S, K, D)
    inverse_factors: Array  # W = L⁻¹, lower triangular, (S, K, D, D)
    log_constants: Array  # log πN(μ | μ, Σ), (S, K), and then log π₀/V if there is a noise component
    log_widths: Array  # of the noise component's box, (D,)
    is_diagonal: Mask  # whether to ignore a mixture's correlations, (S,)


class RowInputs(NamedTuple):
    """Optional inputs for each of N rows. An absent one is an empty array."""

    weights: Array  # (N,)
    labels: Array  # each row's component, or −1 if it is unknown, (N,)
    uniforms: Array  # with which to draw each row's component, (S, N)
    normals: Array  # with which to draw its missing cells, (S, N, the largest number of missing cells in a row)


class KernelOutputs(NamedTuple):
    """The kernel's outputs, where r is a row's weight times its responsibility. An empty array is not computed."""

    totals: Array  # the log-likelihood, and the sum of the logs of each row's largest responsibility, (S, 2)
    n: Array  # Σ r, shaped like `Components.log_constants`
    first: Array  # Σ r d, (S, K, D)
    second: Array  # Σ r ddᵀ, (S, K, D, D)
    log_densities: Array  # (S, N)
    responsibilities: Array  # (S, K, N), or K + 1


def _run_e_step(rows: Array, inputs: RowInputs, mixtures: Components, out: KernelOutputs) -> None:
    """Run the E step on `rows` (N, D), with NaN for a missing cell. Add to the sums in `out`, or fill its rows."""
    n_components, column_count = mixtures.means.shape[1:]
    x = np.zeros((column_count, _BLOCK_ROWS))
    d = np.zeros((column_count, _BLOCK_ROWS))
    r = np.zeros((mixtures.log_constants.shape[1], _BLOCK_ROWS))
    scratch = np.zeros((3, _BLOCK_ROWS))
    weights = np.ones(_BLOCK_ROWS)
    max_logs = np.zeros(_BLOCK_ROWS)
    total = np.zeros(_BLOCK_ROWS)
    precisions = np.zeros((0, 0, 0, 0))
    no_sums = np.zeros((0, 0))
    unused = np.zeros(len(r))
    for start in range(0, len(rows), _BLOCK_ROWS):
        n = min(_BLOCK_ROWS, len(rows) - start)
        block = slice(start, start + n)
        has_missing = _transpose(rows[block], x)
        if has_missing and not precisions.size:
            precisions = _compute_precisions(mixtures.inverse_factors)
        if inputs.weights.size:
            _copy(inputs.weights[block], weights, n)
        for s in range(len(mixtures.means)):
            means = mixtures.means[s]
            is_diagonal = mixtures.is_diagonal[s]
            is_centred = has_missing or (
                column_count >= _WIDE_TABLE_COLUMNS and not is_diagonal
            )  # otherwise the loops subtract μ
            for k in range(n_components):
                inverse_factor = mixtures.inverse_factors[s, k]
                log_constant = mixtures.log_constants[s, k]
                if not is_centred:
                    _compute_log_joint(x, means[k], inverse_factor, log_constant, is_diagonal, scratch, r[k], n)
                    continue
                _centre(x, means[k], d, n)
                if has_missing:
                    _impute_missing(rows[block], precisions[s, k], d, scratch[2], no_sums, inputs.normals[s, :0])
                _compute_log_joint(d, None, inverse_factor, log_constant, is_diagonal, scratch, r[k], n)
                if has_missing:
                    for t in range(n):
                        r[k, t] += scratch[2, t]
            if len(r) > n_components:
                _compute_log_noise(x, mixtures.log_widths, mixtures.log_constants[s, -1], has_missing, r[-1], n)
            if inputs.labels.size:
                _mask_known_labels(inputs.labels[block], r)
            _compute_shifted_exp(r, max_logs, total, n)
            _normalise(r, max_logs, total, weights, out.totals[s], unused if inputs.uniforms.size else out.n[s], n)
            if out.log_densities.size:
                _copy(max_logs, out.log_densities[s, block], n)
                for k in range(len(r)):
                    _copy(r[k], out.responsibilities[s, k, block], n)
            if inputs.uniforms.size:
                _draw_labels(inputs.uniforms[s, block], weights, r, out.n[s])
            for k in range(n_components if out.second.size else 0):
                first = out.first[s, k]
                second = out.second[s, k]
                if not is_centred:
                    _add_moments(x, means[k], r[k], is_diagonal, first, second, n)
                    continue
                _centre(x, means[k], d, n)
                if has_missing:
                    _impute_missing(rows[block], precisions[s, k], d, r[k], second, inputs.normals[s, block])
                count = _drop_negligible(d, r[k], n) if column_count >= _WIDE_TABLE_COLUMNS else n
                _add_moments(d, None, r[k], is_diagonal, first, second, count)
    _copy_lower_to_upper(out.second)


def _invert(factors: Array, inverses: Array) -> None:
    """Write the inverses of lower triangular `factors` (M, D, D) into `inverses`, which must start as zeros."""
    for m in range(len(factors)):
        for i in range(factors.shape[1]):
            inverses[m, i, i] = 1
            for j in range(i):
                entry = factors[m, i, j]
                source = inverses[m, j]
                target = inverses[m, i]
                for column in range(j + 1 if entry != 0 else 0):
                    target[column] -= entry * source[column]
            for column in range(i + 1):
                inverses[m, i, column] /= factors[m, i, i]


# ---- Distances and sums ----


@_compile
def _compute_log_joint(
    x: Array,
    mean: Array | None,
    inverse_factor: Array,
    log_constant: float,
    is_diagonal: bool,
    scratch: Array,
    logs: Array,
    n: int,
) -> None:
    """Write `log_constant` − ½‖W(x − μ)‖² into `logs`. W is read in 2 × 2 tiles, padded with zeros if D is odd."""
    column_count = len(inverse_factor)
    u = scratch[0]
    v = scratch[1]
    for i in range(0, column_count, 2):
        next_i = min(i + 1, column_count - 1)
        has_next = i + 1 < column_count
        has_partial_sums = i > 0 and not is_diagonal  # whether u and v hold the products of the tiles to the left
        column_stop = i if has_partial_sums else 0
        for t in range(n if has_partial_sums else 0):
            u[t] = v[t] = 0
        column_start = 0
        if mean is None:
            column_start = _whiten_wide_tiles(
                x, inverse_factor[i], inverse_factor[next_i], has_next, column_stop, scratch, n
            )
        for j in range(column_start, column_stop, 2):
            a = inverse_factor[i, j]
            b = inverse_factor[i, j + 1]
            c = has_next * inverse_factor[next_i, j]
            e = has_next * inverse_factor[next_i, j + 1]
            first, second = _get_mean_pair(mean, j, j + 1)
            for t in range(n):
                left = _subtract_mean(x[j, t], first)
                right = _subtract_mean(x[j + 1, t], second)
                u[t] = u[t] + a * left + b * right
                v[t] = v[t] + c * left + e * right
        a = inverse_factor[i, i]
        c = has_next * inverse_factor[next_i, i]
        e = has_next * inverse_factor[next_i, next_i]
        first, second = _get_mean_pair(mean, i, next_i)
        for t in range(n):
            left = _subtract_mean(x[i, t], first)
            right = _subtract_mean(x[next_i, t], second)
            upper = (u[t] if has_partial_sums else 0.0) + a * left
            lower = (v[t] if has_partial_sums else 0.0) + c * left + e * right
            logs[t] = (logs[t] if i else log_constant) - 0.5 * (upper * upper + lower * lower)


@_compile
def _compute_log_noise(
    x: Array, log_widths: Array, log_constant: float, has_missing: bool, logs: Array, n: int
) -> None:
    """Write the noise component's log joint density, over the observed cells, into `logs`."""
    _fill(logs, log_constant, n)
    if not has_missing:
        return
    for j in range(len(x)):
        for t in range(n):
            logs[t] += log_widths[j] if np.isnan(x[j, t]) else 0.0


@_compile_reduction
def _add_moments(
    x: Array, mean: Array | None, r: Array, is_diagonal: bool, first: Array, second: Array, n: int
) -> None:
    """Add Σ r d to `first`, and Σ r ddᵀ to the lower triangle of `second`, in 2 × 2 tiles."""
    column_count = len(first)
    for i in range(0, column_count, 2):
        next_i = min(i + 1, column_count - 1)
        row_means = _get_mean_pair(mean, i, next_i)
        upper = lower = a = c = e = 0.0
        for t in range(n):
            left = _subtract_mean(x[i, t], row_means[0])
            right = _subtract_mean(x[next_i, t], row_means[1])
            u = r[t] * left
            v = r[t] * right
            upper = upper + u
            lower = lower + v
            a = a + u * left
            c = c + v * left
            e = e + v * right
        first[i] += upper
        second[i, i] += a
        if next_i > i:
            first[next_i] += lower
            second[next_i, next_i] += e
            second[next_i, i] += 0 if is_diagonal else c
        column_start = 0
        if mean is None:
            column_start = _add_wide_tiles(x, r, i, next_i, 0 if is_diagonal else i, second, n)
        for j in range(column_start, 0 if is_diagonal else i, 2):
            column_means = _get_mean_pair(mean, j, j + 1)
            a = b = c = e = 0.0
            for t in range(n):
                u = r[t] * _subtract_mean(x[i, t], row_means[0])
                v = r[t] * _subtract_mean(x[next_i, t], row_means[1])
                left = _subtract_mean(x[j, t], column_means[0])
                right = _subtract_mean(x[j + 1, t], column_means[1])
                a = a + u * left
                b = b + u * right
                c = c + v * left
                e = e + v * right
            second[i, j] += a
            second[i, j + 1] += b
            if next_i > i:
                second[next_i, j] += c
                second[next_i, j + 1] += e


@_compile
def _whiten_wide_tiles(d: Array, upper: Array, lower: Array, has_next: bool, stop: int, scratch: Array, n: int) -> int:
    """Add the products of W's 2 × 4 tiles to `scratch`, and return the first column that they do not cover.

    Wide tiles need fewer memory accesses when there are many columns.
    """
    u = scratch[0]
    v = scratch[1]
    for j in range(0, stop - 3, 4):
        a = upper[j], upper[j + 1], upper[j + 2], upper[j + 3]
        b = has_next * lower[j], has_next * lower[j + 1], has_next * lower[j + 2], has_next * lower[j + 3]
        for t in range(n):
            x = d[j, t], d[j + 1, t], d[j + 2, t], d[j + 3, t]
            u[t] = u[t] + a[0] * x[0] + a[1] * x[1] + a[2] * x[2] + a[3] * x[3]
            v[t] = v[t] + b[0] * x[0] + b[1] * x[1] + b[2] * x[2] + b[3] * x[3]
    return stop - stop % 4


@_compile_reduction
def _add_wide_tiles(d: Array, r: Array, i: int, next_i: int, stop: int, second: Array, n: int) -> int:
    """Add 2 × 4 tiles of Σ r ddᵀ to `second`, and return the first column that they do not cover."""
    for j in range(0, stop - 3, 4):
        a = b = (0.0, 0.0, 0.0, 0.0)
        for t in range(n):
            u = r[t] * d[i, t]
            v = r[t] * d[next_i, t]
            x = (d[j, t], d[j + 1, t], d[j + 2, t], d[j + 3, t])
            a = a[0] + u * x[0], a[1] + u * x[1], a[2] + u * x[2], a[3] + u * x[3]
            b = b[0] + v * x[0], b[1] + v * x[1], b[2] + v * x[2], b[3] + v * x[3]
        for step in range(4):
            second[i, j + step] += a[step]
            second[next_i, j + step] += b[step] if next_i > i else 0.0
    return stop - stop % 4


@_compile
def _get_mean_pair(mean: Array | None, i: int, j: int) -> Any:
    """Return entries `i` and `j` of `mean`. For centred rows it is None, and Numba compiles out the subtraction."""
    if mean is None:
        return None, None
    return mean[i], mean[j]


@_compile
def _subtract_mean(value: float, mean: float | None) -> float:
    """Return `value − mean`. As a separate function, it cannot be reordered into a reduction's additions."""
    if mean is None:
        return value
    return value - mean


@_compile
def _drop_negligible(d: Array, r: Array, n: int) -> int:
    """Move the rows whose `r` is not negligible to the front, unless most are such. Return how many rows to use."""
    rows = np.empty(n, dtype=np.uint64)
    count = 0
    threshold = _NEGLIGIBLE_RESPONSIBILITY * _sum(r, n) / n
    for t in range(n):
        rows[count] = t
        count += r[t] > threshold
    if 2 * count > n:
        return n
    for i in range(len(d) + 1):
        values = d[i] if i < len(d) else r
        for t in range(count):
            values[t] = values[rows[t]]
    return count


# ---- From log πN to responsibilities ----


@_compile
def _mask_known_labels(labels: Array, logs: Array) -> None:
    """Set each labelled row's entries of `logs` (K, n) to −∞, except that of its own component."""
    for k in range(len(logs)):
        for t in range(len(labels)):
            if labels[t] >= 0 and labels[t] != k:
                logs[k, t] = -np.inf


@_compile
def _compute_shifted_exp(logs: Array, max_logs: Array, total: Array, n: int) -> None:
    """Replace `logs` by exp(logs − max_logs), and write each row's maximum and sum into `max_logs` and `total`."""
    _fill(max_logs, -np.inf, n)
    _fill(total, 0.0, n)
    for k in range(len(logs)):
        for t in range(n):
            max_logs[t] = logs[k, t] if logs[k, t] > max_logs[t] else max_logs[t]
    for k in range(len(logs)):
        for t in range(n):
            difference = logs[k, t] - max_logs[t]
            scaled = _compute_exp(difference) if difference > _LOG_TINY else 0.0
            logs[k, t] = scaled
            total[t] += scaled


@_compile_reduction
def _normalise(r: Array, max_logs: Array, total: Array, weights: Array, totals: Array, counts: Array, n: int) -> None:
    """Make each row's `r` sum to its weight, turn `max_logs` into its log density, and add to the sums."""
    log_likelihood = log_certainty = 0.0
    for t in range(n):
        log_total = _compute_log(total[t])
        max_logs[t] += log_total
        total[t] = weights[t] / total[t]
        log_likelihood += weights[t] * max_logs[t]
        log_certainty -= weights[t] * log_total
    totals[0] += log_likelihood
    totals[1] += log_certainty
    for k in range(len(r)):
        count = 0.0
        for t in range(n):
            r[k, t] *= total[t]
            count += r[k, t]
        counts[k] += count


@_compile
def _draw_labels(uniforms: Array, weights: Array, r: Array, counts: Array) -> None:
    """Draw each row's component by inverse transform sampling, assign it the row's weight, and add to `counts`."""
    for t in range(len(uniforms)):
        remainder = uniforms[t] * weights[t]
        chosen = 0
        for k in range(len(r)):
            chosen = k if remainder >= 0 and r[k, t] > 0 else chosen
            remainder -= r[k, t]
            r[k, t] = 0
        r[chosen, t] = weights[t]
        counts[chosen] += weights[t]


@_compile
def _compute_exp(x: float) -> float:
    """Return eˣ = 2ᵏeʸ, where x = k log 2 + y, with the Padé approximant P(y)/P(−y). libm's exp is not vectorized."""
    k = np.rint(x * (1 / _LOG_2))
    y = x - k * _LOG_2
    power_of_two: Any = np.uint64(np.float64(k + _EXPONENT_IN_LOW_BITS).view(np.uint64) << np.uint64(52))
    even = _evaluate_polynomial(_PADE_EVEN, y * y)
    odd = y * _evaluate_polynomial(_PADE_ODD, y * y)
    return float(power_of_two.view(np.float64) * (even + odd) / (even - odd))


@_compile
def _compute_log(x: float) -> float:
    """Return log x = k log 2 + 2 atanh((m − 1)/(m + 1)), where x = 2ᵏm and m is within a factor √2 of 1."""
    bits = np.float64(x).view(np.uint64)
    exponent = (bits + _SQRT_HALF_BIT_OFFSET) >> np.uint64(52)
    m = np.uint64(bits - ((exponent - np.uint64(1023)) << np.uint64(52))).view(np.float64)
    k = np.uint64(exponent | _BITS_OF_2_TO_THE_52).view(np.float64) - _EXPONENT_IN_LOW_BITS
    y = (m - 1) / (m + 1)
    return float(k * _LOG_2 + 2 * y * _evaluate_polynomial(_ATANH_SERIES, y * y))


@_compile
def _evaluate_polynomial(coefficients: tuple[float, ...], z: float) -> float:
    """Evaluate a polynomial at `z` by Horner's rule. The highest power's coefficient comes first."""
    value = coefficients[0]
    for i in range(1, len(coefficients)):
        value = value * z + coefficients[i]
    return value


# ---- Missing cells ----


@_compile
def _impute_missing(x: Array, precision: Array, d: Array, r: Array, second: Array, normals: Array) -> None:
    """Write the missing cells' conditional means −C P[missing, observed] d[observed] into `d`.

    Here P is the `precision`, and C = P[missing, missing]⁻¹. If `second` is empty, `r` becomes the log of the
    integral over those cells, ½ log|2πC|. Otherwise `second` gains r C, or with `normals` the cells are drawn.
    Consecutive rows with the same missing cells share one factorization of C.
    """
    column_count = len(precision)
    start = 0
    columns = np.empty(column_count, dtype=np.int64)
    products = np.empty((column_count + 1, _BLOCK_ROWS))
    factor = np.empty((column_count, column_count))
    inverse_factor = np.empty((column_count, column_count))
    if not second.size:
        _fill(r, 0.0, len(x))
    while start < len(x):
        count, stop = _partition_columns(x, start, columns)
        run = (np.uint64(start), np.uint64(stop))
        start = stop
        if not count:
            continue
        log_width = _factor_conditional_covariance(precision, columns[:count], factor, inverse_factor)
        for a in range(count):
            for t in range(*run):
                d[columns[a], t] = products[a, t] = 0
            for b in range(count, column_count):
                _add_multiple(products, a, precision[columns[a], columns[b]], d, columns[b], run)
        for a in range(count):  # the last row holds entry a of z − R P d, and d gains Rᵀ times that
            for t in range(*run):
                products[column_count, t] = normals[t, a] if normals.size else 0.0
            for b in range(a + 1):
                _add_multiple(products, column_count, -inverse_factor[a, b], products, b, run)
            for b in range(a + 1):
                _add_multiple(d, columns[b], inverse_factor[a, b], products, column_count, run)
        weight = 0.0
        for t in range(*run):
            weight += r[t]
            r[t] += 0.0 if second.size else log_width
        for a in range(count if second.size and not normals.size else 0):
            for i in range(a + 1):
                for j in range(i + 1 if inverse_factor[a, i] != 0 else 0):
                    second[columns[i], columns[j]] += weight * inverse_factor[a, i] * inverse_factor[a, j]


@_compile
def _partition_columns(x: Array, start: int, columns: NDArray[np.int64]) -> tuple[int, int]:
    """Fill `columns` with the missing columns of row `start`, and then the observed ones.

    Return the number missing, and the index of the next row with a different pattern.
    """
    count = 0
    stop = start + 1
    for j in range(x.shape[1]):
        missing = np.isnan(x[start, j])
        columns[count if missing else x.shape[1] - 1 - j + count] = j
        count += missing
    while count and stop < len(x):
        differences = 0
        for j in range(x.shape[1]):
            differences += np.isnan(x[start, j]) != np.isnan(x[stop, j])
        if differences:
            break
        stop += 1
    return count, stop


@_compile
def _add_multiple(target: Array, i: int, scale: float, source: Array, j: int, run: tuple[np.uint64, np.uint64]) -> None:
    """Add `scale * source[j]` to `target[i]` over the range `run`.

    Unsigned bounds remove the test for negative indices, which would prevent vectorization.
    """
    if scale != 0:
        for t in range(*run):
            target[i, t] += scale * source[j, t]


@_compile
def _factor_conditional_covariance(
    precision: Array, missing: NDArray[np.int64], factor: Array, inverse_factor: Array
) -> float:
    """Fill `inverse_factor` with the lower triangular R for which C = RᵀR, and return ½ log|2πC|."""
    log_width = len(missing) * _LOG_2PI / 2
    for i in range(len(missing)):
        for j in range(i):
            factor[i, j] = (precision[missing[i], missing[j]] - _compute_dot(factor[i], factor[j], j)) / factor[j, j]
        entry = precision[missing[i], missing[i]]
        factor[i, i] = math.sqrt(max(entry - _compute_dot(factor[i], factor[i], i), _MIN_PIVOT * entry))
        inverse_factor[i, i] = 1 / factor[i, i]
        for j in range(i):
            inverse_factor[i, j] = -inverse_factor[i, i] * _compute_dot(factor[i, j:], inverse_factor[j:, j], i - j)
        log_width += math.log(inverse_factor[i, i])
    return log_width


@_compile
def _compute_precisions(inverse_factors: Array) -> Array:
    """Return the precision matrices P = WᵀW, (S, K, D, D)."""
    precisions = np.zeros_like(inverse_factors)
    for s in range(len(inverse_factors)):
        for k in range(inverse_factors.shape[1]):
            for row in range(inverse_factors.shape[2]):
                for i in range(row + 1):
                    source = inverse_factors[s, k, row]
                    target = precisions[s, k, i]
                    for j in range(row + 1 if source[i] != 0 else 0):
                        target[j] += source[i] * source[j]
    return precisions


# ---- Loops that Numba compiles faster, and runs faster, than NumPy's expressions ----


@_compile
def _transpose(rows: Array, columns: Array) -> bool:
    """Copy `rows` (n, D) into `columns` (D, n), and return whether any cell is missing."""
    total = 0.0
    for j in range(rows.shape[1]):
        for t in range(len(rows)):
            columns[j, t] = rows[t, j]
        total += _sum(columns[j], len(rows))
    return math.isnan(total)


@_compile
def _centre(x: Array, mean: Array, d: Array, n: int) -> None:
    for j in range(len(mean)):
        centre = mean[j]
        for t in range(n):
            d[j, t] = x[j, t] - centre


@_compile
def _fill(target: Array, value: float, n: int) -> None:
    for t in range(n):
        target[t] = value


@_compile
def _copy(source: Array, target: Array, n: int) -> None:
    for t in range(n):
        target[t] = source[t]


@_compile_reduction
def _sum(values: Array, n: int) -> float:
    total = 0.0
    for t in range(n):
        total += values[t]
    return total


@_compile
def _compute_dot(first: Array, second: Array, n: int) -> float:
    total = 0.0
    for t in range(n):
        total += first[t] * second[t]
    return total


@_compile
def _copy_lower_to_upper(matrices: Array) -> None:
    for s in range(len(matrices)):
        for k in range(matrices.shape[1]):
            for i in range(matrices.shape[2]):
                for j in range(i):
                    matrices[s, k, j, i] = matrices[s, k, i, j]


# ---- Entry points ----


def _compile_entry_point[Function: Callable[..., Any]](function: Function, *types: Any) -> Function:
    """Compile `function` for these argument `types` only, and cache it if any cache directory is writable."""
    try:
        return cast(Function, numba.njit([types], cache=True, nogil=True, **_OPTIONS)(function))
    except RuntimeError:
        return cast(Function, numba.njit([types], nogil=True, **_OPTIONS)(function))


def _get_numba_type(record: Any, *ndims: int, **others: Any) -> Any:
    """Return Numba's type for the named tuple `record` of float arrays with these `ndims`, followed by `others`."""
    return numba.typeof(record(*(np.empty((0,) * count) for count in ndims), **others))


sweep = _compile_entry_point(
    _run_e_step,
    numba.types.Array(numba.float64, 2, "A", readonly=True),
    _get_numba_type(RowInputs, 1, 1, 2, 3),
    _get_numba_type(Components, 3, 4, 2, 1, is_diagonal=np.empty(0, dtype=bool)),
    _get_numba_type(KernelOutputs, 2, 2, 3, 4, 2, 3),
)
_MATRIX_STACK = numba.typeof(np.empty((0, 0, 0)))
invert = _compile_entry_point(_invert, _MATRIX_STACK, _MATRIX_STACK)
