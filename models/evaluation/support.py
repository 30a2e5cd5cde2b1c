"""A model's support, where its density is positive, and the handling of exceptions outside it.

Searches and checks probe states outside the support on purpose. There, an index may be out of range, and the
density is simply zero. Inside the support, the same exception is an error in the model, which the user must see.
"""

import contextlib
import functools
from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence

import numpy as np
import pytensor.tensor as pt
from numpy.typing import NDArray
from pytensor.graph import Constant
from pytensor.graph.traversal import applys_between, graph_inputs
from pytensor.tensor.math import All, Sum
from pytensor.tensor.math import Any as AnyTrue

from bayestwin.models.evaluation.graphs import without_compiler
from bayestwin.models.evaluation.program import Program
from bayestwin.models.evaluation.transforms import Mask
from bayestwin.models.numerics.arrays import Array, Tensor
from bayestwin.text import escape_controls

FLOATING_POINT_ERRORS = (np.linalg.LinAlgError, OverflowError, FloatingPointError)
"""Raised at the limits of float64. They are treated as NaN, which PyMC's samplers take as a density of zero."""

type Indices = NDArray[np.intp]


class Support:
    """Evaluates the terms of a log density separately, to find which states are in its support.

    `terms` are graphs of the `inputs`, by name, with parents before their children. In every method, `arguments` are
    the values of the `inputs`, each (S, ...).
    """

    def __init__(self, inputs: Sequence[Tensor], terms: Mapping[Hashable, Tensor]) -> None:
        self._inputs = list(inputs)
        self._terms = dict(terms)
        self._programs: dict[Hashable, Program] = {}

    def contains(self, arguments: Sequence[Array], names: Iterable[Hashable] | None = None) -> Mask:
        """Return (S,): False where a term is −∞ or NaN at `arguments`. If given, only `names` are evaluated."""
        is_inside = np.ones(len(arguments[0]), dtype=bool)
        for name in self._terms if names is None else names:
            with contextlib.suppress(Exception):  # the term excludes no state, and `run` raises the exception again
                is_inside[is_inside] = self._evaluate_term(name, _select_states(arguments, is_inside)) > -np.inf
        return is_inside

    def run(
        self, program: Program, arguments: Sequence[Array], indices: Indices
    ) -> Iterator[tuple[Indices, list[Array]]]:
        """Run `program` at the states with these `indices`, and yield groups of indices with their outputs.

        A state at which it raises an exception is left out if it is outside the support. Inside, the exception is
        raised again, with the state in a note.
        """
        if not len(indices):
            return
        selected = arguments if len(indices) == len(arguments[0]) else _select_states(arguments, indices)
        try:
            outputs = program(selected)
        except Exception as error:
            is_inside = self.contains(selected[: len(self._inputs)])
            if len(indices) == 1 and is_inside[0] and not isinstance(error, FLOATING_POINT_ERRORS):
                error.add_note(f"Raised at {self._format_state(selected)}, which the model's other terms allow.")
                raise
            remaining = indices[is_inside] if len(indices) > 1 else indices[:0]
        else:
            yield indices, outputs
            return
        group_count = 2 if is_inside.all() else 1  # bisect, to find the states that raise the exception
        for group in np.array_split(remaining, group_count):
            yield from self.run(program, arguments, group)

    def explain_exclusion(self, arguments: Sequence[Array]) -> str:
        """Return a sentence on why the one state in `arguments` has zero density, and what to do."""
        violated_names = [name for name in self._terms if not self.contains(arguments, [name])[0]]
        for name in violated_names:
            nan_count = sum(map(_count_nans, graph_inputs([self._terms[name]], blockers=self._inputs)))
            if nan_count:
                return escape_controls(
                    f"the data of '{name}' include {nan_count} NaN, so its density is undefined. Remove those rows, or "
                    "pass the array as observed= when the variable is declared, where PyMC imputes missing values"
                )
        names = [name for name in violated_names if isinstance(name, str)]
        cause = f"; at the initial point, '{names[0]}' has zero density" if names else ""
        return escape_controls(
            f"the model's density is zero at every state that was tried{cause}. "
            "Check that the data are possible, or give a variable an initval"
        )

    def count_violations(self, arguments: Sequence[Array]) -> Array:
        """Return (S,): how many entries of the terms are impossible at `arguments`. It falls towards the support."""
        counts = np.full(len(arguments[0]), np.inf)
        for indices, (values,) in self.run(self._violation_program, arguments, np.arange(len(counts))):
            counts[indices] = values
        return counts

    @functools.cached_property
    @without_compiler
    def _violation_program(self) -> Program:
        """The program that counts violations in the operands of each sum, `all` and `any`, where vectors reduce."""
        totals = [term.sum() for term in self._terms.values()]
        violations = [~(total > -np.inf) for total in totals]
        for node in applys_between(self._inputs, totals):
            if isinstance(node.op, Sum):
                violations.append(~(node.inputs[0] > -np.inf))
            elif isinstance(node.op, All):
                violations.append(pt.eq(node.inputs[0], 0))
            elif isinstance(node.op, AnyTrue):
                violations.append(pt.neq(node.inputs[0], 0))
        return Program(self._inputs, [functools.reduce(pt.add, [violation.sum() for violation in violations])])

    def _evaluate_term(self, name: Hashable, arguments: Sequence[Array]) -> Array:
        if name not in self._programs:
            self._programs[name] = Program(self._inputs, [self._terms[name].sum()])
        return self._programs[name](arguments)[0]

    def _format_state(self, arguments: Sequence[Array]) -> str:
        pairs = zip(self._inputs, arguments, strict=False)
        texts = (f"{source.name} = {np.array2string(value[0], threshold=20, precision=6)}" for source, value in pairs)
        return escape_controls(", ".join(texts))


def _select_states(arguments: Sequence[Array], index: Mask | Indices) -> list[Array]:
    return [argument[index] for argument in arguments]


def _count_nans(source: Tensor) -> int:
    """Return the number of NaN entries in a graph's array of data. A scalar NaN is part of a formula."""
    value = source.data if isinstance(source, Constant) else getattr(source, "get_value", lambda: None)()
    if isinstance(value, np.ndarray) and value.dtype.kind == "f" and value.size > 1:
        return int(np.isnan(value).sum())
    return 0
