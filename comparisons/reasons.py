"""The reason codes of all checks, each with the sentence that reports it.

A check stores a code and its figures. `CheckReason.format` makes the sentence, only when a result is displayed.
"""

import string
from collections.abc import Callable, Mapping, Sequence
from enum import Enum, unique
from typing import Any

_MAX_LISTED_LABELS = 3


@unique
class CheckReason(Enum):
    """Why a check has its verdict. The value is a `str.format` template, whose fields are the check's figures.

    A figure named `cause` is another `CheckResult`.
    """

    # The density identity
    DENSITIES_MATCH = (
        "claimed and model log densities differ by a constant, to {variation:.1g}, at {point_count} points"
    )
    DENSITIES_DIFFER = (
        "claimed minus model log density should be constant, but varies by {variation:.2g} over {point_count} points"
    )
    SUPPORT_TOO_WIDE = "the claimed density is positive where the model's is zero{location:at}"
    SUPPORT_TOO_NARROW = "the claimed density is zero or undefined where the model's is not{location:at}"
    TOO_FEW_POINTS = "the model's density is positive at too few points"
    DENSITY_ROUNDING = "the log densities have rounding errors of up to {tolerance:.1g}"
    UNREACHABLE_VALUES = "{count} of {draw_count} of the claim's draws are values that the model cannot give"
    MODEL_OUTSIDE_SUBSPACE = "the model leaves the subspace of the claim's covariance"
    MARGINALS_MATCH = "each claimed marginal differs from the model's by a constant in its log density"
    IN_MARGINAL = "in the marginal of {label}, {cause.detail}"
    IN_SEVERAL_MARGINALS = "in the marginal of {label} and {other_count} more, {cause.detail}"

    # Why the identity does not apply
    NO_EXACT_CHECK = "there is no exact check, as {cause.detail}"
    NO_DENSITY = "the claim has no density"
    RANDOM_DETERMINISTIC = "the Deterministic '{name}' is random"
    NOT_ONE_TO_ONE = "the claimed variables are not a one-to-one function of the model's"
    TRANSFORMED_ANGLE = "a density on a circle cannot be compared through a change of variables"
    NO_DERIVATIVE = "PyTensor has no derivative of the claimed variables"
    NO_CLOSED_MARGINAL = "the claim omits {name}, which does not integrate out in closed form"
    PIECEWISE_MARGINAL = "the claim omits {name}, whose closed-form integral is not the same at all values"
    TOO_MANY_MARGINALS = "{name} has too many marginals to integrate one by one"
    MODEL_TOO_LARGE = "{error}"
    SCIPY_OVERFLOW = "SciPy's density is not finite at its own draws, with these parameters"
    ILL_CONDITIONED_CLAIM = "the claim's covariance is so ill-conditioned that rounding determines its density"
    NEARLY_SINGULAR_CLAIM = "the claim's covariance is singular only to within its rounding"
    NEARLY_SINGULAR_MODEL = "the claim's covariance is singular, and the model's only nearly so"

    # The evidence
    EVIDENCE_COMPARED = "the claimed log evidence is {claimed:.10g}; the model implies {expected:.10g}"
    NORMALIZER_COMPARED = (
        "the claimed log evidence is {claimed:.10g}; the model has only a log normaliser, {expected:.10g}, as {prior}"
    )
    EVIDENCE_UNCHECKED = "it is unchecked, as {cause.detail}"

    # A claim's sampler and moments against its own distribution
    SAMPLER_MATCHES_DENSITY = "{draw_count:,} of the claim's own draws match its density"
    SAMPLER_CONTRADICTS_DENSITY = "{draw_count:,} of the claim's own draws contradict its density in {quantity}"
    SAMPLER_MATCHES_CDF = "{draw_count:,} of the claim's own draws match its distribution"
    SAMPLER_CONTRADICTS_CDF = (
        "{draw_count:,} of the claim's own draws contradict its distribution in the {kind} of {label}"
    )
    SAMPLER_MATCHES_MOMENTS = "{draw_count:,} of the claim's own draws match its stated mean and covariance"
    SAMPLER_CONTRADICTS_MOMENTS = (
        "{draw_count:,} of the claim's own draws contradict its stated mean and covariance in the {kind} of {label}"
    )
    SAMPLER_CONSTANT = "the claim's own draws of {label} are all the same"
    SAMPLER_ON_BOUND = "nearly all of the claim's own draws round to a bound"
    SAMPLER_AT_ZERO_DENSITY = "some of the claim's own draws lie where its density is zero"
    SAMPLER_OUTSIDE_SUPPORT = "the claim's own draws lie outside its support"
    SAMPLER_OUTSIDE_SUBSPACE = "the claim's own draws leave the subspace of its stated covariance"
    CDF_SATURATED = "the claim's CDF is exactly 0 or 1 at some of its own draws"
    DENSITY_MATCHES_MOMENTS = "weighted draws from the density match the stated mean and covariance"
    DENSITY_CONTRADICTS_MOMENTS = "the claim's density contradicts its stated {kind} of {label}"
    MOMENTS_NEED_DRAWS = "the stated moments cannot be checked without draws"

    # Draws that cannot be tested
    TOO_FEW_DRAWS = "{chain_count} × {draw_count} draws are too few to test"
    MORE_CHAINS_THAN_DRAWS = (
        "{chain_count} × {draw_count} draws are too few to test; the axes are read as (chain, draw, ...)"
    )
    NON_FINITE_DRAWS = "the draws of {label} are not all finite: some are missing, NaN or infinite"
    NON_FINITE_IMPLIED_DRAWS = "the draws of {labels:list} are not all finite"
    CONSTANT_DRAWS = (
        "the draws of {label} are constant in every chain: the sampler never moved, or too few digits were saved"
    )
    STUCK_CHAIN = "the draws of {label} are constant in a chain"
    CORRELATED_CHAINS = (
        "the chains are copies: chains {first} and {second} of {chain_count} are correlated; "
        "give each chain its own seed"
    )
    REPEATED_DRAWS = (
        "the chains are copies: {fraction:.0%} of the draws repeat an earlier sequence; give each chain its own seed"
    )
    NOT_MIXED = "the chains have not mixed: R-hat of {label} is {rhat:.2f}"
    LOW_ESS = "the ESS of {label} is only {ess:.0f}, and the test needs {min_ess}; run longer chains"
    DIVERGENCES = "{count} of {draw_count} draws diverged, so the sampler may have missed part of the posterior"
    TOO_FEW_DIGITS = (
        "too few digits: {label} is saved in steps of {step:.2g}, which the test would mistake for an error; "
        "save more (sig_figs in CmdStan, 64 bits in JAX)"
    )

    # The test on draws
    DRAWS_MATCH = "every mean and covariance is within its Monte Carlo band"
    MEAN_DIFFERS = (
        "the draws' mean is {size:.2g} sd from the claim's {loadings:direction} ({z_score:.1f} standard errors)"
    )
    SD_DIFFERS = "the draws' sd is {size:.3g} times the claim's {loadings:direction} ({z_score:.1f} standard errors)"
    SHAPE_DIFFERS = "{label} is not as claimed ({z_score:.1f} standard errors)"
    STATISTIC_DIFFERS = "{label} is off by {z_score:.1f} standard errors"
    RESOLUTION_NOT_REACHED = (
        "no error is detected, but these draws resolve {resolution}; {target} needs about {draws_needed:,} draws"
    )
    HIGH_RHAT = "no error is detected, but R-hat is {rhat:.3f}, above {max_rhat}: run longer chains"
    CONSTRAINT_VIOLATED = "{name} is {constraint} in the claim but not in the draws"
    DRAWS_OUTSIDE_SUPPORT = "some draws lie outside the claim's support"
    DRAWS_OUTSIDE_SUBSPACE = "{label} should {constraint}, but the draws leave that subspace by up to {distance:.2g}"
    DRAWS_RARELY_OUTSIDE_SUBSPACE = (
        "{label} should {constraint}, but a few draws leave that subspace, which a rare event could explain"
    )
    OUTLYING_DRAWS = "{count:,} draws are outliers under the claim"
    DRAWS_NEAR_BOUND = (
        "{count:,} draws are too near a bound of the claim's support for their precision; compare them on a log scale"
    )
    ONE_SIDED_OUTLIERS = "a few outliers make one sample's sd of {label} over three times the other's"
    DENSITIES_MATCH_AT_DRAWS = (
        "{cause.detail}; but the densities match at these draws too, "
        "so the chains have missed a mode or a tail, or this is a false alarm"
    )
    EXPECTATIONS_COMPARED = (
        "of {count} tested, the worst average is {error:.2g} from its exact value; "
        "the Monte Carlo band is up to {band:.2g}"
    )

    # Gibbs steps
    CONDITIONAL_MATCHES = (
        "it matches the model at {point_count:,} points, given {state_count} states of the other variables"
    )
    AT_STATE = "given {state}, {cause.detail}"
    INVALID_PARAMETERS = "its parameters are not valid"
    UNNORMALIZED_PROBABILITIES = "its probabilities do not sum to 1"
    TOO_FEW_STATES = "there is no exact check at {failure_count} of {state_count} states: {error}"

    # A fit against its twin
    REPORTED_NUMBER_DIFFERS = "{source}, {quantity}{index:index} is {reported:.9g}; it should be {expected:.9g}"
    REPORTED_LABEL_DIFFERS = "{source}, {quantity}{index:index} is '{reported}'; it should be '{expected}'"
    REPORTED_SHAPE_DIFFERS = "{source}, {quantity} has shape {reported}; the twin's has {expected}"
    FIT_ROWS_MATCH = "from the file's cells, the twin takes the same {row_count:,} rows and the same columns"
    FIT_OPTIONS_MATCH = "the model is the one that they state"
    FIT_TERMS_MATCH = "they are the requested ones, and the twin computed them itself on all {row_count:,} rows"
    FIT_COEFFICIENTS_MATCH = (
        "the means, sds, covariances and intervals in your units are the twin's, to {tolerance:.1g} sd"
    )
    FIT_LEAST_SQUARES_MATCH = "the MLE, its standard errors and the residual sd are those of the twin's rows"
    FIT_EVIDENCE_MATCHES = "the log evidence is the integral of the twin's density, to {tolerance:.1g}"
    FIT_QUALITY_MATCHES = "R² and the leave-one-out error are the twin's, on all {row_count:,} rows"
    FIT_PREDICTIONS_MATCH = "at {point_count:,} points, they and their intervals are the twin's"
    FIT_LEAVE_ONE_OUT_MATCHES = "for {row_count:,} rows, it follows from the twin's density with that row divided out"
    FIT_SMOOTHING_MATCHES = (
        "the smoothing parameters are a third of those that maximise the twin's restricted likelihood"
    )
    FIT_RANGES_MATCH = "each input's minimum and maximum are the twin's"
    FIT_LIKELIHOOD_MATCHES = (
        "the log-likelihood, BIC and ICL are the twin's at the published weights, means and covariances, "
        "on all {row_count:,} rows"
    )
    FIT_ASSIGNMENTS_MATCH = "the clusters and probabilities of {row_count:,} rows are the twin's"
    FIT_CHOICE_MATCHES = "the one with the lowest {criterion} was chosen"
    FIT_CANDIDATES_MATCH = (
        "the numbers of all {model_count} models that were fitted are the twin's, "
        "and the one with the lowest {criterion} was chosen"
    )
    FIT_INTERVALS_MATCH = "they follow from the Hessian of the twin's log-likelihood"
    FIT_INTERVALS_MATCH_GIVEN_LABELS = "they are the twin's, with each row's cluster taken as known"
    FIT_FILES_MATCH = "assignments.csv and fit.json give the twin's clusters for {row_count:,} rows"
    FIT_OUTLIERS_MATCH = "they are the rows that the twin assigns to the noise component"
    FIT_CONFUSION_MATCHES = "their table and Rand index are those of the twin's clusters"
    ILL_CONDITIONED_FIT = (
        "rounding alone can move this posterior by more than one sd; centre and scale the inputs, or use fewer terms"
    )
    TOO_LARGE_TO_SAMPLE = "NUTS was not run: the model has {parameter_count} parameters, and the limit is {limit}"
    AT_MAXIMUM = "the fit is within {tolerance} sd of a maximum of the twin's {objective}"
    NOT_AT_MAXIMUM = (
        "the twin's log {objective} rises by {gain:.3g} from the fit, so the fit is not a maximum: "
        "that is at least {distance:.2g} posterior sd away"
    )
    UNDEFINED_OBJECTIVE = "the twin's {objective} is undefined near the fit"
    REGULARIZED_FIT = "{cause.detail}, which reg_covar may explain"
    NO_BETTER_MODE = "a second search from dispersed starts found no better fit"
    BETTER_MODE = "another start leads to a fit whose {objective} is higher by {gain:.3g}; try another seed"
    DISTANCE_TO_MODE = (
        "under the twin's prior, EM stops {distance:.1g} posterior sd from where the twin's gradient is zero"
    )
    DISTANCES_TO_MEANS = "{distances:within} posterior sds of NUTS's means"
    PARTITIONS_COMPARED = (
        "Rand index {rand_index:.3f} against NUTS's, and {confident_rand_index:.3f} "
        "on the {confident_count} rows that NUTS assigns with high probability"
    )
    LABELS_COMPARED = "Rand index {rand_index:.3f}, where at least {min_rand_index} is expected"
    CONJUGATE_UPDATE_MATCHES = (
        "given labels for the rows, all {count} weights, means and covariances follow the closed-form posterior"
    )
    SAMPLERS_MATCH = "their draws give the same mixture densities at {row_count} rows, with none left out"
    MULTIMODAL = "with several modes, correct samplers may weight them differently ({cause.detail})"

    # The workflow, calibration and the studies
    NO_CLOSED_FORM = "a short search found none, so the draws were not compared with one"
    PREDICTIVE_RATIO = "the draws give {ratio:.3f} times its exact value"
    LOO_COMPARED = (
        "where it is reliable ({row_count:,} of the rows), it differs from the exact value by "
        "at most {max_error:.2g}, and by {mean_error:.2g} on average"
    )
    LOO_MATCHES_FOR_MODELS = "for {model_count} models, it matches the exact value where reliable"
    FOR_MODEL = "for {name}, {cause.detail}"
    RANKS_UNIFORM = (
        "the ranks of {replication_count:,} replications are uniform for {names:list}; "
        "a bias of about {resolution:.2g} sd in a mean would have been detected"
    )
    RANKS_NOT_UNIFORM = "the ranks of {replication_count:,} replications are not uniform for {names:list}"
    TOO_FEW_REPLICATIONS = "the ranks of {replication_count:,} replications are too few; run at least {min_count}"
    TOO_FEW_DRAWS_TO_RANK = "each posterior's draws have an ESS of about {ess:.0f}, and ranking needs {min_ess}"
    KNOWN_GAP_FOUND = "the checker rejects the mean-field posterior, whose sds are up to {deficit:.0%} too narrow"
    KNOWN_GAP_NOT_FOUND = "the expected approximation error was not detected: {cause.detail}"

    @property
    def code(self) -> str:
        """The name in lower case, as the JSON has it."""
        return self.name.lower()

    def format(self, figures: Mapping[str, object]) -> str:
        """Return the sentence, with `figures` in its fields."""
        return _FigureFormatter().vformat(self.value, (), figures)


def format_labels(labels: Sequence[str]) -> str:
    """Return the first few `labels` as text, with the count of the others."""
    text = ", ".join(labels[:_MAX_LISTED_LABELS])
    other_count = len(labels) - _MAX_LISTED_LABELS
    return f"{text} and {other_count} more" if other_count > 0 else text


def _format_direction(loadings: Mapping[str, float]) -> str:
    """Return "in a" for one of the `loadings`, and "along +0.80·a -0.60·b" for several."""
    if len(loadings) == 1:
        return f"in {next(iter(loadings))}"
    return "along " + " ".join(f"{loading:+.2f}·{label}" for label, loading in loadings.items())


def _format_location(location: str | None) -> str:
    return f", as at {location}" if location else ""


def _format_index(index: Sequence[int]) -> str:
    return f" [{', '.join(map(str, index))}]" if index else ""


def _format_distances(distances: Mapping[str, float]) -> str:
    return ", ".join(f"{name} within {distance:.2f}" for name, distance in distances.items())


_FORMATS: dict[str, Callable[[Any], str]] = {
    "list": format_labels,
    "direction": _format_direction,
    "at": _format_location,
    "index": _format_index,
    "within": _format_distances,
}


class _FigureFormatter(string.Formatter):
    """`str.format`, with the additional format specifications in `_FORMATS`."""

    def format_field(self, value: object, format_spec: str) -> str:
        return _FORMATS[format_spec](value) if format_spec in _FORMATS else format(value, format_spec)
