"""A user's Gibbs step, as a density over the model's state: its key, its arguments, and the forms that it returns."""

from collections.abc import Callable

import numpy as np

from bayestwin.comparisons import distributions
from bayestwin.comparisons.claim import BadClaimError, Claim, ClaimLike
from bayestwin.comparisons.derivation.distributions import Categorical
from bayestwin.comparisons.derivation.printing import format_values
from bayestwin.comparisons.draws.names import normalize_label
from bayestwin.comparisons.exact.densities import ClaimDensity, NotApplicableError
from bayestwin.comparisons.parameters.layout import Array
from bayestwin.comparisons.reasons import CheckReason
from bayestwin.models.evaluation import integers
from bayestwin.models.evaluation.log_density import JointLogDensity
from bayestwin.models.evaluation.transforms import Block, Integers, Interval, get_columns
from bayestwin.text import escape_controls

type StepFunction = Callable[[dict[str, Array]], ClaimLike]
"""A function from the other free variables' values to the full conditional."""

_SUM_TOLERANCE = 1e-6  # by which a row of probabilities may differ from 1


class StepFailedError(ValueError):
    """The step's own code failed at one state, as it may where a matrix is singular to within rounding."""


class InvalidDistributionError(Exception):
    """At one state, the step returned parameters that define no distribution. `reason` says which."""

    def __init__(self, reason: CheckReason) -> None:
        super().__init__(reason)
        self.reason = reason


class GibbsStep:
    """One step of a user's Gibbs sampler.

    Parameters
    ----------
    joint : JointLogDensity
        The model's log density.
    key : str or tuple of str
        The variable, the entry such as "z[3]", or the block of variables that the step updates.
    function : callable
        It takes a dict of the other free variables' values, and returns the full conditional.
    """

    def __init__(self, joint: JointLogDensity, key: object, function: StepFunction) -> None:
        self.joint = joint
        self.blocks = _find_blocks(joint, key)
        self._function = function
        self._names = [block.name for block in self.blocks]
        self.name = ", ".join(self._names)

    def evaluate(self, state: Array) -> ClaimDensity:
        """Call the function at `state` (Q,), and return its distribution as a density over states."""
        output = self._call_function(state)
        try:
            return self._build_density(self._to_claim(output, state))
        except (TypeError, BadClaimError, NotApplicableError) as error:
            raise ValueError(escape_controls(f"the conditional of {self.name} cannot be used: {error}")) from None
        except ValueError:  # as SciPy raises on drawing with a negative scale, or with the NaN mean of no rows
            raise InvalidDistributionError(CheckReason.INVALID_PARAMETERS) from None

    def format_state(self, state: Array) -> str:
        """Return the other free variables' values at `state` (Q,) as brief text, which is empty if there are none."""
        return format_values(self._get_other_values(state))

    def _get_other_values(self, state: Array) -> dict[str, Array]:
        names = [variable.name for variable in self.joint.model.free_RVs if variable.name not in self._names]
        return {name: value[0].copy() for name, value in self.joint.compute_variables(names, state[None]).items()}

    def _call_function(self, state: Array) -> ClaimLike:
        values = self._get_other_values(state)
        try:
            return self._function(values)
        except KeyError as error:
            if error.args[0] in values or not isinstance(error.args[0], str):
                raise ValueError(self._format_error(error, state)) from error
            names = ", ".join(values) or "nothing"
            raise ValueError(f"the conditional of {self.name} asks for {error}, but the state has {names}") from None
        except (ValueError, ArithmeticError) as error:
            raise StepFailedError(self._format_error(error, state)) from error
        except Exception as error:
            raise ValueError(self._format_error(error, state)) from error

    def _format_error(self, error: Exception, state: Array) -> str:
        message = f"the step for {self.name} raised {type(error).__name__}: {error}"
        values = self.format_state(state)
        return escape_controls(f"given {values}, {message}" if values else message)

    def _to_claim(self, output: ClaimLike, state: Array) -> Claim:
        """Return the function's `output` at `state` as a claim with a density."""
        block = self.blocks[0]
        if len(self.blocks) == 1 and distributions.is_frozen(output):
            claim = Claim.of({self.name: output})
        elif isinstance(output, list | tuple) and output and all(map(distributions.is_frozen, output)):
            claim = _stack_distributions(list(output), block.name)
        elif isinstance(output, np.ndarray | list) and not block.size:
            claim = _create_categorical(np.asarray(output, dtype=float), block, self.joint, state)
        else:
            claim = Claim.of(output)
        if claim.is_density_only:
            values = {block.name: state[block.columns].reshape(block.shape) for block in self.blocks}
            claim = claim.with_layout({name: np.stack([value, value]) for name, value in values.items()})
        if not claim.has_density:
            raise BadClaimError("it has no density; give the Claim a log_density")
        return claim

    def _build_density(self, claim: Claim) -> ClaimDensity:
        block = self.blocks[0]
        shape = claim.layout.variables[0].shape
        if claim.names is None and len(self.blocks) == 1 and _drop_unit_axes(shape) != _drop_unit_axes(block.shape):
            raise BadClaimError(f"it has shape {shape}, but the variable has shape {block.shape}")
        variable = next(other for other in self.joint.blocks if block.columns[0] in other.columns)
        if block is variable:
            density = ClaimDensity.from_claim(self.joint, claim, self._names)
        elif len(claim.layout.free_mask) == 1:
            density = ClaimDensity.from_claim(self.joint, claim, [variable.name], block.columns - variable.columns[0])
        else:
            raise BadClaimError(f"it has shape {shape}, but is for one entry")
        if len(get_columns(density.claimed_blocks)) < len(get_columns(self.blocks)):
            raise BadClaimError(f"it covers only {', '.join(claim.layout.names)}")
        return density


def _drop_unit_axes(shape: tuple[int, ...]) -> list[int]:
    return [length for length in shape if length != 1]


def _find_blocks(joint: JointLogDensity, key: object) -> list[Block]:
    """Return the variables that `key` names, or the one entry, as in "z[3]"."""
    blocks = {block.name: block for block in joint.blocks}
    items = key if isinstance(key, tuple) else (key,)
    names = [str(getattr(item, "name", item)) for item in items]  # an item may be a PyMC variable
    variable = blocks.get(names[0].partition("[")[0])
    if len(names) == 1 and names[0] not in blocks and isinstance(variable, Interval | Integers):
        for mask in np.eye(len(variable.columns), dtype=bool):
            entry = variable.select_entries(mask)
            if entry.name == normalize_label(names[0]):
                return [entry]
    unknown = [name for name in names if name not in blocks]
    if unknown:
        raise ValueError(escape_controls(f"the model has no free variable '{unknown[0]}'; it has {', '.join(blocks)}"))
    return [blocks[name] for name in names]


def _stack_distributions(factors: list[distributions.SciPyDistribution], name: str) -> Claim:
    """Return the claim that the variable `name` has these independent `factors` along its first axis."""
    product = Claim.of({str(index): factor for index, factor in enumerate(factors)})
    claim = Claim(
        sample=lambda size, rng: np.stack(list(product.draw(size, rng).values()), axis=1),
        log_density=lambda values: product.log_density({str(i): values[:, i] for i in range(len(factors))}),
        names=name,
    )
    claim.is_from_library = product.is_from_library
    return claim


def _create_categorical(probabilities: Array, block: Block, joint: JointLogDensity, state: Array) -> Claim:
    """Return the claim that the entries of `block` are independent labels with these `probabilities` (..., K)."""
    if not probabilities.ndim or probabilities.shape[:-1] != block.shape:
        expected = ", ".join([*map(str, block.shape), "K"])
        raise BadClaimError(
            f"its table has shape {probabilities.shape}, not ({expected}) for K labels; two labels have K = 2"
        )
    if not np.all(np.abs(probabilities.sum(axis=-1) - 1) < _SUM_TOLERANCE) or (probabilities < 0).any():
        raise InvalidDistributionError(CheckReason.UNNORMALIZED_PROBABILITIES)
    count = probabilities.shape[-1]
    distribution = Categorical(_find_labels(joint, block, state, count), np.log(probabilities).reshape(1, -1, count))
    claim = Claim(
        sample=lambda size, rng: distribution.sample(size, rng).reshape(size, *block.shape),
        log_density=lambda values: distribution.log_density(values.reshape(len(values), -1)),
        names=block.name,
    )
    claim.is_from_library = True
    return claim


def _find_labels(joint: JointLogDensity, block: Block, state: Array, count: int) -> Array:
    """Return 0, 1, …, `count` − 1, unless the variable's support is `count` consecutive values from another start."""
    column = block.columns[:1]
    (low,), (high,), is_bounded = integers.find_support_range(joint, state, column)
    values = np.arange(low, high + 1) if is_bounded else np.empty(0)
    support = values[np.isfinite(joint(integers.create_neighbours(state, column, values - state[column])))]
    return support if len(support) == count == np.ptp(support) + 1 else np.arange(count, dtype=float)
