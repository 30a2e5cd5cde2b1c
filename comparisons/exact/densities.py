"""The two densities that the exact check compares, as functions of the model's state.

`ClaimDensity` is the claim's, whichever variables it names. `marginalize_model` gives the model's, with the other
variables marginalized.
"""

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from bayestwin.comparisons.claim import UNNAMED, BadClaimError, Claim
from bayestwin.comparisons.derivation.distributions import Dirichlet, Distribution, NormalDistribution
from bayestwin.comparisons.derivation.elimination import iter_eliminations
from bayestwin.comparisons.derivation.identity import BULK_SIZE, MAX_TOLERANCE
from bayestwin.comparisons.derivation.recognition import Recognizer
from bayestwin.comparisons.derivation.solution import Solution, solve_or_none
from bayestwin.comparisons.draws.draws import Draws
from bayestwin.comparisons.draws.names import MODEL_SOURCE
from bayestwin.comparisons.monte_carlo.nuts_check import build_datatree
from bayestwin.comparisons.parameters.layout import Array, Values, Variable, split_variables
from bayestwin.comparisons.reasons import CheckReason
from bayestwin.comparisons.result import CheckResult, CheckType, Verdict
from bayestwin.models.evaluation.log_density import JointLogDensity
from bayestwin.models.evaluation.mode_search import ModeSearchResult, NoSupportError, find_modes
from bayestwin.models.evaluation.newton import split_into_chunks
from bayestwin.models.evaluation.transforms import Block, Columns, Integers, Interval, Mask, StateTransform, get_columns

# Inverting a Deterministic by Newton's method
_MAX_ITERATIONS = 40
_RESIDUAL_TOLERANCE = 1e-9  # relative to an entry's magnitude plus its sd
_STEP_FRACTIONS = 4.0 ** -np.arange(8)  # for the line search
_MAX_LOG_STEP = 5.0  # in a log coordinate


class NotApplicableError(Exception):
    """The density identity does not apply. `check` is an inconclusive check with the `reason` and its `figures`."""

    def __init__(self, reason: CheckReason, **figures: object) -> None:
        self.check = CheckResult(CheckType.DENSITY, Verdict.INCONCLUSIVE, reason, figures)
        super().__init__(self.check.detail)


@dataclass(frozen=True)
class ClaimDensity:
    """A claim's log density as a function of the model's states.

    Each of the claim's n entries is either an entry of the state, or *derived*: a function of the state, as a
    Deterministic is. The derived entries must be a one-to-one function of their *source* entries in the state.
    """

    joint: JointLogDensity
    claim: Claim
    names: list[str]  # of the model's variables that the claim refers to
    entry_indices: Columns  # of each of the claim's entries, among the entries of those variables, (n,)
    columns: Columns  # of each of the claim's entries in the state, or −1 if it is derived, (n,)
    claimed_blocks: list[Block]  # the variables, or parts of them, that the claim's entries determine
    source_transform: StateTransform  # to the unconstrained coordinates u of the source entries
    unclaimed_blocks: list[Block]

    @classmethod
    def from_claim(
        cls, joint: JointLogDensity, claim: Claim, names: list[str], entry_indices: Columns | None = None
    ) -> ClaimDensity:
        """Match a claim's entries to a model's state.

        Parameters
        ----------
        joint : JointLogDensity
            The model's log density.
        claim : Claim
        names : list of str
            The model's free variables or Deterministics that the claim refers to.
        entry_indices : array (n,), optional
            Each of the claim's entries, among the entries of those variables. By default they are matched by name.

        Returns
        -------
        ClaimDensity

        Raises
        ------
        NotApplicableError
            If the claim's entries cannot be a one-to-one function of some of the state's.
        """
        blocks = {block.name: block for block in joint.blocks}
        shapes = _get_shapes(joint, names)
        if entry_indices is None:
            entry_indices = _match_entries(joint, claim, shapes)
        sizes = [math.prod(shape) for shape in shapes.values()]
        variable_columns = [
            blocks[name].columns if name in blocks else np.full(size, -1)
            for name, size in zip(names, sizes, strict=True)
        ]
        columns = np.concatenate(variable_columns)[entry_indices]
        for block in joint.blocks:  # a part of a simplex or of a matrix is treated as derived from the whole
            in_block = np.isin(columns, block.columns)
            is_complete = in_block.sum() == len(block.columns) and claim.layout.free_mask[in_block].sum() == block.size
            if not (is_complete or isinstance(block, Interval | Integers)):
                columns[in_block] = -1

        is_derived = (columns < 0) & claim.layout.free_mask
        if is_derived[_find_angles(claim)].any():
            raise NotApplicableError(CheckReason.TRANSFORMED_ANGLE)
        derived_names = list(dict.fromkeys(np.repeat(names, sizes)[entry_indices[is_derived]].tolist()))
        input_blocks = joint.find_source_blocks(derived_names) if derived_names else []
        source_blocks = _select_parts(input_blocks, columns, invert=True)
        source_transform = StateTransform(source_blocks)
        if is_derived.sum() != source_transform.size or not all(block.size for block in source_blocks):
            raise NotApplicableError(CheckReason.NOT_ONE_TO_ONE)
        claimed_columns = np.union1d(columns, get_columns(source_blocks))
        claimed_blocks = _select_parts(joint.blocks, claimed_columns)
        unclaimed_blocks = _select_parts(joint.blocks, claimed_columns, invert=True)
        return cls(joint, claim, names, entry_indices, columns, claimed_blocks, source_transform, unclaimed_blocks)

    def __call__(self, states: Array) -> Array:
        """Return the claimed log density (S,) at `states` (S, Q), plus log|∂derived/∂source|."""
        log_densities = self.evaluate_claim(self.to_claim_values(states))
        if self.source_transform.size:
            return log_densities + self.compute_log_jacobian(states)[1]
        return log_densities

    def gradient(self, states: Array) -> Array | None:
        """Return the gradient (S, Q) at `states`, or None unless the claim is a normal in the state's own entries."""
        moments = self.claim.moments
        if (
            not (self.claim.is_normal and moments)
            or self.source_transform.size
            or not self.claim.layout.free_mask.all()
        ):
            return None
        gradient = np.zeros(states.shape)
        gradient[:, self.columns] = moments.gradient(states[:, self.columns])
        return gradient

    def evaluate_claim(self, values: Values) -> Array:
        """Return the claim's log density (S,) at its own `values` (S, ...), with no Jacobian.

        SciPy's and NumPy's functions may raise outside a support. The points at which the claim raises are found by
        bisection, and get −∞.
        """
        size = len(next(iter(values.values())))
        try:
            return self.claim.log_density(values) if size else np.empty(0)
        except BadClaimError:
            raise
        except ValueError, ArithmeticError, IndexError:
            if size == 1:
                return np.full(1, -np.inf)
            first_half = {name: value[: size // 2] for name, value in values.items()}
            second_half = {name: value[size // 2 :] for name, value in values.items()}
            return np.concatenate([self.evaluate_claim(first_half), self.evaluate_claim(second_half)])

    def to_claim_values(self, states: Array) -> Values:
        """Return the claim's variables, each (S, ...), at `states` (S, Q)."""
        shapes = {variable.name: variable.shape for variable in self.claim.layout.variables}
        return split_variables(self._compute_claim_entries(states), shapes)

    def to_states(self, values: Values, start: Array) -> tuple[Array, Mask]:
        """Return the states (S, Q) at which the claim's variables have `values`, and whether each was found, (S,).

        Unclaimed entries are copied from `start` (Q,), which is also the initial guess for the source entries.
        """
        entries = np.hstack([value.reshape(len(value), -1) for value in values.values()])
        states = np.tile(start, (len(entries), 1))
        in_state = self.columns >= 0
        states[:, self.columns[in_state]] = entries[:, in_state]
        for block in self.angle_blocks:
            states[:, block.columns] = (states[:, block.columns] - block.low) % (2 * np.pi) + block.low
        is_inverted = np.ones(len(states), dtype=bool)
        if self.source_transform.size:
            targets = entries[:, self._derived_indices]
            scales = np.abs(targets) + np.minimum(targets.std(axis=0), np.median(np.abs(targets), axis=0))
            for rows in self._split_into_chunks(states):
                states[rows], is_inverted[rows] = self._invert_derived(states[rows], targets[rows], scales[rows])
        return states, is_inverted

    def compute_log_jacobian(self, states: Array) -> tuple[Array, Array]:
        """Return the sign and the log of the determinant |∂derived/∂source| at `states` (S, Q), each (S,)."""
        signs = np.empty(len(states))
        log_dets = np.empty(len(states))
        for rows in self._split_into_chunks(states):
            signs[rows], log_dets[rows] = np.linalg.slogdet(self._compute_jacobian(states[rows]))
        return signs, log_dets - self.source_transform.log_jacobian(states)

    def estimate_inversion_error(self, states: Array) -> Array:
        """Return the error (S, d) in the source coordinates u that rounding the derived entries x causes: |∂u/∂x| ε|x|.

        For example, as τ shrinks, μ + τz rounds to μ and no longer determines z. The Jacobian must be invertible at
        the `states` (S, Q).
        """
        rounding_errors = np.finfo(float).eps * np.abs(self._compute_claim_entries(states)[:, self._derived_indices])
        errors = []
        for rows in self._split_into_chunks(states):
            inverse_jacobians = np.linalg.inv(self._compute_jacobian(states[rows]))
            errors.append(np.matvec(np.abs(inverse_jacobians), rounding_errors[rows]))
        return np.vstack(errors)

    @functools.cached_property
    def display_labels(self) -> list[str]:
        """The labels of the claim's free entries, such as "w[0]". An unnamed claim takes those of the model."""
        layout = self.claim.layout
        if layout.names != [UNNAMED]:
            return layout.labels
        variables = [Variable(name, shape) for name, shape in _get_shapes(self.joint, self.names).items()]
        model_labels = [label for variable in variables for label in variable.labels]
        return [model_labels[index] for index in self.entry_indices[layout.free_mask]]

    @property
    def angle_blocks(self) -> list[Interval]:
        """The variables whose range is 2π, and that the model or the claim treats as circular."""
        circular_columns = self.columns[_find_angles(self.claim)]
        return [
            block
            for block in self.joint.blocks
            if isinstance(block, Interval) and np.allclose(block.high - block.low, 2 * np.pi)
            if block in self.joint.circular_blocks or np.isin(block.columns, circular_columns).all()
        ]

    @property
    def is_discrete(self) -> Mask:
        """Whether each of the claim's entries is an integer, (n,)."""
        return np.isin(self.columns, StateTransform(self.claimed_blocks).integer_columns)

    @property
    def _derived_indices(self) -> Columns:
        return np.flatnonzero((self.columns < 0) & self.claim.layout.free_mask)

    def _invert_derived(self, states: Array, targets: Array, scales: Array) -> tuple[Array, Mask]:
        """Move `states` (S, Q) until their derived entries equal `targets` (S, d), by damped Newton iterations.

        Return the states, and whether each has converged. Residuals are measured in units of `scales` (S, d).
        """
        transform = self.source_transform
        derived = self._derived_indices
        norms = np.linalg.norm((self._compute_claim_entries(states)[:, derived] - targets) / scales, axis=1)
        rows = np.flatnonzero(norms > _RESIDUAL_TOLERANCE)
        for _ in range(_MAX_ITERATIONS):
            if not len(rows):
                break
            jacobians = self._compute_jacobian(states[rows])
            is_invertible = np.isfinite(np.linalg.slogdet(jacobians)[1])
            rows = rows[is_invertible]
            if not len(rows):
                break
            residuals = targets[rows] - self._compute_claim_entries(states[rows])[:, derived]
            step = np.linalg.solve(jacobians[is_invertible], residuals[..., None])[..., 0]
            step /= np.maximum(np.abs(step * transform.is_log_scale).max(axis=1, keepdims=True) / _MAX_LOG_STEP, 1)

            u = transform.unconstrain(states[rows])[:, None] + _STEP_FRACTIONS[:, None] * step[:, None]
            repeated = np.repeat(states[rows], len(_STEP_FRACTIONS), axis=0)
            candidates, _ = transform.constrain(repeated, u.reshape(-1, u.shape[2]))
            residuals = self._compute_claim_entries(candidates)[:, derived].reshape(u.shape) - targets[rows, None]
            new_norms = np.nan_to_num(np.linalg.norm(residuals / scales[rows, None], axis=2), nan=np.inf)
            is_improved = new_norms.min(axis=1) < norms[rows]
            candidates = candidates.reshape(len(rows), len(_STEP_FRACTIONS), -1)
            states[rows[is_improved]] = candidates[is_improved, new_norms[is_improved].argmin(axis=1)]
            norms[rows[is_improved]] = new_norms[is_improved].min(axis=1)
            rows = rows[is_improved & (norms[rows] > _RESIDUAL_TOLERANCE)]
        return states, norms <= _RESIDUAL_TOLERANCE

    def _split_into_chunks(self, states: Array) -> list[Columns]:
        return split_into_chunks(len(states), states.shape[1] * max(self.source_transform.size, len(_STEP_FRACTIONS)))

    def _compute_claim_entries(self, states: Array) -> Array:
        """Return all the claim's entries (S, n) at `states` (S, Q)."""
        entries = states[:, self.columns]
        is_derived = self.columns < 0
        if is_derived.any() and len(states):
            entries[:, is_derived] = self._evaluate_variables(states)[:, self.entry_indices[is_derived]]
        return entries

    def _evaluate_variables(self, states: Array) -> Array:
        """Return the entries of the model's variables in `names`, flattened and joined, at `states` (S, Q)."""
        return np.hstack(
            [value.reshape(len(states), -1) for value in self.joint.compute_variables(self.names, states).values()]
        )

    def _compute_jacobian(self, states: Array) -> Array:
        """Return ∂derived/∂u (S, d, d) at `states` (S, Q), with one vector–Jacobian product for each row."""
        d = self.source_transform.size
        unit_vectors = np.zeros((d, self._evaluate_variables(states[:1]).shape[1]))
        unit_vectors[np.arange(d), self.entry_indices[self._derived_indices]] = 1
        repeated = np.repeat(states, d, axis=0)
        gradients = self.joint.differentiate_variables(self.names, repeated, np.tile(unit_vectors, (len(states), 1)))
        if gradients is None:
            raise NotApplicableError(CheckReason.NO_DERIVATIVE)
        return self.source_transform.transform_gradient(repeated, gradients, jacobian_weight=0).reshape(
            len(states), d, d
        )


def _get_shapes(joint: JointLogDensity, names: list[str]) -> dict[str, tuple[int, ...]]:
    """Return the shape of each of the model's free variables or Deterministics in `names`, in that order."""
    shapes = {block.name: block.shape for block in joint.blocks}
    deterministic_names = [name for name in names if name not in shapes]
    if deterministic_names:
        values = joint.compute_variables(deterministic_names, joint.initial_state[None])
        shapes |= {name: value.shape[1:] for name, value in values.items()}
    return {name: shapes[name] for name in names}


def _find_angles(claim: Claim) -> Mask:
    """Return whether each entry of `claim` is an angle, (n,)."""
    layout = claim.layout
    masks = [np.full(variable.free_mask.size, variable.name in layout.angle_centers) for variable in layout.variables]
    return np.concatenate(masks)


def _match_entries(joint: JointLogDensity, claim: Claim, shapes: dict[str, tuple[int, ...]]) -> Columns:
    """Return the index of each entry of `claim` among the entries of the model's variables with these `shapes`.

    The indices are passed as one draw through the code that matches draws to a claim, so both checks match alike.
    """
    indices = split_variables(np.arange(sum(map(math.prod, shapes.values())), dtype=float)[None, None], shapes)
    uses_labels = claim.names is not None and not set(claim.names) <= shapes.keys()
    draws = Draws.from_container(build_datatree(joint.model, indices) if uses_labels else indices)
    try:
        selected = replace(draws, source=MODEL_SOURCE).select(claim.layout)
    except ValueError as error:
        raise BadClaimError(str(error)) from None
    return np.concatenate([value.ravel() for value in selected.values()]).astype(int)


def _select_parts(blocks: Sequence[Block], columns: Columns, invert: bool = False) -> list[Block]:
    """Return the parts of `blocks` that lie in `columns`, or with `invert`, outside them."""
    masks = [(block, np.isin(block.columns, columns, invert=invert)) for block in blocks]
    return [block if mask.all() else block.select_entries(mask) for block, mask in masks if mask.any()]


def marginalize_model(search: ModeSearchResult, density: ClaimDensity, rng: np.random.Generator) -> ModeSearchResult:
    """Marginalize, in closed form, the model's variables that a claim omits.

    Parameters
    ----------
    search : ModeSearchResult
        The mode search of the whole model.
    density : ClaimDensity
    rng : numpy.random.Generator

    Returns
    -------
    ModeSearchResult
        With the marginal density of the claimed variables in place of the joint density.

    Raises
    ------
    NotApplicableError
        If a variable has no conjugate conditional.
    """
    if not density.unclaimed_blocks:
        return search
    states = np.vstack([search.state, search.sample_bulk(BULK_SIZE, rng)])
    recognizer = Recognizer.from_search(search, rng)
    for elimination in iter_eliminations(
        density.joint, density.unclaimed_blocks, density.claimed_blocks, recognizer, needs_moments=False
    ):
        if not elimination.remaining_blocks:
            return search.with_density(elimination.marginal, states, StateTransform(density.claimed_blocks))
    raise NotApplicableError(CheckReason.NO_CLOSED_MARGINAL, name=elimination.remaining_blocks[0].name)


def validate_marginal(search: ModeSearchResult, density: ClaimDensity, state: Array, rng: np.random.Generator) -> None:
    """Raise `NotApplicableError` if the marginal density in `search` is wrong at `state` (Q,).

    A closed form that was fitted in the bulk need not hold in the tails. So the variables that `density` omits are
    integrated out again at that one state, with `rng`.
    """
    log_marginal = search.density.log_density_function(state[None])[0]
    try:
        solution = solve_or_none(
            find_modes(density.joint, StateTransform(density.unclaimed_blocks), state[None], rng), rng
        )
    except NoSupportError:
        return
    differs = solution and abs(solution.log_normalizer - log_marginal) > MAX_TOLERANCE + solution.error
    if differs or log_marginal == -np.inf:
        raise NotApplicableError(CheckReason.PIECEWISE_MARGINAL, name=density.unclaimed_blocks[0].name)


@dataclass(frozen=True)
class _MarginalProduct:
    """The log density of independent entries at `columns` of a state, each with its marginal in `distribution`."""

    distribution: Distribution
    columns: Columns

    def __call__(self, states: Array) -> Array:
        return self.distribution.log_density(states[:, self.columns])

    def gradient(self, states: Array) -> Array | None:
        if not isinstance(self.distribution, NormalDistribution):
            return None
        mean, variance = self.distribution.compute_moments()
        gradient = np.zeros(states.shape)
        gradient[:, self.columns] = (mean - states[:, self.columns]) / variance
        return gradient


def build_marginal_product(
    joint: JointLogDensity, claim: Claim, solution: Solution, search: ModeSearchResult, rng: np.random.Generator
) -> tuple[ClaimDensity, ModeSearchResult] | None:
    """Set up one comparison for the marginals of all entries of a normal or Dirichlet variable.

    Parameters
    ----------
    joint : JointLogDensity
        The model's log density.
    claim : Claim
        The marginal of each entry of one variable.
    solution : Solution
        The model's posterior.
    search : ModeSearchResult
        The model's mode search.
    rng : numpy.random.Generator

    Returns
    -------
    tuple of ClaimDensity and ModeSearchResult, or None
        The product of the claimed marginals, and that of the model's. None unless the variable is normal or Dirichlet
        in a factor with no parents.
    """
    (variable,) = claim.layout.variables
    matches = [
        (factor, block)
        for factor in solution.factors
        for block in factor.blocks
        if not factor.parents and (block.name, block.shape) == (variable.name, variable.shape)
    ]
    if not matches:
        return None
    factor, block = matches[0]
    size = len(block.columns)
    distribution = factor.conditional(search.state[None])
    if isinstance(distribution, NormalDistribution):
        mean, sd = solution.mean_and_sd
        distribution = NormalDistribution.from_mean_and_sd(mean[block.columns], sd[block.columns])
        bounds = (np.full(size, -np.inf), np.full(size, np.inf))
    elif isinstance(distribution, Dirichlet):
        distribution = distribution.to_marginals()
        bounds = (np.zeros(size), np.ones(size))
    else:
        return None
    interval = Interval(block.name, block.shape, block.columns, *bounds)
    transform = StateTransform([interval])
    density = ClaimDensity(
        joint, claim, [block.name], np.arange(size), block.columns, [interval], StateTransform([]), []
    )
    states = np.tile(search.state, (BULK_SIZE, 1))
    states[:, block.columns] = np.vstack([distribution.center, distribution.sample(BULK_SIZE - 1, rng)])
    product = _MarginalProduct(distribution, block.columns)
    return density, search.with_density(product, states[~transform.is_on_boundary(states)], transform)
