"""The commands' options. Each command imports its module in `commands/` only when it runs, so `--help` is instant."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Literal

from typer import Context, Exit, Option, Typer

from bayestwin import __version__
from bayestwin.cli import options
from bayestwin.cli.options import build_argument, build_option
from bayestwin.io.errors import InputError

if TYPE_CHECKING:
    from bayestwin.commands.invocation import Invocation

app = Typer(
    help=(
        "Bayesian models in closed form and in PyMC, checked against each other.\n\n"
        "Exit status: 0 agree or done, 1 disagree, 2 bad input, 3 inconclusive, 4 unexpected failure."
    ),
    no_args_is_help=True,
    add_completion=False,
    rich_markup_mode=None,
    pretty_exceptions_enable=False,
)

Basis = Literal["linear", "polynomial", "gaussian", "spline", "fourier"]
Prior = Literal["auto", "flat", "reference", "gaussian", "normal-inverse-gamma"]
Covariance = Literal[
    "full", "tied", "diag", "spherical",
    "EII", "VII", "EEI", "VEI", "EVI", "VVI", "EEE", "VEE", "EVE", "VVE", "EEV", "VEV", "EVV", "VVV", "auto",
]  # fmt: skip
Criterion = Literal["bic", "icl"]

_MAX_TERMS = 2000  # the estimators' limits, which are repeated here because importing them is slow
_MAX_COMPONENTS = 200

_RESOLUTION_HELP = "Agree only if an error of R sd in a mean, and a relative error R in an sd, are detectable."
_COVARIANCE_HELP = (
    "auto; full, tied, diag or spherical; or three letters that make the volume, shape and orientation Equal, Variable "
    "or the Identity: EII, VII, EEI, VEI, EVI, VVI, EEE, VEE, EVE, VVE, EEV, VEV, EVV, VVV."
)
_NOISE_HELP = "Add a uniform component for outliers. Default: only if some row is far from every cluster."
_FORMULA_HELP = (
    'The model, as in "log(y) ~ a * b + C(g) + spline(t)". It may use + - * : ^ . - 1, names in quotes, I(), log, '
    "sqrt, exp, C(g, baseline), poly(x, degree), spline(x, size), bumps(x, size) and fourier(t, period, pairs)."
)
_PRIOR_HELP = "Of the coefficients: give one value for all, or one for each."


def _build_invocation(context: Context, out: Path | None, as_json: bool, seed: int = 0) -> Invocation:
    from bayestwin.commands.invocation import Invocation

    return Invocation(context.obj, out, as_json, seed, context.params)


def _show_version(is_requested: bool) -> None:
    if is_requested:
        print(f"bayestwin {__version__}")
        raise Exit


@app.callback()
def handle_global_options(
    version: Annotated[bool, Option("--version", help="Print the version.", callback=_show_version)] = False,
) -> None:
    """Declare the options that precede a command. `version` is handled by its callback."""


@app.command()
def compare(
    context: Context,
    studies: options.Studies = None,
    settings: options.Set = None,
    list_studies: Annotated[bool, Option("--list", help="List the studies and their settings.")] = False,
    workflow: Annotated[bool, Option(help="Add the steps of the Bayesian workflow to the report.")] = True,
    seed: options.Seed = 0,
    out: options.Out = None,
    as_json: options.Json = False,
) -> int:
    """Fit each study's model twice, and say whether the twins agree."""
    from bayestwin.commands import compare

    if list_studies:
        return compare.list_studies(studies or [], as_json)
    return compare.run(_build_invocation(context, out, as_json, seed), studies or [], settings or [], workflow)


@app.command()
def check(
    context: Context,
    claim: Annotated[Path, build_argument("CLAIM.json", "names, mean, covariance and optionally family.")],
    draws: Annotated[list[Path], build_argument("DRAWS...", "ArviZ netCDF, CmdStan CSVs, NumPy arrays, or a table.")],
    alpha: Annotated[float, build_option("P", "The false-alarm rate.")] = 0.001,
    resolution: Annotated[float, build_option("R", _RESOLUTION_HELP)] = 0.2,
    encoding: options.Encoding = None,
    separator: options.Separator = None,
    decimal: options.Decimal = None,
    header: options.Header = None,
    keep_rows: options.KeepRows = None,
    skip_rows: options.SkipRows = None,
    seed: options.Seed = 0,
    out: Annotated[Path | None, build_option("DIR", "Also write a report here.")] = None,
    as_json: options.Json = False,
) -> int:
    """Test a claimed mean and covariance against a sampler's draws."""
    from bayestwin.commands import check

    invocation = _build_invocation(context, out, as_json, seed)
    return check.run(invocation, claim, draws, options.parse_format(context.params), alpha, resolution)


@app.command()
def regress(
    context: Context,
    data: options.Data,
    formula: Annotated[str | None, build_option("TEXT", _FORMULA_HELP)] = None,
    y: Annotated[str | None, build_option("COL", "The response, if no formula names it.")] = None,
    x: Annotated[list[str] | None, build_option("COL", "An input; repeatable. Default: all numeric.")] = None,
    basis: Annotated[Basis | None, build_option(None, "Default: linear, or polynomial if --terms is given.")] = None,
    terms: Annotated[
        str | None, build_option("K|auto", "For each input, counting the constant. Default: auto.")
    ] = None,
    period: Annotated[float | None, build_option("P", "Of the Fourier basis. Default: the input's range.")] = None,
    prior: Annotated[Prior, build_option(None, "The last two need --prior-sd and --noise-sd.")] = "auto",
    prior_mean: Annotated[list[float] | None, build_option("M", f"{_PRIOR_HELP} Default: 0.")] = None,
    prior_sd: Annotated[list[float] | None, build_option("S", _PRIOR_HELP)] = None,
    noise_sd: Annotated[float | None, build_option("S", "Known, or for normal-inverse-gamma a prior estimate.")] = None,
    noise_rows: Annotated[float | None, build_option("N", "That estimate's weight, in rows. Default: 2.")] = None,
    intercept: Annotated[bool, Option(help="Include a constant.")] = True,
    exclude: options.Exclude = None,
    weights: options.Weights = None,
    verify: options.Verify = True,
    encoding: options.Encoding = None,
    separator: options.Separator = None,
    decimal: options.Decimal = None,
    header: options.Header = None,
    keep_rows: options.KeepRows = None,
    skip_rows: options.SkipRows = None,
    dates: options.Dates = None,
    sheet: options.Sheet = None,
    na: options.Na = None,
    scheduler: options.Scheduler = None,
    seed: options.Seed = 0,
    out: options.Out = None,
    as_json: options.Json = False,
) -> int:
    """Fit a Bayesian regression to a table, and have NUTS confirm it."""
    if formula is None and y is None:
        raise InputError('name the response with --y, or give a model such as --formula "y ~ a + b"')
    if formula is not None and (x or basis or terms or period is not None):
        raise InputError("--formula names the inputs and their bases, so leave out --x, --basis, --terms and --period")
    term_count = options.parse_count("--terms", terms or "auto", _MAX_TERMS)
    if basis is None:
        basis = "polynomial" if terms else "linear"
    if basis == "linear" and term_count not in {"auto", 2}:
        raise InputError(f"--basis linear has 2 terms for each input; for --terms {terms} choose another --basis")
    if period is not None and (basis != "fourier" or not period > 0):
        raise InputError(f"--period must be positive, and needs --basis fourier; got {period:g} with --basis {basis}")
    from bayestwin.commands import regress
    from bayestwin.io.reader import Source
    from bayestwin.io.table_formula import list_formula_columns

    stated_prior = regress.build_prior(prior, prior_mean or [], prior_sd or [], noise_sd, noise_rows)
    parameters = {
        "basis": basis,
        "terms": term_count,
        "prior": stated_prior,
        "fit_intercept": intercept,
        "period": period,
    }
    invocation = _build_invocation(context, out, as_json, seed)
    input_names = (x or []) if formula is None else list_formula_columns(formula)
    source = Source(data, options.parse_format(context.params, [y, *input_names, weights]), scheduler)
    regress_options = regress.RegressOptions(formula, y, x or [], exclude or [], weights, parameters, verify)
    with source.open_client():
        return regress.run(invocation, source, regress_options)


@app.command()
def cluster(
    context: Context,
    data: options.Data,
    columns: Annotated[list[str] | None, build_option("COL", "A column; repeatable. Default: all numeric.")] = None,
    components: Annotated[
        str, build_option("K|auto", "auto chooses; with --known, it is the number of classes.")
    ] = "auto",
    covariance: Annotated[Covariance, build_option("MODEL", _COVARIANCE_HELP)] = "auto",
    criterion: Annotated[Criterion, build_option(None, "By which auto chooses. icl also penalizes overlap.")] = "bic",
    noise: Annotated[bool | None, Option(help=_NOISE_HELP, show_default=False)] = None,
    known: Annotated[str | None, build_option("COL", "Known class labels. EM assigns the unlabelled rows.")] = None,
    labels: Annotated[str | None, build_option("COL", "Groups to compare with the clusters, after fitting.")] = None,
    exclude: options.Exclude = None,
    weights: options.Weights = None,
    verify: options.Verify = True,
    encoding: options.Encoding = None,
    separator: options.Separator = None,
    decimal: options.Decimal = None,
    header: options.Header = None,
    keep_rows: options.KeepRows = None,
    skip_rows: options.SkipRows = None,
    dates: options.Dates = None,
    sheet: options.Sheet = None,
    na: options.Na = None,
    scheduler: options.Scheduler = None,
    seed: options.Seed = 0,
    out: options.Out = None,
    as_json: options.Json = False,
) -> int:
    """Fit a Gaussian mixture to a table, and have NUTS confirm it."""
    parameters = {
        "n_components": options.parse_count("--components", components, _MAX_COMPONENTS),
        "covariance_type": covariance,
        "criterion": criterion,
        "noise": "auto" if noise is None else noise,
    }
    from bayestwin.commands import cluster
    from bayestwin.io.reader import Source

    invocation = _build_invocation(context, out, as_json, seed)
    source = Source(data, options.parse_format(context.params, [*(columns or []), labels, known, weights]), scheduler)
    cluster_options = cluster.ClusterOptions(columns or [], exclude or [], labels, known, weights, parameters, verify)
    with source.open_client():
        return cluster.run(invocation, source, cluster_options)


@app.command()
def predict(
    context: Context,
    fit: Annotated[Path, build_argument("FIT", "A fit.json from regress or cluster, or its directory.")],
    data: options.Data,
    probability: Annotated[float, build_option("P", "Of a regression's predictive intervals.")] = 0.9,
    encoding: options.Encoding = None,
    separator: options.Separator = None,
    decimal: options.Decimal = None,
    header: options.Header = None,
    keep_rows: options.KeepRows = None,
    skip_rows: options.SkipRows = None,
    dates: options.Dates = None,
    sheet: options.Sheet = None,
    out: options.Out = None,
    as_json: options.Json = False,
) -> int:
    """Write a table's rows with a saved fit's predictions."""
    from bayestwin.commands import predict
    from bayestwin.io.reader import Source

    invocation = _build_invocation(context, out, as_json)
    return predict.run(invocation, fit, Source(data, options.parse_format(context.params)), probability)


@app.command()
def calibrate(
    context: Context,
    studies: options.Studies = None,
    settings: options.Set = None,
    replications: Annotated[
        int | None, build_option("N", "Default: 300 to 1,000, by the model.", min=50, max=10**6)
    ] = None,
    scheduler: options.Scheduler = None,
    seed: options.Seed = 0,
    out: options.Out = None,
    as_json: options.Json = False,
) -> int:
    """Check both twins on data simulated from the prior (simulation-based calibration)."""
    from bayestwin.commands import calibrate

    invocation = _build_invocation(context, out, as_json, seed)
    return calibrate.run(invocation, studies or [], settings or [], replications, scheduler)
