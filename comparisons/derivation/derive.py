"""`derive`: the posterior of a PyMC model in closed form."""

import functools
from html import escape

import cloudpickle
import numpy as np
import pymc as pm

from bayestwin.comparisons.claim import Claim
from bayestwin.comparisons.derivation import printing
from bayestwin.comparisons.derivation.evidence import PriorMass, compute_prior_mass
from bayestwin.comparisons.derivation.recognition import Recognizer
from bayestwin.comparisons.derivation.solution import Solution, UnsolvedError, solve
from bayestwin.comparisons.parameters.layout import Array, Values
from bayestwin.models.evaluation.log_density import JointLogDensity
from bayestwin.models.evaluation.mode_search import ModeSearchResult, TooManyParametersError, find_model_modes
from bayestwin.text import escape_controls

ignore_float_errors = np.errstate(all="ignore")
"""A decorator that silences NumPy's floating-point warnings, as probes leave the support on purpose."""


class NoClosedFormError(ValueError):
    """`derive` found no closed form for the posterior.

    Parameters
    ----------
    message : str
        The reason.
    conditionals : dict of str, optional
        By variable, the family of each full conditional that was recognized. It is kept as an attribute.
    """

    def __init__(self, message: str, conditionals: dict[str, str] | None = None) -> None:
        super().__init__(message)
        self.conditionals = conditionals or {}


class DerivedPosterior:
    """A posterior that `derive` found. It prints as its factors, and can be passed as a claim.

    Parameters
    ----------
    joint : JointLogDensity
        The model's log density.
    solution : Solution
        Its closed form.

    Attributes
    ----------
    log_normalizer : float
        The log of the integral of the model's density, as PyMC writes it.
    """

    def __init__(self, joint: JointLogDensity, solution: Solution) -> None:
        self._joint = joint
        self._solution = solution
        self.log_normalizer = solution.log_normalizer

    @property
    def log_evidence(self) -> float | None:
        """log p(data) under the normalized prior. None if the prior is improper, or its integral is unknown."""
        return self.log_normalizer - self._prior_mass.log_mass if self._prior_mass else None

    @property
    def error(self) -> float:
        """The estimated error of `log_evidence` from quadrature or a truncated sum, or 0 if neither was used."""
        return self._solution.error + (self._prior_mass.error if self._prior_mass else 0.0)

    @property
    @ignore_float_errors
    def mean(self) -> dict[str, Array]:
        """The posterior mean of each free variable. One that does not exist is infinite or NaN."""
        return self._split_by_variable(self._solution.mean_and_sd[0])

    @property
    @ignore_float_errors
    def sd(self) -> dict[str, Array]:
        """The posterior sd of each free variable. One that does not exist is infinite."""
        return self._split_by_variable(self._solution.mean_and_sd[1])

    @property
    @ignore_float_errors
    def parameters(self) -> dict[str, dict[str, Array]]:
        """The constant parameters of each printed factor that has any, by the name that its line starts with."""
        statements = [printing.build_statement(factor, self._solution) for factor in self._solution.factors]
        return {
            statement.name: {name: value[()] for name, value in statement.parameters.items()}
            for statement in statements
            if statement.parameters
        }

    @ignore_float_errors
    def sample(self, size: int, rng: int | np.random.Generator = 0) -> dict[str, Array]:
        """Draw independently from the posterior.

        Parameters
        ----------
        size : int
            The number of draws.
        rng : int or numpy.random.Generator
            The generator, or its seed.

        Returns
        -------
        dict of arrays (size, ...)
            By free variable.
        """
        return self._joint.to_values(self._solution.sample(size, np.random.default_rng(rng)))

    @ignore_float_errors
    def log_density(self, values: Values) -> Array:
        """Evaluate the normalized log density of the posterior.

        Parameters
        ----------
        values : dict of arrays (S, ...)
            By free variable, as `sample` returns them.

        Returns
        -------
        array (S,)
        """
        states = self._joint.to_states(values)
        log_densities = self._solution.log_density(states)
        is_missing = np.isnan(log_densities)
        log_densities[is_missing] = self._joint(states[is_missing]) - self.log_normalizer
        return log_densities

    def as_claim(self) -> Claim:
        """Return a claim with this posterior's sampler, density and evidence."""
        return Claim(sample=self.sample, log_density=self.log_density, log_evidence=self.log_evidence)

    def __getstate__(self) -> bytes:
        """Return the state as cloudpickle writes it: a PyMC model holds closures, which `pickle` cannot serialize."""
        return bytes(cloudpickle.dumps(vars(self)))

    def __setstate__(self, state: bytes) -> None:
        vars(self).update(cloudpickle.loads(state))

    def __repr__(self) -> str:
        return "\n".join(self._lines)

    def _repr_html_(self) -> str:
        rows = "".join(f"<div style='padding: 0.2em 0'>{escape(line)}</div>" for line in self._lines)
        return f"<div class='tex2jax_ignore mathjax_ignore' style='font: 1.15em serif'>{rows}</div>"

    @functools.cached_property
    @ignore_float_errors
    def _prior_mass(self) -> PriorMass | None:
        mass = compute_prior_mass(self._joint.model)
        return mass if isinstance(mass, PriorMass) else None

    @functools.cached_property
    @ignore_float_errors
    def _lines(self) -> list[str]:
        lines = printing.format_lines(self._solution, get_data_names(self._joint.model))
        return [escape_controls(line) for line in lines]

    def _split_by_variable(self, entries: Array) -> dict[str, Array]:
        """Return `entries` (Q,) by variable, each in its variable's shape."""
        return {block.name: entries[block.columns].reshape(block.shape)[()] for block in self._joint.blocks}


@ignore_float_errors
def derive(model: pm.Model, *, seed: int | np.random.Generator = 0) -> DerivedPosterior:
    """Find the posterior of a PyMC model in closed form, from evaluations of its density alone.

    Variables with a conjugate conditional are marginalized, by variable elimination. Of those that remain, up to two
    continuous dimensions are integrated by quadrature, and discrete ones are summed. The result is confirmed by the
    density identity at new points.

    Parameters
    ----------
    model : pymc.Model
    seed : int or numpy.random.Generator
        For the points at which the density is evaluated.

    Returns
    -------
    DerivedPosterior
        The posterior, with its `mean`, `sd`, `parameters`, `log_evidence`, `sample` and `log_density`.

    Raises
    ------
    NoClosedFormError
        If none is found. It lists the full conditionals that have a known family.
    """
    if not hasattr(model, "free_RVs"):
        raise TypeError(f"derive() takes a PyMC model, not a {type(model).__name__}")
    joint = JointLogDensity(model)
    rng = np.random.default_rng(seed)
    try:
        search = find_model_modes(joint, joint.initial_state[None], rng)
        return DerivedPosterior(joint, solve(search, rng))
    except TooManyParametersError as error:
        raise NoClosedFormError(f"no closed form was looked for: {error}") from None
    except UnsolvedError as error:
        raise _create_error(search, str(error), rng) from None


def get_data_names(model: pm.Model) -> list[str]:
    """Return the names that the posterior of `model` is conditioned on. Potentials alone are called "data"."""
    if model.observed_RVs:
        return [variable.name for variable in model.observed_RVs]
    return ["data"] if model.potentials else []


def _create_error(search: ModeSearchResult, reason: str, rng: np.random.Generator) -> NoClosedFormError:
    """Return the error that states `reason`, and lists the full conditionals that have a known family."""
    recognizer = Recognizer.from_search(search, rng)
    families = {}
    lines = []
    for block in search.density.transform.blocks:
        conditional = recognizer.find_conditional(search.density.log_density_function, [block])
        if conditional:
            distribution = conditional(recognizer.bulk_states[:1])
            families[block.name], _ = distribution.describe()
            lines.append(f"{block.name}{printing.format_exponent(distribution)} | the rest ~ {families[block.name]}")
    summary = f"Full conditionals found: {'; '.join(lines)}." if lines else "No full conditional has a known family."
    return NoClosedFormError(escape_controls(f"no closed form: {reason}. {summary}"), families)
