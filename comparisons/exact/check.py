"""The exact check of a claim against a model: its density, and then its evidence, sampler and moments."""

import contextlib
import functools
import logging
from collections.abc import Iterator, Mapping
from dataclasses import replace
from itertools import islice
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike
from pymc import Model
from pytensor.graph.traversal import ancestors

from bayestwin.comparisons import distributions
from bayestwin.comparisons.claim import Claim
from bayestwin.comparisons.derivation.derive import get_data_names, ignore_float_errors
from bayestwin.comparisons.derivation.evidence import compute_prior_mass
from bayestwin.comparisons.derivation.identity import BULK_SIZE
from bayestwin.comparisons.derivation.solution import Solution, solve_or_none
from bayestwin.comparisons.distributions import SciPyDistribution, is_univariate
from bayestwin.comparisons.draws.draws import Draws
from bayestwin.comparisons.exact import densities, hints, importance, sampler
from bayestwin.comparisons.exact.densities import ClaimDensity, NotApplicableError
from bayestwin.comparisons.exact.identity_check import DensityTest, check_evidence
from bayestwin.comparisons.monte_carlo import judgement
from bayestwin.comparisons.monte_carlo.check import (
    MARGINALS_ONLY,
    check_sampler_against_moments,
    format_dependence_hint,
)
from bayestwin.comparisons.monte_carlo.nuts_check import list_claimed_variables
from bayestwin.comparisons.parameters.layout import Array
from bayestwin.comparisons.reasons import CheckReason
from bayestwin.comparisons.result import CheckResult, CheckType, Resolution, Result, Verdict
from bayestwin.models.evaluation.graphs import is_random
from bayestwin.models.evaluation.log_density import JointLogDensity
from bayestwin.models.evaluation.mode_search import ModeSearchResult, TooManyParametersError, find_model_modes
from bayestwin.models.evaluation.simulator import Replicate
from bayestwin.models.evaluation.transforms import Simplex, StateTransform, get_columns
from bayestwin.models.numerics.arrays import Tensor

_START_COUNT = 8  # of the claim's draws, as starts for the mode search
_RECHECKED_DRAW_COUNT = 200  # of a sampler's draws: a region with 5% of them is almost sure to include one
_MAX_MARGINAL_COST = 3e5  # marginals times the square of the model's size: a few seconds


class ExactCheck:
    """The test of a claim's density against a model's.

    Parameters
    ----------
    claim : Claim
    model : pymc.Model
    replicates : mapping of Replicate
        New data, for each observed variable that the claim names.
    rng : numpy.random.Generator
    start : mapping of arrays, optional
        Values of free variables that the mode search may begin from.

    Attributes
    ----------
    obstacle : CheckResult or None
        After `run`, why the density identity does not apply, if it does not.
    marginals_fit : bool or None
        After a product of marginals has failed, whether each passes alone. None if that could not be tested.
    """

    def __init__(
        self,
        claim: Claim,
        model: Model,
        replicates: Mapping[str, Replicate],
        rng: np.random.Generator,
        start: Mapping[str, ArrayLike] | None = None,
    ) -> None:
        self.claim = claim
        self.obstacle: CheckResult | None = None
        self.marginals_fit: bool | None = None
        self._model = model
        self._replicates = replicates
        self._rng = rng
        self._start = start or {}
        self._tests: list[DensityTest] = []  # on which the result is based

    @ignore_float_errors
    def run(self, alpha: float) -> Result:
        """Return the checks of the claim's density, evidence, sampler and moments, at the false-alarm rate `alpha`."""
        logging.getLogger(__name__).info("comparing the two densities")
        try:
            if not self.claim.has_density:
                list_claimed_variables(self.claim, self._model)  # raises for a name that the model lacks
                raise NotApplicableError(CheckReason.NO_DENSITY)
            return self._compare_marginals(alpha) if self.claim.marginal_factors else self._compare_jointly(alpha)
        except NotApplicableError as error:
            self.obstacle = error.check
            return Result([error.check.wrap(CheckReason.NO_EXACT_CHECK)], alpha=alpha)

    @ignore_float_errors
    def suggest_closed_form(self) -> list[str]:
        """Return a hint that gives the posterior's closed form, if there is one."""
        with contextlib.suppress(NotApplicableError):
            if self._solution:
                return [hints.format_answer(self._solution, get_data_names(self._model))]
        return []

    @ignore_float_errors
    def is_match_at(self, draws: object) -> bool:
        """Return whether the densities also match at a sampler's `draws`: a random subset, and the extremes."""
        layout = self.claim.layout
        values = Draws.from_container(draws).select(layout)
        points = layout.flatten(values).reshape(-1, len(layout.labels))
        rows = np.r_[self._rng.choice(len(points), _RECHECKED_DRAW_COUNT), points.argmin(axis=0), points.argmax(axis=0)]
        values = {name: value.reshape(-1, *value.shape[2:])[rows] for name, value in values.items()}
        for marginal in distributions.iter_marginals(self.claim.marginal_factors or {}):
            values |= marginal.select_values(values)
        return all(
            test.is_match_at({name: values[name] for name in test.claim_density.claim.layout.names})
            for test in self._tests
        )

    @ignore_float_errors
    def find_start(self) -> dict[str, Array] | None:
        """Return values for NUTS to start from, or None if PyMC's initial point is inside the support."""
        joint = self._joint
        initial_states = joint.initial_state[None]
        if np.isfinite(joint(initial_states)[0]) and not StateTransform(joint.blocks).is_on_boundary(initial_states)[0]:
            return None
        with contextlib.suppress(NotApplicableError):
            states = self._search.sample_bulk(1, self._rng)
            values = joint.compute_variables([variable.name for variable in self._model.free_RVs], states)
            return {name: value[0] for name, value in values.items()}
        return None

    def _compare_jointly(self, alpha: float) -> Result:
        """Test the joint density. If a product of independent factors fails, test whether their marginals pass."""
        failure = self._check_subspace()
        if failure:
            return Result([failure], alpha=alpha)
        test = self._create_test(self._claim_density)
        self._tests = [test]
        result = self._run_checks(test, alpha)
        is_product = len(list(islice(distributions.iter_marginals(self.claim.factors), 2))) > 1
        if test.check.verdict == Verdict.DISAGREE and is_product:
            with contextlib.suppress(NotApplicableError):
                self.marginals_fit = all(
                    marginal_test.check.verdict == Verdict.AGREE
                    for key, distribution in self.claim.factors.items()
                    for _, marginal_test in self._iter_marginal_tests(key, distribution)
                )
        return replace(result, hints=[*result.hints, format_dependence_hint()]) if self.marginals_fit else result

    def _check_subspace(self) -> CheckResult | None:
        """Return a failed check if the claim is singular and the model leaves its subspace, and otherwise None.

        A singular claim has a density over its free entries only, so the model's other entries must follow from those.
        """
        if self.claim.is_density_only or self.claim.layout.subspace is None:
            return None
        layout = self.claim.layout
        if not self.claim.layout.subspace.is_exact:
            raise NotApplicableError(CheckReason.NEARLY_SINGULAR_CLAIM)
        density = self._claim_density
        bulk_values = density.to_claim_values(self._search.sample_bulk(BULK_SIZE, self._rng))
        if judgement.find_subspace_violation(layout, bulk_values, is_stated=True):
            return CheckResult(CheckType.DENSITY, Verdict.DISAGREE, CheckReason.MODEL_OUTSIDE_SUBSPACE)
        simplex_columns = get_columns([block for block in density.claimed_blocks if isinstance(block, Simplex)])
        if np.setdiff1d(density.columns[~layout.free_mask], [-1, *simplex_columns]).size:
            raise NotApplicableError(CheckReason.NEARLY_SINGULAR_MODEL)
        return None

    def _run_checks(self, test: DensityTest, alpha: float) -> Result:
        """Return the result of `test`: with hints if it fails, and with the claim's other checks if it passes."""
        density = test.claim_density
        if test.check.verdict == Verdict.INCONCLUSIVE:
            return Result([test.check], alpha=alpha)
        if test.check.verdict == Verdict.DISAGREE:
            if density.unclaimed_blocks:
                densities.validate_marginal(test.search, density, test.identity_result.worst_state, self._rng)
            suggestions = hints.list_hints(test, get_data_names(self._model))
            return Result([test.check], alpha=alpha, hints=suggestions, distance=importance.estimate_distance(test))

        checks = [test.check]
        suggestions = []
        log_evidence = density.claim.log_evidence
        if log_evidence is not None:
            identity_result = replace(test.identity_result, tolerance=test.estimate_evidence_tolerance())
            prior_mass = compute_prior_mass(self._model)
            evidence_check = check_evidence(identity_result, log_evidence, prior_mass)
            negated_check = check_evidence(identity_result, -log_evidence, prior_mass)
            checks.append(evidence_check)
            if evidence_check.verdict == Verdict.DISAGREE and negated_check.verdict == Verdict.AGREE:
                suggestions.append("The log evidence has the wrong sign.")
        return Result(checks + check_consistency(test, alpha).checks, alpha=alpha, hints=suggestions)

    def _compare_marginals(self, alpha: float) -> Result:
        """Test each claimed marginal. If one has no closed form, the claim can still pass as a joint density."""
        marginals = self.claim.marginal_factors or {}
        results: dict[str, Result] = {}
        errors = []
        for key, distribution in marginals.items():
            check = self._restrict_to(key, distribution) if len(marginals) > 1 else self
            try:
                tests = dict(check._iter_marginal_tests(key, distribution))
                self._tests += tests.values()
                test_alpha = alpha / len(marginals) / len(tests)
                results |= {label: check._run_checks(test, test_alpha) for label, test in tests.items()}
            except NotApplicableError as error:
                errors.append(error)
        if errors and all(result.verdict != Verdict.DISAGREE for result in results.values()):
            with contextlib.suppress(NotApplicableError):  # if their product is the posterior, they are its marginals
                test = self._create_test(self._claim_density)
                self._tests = [test]
                product_result = self._run_checks(test, alpha)
                if product_result.verdict == Verdict.AGREE:
                    return product_result
            raise errors[0]
        return replace(_merge_marginal_results(results, alpha), not_checked=[MARGINALS_ONLY])

    def _restrict_to(self, key: distributions.Key, distribution: SciPyDistribution) -> ExactCheck:
        """Return the check of one marginal, which may need fewer of the replicates and the discrete variables."""
        if not (self._replicates or self._model.discrete_value_vars):
            return self
        names = distributions.get_key_names(key)
        replicates = {name: replicate for name, replicate in self._replicates.items() if name in names}
        return ExactCheck(Claim.marginals({key: distribution}), self._model, replicates, self._rng, self._start)

    def _iter_marginal_tests(
        self, key: distributions.Key, distribution: SciPyDistribution
    ) -> Iterator[tuple[str, DensityTest]]:
        """Yield the labelled tests of one variable's marginal: one for all its entries if possible, or one for each."""
        joint = self._joint
        claim = Claim.of({key: distribution})
        names = self._resolve_names(claim)
        size = len(claim.layout.labels)
        if size == 1 or not is_univariate(distribution) or isinstance(key, tuple):
            density = ClaimDensity.from_claim(joint, claim, names)
            yield ", ".join(distributions.get_key_names(key)), self._create_test(density)
            return
        if self._solution is not None:
            products = densities.build_marginal_product(joint, claim, self._solution, self._search, self._rng)
            if products:
                yield key, DensityTest(*products, self._rng)
                return
        if size * len(joint.initial_state) ** 2 > _MAX_MARGINAL_COST:
            raise NotApplicableError(CheckReason.TOO_MANY_MARGINALS, name=key)
        with contextlib.suppress(NotApplicableError):
            ClaimDensity.from_claim(joint, claim, names)  # raises for a claim of the wrong shape
        for index, (label, _, _, entry_distribution) in enumerate(distributions.iter_marginals({key: distribution})):
            density = ClaimDensity.from_claim(joint, Claim.of({label: entry_distribution}), names, np.array([index]))
            yield str(label), self._create_test(density)

    def _create_test(self, density: ClaimDensity) -> DensityTest:
        return DensityTest(density, densities.marginalize_model(self._search, density, self._rng), self._rng)

    def _resolve_names(self, claim: Claim) -> list[str]:
        """Return the names of the model's variables that `claim` refers to."""
        names = list_claimed_variables(claim, self._model, [block.name for block in self._joint.blocks])
        for name in names:
            if name in self._model and is_random(self._model[name], self._model):
                raise NotApplicableError(CheckReason.RANDOM_DETERMINISTIC, name=name)
        return names

    @functools.cached_property
    def _joint(self) -> JointLogDensity:
        return JointLogDensity(self._model, self._replicates, _find_barren_variables(self._model, self.claim))

    @functools.cached_property
    def _claim_density(self) -> ClaimDensity:
        claim = self.claim
        names = self._resolve_names(claim)
        if claim.is_density_only:
            states = self._search.sample_bulk(_START_COUNT, self._rng)
            claim = claim.with_layout(self._joint.compute_variables(names, states))
        return ClaimDensity.from_claim(self._joint, claim, names)

    @functools.cached_property
    def _search(self) -> ModeSearchResult:
        """The model's mode search, started from the initial point and from the claim's draws."""
        starts = self._joint.initial_state[None].copy()
        for block in self._joint.blocks:
            if np.size(self._start.get(block.name, ())) == len(block.columns):
                starts[0, block.columns] = np.ravel(self._start[block.name])
        if self.claim.has_density and self.claim.can_draw:
            with contextlib.suppress(NotApplicableError):
                claim_states, _ = self._claim_density.to_states(self.claim.draw(_START_COUNT, self._rng), starts[0])
                starts = np.vstack([starts, claim_states])
        try:
            return find_model_modes(self._joint, starts, self._rng)
        except TooManyParametersError as error:
            raise NotApplicableError(CheckReason.MODEL_TOO_LARGE, error=str(error)) from None

    @functools.cached_property
    def _solution(self) -> Solution | None:
        return solve_or_none(self._search, self._rng)


def _find_barren_variables(model: Model, claim: Claim) -> list[Tensor]:
    """Return the discrete variables that neither the data nor `claim` depend on, such as a predicted count.

    Their probabilities sum to 1, so dropping them from `model` marginalizes them.
    """
    if claim.names is None:
        return []
    names = {*claim.names, *(name.partition("[")[0] for name in claim.names)}
    claimed = [model[name] for name in names if name in model]
    continuous = [variable for variable in model.free_RVs if variable.dtype.startswith("float")]
    outputs = [*claimed, *continuous, *model.observed_RVs, *model.potentials]
    required_nodes = {variable.owner for variable in ancestors(outputs)}
    return [variable for variable in model.free_RVs if variable.owner not in required_nodes]


def _merge_marginal_results(results: Mapping[str, Result], alpha: float) -> Result:
    """Return one result for the marginals' `results`, by label: that they match, or the first of the worst failures."""
    verdict = Verdict.find_worst(result.verdict for result in results.values())
    if verdict == Verdict.AGREE:
        return Result([CheckResult(CheckType.DENSITY, verdict, CheckReason.MARGINALS_MATCH)], alpha=alpha)
    labels = [label for label, result in results.items() if result.verdict == verdict]
    reason = CheckReason.IN_SEVERAL_MARGINALS if len(labels) > 1 else CheckReason.IN_MARGINAL
    checks = [check.wrap(reason, label=labels[0], other_count=len(labels) - 1) for check in results[labels[0]].checks]
    return Result(checks, alpha=alpha, hints=[hint for label in labels for hint in results[label].hints])


class Consistency(NamedTuple):
    """The checks of a claim against its own density, and the resolution of the check of its sampler."""

    checks: list[CheckResult]
    resolution: Resolution | None = None


def check_consistency(test: DensityTest, alpha: float, draw_fraction: float = 1.0) -> Consistency:
    """Test a claim's sampler and its stated moments against its density.

    Parameters
    ----------
    test : DensityTest
        Of a claim whose density matches the model's.
    alpha : float
        The false-alarm rate of all these checks together.
    draw_fraction : float
        The fraction of the usual number of draws to use.

    Returns
    -------
    Consistency
        With no checks for a library's distribution, whose sampler is trusted.
    """
    density = test.claim_density
    claim = density.claim
    if claim.is_from_library:
        return Consistency([])
    if not claim.has_sampler:
        return Consistency([importance.check_moments(test, alpha)] if claim.moments else [])
    draws = claim.draw(int(draw_fraction * sampler.choose_draw_count(len(claim.layout.labels))), test.rng)
    check, resolution = sampler.check_sampler(density, claim.layout.flatten(draws), alpha / 2, test.rng)
    checks = [check, check_sampler_against_moments(claim, draws, alpha / 2)] if claim.moments else [check]
    return Consistency(checks, resolution)
