"""Hints for a claim that fails the density identity. A correction is suggested only if the corrected claim passes."""

from collections.abc import Callable, Iterator, Sequence

import numpy as np

from bayestwin.comparisons.claim import UNNAMED
from bayestwin.comparisons.derivation import printing
from bayestwin.comparisons.derivation.identity import Fault, IdentityResult, LogDensity
from bayestwin.comparisons.derivation.printing import PARAMETER_TOLERANCE, Statement, format_array
from bayestwin.comparisons.derivation.solution import Solution, solve_or_none
from bayestwin.comparisons.exact.densities import ClaimDensity
from bayestwin.comparisons.exact.identity_check import DensityTest
from bayestwin.comparisons.parameters.layout import Array

type _Features = Callable[[Array], Array]
"""A function from states (S, Q) to m features (S, m), on which the log ratio of the two densities is regressed."""
type _Correction = tuple[str, LogDensity]
"""A hint, and the log density of the claim after following it."""

_MAX_SIZE_WITHOUT_GRADIENT = 60  # free entries of a claim whose family is fitted by finite differences
_MAX_SIZE_FOR_CORRECTIONS = 200  # free entries
_MAX_TERMS = 8  # in a missing factor
_MAX_LISTED_ENTRIES = 3  # of one parameter; of more, only the largest error is given
_MAX_LISTED_DIFFERENCES = 4  # over all parameters
_MAX_POWER = 50  # far from 0, a large enough power approximates any small shift
_MEAN_TOLERANCE_FACTOR = 1e3  # two fits of a mean may differ by this many times PARAMETER_TOLERANCE, in sds
_MAX_RESIDUAL = 1e-3  # the fraction of the log ratio's range that a correction may leave, for it to be tested


def list_hints(test: DensityTest, data_names: Sequence[str]) -> list[str]:
    """Explain why a claim fails the density identity.

    Parameters
    ----------
    test : DensityTest
        The failed test.
    data_names : sequence of str
        What the posterior is conditioned on, for printing it.

    Returns
    -------
    list of str
        The right answer, if it has a closed form. Then a correction that makes the claim pass, if one is found.
    """

    def is_correct(log_density: LogDensity) -> bool:
        return not test.identity.test(log_density, test.probes, test.rng).fault

    def evaluate_truncated_claim(states: Array) -> Array:
        return np.where(test.identity.target(states) > -np.inf, test.claim_density(states), -np.inf)

    hints = []
    if test.solution is not None:
        hints.append(_compare_solutions(test.solution, _solve_claim(test), data_names))
    fault = test.identity_result.fault
    if fault is Fault.SUPPORT_TOO_WIDE and is_correct(evaluate_truncated_claim):
        hints.append("The claim is proportional to the posterior on the model's support. It must be zero elsewhere.")
    if fault is Fault.NOT_CONSTANT and len(test.claim_density.claim.layout.labels) <= _MAX_SIZE_FOR_CORRECTIONS:
        for hint, corrected_density in _iter_corrections(test):
            if is_correct(corrected_density):
                return [*hints, hint]
    return hints


def format_answer(solution: Solution, data_names: Sequence[str]) -> str:
    """Return the hint that gives `solution`, conditioned on `data_names`, as the right answer."""
    return f"The right answer is {_format_solution(solution, data_names)}."


def _format_solution(solution: Solution, data_names: Sequence[str]) -> str:
    return "; ".join(printing.format_lines(solution, data_names, is_brief=True))


def _solve_claim(test: DensityTest) -> Solution | None:
    """Return the claim's family and parameters, recognized from its density as the model's were."""
    density = test.claim_density
    search = test.search
    if search.density.transform.size > _MAX_SIZE_WITHOUT_GRADIENT and density.gradient(search.state[None]) is None:
        return None
    states = test.probes[np.isfinite(density(test.probes))]
    return (
        solve_or_none(search.with_density(density, states), test.rng, allow_quadrature=False) if len(states) else None
    )


def _compare_solutions(expected: Solution, claimed: Solution | None, data_names: Sequence[str]) -> str:
    """Return the right answer, with the parameters that differ if `claimed` has the same form as `expected`."""
    answer = format_answer(expected, data_names)
    if claimed is None:
        return answer
    claimed_statements = [printing.build_statement(factor, claimed) for factor in claimed.factors]
    expected_statements = [printing.build_statement(factor, expected) for factor in expected.factors]
    has_same_form = list(map(_get_form, claimed_statements)) == list(map(_get_form, expected_statements))
    has_dependent_parameters = any(statement.dependent_parameters for statement in expected_statements)
    if expected.remaining_blocks or has_dependent_parameters or not has_same_form:
        return f"{answer} The claim is {_format_solution(claimed, data_names)}."

    differences = []
    for claimed_statement, statement in zip(claimed_statements, expected_statements, strict=True):
        for name, value in statement.parameters.items():
            label = f"{statement.name}'s {name}" if len(expected_statements) > 1 else name
            scale = _compute_error_scale(statement, name)
            differences += _list_differences(label, claimed_statement.parameters[name], value, scale)
    if len(differences) > _MAX_LISTED_DIFFERENCES:
        differences[_MAX_LISTED_DIFFERENCES:] = [f"and {len(differences) - _MAX_LISTED_DIFFERENCES} more"]
    return f"{'; '.join(differences)}. {answer}" if differences else answer


def _get_form(statement: Statement) -> tuple[object, ...]:
    """Return all that identifies `statement` but its parameters' values."""
    shapes = {name: value.shape for name, value in statement.parameters.items()}
    return statement.name, statement.family, statement.affixes, shapes


def _compute_error_scale(statement: Statement, name: str) -> Array:
    """Return the scale against which an error in each entry of the parameter `name` is measured."""
    magnitudes = np.abs(statement.parameters[name])
    if name == "mean" and not statement.affixes:
        sd = statement.parameters.get("sd")
        if sd is None:
            sd = np.sqrt(np.diag(statement.parameters["covariance"])).reshape(magnitudes.shape)
        return _MEAN_TOLERANCE_FACTOR * sd
    if magnitudes.ndim >= 2 and magnitudes.shape[-1] == magnitudes.shape[-2] and name != "p":
        sd = np.sqrt(np.diagonal(magnitudes, axis1=-2, axis2=-1))
        return np.asarray(sd[..., None] * sd[..., None, :])
    return np.full(magnitudes.shape, magnitudes.max()) if name in {"mean", "p"} else magnitudes


def _list_differences(name: str, claimed: Array, expected: Array, scale: Array) -> list[str]:
    """Return a clause for each wrong entry of the parameter `name`, or one clause for them all if they are many."""
    errors = np.abs(claimed - expected) / scale
    wrong_indices = [tuple(index) for index in np.argwhere(errors > PARAMETER_TOLERANCE)]

    def format_difference(index: tuple[int, ...]) -> str:
        label = f"{name}[{','.join(map(str, index))}]" if index else name
        digits = _count_distinguishing_digits(claimed[index], expected[index])
        return f"{label}: claimed {format_array(claimed[index], digits)}, is {format_array(expected[index], digits)}"

    if len(wrong_indices) <= _MAX_LISTED_ENTRIES:
        return list(map(format_difference, wrong_indices))
    worst = max(wrong_indices, key=lambda index: errors[index])
    return [
        f"{len(wrong_indices):,} entries of the {name} differ, with the largest error in {format_difference(worst)}"
    ]


def _count_distinguishing_digits(first: Array, second: Array) -> int:
    """Return one more significant digit than it takes to tell two numbers apart, from 6 to 17."""
    for digits in range(5, 16):
        if format_array(first, digits) != format_array(second, digits):
            return digits + 1
    return 17


def _iter_corrections(test: DensityTest) -> Iterator[_Correction]:
    """Yield the corrections that explain the log ratio at the probes, by linear regression on several features."""
    density = test.claim_density
    result = test.identity_result
    yield from _iter_power_corrections(density, result)
    moments = density.claim.moments
    if moments:
        values = density.to_claim_values(result.compared_states)
        differences = density.evaluate_claim(values) - moments.log_density(density.claim.layout.flatten(values))
        if np.ptp(differences) < _MAX_RESIDUAL:
            yield from _iter_normal_corrections(density, result)
            return
    yield from _iter_exponential_corrections(density, result)


def _iter_power_corrections(density: ClaimDensity, result: IdentityResult) -> Iterator[_Correction]:
    """Yield a missing product of half-integer powers, as a Jacobian or a prior contributes, if one fits."""
    labels, features = _build_log_features(density, result.compared_states)
    powers = _fit_log_ratios(features, result) if labels else None
    if powers is None:
        return
    powers = np.round(2 * powers) / 2
    if 0 < np.count_nonzero(powers) <= _MAX_TERMS and np.abs(powers).max() <= _MAX_POWER:
        factor = " · ".join(f"{label}^{power:g}" for label, power in zip(labels, powers, strict=True) if power)
        yield f"The claim lacks a factor {factor}.", _add_terms(density, features, powers)


def _iter_normal_corrections(density: ClaimDensity, result: IdentityResult) -> Iterator[_Correction]:
    """For a normal claim, yield a factor on its covariance and a shift of its mean, each if it fits."""
    moments = density.claim.moments
    assert moments is not None

    def evaluate_claim(states: Array) -> Array:
        return density.evaluate_claim(density.to_claim_values(states))[:, None]

    def whiten_entries(states: Array) -> Array:
        return moments(_compute_free_entries(density, states))

    power = _fit_log_ratios(evaluate_claim, result)
    if power is not None and power[0] > -1:
        hint = f"The claimed covariance is {1 + power[0]:.6g} times the posterior's."
        yield hint, _add_terms(density, evaluate_claim, power)
    shift = _fit_log_ratios(whiten_entries, result)
    if shift is not None:
        label = density.display_labels[np.abs(moments.cholesky_factor @ shift / moments.sd).argmax()]
        hint = f"Only the mean is wrong, by {np.linalg.norm(shift):.2g} posterior sd; the largest error is in {label}."
        yield hint, _add_terms(density, whiten_entries, shift)


def _iter_exponential_corrections(density: ClaimDensity, result: IdentityResult) -> Iterator[_Correction]:
    """Yield a missing factor exp(c · x), as a wrong rate gives, if one fits."""

    def compute_entries(states: Array) -> Array:
        return _compute_free_entries(density, states)

    rates = _fit_log_ratios(compute_entries, result)
    if rates is None:
        return
    effects = np.abs(rates) * np.ptp(compute_entries(result.compared_states), axis=0)
    rates = np.where(effects > _MAX_RESIDUAL * effects.max(), rates, 0)
    if np.count_nonzero(rates) <= _MAX_TERMS:
        terms = " ".join(f"{rates[index]:+.6g}·{density.display_labels[index]}" for index in np.flatnonzero(rates))
        yield f"The claim lacks a factor exp({terms}).", _add_terms(density, compute_entries, rates)


def _fit_log_ratios(features: _Features, result: IdentityResult) -> Array | None:
    """Return the least-squares coefficients (m,) of the log ratios in `result` on `features`, if they fit."""
    design = features(result.compared_states)
    if not np.isfinite(design).all() or len(np.unique(design, axis=0)) < 2 * (design.shape[1] + 1):
        return None  # with few distinct points, any features fit
    design = design - design.mean(axis=0)
    response = result.log_ratios - result.log_ratios.mean()
    scale = np.abs(design).max(axis=0) + np.finfo(float).tiny
    coefficients = np.linalg.lstsq(design / scale, response)[0] / scale
    is_explained = np.ptp(response - design @ coefficients) < _MAX_RESIDUAL * np.ptp(result.log_ratios)
    return np.asarray(coefficients) if is_explained else None


def _add_terms(density: ClaimDensity, features: _Features, coefficients: Array) -> LogDensity:
    """Return the log `density` plus `features` times `coefficients`, on the same support."""

    def log_density(states: Array) -> Array:
        claimed = density(states)
        return np.where(claimed > -np.inf, claimed + features(states) @ coefficients, -np.inf)

    return log_density


def _compute_free_entries(density: ClaimDensity, states: Array) -> Array:
    """Return the claim's free entries (S, d) at `states` (S, Q)."""
    return density.claim.layout.flatten(density.to_claim_values(states))


def _build_log_features(density: ClaimDensity, states: Array) -> tuple[list[str], _Features]:
    """Return the labels and the function of those of log x, log(1 − x) and log det X that are finite at `states`."""
    layout = density.claim.layout
    matrix_names = [
        variable.name for variable in layout.variables if variable.kind == "symmetric" and len(variable.shape) == 2
    ]
    labels = [
        *density.display_labels,
        *(f"(1 − {label})" for label in density.display_labels),
        *(f"det({', '.join(density.names) if name == UNNAMED else name})" for name in matrix_names),
    ]

    def compute_logs(states: Array) -> Array:
        values = density.to_claim_values(states)
        x = layout.flatten(values)
        log_dets = [np.linalg.slogdet(values[name])[1] for name in matrix_names]
        return np.column_stack([np.log(x), np.log1p(-x), *log_dets])

    mask = np.isfinite(compute_logs(states)).all(axis=0)
    size = len(layout.labels)
    mask[size : 2 * size] &= mask[:size]  # log(1 − x) is used only for 0 < x < 1
    return [labels[index] for index in np.flatnonzero(mask)], lambda states: compute_logs(states)[:, mask]
