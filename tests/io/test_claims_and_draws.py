"""`bayestwin check` on files laid out as samplers write them."""

import json
from pathlib import Path

import arviz as az
import h5netcdf
import numpy as np
import pandas as pd
import pytest

MEAN = np.array([1.0, -4.0, 9.0])
SD = np.array([2.0, 1.0, 0.3])
DRAWS = np.random.default_rng(0).normal(MEAN, SD, (4, 1000, 3))
FLAT_DRAWS = DRAWS.reshape(-1, 3)
CHAIN, DRAW = np.divmod(np.arange(4000), 1000)
NAMES = ["b[1]", "b[2]", "s"]
NUTS_COLUMNS = {"lp__": -1.5, "accept_stat__": 0.9, "stepsize__": 0.8, "divergent__": 0}


@pytest.fixture
def check(cli):
    def run(files, mean=MEAN, sd=SD, names=NAMES):
        claim = {"names": names, "mean": list(mean), "covariance": np.diag(np.square(sd)).tolist()}
        Path("claim.json").write_text(json.dumps(claim))
        return cli("check", "claim.json", *files, "--json")

    return run


def write_stan_file(name, sampler_columns, values, settings="", separator=","):
    """Write a CmdStan CSV: six digits, comments above and below the header and rows, and non-finite quantities."""
    parameters = dict(zip(["b.1", "b.2", "s"], values.T, strict=True))
    frame = pd.DataFrame(sampler_columns | parameters).assign(bad=np.nan, big=-np.inf)
    header, *rows = frame.to_csv(index=False, float_format="%.6g", na_rep="nan").splitlines(True)
    rows = "".join(rows).replace(",", separator)
    Path(name).write_text(
        f"# model = m\n{settings}{header}# 3.1, 0.85, 0.08\n{rows}# \n#  Elapsed Time: 0.002 seconds\n"
    )
    return name


def write_stan_chains(values=DRAWS, settings=""):
    return [write_stan_file(f"{i}.csv", NUTS_COLUMNS, chain, settings) for i, chain in enumerate(values)]


def write_chains_with_warmup():
    settings = "#     num_warmup = 100\n#     save_warmup = true\n#     thin = 3\n"
    return write_stan_chains(np.concatenate([DRAWS[:, :34] * 100, DRAWS], axis=1), settings)


def write_variational_file():
    is_draw = np.arange(4001) > 0  # the first row is the variational mean
    sampler_columns = {"lp__": 0, "log_p__": -2.0 * is_draw, "log_g__": -1.0 * is_draw}
    return [write_stan_file("v.csv", sampler_columns, np.vstack([MEAN, FLAT_DRAWS]))]


def write_csv(frame, name="d.csv", **options):
    frame.to_csv(name, **options)
    return [name]


def make_frame(leading_columns, trailing_columns=None):
    return pd.DataFrame(leading_columns | dict(zip(NAMES, FLAT_DRAWS.T, strict=True)) | (trailing_columns or {}))


def write_turing_file(flags, name="numerical_error"):
    return write_csv(make_frame({"iteration": DRAW + 501, "chain": CHAIN + 1}, {"lp": -1.5, name: flags}), index=False)


def make_posterior():
    values = {"b": DRAWS[..., :2], "s": DRAWS[..., 2]}
    return az.from_dict({"posterior": values}, dims={"b": ["k"]}, coords={"k": [1, 2]}).posterior.to_dataset()


def write_tuple_named_file():
    names = {"b[1]": ("posterior", "b[1]", "x"), "b[2]": ("posterior", "b[2]", "y"), "s": ("posterior", "s")}
    return write_csv(make_frame({"chain": CHAIN, "draw": DRAW}, {("prior", "s"): 0}).rename(columns=names))


def write_emcee_array():
    np.save("e.npy", DRAWS.swapaxes(0, 1))
    return ["e.npy"]


def write_named_arrays():
    np.savez("n.npz", **dict(zip(NAMES, FLAT_DRAWS.T, strict=True)))
    return ["n.npz"]


WRITERS = {
    "CmdStan sample": write_stan_chains,
    "CmdStan with warm-up": write_chains_with_warmup,
    "CmdStan fixed_param": lambda: write_stan_chains(
        DRAWS, "# num_warmup = 500\n# save_warmup = 1\n# algorithm = fixed_param\n"
    ),
    "CmdStan Laplace": lambda: [write_stan_file("l.csv", {"log_p__": -1.5, "log_q__": -1.5}, FLAT_DRAWS)],
    "CmdStan variational": write_variational_file,
    "cmdstanpy draws_pd": lambda: write_csv(make_frame({"chain__": CHAIN + 1.0, "iter__": DRAW + 1.0} | NUTS_COLUMNS)),
    "R posterior": lambda: write_csv(
        make_frame({}, {".chain": CHAIN, ".iteration": DRAW, ".draw": range(4000)}), quoting=2
    ),
    "Turing": lambda: write_turing_file("false"),
    "long to_dataframe": lambda: write_csv(make_posterior().to_dataframe()),
    "to_dataframe with tuples": write_tuple_named_file,
    "dataset_to_dataframe": lambda: write_csv(az.dataset_to_dataframe(make_posterior())),
    "emcee's array": write_emcee_array,
    "arrays by name": write_named_arrays,
}


@pytest.mark.parametrize("sampler", WRITERS)
def test_each_samplers_file_is_checked(check, sampler):
    files = WRITERS[sampler]()
    result = check(files).json
    assert (result["verdict"], result["diagnostics"]["draws"]) == ("agree", 4000)
    assert check(files, MEAN + 0.3 * SD).status == 1


@pytest.mark.parametrize("order", [np.sort, np.asarray])
def test_pathfinders_repeated_rows_count_as_repeats(check, order):
    rows = order(np.random.default_rng(1).integers(4000, size=12_000))
    sampler_columns = {
        "lp_approx__": -np.square(FLAT_DRAWS[rows]).sum(axis=1),
        "lp__": -1.5,
        "path__": rows // 1000 + 1,
    }
    files = [write_stan_file("p.csv", sampler_columns, FLAT_DRAWS[rows], separator=", ")]
    result = check(files).json
    assert result["verdict"] == "agree"
    assert result["diagnostics"]["ess"] < 4000
    assert check(files, MEAN + 0.3 * SD).status == 1


@pytest.mark.parametrize(
    ("false_cell", "true_cell", "name"),
    [("false", "true", "numerical_error"), (0.0, 1.0, "numerical_error"), ("FALSE", "TRUE", "Numerical Error")],
)
def test_turings_numerical_errors_are_divergences(check, false_cell, true_cell, name):
    result = check(write_turing_file(np.where(DRAW % 100, false_cell, true_cell), name)).json
    assert (result["verdict"], result["diagnostics"]["divergences"]) == ("inconclusive", 40)


def test_a_claim_may_name_an_indicator_or_a_column_named_like_a_sampler_statistic(check):
    frame = pd.DataFrame({"chain": CHAIN, "draw": FLAT_DRAWS[:, 0], "lp": FLAT_DRAWS[:, 1], "z": FLAT_DRAWS[:, 2] > 9})
    files = write_csv(frame)
    names = ["draw", "lp", "z"]
    assert [check(files, [1, -4, p], [2, 1, 0.5], names).status for p in (0.5, 0.6)] == [0, 1]


def test_files_of_unusable_draws_are_inconclusive_with_a_reason(check):
    def get_inconclusive_detail(*arguments):
        result = check(*arguments).json
        assert result["verdict"] == "inconclusive"
        return result["checks"][0]["detail"]

    assert "copies" in get_inconclusive_detail(write_stan_chains(DRAWS[[0, 1, 2, 0]]))
    assert all(
        "not all finite" in get_inconclusive_detail(write_stan_chains(), [0], [1], [name]) for name in ("bad", "big")
    )
    files = write_stan_chains(2024.35 + 0.004 * (DRAWS - MEAN) / SD)
    assert "too few digits" in get_inconclusive_detail(files, [2024.35] * 3, [0.004] * 3)
    assert check(files, [2024.37] * 3, [0.004] * 3).status == 1


def test_files_without_valid_unweighted_draws_are_rejected(check):
    with h5netcdf.File("emcee.h5", "w") as file:
        file.create_group("mcmc")
    np.save("objects.npy", np.array([{}]))
    Path("cut.npz").write_bytes(b"PK\x03\x04")
    assert check(["emcee.h5"]).is_input_error("emcee.h5", "burn-in")
    assert all(check([name]).is_input_error(name, "np.save") for name in ("objects.npy", "cut.npz"))
    assert check(write_csv(make_frame({".log_weight": FLAT_DRAWS[:, 0]}))).is_input_error("d.csv", "weights")
