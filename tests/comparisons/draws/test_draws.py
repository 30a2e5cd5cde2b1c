"""Draws in the containers and layouts that samplers return."""

import arviz as az
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pymc as pm
import pytest
import xarray as xr
from scipy import stats

from bayestwin.comparisons import Claim, check, verify
from bayestwin.comparisons.draws.draws import Draws
from bayestwin.comparisons.monte_carlo.nuts_check import build_datatree
from given_draws import (
    CHAIN_INDEX,
    DIVERGED,
    DRAW_INDEX,
    DRAWS,
    DRAWS_BY_NAME,
    FLAT_DRAWS,
    MEAN,
    NORMAL_DRAWS,
    SD,
    assert_inconclusive,
    assert_shift_is_detected,
    make_named_claim,
    make_unnamed_claim,
    simulate_chains,
)


def make_columns(names=("b[1]", "b[2]", "s")):
    return dict(zip(names, FLAT_DRAWS.T, strict=True))


def make_stan_table(diverged=False, warm_up=0):
    statistics = {
        "lp__": -(NORMAL_DRAWS.ravel() ** 2),
        "accept_stat__": 0.9,
        "stepsize__": 0.5 + CHAIN_INDEX / 10,
        "treedepth__": 2.0,
    }
    table = pd.DataFrame(
        statistics | {"n_leapfrog__": 3.0, "divergent__": diverged * 1.0, "energy__": 9.0} | make_columns()
    )
    table.insert(0, "chain__", CHAIN_INDEX + 1.0)
    warmup_rows = table[warm_up > DRAW_INDEX].assign(
        s=99.0, divergent__=1.0, stepsize__=np.exp(NORMAL_DRAWS.ravel()[: 4 * warm_up])
    )
    table = pd.concat([warmup_rows, table]).sort_values("chain__", kind="stable", ignore_index=True)
    table.insert(1, "iter__", table.groupby("chain__").cumcount() + 1.0)
    table.insert(2, "draw__", table.index + 1.0)
    return table


def make_stan_array(diverged=False, warm_up=0):
    return make_stan_table(diverged, warm_up).to_numpy()[:, 3:].reshape(4, -1, 10).swapaxes(0, 1)


def make_stan_dataset():
    values = np.concatenate([DRAWS[:, :50] * 100, DRAWS], axis=1)
    variables = {"b": (("chain", "draw", "b_dim_0"), values[..., :2]), "s": (("chain", "draw"), values[..., 2])}
    return xr.Dataset(variables, {"chain": range(1, 5)}, {"num_draws_sampling": 1000, "num_draws_warmup": 50})


def make_turing_table(diverged=False):
    statistics = {
        "lp": NORMAL_DRAWS.ravel(),
        "n_steps": 3.0,
        "is_accept": 1.0,
        "numerical_error": diverged,
        "nom_step_size": 0.7,
    }
    return pd.DataFrame({"iteration": DRAW_INDEX + 501, "chain": CHAIN_INDEX + 1} | make_columns() | statistics).sample(
        frac=1, random_state=0
    )


def make_numpyro_dict(leading_shape, diverged=None):
    values = {
        name: jnp.asarray(value.reshape(*leading_shape, *value.shape[2:]), "float32")
        for name, value in DRAWS_BY_NAME.items()
    }
    statistics = {"diverging": diverged, "potential_energy": NORMAL_DRAWS} if diverged is not None else {}
    return values | {name: jnp.asarray(value).reshape(leading_shape) for name, value in statistics.items()}


def make_tree(**statistics):
    groups = {"sample_stats": {name: value.reshape(4, -1) for name, value in statistics.items()}} if statistics else {}
    return az.from_dict({"posterior": DRAWS_BY_NAME} | groups, dims={"b": ["k"]}, coords={"k": ["z", "a"]})


def make_tuple_table(diverged=False):
    names = [("posterior", "b[0]", "z"), ("posterior", "b[1]", "a"), ("posterior", "s")]
    other_groups = {("sample_stats", "diverging"): diverged, ("log_likelihood", "s"): NORMAL_DRAWS.ravel()}
    return pd.DataFrame({"chain": CHAIN_INDEX, "draw": DRAW_INDEX} | make_columns(names) | other_groups)


FORMS = {
    "cmdstanpy draws_pd": make_stan_table,
    "cmdstanpy draws_pd with warm-up": lambda: make_stan_table(warm_up=50),
    "cmdstanpy draws_xr with warm-up": make_stan_dataset,
    "R posterior": lambda: pd.DataFrame(
        make_columns() | {".chain": CHAIN_INDEX, ".iteration": DRAW_INDEX, ".draw": range(4000)}
    ),
    "Turing": make_turing_table,
    "NumPyro grouped": lambda: make_numpyro_dict((4, 1000)),
    "NumPyro flat": lambda: make_numpyro_dict((4000,)),
    "NumPyro with extra fields": lambda: make_numpyro_dict((4000,), DIVERGED & False),
    "az.extract": lambda: az.extract(make_tree()),
    "long to_dataframe": lambda: make_tree().posterior.to_dataset().to_dataframe().rename({"z": 1, "a": 2}, level="k"),
    "long to_dataframe with labels": lambda: az.extract(make_tree()).to_dataframe().reset_index(),
    "to_dataframe with tuples": make_tuple_table,
    "a saved index and a note": lambda: pd.DataFrame({"Unnamed: 0": range(4000), "note": "x"} | make_columns()),
}


@pytest.mark.parametrize("form", FORMS)
def test_named_forms_are_read_by_name_and_by_order(form):
    draws = FORMS[form]()
    assert_shift_is_detected(draws, make_named_claim)
    assert np.allclose(
        Draws.from_container(draws).select(make_unnamed_claim().layout)["θ"].reshape(-1, 3), FLAT_DRAWS, rtol=1e-6
    )


def test_a_random_subset_from_az_extract_is_sorted():
    assert_shift_is_detected(az.extract(make_tree(), num_samples=3500, random_seed=0), make_named_claim)
    variable = az.extract(make_tree(), var_names="b")
    assert_shift_is_detected(variable, lambda shift: Claim([-4 + shift], [[1]], names=["b[a]"]))


@pytest.mark.parametrize(
    "form",
    [
        lambda: make_stan_table(DIVERGED, warm_up=50),
        lambda: make_stan_array(DIVERGED, warm_up=50),
        lambda: make_turing_table(DIVERGED),
        lambda: make_turing_table(DIVERGED * 1.0),
        lambda: make_turing_table(np.where(DIVERGED, "true", "false")),
        lambda: make_tree(numerical_error=DIVERGED * 1.0),
        lambda: make_numpyro_dict((4, 1000), DIVERGED),
        lambda: make_tuple_table(DIVERGED),
    ],
)
def test_divergences_are_counted_under_every_name(form):
    assert_inconclusive(make_unnamed_claim(), form(), "40 of 4000 draws diverged")


@pytest.mark.parametrize("name", ["lp", "step_size", "draw", "iteration", "chain", "numerical_error", "x__", "θ"])
def test_a_parameter_may_have_a_name_that_samplers_use(name):
    table = pd.DataFrame({".chain": CHAIN_INDEX} | make_columns([name, "y", "s"]))
    for draws in (table, {name: DRAWS[..., 0], "s": DRAWS[..., 2]}):
        assert_shift_is_detected(draws, lambda shift: Claim([9, 1 + 2 * shift], np.diag([0.09, 4]), names=["s", name]))


def test_a_column_name_matches_in_another_case():
    assert_shift_is_detected(pd.DataFrame({"Rate": NORMAL_DRAWS.ravel()}), lambda shift: {"rate": stats.norm(shift)})


def test_stans_matrix_is_read_by_its_indices_for_a_claim_without_names():
    mean = np.array([[1.0, 2.0], [3.0, 4.0]])
    values = (mean + simulate_chains((1, 4000, 2, 2)))[0]
    table = pd.DataFrame({f"M[{i + 1},{j + 1}]": values[:, i, j] for j in (0, 1) for i in (0, 1)})
    assert_shift_is_detected(table, lambda shift: Claim(mean.T if shift else mean, np.eye(4)))


WALKERS = MEAN + SD * simulate_chains((64, 600, 3), 0.7)


@pytest.mark.parametrize(
    ("array", "expected"),
    [
        (WALKERS.swapaxes(0, 1), WALKERS),
        (WALKERS[:, :50].swapaxes(0, 1), WALKERS[:, :50]),
        (WALKERS[:, :50], WALKERS[:, :50]),
        (WALKERS[:, :20], WALKERS[:, :20]),
        (WALKERS.swapaxes(0, 1).reshape(-1, 3), WALKERS),
        (make_stan_array(warm_up=50), DRAWS),
        (make_stan_array(warm_up=50).swapaxes(0, 1).reshape(-1, 10), FLAT_DRAWS[None]),
        (DRAWS.swapaxes(0, 1), DRAWS),
        (FLAT_DRAWS, FLAT_DRAWS[None]),
    ],
    ids=[
        "emcee",
        "few steps",
        "many chains",
        "short chains",
        "emcee flat",
        "Stan",
        "Stan joined",
        "draw first",
        "flat",
    ],
)
def test_the_axes_of_an_unlabelled_array_are_inferred(array, expected):
    assert np.array_equal(Draws.from_container(array).select(make_unnamed_claim().layout)["θ"], expected)
    if expected.shape[1] >= 600:
        assert_shift_is_detected(array)


DEPENDENT_CHAINS = {
    "dependent only in magnitude": simulate_chains((64, 600, 3), 0.7) * np.sign(simulate_chains((64, 600, 3), seed=1)),
    "heavy tails": stats.cauchy.ppf(stats.norm.cdf(simulate_chains((64, 600, 3), 0.7))),
}


@pytest.mark.parametrize("kind", DEPENDENT_CHAINS)
def test_the_draw_axis_is_found_where_plain_autocorrelation_is_not_significant(kind):
    expected = DEPENDENT_CHAINS[kind]
    assert np.array_equal(
        Draws.from_container(expected.swapaxes(0, 1)).select(make_unnamed_claim().layout)["θ"], expected
    )


@pytest.mark.parametrize(
    "draws",
    [
        NORMAL_DRAWS,
        NORMAL_DRAWS.ravel(),
        NORMAL_DRAWS.reshape(-1, 1),
        {"x": NORMAL_DRAWS.ravel()},
        pd.Series(NORMAL_DRAWS.ravel()),
    ],
)
def test_one_parameter_needs_no_axis(draws):
    assert_shift_is_detected(draws, stats.norm)


@pytest.mark.parametrize(
    ("claim", "draws", "message"),
    [
        (stats.norm(), FLAT_DRAWS, r"\(draw, chain\) or \(draw, parameter\)"),
        (stats.norm(), WALKERS[..., 0].T, r"\(draw, chain\) or \(draw, parameter\)"),
        ({"b": stats.norm()}, {"b": FLAT_DRAWS[:, :2]}, "group_by_chain=True"),
        (make_unnamed_claim(), DRAWS.transpose(1, 2, 0), r"axes \(1000, 3, 4\)"),
        (make_unnamed_claim(), {"a": NORMAL_DRAWS, "b": NORMAL_DRAWS[:, :900]}, "the same"),
        (make_unnamed_claim(), "draws.csv", "not arrays"),
        (make_unnamed_claim(), pd.DataFrame(), "no draws"),
        (make_unnamed_claim(), pd.concat([make_stan_table()] * 2), "same chain and draw"),
        (make_unnamed_claim(), make_turing_table().drop(columns="chain"), "no 'chain' column"),
        (make_unnamed_claim(), make_turing_table().assign(**{".log_weight": NORMAL_DRAWS.ravel()}), "weights"),
    ],
)
def test_ambiguous_or_invalid_draws_are_rejected(claim, draws, message):
    with pytest.raises(ValueError, match=message):
        check(claim, draws)


def test_a_long_table_with_an_ambiguous_axis_order_is_rejected():
    matrix = (("chain", "draw", "j", "k"), simulate_chains((4, 1000, 2, 2)))
    dataset = xr.Dataset({"b": (("chain", "draw", "k"), DRAWS_BY_NAME["b"]), "M": matrix})
    with pytest.raises(ValueError, match="which order 'M'"):
        Draws.from_container(dataset.to_dataframe())


PAIRS = pd.MultiIndex.from_product([["north", "south"], [1, 2]], names=["side", "number"])
MATRIX = np.array([[1.0, 2.0], [3.0, 4.0]])


def make_entry_claim(shift=0.0):
    return Claim([2 + shift, 3], np.eye(2), names=["M[a, b]", "v[south, 1]"])


@pytest.mark.filterwarnings("ignore:Duplicate dimension names")
def test_repeated_dimensions_and_a_multiindex_in_given_draws():
    matrices = MATRIX + simulate_chains((4, 1000, 2, 2))
    vectors = MATRIX.ravel() + simulate_chains((4, 1000, 4), seed=1)
    variables = {"M": (("chain", "draw", "k", "k"), matrices), "v": (("chain", "draw", "pair"), vectors)}
    dataset = xr.Dataset(variables, xr.Coordinates.from_pandas_multiindex(PAIRS, "pair")).assign_coords(k=["a", "b"])
    assert_shift_is_detected(dataset, make_entry_claim)
    assert_shift_is_detected(dataset, lambda shift: Claim({"M": MATRIX + shift}, np.eye(4)))


def test_repeated_dimensions_and_a_multiindex_in_a_model(tmp_path):
    with pm.Model(coords={"k": ["a", "b"], "pair": PAIRS}) as model:
        pm.Normal("M", MATRIX, dims=("k", "k"))
        pm.Normal("v", MATRIX.ravel(), dims="pair")
    results = [verify(make_entry_claim(shift), model, "draws", resolution=0.2) for shift in (0, 0.3)]
    assert [result.verdict for result in results] == ["agree", "disagree"]
    build_datatree(model, {"M": np.ones((1, 1, 2, 2)), "v": np.ones((1, 1, 4))}).to_netcdf(tmp_path / "draws.nc")
