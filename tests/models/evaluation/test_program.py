"""A differential test: the interpreter against PyTensor itself, on randomly generated graphs."""

import numpy as np
import pytensor
import pytensor.sparse
import pytensor.tensor as pt
import pytest
from numpy.testing import assert_allclose
from pytensor.compile.builders import OpFromGraph
from pytensor.conditional import ifelse
from pytensor.raise_op import Assert
from scipy import sparse

from bayestwin.models.evaluation import rules
from bayestwin.models.evaluation.graphs import create_numpy_function, without_compiler
from bayestwin.models.evaluation.program import Program
from helpers import subsample_cases

SIZE = 4
STATE_COUNT = 6
REPEATED_INDICES = np.array([0, 2, 2, 0])
SPARSE_MATRIX = sparse.csr_matrix(np.triu(np.arange(16.0).reshape(SIZE, SIZE)) / 10)


def make_positive_definite(m):
    return m @ m.T + np.eye(SIZE)


def call_inner_graph(v, s):
    inputs = [v.type(), s.type()]
    return OpFromGraph(inputs, [pt.cos(inputs[0]) * inputs[1]])(v, s)


def run_scan(v, s):
    return pytensor.scan(lambda x, total, rate: total * rate + x, v, pt.zeros(()), pt.tanh(s), return_updates=False)


# By the type of their result. An argument's name gives its type: s is a scalar, v a vector, m a matrix, k an index,
# and z a vector of indices. An index can be out of range, so some graphs raise an exception at some states.
OPERATIONS = {
    "s": [
        lambda s, s2: s * s2 - s,
        lambda s, k: s ** (k % 3),
        lambda v: v.sum(),
        lambda v: v.prod(),
        lambda v: pt.median(v),
        lambda v: pt.logsumexp(v),
        lambda v: v.std(),
        lambda v, k: v[k],
        lambda v, k: v[:k].sum(),
        lambda v, k: pt.repeat(v, abs(k)).sum(),
        lambda v, z: pt.exp(v[pt.eq(z, 1)]).sum(),
        lambda v: v[v > 0].size * v.max(),
        lambda v, v2: v @ v2,
        lambda m: pt.linalg.det(m),
        lambda m: pt.trace(m),
        lambda m, k, k2: m[k, k2],
        lambda v, k: ifelse(k < SIZE, v[k], v.min()),
        lambda s, s2, s3: ifelse(s > 0, ifelse(s2 > 0, s3, s), s2 * s3),
        lambda v, k: ifelse(k > 1, v[:k] * 2, v[:1] - 1).mean(),
        lambda s, k: Assert("k is too large")(s, k < SIZE),
        lambda k: pt.arange(k).sum().astype("float64"),
        lambda k: (2**k).astype("float64"),
    ],
    "v": [
        lambda v, s: v + s,
        lambda v, v2, v3: v * v2 * v3,
        lambda v, v2: v / (1 + v2**2),
        lambda v: pt.sigmoid(v),
        lambda v: pt.softplus(v),
        lambda v: pt.erfc(v) + pt.gammaln(abs(v) + 1),
        lambda v: pt.log1mexp(-abs(v) - 0.5),
        lambda v: pt.log(v),
        lambda v: pt.special.softmax(v, axis=0),
        lambda v, s, s2: pt.clip(v, s, s2),
        lambda v, v2: pt.switch(v > v2, v, pt.sign(v2)),
        lambda v, v2: pt.maximum(v, v2),
        lambda v: v.cumsum(),
        lambda v: v.cumprod(),
        lambda v: v[::-1],
        lambda v: pt.sort(v),
        lambda v, k: pt.roll(v, k),
        lambda v, z: v[z],
        lambda v, s: pt.concatenate([v[1:], s[None]]),
        lambda s, s2: pt.stack([s, s2, s, s2 * s]),
        lambda s: pt.full(SIZE, s),
        lambda v, s: v[1:3].set(s),
        lambda v, k, s: v[k].set(s),
        lambda v, k, s: v[k].inc(s),
        lambda v, k, s: v[k:].inc(s),
        lambda v, v2: v[REPEATED_INDICES].set(v2),
        lambda v, v2: v[REPEATED_INDICES].inc(v2),
        lambda v, v2: pt.inc_subtensor(v[REPEATED_INDICES], v2, ignore_duplicates=True),
        lambda v, z, v2: v[z].inc(v2),
        lambda v, z, s: v[z].inc(s),
        lambda v, z, v2: pt.inc_subtensor(v[z], v2, ignore_duplicates=True),
        lambda v, v2: v[v2 > 0].set(0.5),
        lambda m, v: m @ v,
        lambda m, v: v @ m,
        lambda m: m.max(axis=0),
        lambda m: m.mean(axis=1),
        lambda m: pt.diagonal(m),
        lambda m, k: m[k],
        lambda m, k: m[:, k],
        lambda m, z: m[z, pt.arange(SIZE)],
        lambda m, v: pt.linalg.solve(make_positive_definite(m), v),
        lambda m, v: pt.linalg.solve(make_positive_definite(m), v, assume_a="pos"),
        lambda m, v: pt.linalg.solve_triangular(pt.exp(pt.tanh(m)), v, lower=True),
        lambda m, v: pt.linalg.solve_triangular(m, v, unit_diagonal=True),
        lambda v: pytensor.sparse.dot(pytensor.sparse.as_sparse_variable(SPARSE_MATRIX), v),
        lambda s, v: pytensor.sparse.dot(pytensor.sparse.as_sparse_variable(SPARSE_MATRIX) * s, v),
        lambda v, s: call_inner_graph(v, s),
        lambda v, s: run_scan(v, s),
    ],
    "m": [
        lambda m, v: m - v,
        lambda m, v: m * v[:, None],
        lambda m: m.T,
        lambda m, m2: m @ m2,
        lambda v, v2: pt.outer(v, v2),
        lambda v: pt.diag(v),
        lambda m: pt.tril(m),
        lambda m, z: m[z],
        lambda m, z: m[:, z],
        lambda m: m.reshape((2, 8))[:, ::-1].reshape((SIZE, SIZE)),
        lambda m, m2: pt.concatenate([m[:, :1], m2[:, 1:]], axis=1),
        lambda m, z, v: m[z].inc(v),
        lambda m, v: m[:, 1].set(v),
        lambda m, k, v: m[k].inc(v),
        lambda m: pt.linalg.cholesky(make_positive_definite(m)),
        lambda m: pt.linalg.cholesky(m + 2 * np.eye(SIZE), lower=False),
        lambda m: pt.linalg.inv(make_positive_definite(m)),
        lambda m, m2: pt.linalg.cholesky(pt.stack([make_positive_definite(m), make_positive_definite(m2)])).sum(axis=0),
        lambda m, m2: pt.linalg.solve_triangular(pt.exp(pt.tanh(m)), m2),
        lambda m, m2: (pt.stack([m, m2]) @ m).prod(axis=0),
    ],
    "k": [
        lambda v: v.argmax(),
        lambda v: (v > 0).sum(),
        lambda k, k2: (k + k2) // 2,
        lambda z: z.max() - 1,
        lambda z, k: z[k],
    ],
    "z": [
        lambda v: pt.argsort(v),
        lambda z, z2: z[z2],
        lambda z, k: (z + k) % SIZE,
        lambda v, z: pt.switch(v > 0, z, -1),
    ],
}
ALL_OPERATIONS = [(result_type, operation) for result_type, group in OPERATIONS.items() for operation in group]


def create_inputs():
    shapes = {"s": (), "v": (SIZE,), "m": (SIZE, SIZE), "k": (), "z": (SIZE,)}
    return {
        name: pt.tensor(name, shape=shape, dtype="int64" if name in "kz" else "float64")
        for name, shape in shapes.items()
    }


def draw_value(variable, rng, count):
    shape = (count, *variable.type.shape)
    if variable.dtype == "float64":
        return rng.normal(size=shape)
    return rng.choice([-1, 0, 1, 2, 3, SIZE], shape, p=[0.05, 0.23, 0.23, 0.23, 0.23, 0.03])


def generate_graph(inputs, operations, rng):
    """Apply each operation to inputs, constants or earlier results, and return all the results."""
    pools = {name: [variable, pt.constant(draw_value(variable, rng, 1)[0] % SIZE)] for name, variable in inputs.items()}
    outputs = []
    for result_type, operation in operations:
        argument_names = operation.__code__.co_varnames[: operation.__code__.co_argcount]
        outputs.append(operation(*(pools[name[0]][rng.integers(len(pools[name[0]]))] for name in argument_names)))
        pools[result_type].append(outputs[-1])
    return outputs


def evaluate_or_catch(function, *arguments):
    try:
        return function(*arguments)
    except (IndexError, ValueError, AssertionError) as error:
        return error


@without_compiler
def assert_matches_pytensor(operations, seed):
    rng = np.random.default_rng(seed)
    inputs = create_inputs()
    outputs = generate_graph(inputs, operations, rng)
    variables = list(inputs.values())
    values = [draw_value(variable, rng, STATE_COUNT) for variable in variables]
    values[seed % len(values)][:] = values[seed % len(values)][0]  # one input is the same at every state
    lazy_mode = pytensor.compile.Mode("vm", "merge")  # it evaluates only the branch of an ifelse that is taken
    reference = pytensor.function(variables, outputs, mode=lazy_mode, on_unused_input="ignore")
    expected = [evaluate_or_catch(reference, *state) for state in zip(*values, strict=True)]

    def run_program(indices):
        return Program(variables, outputs)([value[indices] for value in values])

    valid = [index for index, result in enumerate(expected) if not isinstance(result, Exception)]
    for index in set(range(STATE_COUNT)) - set(valid):
        assert isinstance(evaluate_or_catch(run_program, [*valid, index]), Exception)
    if valid:
        for position, actual in enumerate(run_program(valid)):
            assert_allclose(actual, [expected[index][position] for index in valid], rtol=1e-7, atol=1e-9)


@pytest.mark.parametrize("index", range(len(ALL_OPERATIONS)))
def test_each_operation_matches_pytensor(index):
    for seed in range(3):
        assert_matches_pytensor([ALL_OPERATIONS[index]] * 2, 3 * index + seed)


@pytest.mark.parametrize("seed", subsample_cases(range(200), 5))
def test_generated_graphs_match_pytensor(seed):
    indices = np.random.default_rng(seed).integers(len(ALL_OPERATIONS), size=10)
    assert_matches_pytensor([ALL_OPERATIONS[index] for index in indices], seed)


def test_the_differential_test_catches_a_wrong_rule(monkeypatch):
    monkeypatch.setitem(rules._ELEMENTWISE_FUNCTIONS, pytensor.scalar.Clip, np.clip)
    with pytest.raises(AssertionError, match="Not equal"):
        assert_matches_pytensor([("v", lambda v, s: pt.clip(v, s + 1, s))], seed=0)


@pytest.mark.parametrize(
    "create_output",
    [lambda v, data: v + data, lambda v, data: pt.specify_shape(v * data.sum(), data.shape[0] + 1)],
)
def test_a_shape_that_pytensor_rejects_is_rejected(create_output):
    v = pt.dvector("v")
    output = create_output(v, pytensor.shared(np.ones(1)))
    assert isinstance(evaluate_or_catch(create_numpy_function([v], [output]), np.ones(3)), Exception)
    assert isinstance(evaluate_or_catch(Program([v], [output]), [np.eye(3)]), Exception)


def test_an_output_whose_shape_varies_is_rejected():
    k = pt.lscalar("k")
    with pytest.raises(ValueError, match=r"shape of .* depends on the variables' values"):
        Program([k], [pt.arange(k)])([np.array([1, 2, 3])])
