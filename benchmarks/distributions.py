"""Correct claims for every distribution that PyMC and SciPy share, at ordinary and extreme parameters.

Each case is a prior with no data. SciPy's form of it is the claim, which is tested in three ways: by the exact check,
by `verify` as it is by default, and by `check` on PyMC's own draws. A claim with one parameter changed is the control.

    python -m benchmarks.distributions [NAME ...]
"""

import sys
import warnings
from collections import Counter
from collections.abc import Callable
from typing import NamedTuple

import mpmath as mp
import numpy as np
import pymc as pm
from pymc.distributions.shape_utils import change_dist_size
from scipy import special, stats

from bayestwin.comparisons import check, verify
from benchmarks.timing import print_header, print_row

DRAWS_SHAPE = (4, 5000)
METHODS = ("exact", "default", "check")
OUTCOMES = ("agree", "inconclusive", "disagree", "crash")


class Family(NamedTuple):
    """A distribution in both libraries. Parameters are tuples, as `declare` and `claim` take them.

    `wrong` is the negative control for the first of `cases`.
    """

    claim: Callable
    wrong: tuple
    cases: list[tuple]
    declare: Callable | None = None  # by default, PyMC's distribution of this name, with the parameters in order


def make_location_scale_family(claim):
    return Family(claim, (1.5, 2), [(1, 2), (0, 1e-12), (0, 1e12), (1e9, 1), (-1e6, 1e-3)])


def make_scale_family(claim):
    return Family(claim, (2.6,), [(2,), (1e-12,), (1e12,)])


def declare_by_keyword(name, *keywords):
    """Return a function that declares PyMC's distribution `name`, with its parameters passed as these `keywords`."""
    return lambda *values: getattr(pm, name)("x", **dict(zip(keywords, values, strict=True)))


def make_ar1_covariance(correlation, *sds):
    """Return the covariance of an AR(1) process with the lag-1 `correlation` and these `sds`."""
    times = np.arange(len(sds))
    lags = np.abs(np.subtract.outer(times, times))
    return correlation**lags * np.outer(sds, sds)


def make_truncated_normal(mu, sd, low, high):
    return stats.truncnorm((low - mu) / sd, (high - mu) / sd, mu, sd)


def make_categorical(probabilities):
    return stats.rv_discrete(values=(np.arange(len(probabilities)), probabilities))


def make_ordinal_factory(cdf):
    return lambda eta, cutpoints: make_categorical(np.diff(np.r_[0, cdf(np.subtract(cutpoints, eta)), 1]))


def make_zero_sum_normal(sd, size):
    return stats.multivariate_normal(np.zeros(size), sd**2 * (np.eye(size) - 1 / size), allow_singular=True)


def make_multivariate_normal(mean, matrix):
    """Return a normal made from the Cholesky factor, as SciPy treats a `matrix` in mixed units as singular."""
    return stats.multivariate_normal(mean, stats.Covariance.from_cholesky(np.linalg.cholesky(matrix)))


def make_normal_mixture(weights, means, sds):
    return stats.Mixture([stats.Normal(mu=m, sigma=s) for m, s in zip(means, sds, strict=True)], weights=weights)


def make_random_walk(drift, sd, steps):
    times = np.arange(steps + 1)
    return make_multivariate_normal(drift * times, sd**2 * (1 + np.minimum.outer(times, times)))


MODERATE = make_ar1_covariance(0.5, 1, 2, 3)
COLLINEAR = make_ar1_covariance(0.999999, 1, 2, 3)
MIXED_UNITS = make_ar1_covariance(0.5, 1e-6, 1, 1e6)
ROW_COVARIANCE = make_ar1_covariance(-0.3, 1, 2)
ZEROS = np.zeros(3)

FAMILIES = {
    # Continuous
    "AsymmetricLaplace": Family(
        lambda kappa, mu, b: stats.laplace_asymmetric(kappa, mu, 1 / b),
        (1.5, 1, 3),
        [(2, 1, 3), (1e-3, 0, 1), (1e3, 0, 1), (2, 1e9, 1), (2, 0, 1e12)],
        declare_by_keyword("AsymmetricLaplace", "kappa", "mu", "b"),
    ),
    "Beta": Family(
        stats.beta, (2.5, 3), [(2, 3), (0.5, 0.5), (0.01, 0.01), (1e-3, 5), (5, 0.05), (1e9, 1e9), (1, 1e9)]
    ),
    "Cauchy": make_location_scale_family(stats.cauchy),
    "ChiSquared": Family(stats.chi2, (4,), [(3,), (0.01,), (1e9,)]),
    "ExGaussian": Family(
        lambda mu, sd, nu: stats.exponnorm(nu / sd, mu, sd),
        (1, 2, 4),
        [(1, 2, 3), (0, 1, 0.06), (0, 1, 0.04), (0, 1e-3, 1e3), (1e9, 1, 1)],
        declare_by_keyword("ExGaussian", "mu", "sigma", "nu"),
    ),
    "Exponential": make_scale_family(lambda rate: stats.expon(scale=1 / rate)),
    "Gamma": Family(
        lambda shape, rate: stats.gamma(shape, scale=1 / rate),
        (2.5, 3),
        [(2, 3), (1e-3, 1e-3), (0.05, 1), (1e9, 1), (2, 1e12), (2, 1e-12)],
    ),
    "Gumbel": make_location_scale_family(stats.gumbel_r),
    "HalfCauchy": make_scale_family(lambda scale: stats.halfcauchy(scale=scale)),
    "HalfNormal": make_scale_family(lambda scale: stats.halfnorm(scale=scale)),
    "HalfStudentT": Family(
        lambda nu, sd: sd * abs(stats.make_distribution(stats.t)(df=nu)), (4, 2.6), [(4, 2), (0.5, 1), (1e6, 1e-12)]
    ),
    "InverseGamma": Family(
        lambda shape, scale: stats.invgamma(shape, scale=scale),
        (3.5, 2),
        [(3, 2), (0.05, 1), (1e-3, 1e-3), (1e9, 1e9), (3, 1e-12), (3, 1e12)],
    ),
    "Kumaraswamy": Family(
        lambda a, b: stats.exp(stats.log(stats.make_distribution(stats.beta)(a=1, b=b)) / a),
        (2.5, 3),
        [(2, 3), (0.1, 0.5), (50, 1e6)],
    ),
    "Laplace": make_location_scale_family(stats.laplace),
    "Logistic": make_location_scale_family(stats.logistic),
    "LogitNormal": Family(
        lambda mu, sd: stats.johnsonsb(-mu / sd, 1 / sd), (1.5, 2), [(1, 2), (0, 1e-6), (0, 20), (-30, 1), (20, 1)]
    ),
    "LogNormal": Family(
        lambda mu, sd: stats.lognorm(sd, scale=np.exp(mu)), (1.5, 2), [(1, 2), (0, 1e-8), (0, 30), (200, 1), (-200, 1)]
    ),
    "Moyal": make_location_scale_family(stats.moyal),
    "Normal": make_location_scale_family(stats.norm),
    "Pareto": Family(
        lambda shape, minimum: stats.pareto(shape, scale=minimum),
        (4, 2),
        [(3, 2), (0.05, 1), (1e6, 1), (3, 1e-12), (3, 1e12)],
    ),
    "Rice": Family(
        lambda nu, sd: stats.rice(nu / sd, scale=sd),
        (3.5, 2),
        [(3, 2), (1e-6, 1), (100, 1), (3e-12, 1e-12)],
        declare_by_keyword("Rice", "nu", "sigma"),
    ),
    "SkewNormal": Family(
        stats.skewnorm,
        (1.5, 1, 2),
        [(3, 1, 2), (1e3, 0, 1), (-50, 0, 1), (3, 1e9, 1), (3, 0, 1e-12)],
        declare_by_keyword("SkewNormal", "alpha", "mu", "sigma"),
    ),
    "SkewStudentT": Family(
        stats.jf_skew_t,
        (3, 3, 1, 2),
        [(2, 3, 1, 2), (0.3, 0.3, 0, 1), (100, 1, 0, 1), (1e6, 1e6, 0, 1), (2, 3, 1e9, 1)],
        declare_by_keyword("SkewStudentT", "a", "b", "mu", "sigma"),
    ),
    "StudentT": Family(
        stats.t,
        (4, 1.5, 2),
        [(4, 1, 2), (0.1, 0, 1), (1e9, 0, 1), (4, 1e9, 1), (4, 0, 1e-12)],
        declare_by_keyword("StudentT", "nu", "mu", "sigma"),
    ),
    "Triangular": Family(
        lambda low, high, mode: stats.triang((mode - low) / (high - low), low, high - low),
        (1, 4, 3),
        [(1, 4, 2), (0, 1, 0), (0, 1, 1), (0, 1e-12, 1e-13), (1e9, 1e9 + 4, 1e9 + 1)],
        declare_by_keyword("Triangular", "lower", "upper", "c"),
    ),
    "TruncatedNormal": Family(
        make_truncated_normal,
        (1, 2, 0.3, 4),
        [(1, 2, 0, 4), (0, 1, 30, np.inf), (0, 1, -np.inf, -8), (0, 1e6, 0, 1), (0, 1, 1, 1 + 1e-6)],
        declare_by_keyword("TruncatedNormal", "mu", "sigma", "lower", "upper"),
    ),
    "Uniform": Family(
        lambda low, high: stats.uniform(low, high - low), (1, 3.3), [(1, 3), (0, 1e-12), (-1e12, 1e12), (1e9, 1e9 + 1)]
    ),
    "VonMises": Family(
        lambda mu, kappa: stats.vonmises(kappa, mu), (2.3, 2), [(2, 2), (0, 1e-6), (np.pi, 50), (-3, 1e6)]
    ),
    "Wald": Family(
        lambda mu, lam: stats.invgauss(mu / lam, scale=lam), (2.6, 3), [(2, 3), (1, 1e-4), (1, 1e8), (1e-9, 1e-9)]
    ),
    "Weibull": Family(
        lambda shape, scale: stats.weibull_min(shape, scale=scale), (2, 3.5), [(2, 3), (0.05, 1), (1e4, 1), (2, 1e-12)]
    ),
    # Discrete
    "Bernoulli": Family(stats.bernoulli, (0.4,), [(0.3,), (0.5,), (1e-3,), (1 - 1e-9,)]),
    "BetaBinomial": Family(
        stats.betabinom,
        (10, 2.6, 3),
        [(10, 2, 3), (10, 0.01, 0.01), (10, 1e6, 1e6), (2000, 2, 3)],
        declare_by_keyword("BetaBinomial", "n", "alpha", "beta"),
    ),
    "Binomial": Family(stats.binom, (10, 0.35), [(10, 0.3), (10**9, 0.5), (10**9, 1e-9), (10, 0.999)]),
    "Categorical": Family(
        make_categorical, ([0.3, 0.3, 0.4],), [([0.2, 0.3, 0.5],), ([0.5, 0, 0.5 - 1e-9, 1e-9],), ([0.005] * 200,)]
    ),
    "DiscreteUniform": Family(
        lambda low, high: stats.randint(low, high + 1), (1, 7), [(1, 6), (-(10**9), 10**9), (10**9, 10**9 + 1)]
    ),
    "Geometric": Family(stats.geom, (0.4,), [(0.3,), (1e-9,), (0.999,)]),
    "HyperGeometric": Family(stats.hypergeom, (20, 9, 12), [(20, 7, 12), (10**5, 10**4, 10**3), (20, 19, 19)]),
    "NegativeBinomial": Family(
        stats.nbinom,
        (4, 0.4),
        [(3, 0.4), (0.01, 0.01), (3, 1e-8), (1e8, 1 - 1e-7)],
        declare_by_keyword("NegativeBinomial", "n", "p"),
    ),
    "OrderedLogistic": Family(
        make_ordinal_factory(special.expit),
        (1, [-1, 1]),
        [(0.5, [-1, 1]), (8, [-1, 1]), (0, [0, 1e-6])],
        declare_by_keyword("OrderedLogistic", "eta", "cutpoints"),
    ),
    "OrderedProbit": Family(
        make_ordinal_factory(special.ndtr),
        (1, [-1, 1]),
        [(0.5, [-1, 1]), (4, [-1, 1]), (0, [0, 1e-6])],
        declare_by_keyword("OrderedProbit", "eta", "cutpoints"),
    ),
    "Poisson": Family(stats.poisson, (3.5,), [(3,), (1e-3,), (1e9,)]),
    # Multivariate
    "Dirichlet": Family(
        stats.dirichlet, ([2, 3, 5],), [([2, 3, 4],), ([0.1] * 4,), ([0.01] * 3,), ([1e8] * 3,), ([0.5, 1e6, 2],)]
    ),
    "DirichletMultinomial": Family(
        lambda n, a: stats.dirichlet_multinomial(a, n),
        (10, [2, 3, 6]),
        [(10, [2, 3, 4]), (10, [0.01] * 3), (10**6, [2, 3, 4]), (1, [1e6] * 3)],
    ),
    "KroneckerNormal": Family(
        lambda first, second: make_multivariate_normal(np.zeros(6), np.kron(first, second)),
        (ROW_COVARIANCE, 1.5 * MODERATE),
        [(ROW_COVARIANCE, MODERATE), (ROW_COVARIANCE, COLLINEAR), (ROW_COVARIANCE, 1e-12 * MODERATE)],
        lambda first, second: pm.KroneckerNormal("x", np.zeros(6), covs=[first, second]),
    ),
    "MatrixNormal": Family(
        lambda mean, rows, columns: stats.matrix_normal(np.full((2, 3), mean), rows, columns),
        (1, ROW_COVARIANCE, 1.5 * MODERATE),
        [
            (1.0, ROW_COVARIANCE, MODERATE),
            (0.0, ROW_COVARIANCE, COLLINEAR),
            (1e9, ROW_COVARIANCE, MODERATE),
            (0.0, 1e-12 * ROW_COVARIANCE, MODERATE),
        ],
        lambda mean, rows, columns: pm.MatrixNormal("x", np.full((2, 3), mean), rowcov=rows, colcov=columns),
    ),
    "Multinomial": Family(
        stats.multinomial,
        (10, [0.25, 0.3, 0.45]),
        [(10, [0.2, 0.3, 0.5]), (10**9, [0.2, 0.3, 0.5]), (1, [0.2, 0.3, 0.5]), (10, [0.5, 0, 0.5])],
    ),
    "MvNormal": Family(
        make_multivariate_normal,
        (ZEROS, 1.5 * MODERATE),
        [(ZEROS, MODERATE), (ZEROS, COLLINEAR), (ZEROS, MIXED_UNITS), (ZEROS + 1e9, MODERATE)],
    ),
    "MvStudentT": Family(
        stats.multivariate_t,
        (ZEROS, 1.5 * MODERATE, 4),
        [
            (ZEROS, MODERATE, 4),
            (ZEROS, MODERATE, 0.3),
            (ZEROS, MODERATE, 1e8),
            (ZEROS, COLLINEAR, 4),
            (ZEROS + 1e9, MODERATE, 4),
        ],
        declare_by_keyword("MvStudentT", "mu", "scale", "nu"),
    ),
    "Wishart": Family(
        stats.wishart,
        (6, MODERATE),
        [(5, MODERATE), (3, MODERATE), (3.5, MODERATE), (1e6, MODERATE), (5, MIXED_UNITS), (5, COLLINEAR)],
    ),
    "ZeroSumNormal": Family(
        make_zero_sum_normal,
        (np.e, 4),
        [(2, 4), (1, 2), (1e-12, 3), (1e5, 30), (1e12, 30)],
        lambda sd, size: pm.ZeroSumNormal("x", sd, shape=size),
    ),
    # Built from others
    "GaussianRandomWalk": Family(
        make_random_walk,
        (0.8, 2, 4),
        [(0.5, 2, 4), (1e6, 1, 4), (0, 1e-12, 30)],
        lambda drift, sd, steps: pm.GaussianRandomWalk("x", drift, sd, init_dist=pm.Normal.dist(0, sd), steps=steps),
    ),
    "Mixture": Family(
        lambda weight, shape: stats.Mixture(
            [stats.make_distribution(stats.gamma)(a=a) for a in (1.0, shape)], weights=[weight, 1 - weight]
        ),
        (0.45, 4.0),
        [(0.3, 4.0), (1e-6, 4.0), (0.5, 0.05)],
        lambda weight, shape: pm.Mixture("x", [weight, 1 - weight], pm.Gamma.dist([1, shape], 1)),
    ),
    "NormalMixture": Family(
        make_normal_mixture,
        ([0.4, 0.6], [0, 3], [1, 1]),
        [([0.3, 0.7], [0, 3], [1, 1]), ([0.5, 0.5], [0, 100], [1, 1]), ([0.5, 0.5], [0, 0], [1e-3, 1e3])],
    ),
    "Truncated": Family(
        lambda low, high: stats.truncate(stats.Logistic(), low, high),
        (-0.7, 2),
        [(-1, 2), (20, np.inf), (0, 1e-6)],
        lambda low, high: pm.Truncated("x", pm.Logistic.dist(), low, None if high == np.inf else high),
    ),
}

NOT_SHARED = {
    "SciPy has no such distribution": """AR CAR GARCH11 ICAR DiscreteWeibull EulerMaruyama LKJCholeskyCov LKJCorr
        MvGaussianRandomWalk MvStudentTRandomWalk OrderedMultinomial PolyaGamma StickBreakingWeights Censored
        DiracDelta HurdleGamma HurdleLogNormal HurdleNegativeBinomial HurdlePoisson ZeroInflatedBinomial
        ZeroInflatedNegativeBinomial ZeroInflatedPoisson""",
    "improper": "Flat HalfFlat",
    "another name for one above": "Lognormal WishartBartlett",
    "a way to define one": """Continuous CustomDist DensityDist Discrete Distribution Interpolated RandomWalk Simulator
        SymbolicRandomVariable""",
}


def compute_ex_gaussian_log_density(x, mu, sd, nu):
    return -mp.log(nu) + (mu - x) / nu + (sd / nu) ** 2 / 2 + mp.log(mp.ncdf((x - mu) / sd - sd / nu))


def compute_skew_t_log_density(x, a, b, mu, sd):
    z = (x - mu) / mp.mpf(sd)
    tilt = z / mp.sqrt(a + b + z**2)
    constant = mp.mpf(2) ** (a + b - 1) * mp.beta(a, b) * mp.sqrt(a + b) * sd
    return (a + 0.5) * mp.log(1 + tilt) + (b + 0.5) * mp.log(1 - tilt) - mp.log(constant)


def compute_wishart_log_density(x, nu, scale):
    """Return the Wishart log density at the 3 × 3 matrix `x`, in mpmath's precision."""
    x = mp.matrix(x.tolist())
    scale = mp.matrix(scale.tolist())
    log_gamma = 1.5 * mp.log(mp.pi) + sum(mp.loggamma(mp.mpf(nu - j) / 2) for j in range(3))
    trace = sum((scale**-1 * x)[j, j] for j in range(3))
    return ((nu - 4) * mp.log(mp.det(x)) - trace - nu * mp.log(8 * mp.det(scale))) / 2 - log_gamma


def compute_zero_sum_log_density(x, sd, size):
    assert mp.fsum(x.tolist()) == 0
    return -mp.fsum((mp.mpf(entry) / sd) ** 2 for entry in x) / 2 - (size - 1) * mp.log(mp.sqrt(2 * mp.pi) * sd)


CANCELLING = np.r_[1e12, 0.3, np.zeros(26), -1e12, -0.3]  # its sum is exactly zero, but not as float64 adds it up
LIBRARY_FAULTS = [  # name, parameters, a point, the true log density, and what is wrong
    (
        "ExGaussian",
        (0, 1, 0.04),
        3.0,
        compute_ex_gaussian_log_density,
        "PyMC approximates it by a normal if nu ≤ sigma / 20",
    ),
    ("SkewStudentT", (100, 1, 0, 1), 60.0, compute_skew_t_log_density, "SciPy's 2^(a + b − 1) overflows, in integers"),
    ("SkewStudentT", (1e6, 1e6, 0, 1), 0.0, compute_skew_t_log_density, "SciPy's 2^(a + b − 1) overflows"),
    ("Wishart", (3.5, MODERATE), 3 * MODERATE, compute_wishart_log_density, "PyMC truncates nu to an integer"),
    (
        "ZeroSumNormal",
        (1e12, 30),
        CANCELLING,
        compute_zero_sum_log_density,
        "PyMC requires a mean within 1e-9 of 0 at any scale",
    ),
]


def compute_log_densities(name, parameters, point, true_log_density):
    """Return PyMC's, SciPy's and mpmath's log density at `point`, for the distribution `name` with `parameters`."""
    graph = pm.logp(build_model(name, parameters)["x"], point)
    pymc_value = pm.compile([], graph, mode="FAST_COMPILE")()
    with mp.workdps(50), np.errstate(all="ignore"):
        scipy_value = FAMILIES[name].claim(*parameters).logpdf(point)
        return float(pymc_value), float(scipy_value), float(true_log_density(point, *parameters))


def build_model(name, parameters):
    """Return a PyMC model whose one variable, "x", has the distribution `name` with `parameters`."""
    family = FAMILIES[name]
    with pm.Model() as model:
        if family.declare:
            family.declare(*parameters)
        else:
            getattr(pm, name)("x", *parameters)
    return model


def list_missing_distributions():
    """Return PyMC's distributions that are in neither `FAMILIES` nor `NOT_SHARED`."""
    return sorted(set(pm.distributions.__all__) - set(FAMILIES) - set(" ".join(NOT_SHARED.values()).split()))


def iter_outcomes(name, parameters, claimed_parameters=None, methods=METHODS):
    """Yield each of the `methods`, with its verdict and reason, for the distribution `name`.

    The model has the `parameters`. So does the claim, unless `claimed_parameters` are given.
    """
    model = build_model(name, parameters)
    claim = {"x": FAMILIES[name].claim(*(claimed_parameters or parameters))}

    def draw_from_pymc():
        return {"x": pm.draw(change_dist_size(model["x"], DRAWS_SHAPE), random_seed=1, mode="FAST_COMPILE")}

    runners = {
        "exact": lambda: verify(claim, model, "exact"),
        "default": lambda: verify(claim, model),
        "check": lambda: check(claim, draw_from_pymc()),
    }
    for method in methods:
        try:
            result = runners[method]()
        except Exception as error:
            yield method, "crash", f"{type(error).__name__}: {error}"
        else:
            yield method, result.verdict, result.worst_check.detail


def format_case(name, parameters):
    """Return the distribution `name` with its `parameters`, abbreviated for a table."""
    matrices = {"moderate": MODERATE, "collinear": COLLINEAR, "mixed units": MIXED_UNITS}

    def format_value(value):
        if np.ndim(value) == 2:
            return next((label for label, matrix in matrices.items() if matrix is value), f"matrix({value[0, 0]:g}, …)")
        if np.ndim(value) == 1:
            ellipsis = ", …" if len(value) > 4 else ""
            return f"[{', '.join(map(format_value, value[:4]))}{ellipsis}]"
        return f"{value:.10g}"

    return f"{name}({', '.join(map(format_value, parameters))})"


def main(names):
    warnings.simplefilter("ignore")
    counts = Counter()
    unexpected_rows = []
    faulty_cases = [format_case(name, parameters) for name, parameters, *_ in LIBRARY_FAULTS]
    for name in names:
        family = FAMILIES[name]
        cases = [("ordinary", family.cases[0], None), ("wrong", family.cases[0], family.wrong)]
        cases += [("extreme", parameters, None) for parameters in family.cases[1:]]
        for kind, parameters, claimed_parameters in cases:
            label = format_case(name, parameters)
            category = "a library is wrong" if label in faulty_cases else kind
            expected = "disagree" if claimed_parameters else "agree"
            suffix = ", wrong claim" if claimed_parameters else ""
            for method, verdict, reason in iter_outcomes(name, parameters, claimed_parameters):
                counts[category, method, verdict] += 1
                if verdict != expected:
                    unexpected_rows.append((label + suffix, method, verdict, reason))

    print(f"{len(names)} distributions; not accounted for: {', '.join(list_missing_distributions()) or 'none'}")
    print_header("claims", "method", *OUTCOMES)
    for category in ("ordinary", "extreme", "a library is wrong", "wrong"):
        for method in METHODS:
            print_row(category, method, *(counts[category, method, verdict] for verdict in OUTCOMES))
    print_header("case", "method", "verdict", "reason")
    for cells in unexpected_rows:
        print_row(*cells)
    print_header("where a library is wrong", "log density: PyMC", "SciPy", "mpmath", "why")
    for name, parameters, point, true_log_density, cause in LIBRARY_FAULTS:
        if name in names:
            log_densities = compute_log_densities(name, parameters, point, true_log_density)
            print_row(format_case(name, parameters), *(f"{value:.6f}" for value in log_densities), cause)


if __name__ == "__main__":
    main(sys.argv[1:] or list(FAMILIES))
