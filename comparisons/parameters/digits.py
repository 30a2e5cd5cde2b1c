"""Inference of the precision with which numbers were saved, from their values, and the rounding error it implies."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

type Array = NDArray[np.float64]

MIN_FILE_DIGITS = 6  # the fewest significant digits that programs write, as CmdStan does
_FLOAT64_DIGITS = 15  # of numbers that were never rounded
_FLOAT32 = np.finfo(np.float32)


@dataclass(frozen=True)
class DigitInference:
    """The thresholds with which the number of saved digits is inferred from the values."""

    max_values: int = 200  # inspected for each parameter: so many never all have trailing zeros by chance
    max_digits: int = 12  # with more, a value cannot be distinguished from one that was never rounded
    relative_tolerance: float = 1e-14  # the error that dividing by a power of ten adds to a decimal number
    min_full_length_fraction: float = 0.25  # of the values that use the last decimal; with fixed decimals, 0.9 do
    max_error_in_steps: float = 0.501  # the largest rounding error, with a margin for a tie
    max_exact_digits: int = 4  # a number with no more, such as 0.75, is treated as exact
    max_exact_digits_after_zeros: int = 2  # the same for a number such as 0.000025


_INFERENCE = DigitInference()


@dataclass(frozen=True)
class Digits:
    """The rounding of one parameter: to significant digits, to fixed decimals, or to float32.

    At each value, the coarsest of the three applies. The defaults mean no rounding.
    """

    significant_digits: float = np.inf
    fixed_step: float = 0.0  # all values are multiples of it, as with fixed decimals
    is_float32: bool = False
    is_rounded_twice: bool = False  # to float32, then to about as many decimal digits: the values lie on no even grid

    @classmethod
    def from_draws(cls, draws: Array) -> Digits:
        """Infer the rounding from finite `draws` (S,). Constant draws show none."""
        stride = max(len(draws) // _INFERENCE.max_values, 1)
        values = np.unique(np.r_[draws[::stride], draws.min(), draws.max()])
        if len(values) < 2:
            return cls()
        values = values[np.abs(values) > _FLOAT32.tiny]
        if not len(values) or np.abs(values).max() > _FLOAT32.max:
            return cls()

        float32_values = values.astype(np.float32)
        # Small integers are exact in float32, so they are no evidence of it.
        are_small_integers = is_integer_valued(values) and np.abs(values).max() * _FLOAT32.eps < 2
        is_float32 = not are_small_integers and np.array_equal(float32_values, values)
        if is_float32:
            values = _to_shortest_decimals(float32_values)  # decimal numbers may have been stored as float32
        digit_counts = _count_significant_digits(values)
        if digit_counts is None:
            return cls()
        has_float32_digits = digit_counts.max() > _FLOAT32.precision
        if is_float32 and has_float32_digits:
            return cls(is_float32=True)

        decimal = cls(int(digit_counts.max()), _infer_fixed_step(values, digit_counts))
        max_errors = decimal.compute_step(values) * _INFERENCE.max_error_in_steps
        is_near_float32 = np.abs(float32_values - values) <= max_errors
        is_printed_float32 = is_near_float32 | (_to_shortest_decimals(float32_values) == values)
        is_rounded_twice = bool(not are_small_integers and is_printed_float32.all() and has_float32_digits)
        return cls(decimal.significant_digits, decimal.fixed_step, is_rounded_twice, is_rounded_twice)

    @property
    def is_rounded(self) -> bool:
        return self != Digits()

    def round_values(self, values: Array, rng: np.random.Generator) -> Array:
        """Return `values` (S,) with this rounding. Double rounding is simulated by its worst case, signed by `rng`."""
        step = self.compute_step(values)
        if self.is_rounded_twice:
            return np.asarray(values + step * rng.choice([-1, 1], len(values)))
        return np.round(values / step) * step if self.is_rounded else values

    def dither_values(self, values: Array, rng: np.random.Generator) -> Array:
        """Return the rounded `values` (S,) plus uniform noise from `rng`, as wide as their rounding interval."""
        step_count = 2 if self.is_rounded_twice else 1
        return np.asarray(values + step_count * self.compute_step(values) * rng.uniform(-0.5, 0.5, len(values)))

    def compute_step(self, values: Array) -> Array:
        """Return the spacing of representable numbers at each of `values`, or 0 if there is no rounding."""
        magnitudes = np.clip(np.abs(values), _FLOAT32.tiny, _FLOAT32.max / 2)
        binary_step = np.spacing(magnitudes.astype(np.float32)) if self.is_float32 else 0.0
        decimal_step = 10.0 ** (_compute_exponents(magnitudes) - self.significant_digits + 1)
        return np.asarray(np.maximum(np.maximum(decimal_step, binary_step), self.fixed_step))


def _count_significant_digits(values: Array) -> NDArray[np.intp] | None:
    """Return the number of significant digits of each of `values` (S,), or None if any has more than the limit."""
    exponents = _compute_exponents(values) - np.arange(_INFERENCE.max_digits)[:, None]  # (digit, S)
    scaled = values / 10.0**exponents
    is_integer = np.abs(scaled - np.round(scaled)) <= _INFERENCE.relative_tolerance * np.abs(scaled)
    return is_integer.argmax(axis=0) + 1 if is_integer.any(axis=0).all() else None


def _infer_fixed_step(values: Array, digit_counts: NDArray[np.intp]) -> float:
    """Return the greatest common divisor of `values` (S,) if they have a fixed number of decimals, and else 0."""
    last_exponents = _compute_exponents(values) - digit_counts + 1
    unit = 10.0 ** last_exponents.min()
    full_length_fraction = np.mean(last_exponents == last_exponents.min())
    is_within_max_digits = np.abs(values).max() < unit * 10**_INFERENCE.max_digits
    if full_length_fraction >= _INFERENCE.min_full_length_fraction and is_within_max_digits:
        return float(unit * np.gcd.reduce(np.round(values / unit).astype(np.int64)))
    return 0.0


def _compute_exponents(values: Array) -> Array:
    """Return the power of ten of the leading digit of each of `values`."""
    return np.asarray(np.floor(np.log10(np.abs(values))))


def _to_shortest_decimals(values: NDArray[np.float32]) -> Array:
    """Return the shortest decimal numbers that round to the float32 `values`."""
    return values.astype(str).astype(float)


class Precision(NamedTuple):
    """A bound on rounding error: that of a number x is at most `relative` · |x| + `absolute`."""

    relative: float = 0.0
    absolute: float = 0.0

    @classmethod
    def from_values(cls, values: Array) -> Precision:
        """Infer the precision of `values`, of any shape, that were all saved in the same format."""
        digits = Digits.from_draws(np.append(values[np.isfinite(values)], 0))  # with 0, a single value is not constant
        if digits.is_float32 and not digits.is_rounded_twice:
            return cls(float(_FLOAT32.eps))
        digit_count = min(digits.significant_digits, _FLOAT64_DIGITS) if np.any(values) else 0
        is_exact = digit_count <= _INFERENCE.max_exact_digits
        relative = 0.0 if is_exact else 5 * 10.0 ** -max(digit_count, MIN_FILE_DIGITS)
        has_fixed_decimals = (
            digits.fixed_step < 10.0 ** (1 - MIN_FILE_DIGITS) and digit_count > _INFERENCE.max_exact_digits_after_zeros
        )
        return cls(relative, digits.fixed_step / 2 if has_fixed_decimals else 0.0)


def estimate_rounding_error(points: Array) -> Array:
    """Return the rounding error (n,) of a value of average magnitude in each column of `points` (..., n)."""
    precision = Precision.from_values(points)
    magnitudes = np.nan_to_num(np.abs(points.reshape(-1, points.shape[-1])), posinf=0)
    return np.asarray(precision.relative * magnitudes.sum(axis=0) / max(len(magnitudes), 1) + precision.absolute)


def is_integer_valued(values: Array) -> bool:
    """Return whether all `values` are integers, ignoring NaN."""
    return not np.any(np.abs(values - np.round(values)) > 0)
