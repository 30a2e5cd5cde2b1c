"""Textbook models with their posteriors written in SciPy, and models that have no closed form.

Each function `define_NAME` adds its variables to the current PyMC model. Those in `GALLERY` return the posterior,
which has one plausible mistake if `mutation` is 1, and none if it is 0. The first line of such a function's docstring
is the start of what `derive` should print. `build_example(NAME)` returns the model and its posterior.
"""

import functools
from typing import NamedTuple

import numpy as np
import pymc as pm
import pytensor.tensor as pt
from scipy import integrate, special, stats

from bayestwin.comparisons import Claim
from bayestwin.comparisons.claim import ClaimLike
from bayestwin.comparisons.studies.data import load_coal_mining, load_eight_schools
from bayestwin.models.numerics.inverse_wishart import InverseWishart

_rng = np.random.default_rng(0)
COUNTS = np.array([4, 7, 5])
TIMES = np.array([0.8, 2.4, 1.1, 0.3, 3.0])
Y = _rng.normal(2, 1.5, 12)
ROWS = _rng.normal([1, -1, 0], [1, 2, 0.5], (15, 3))
DESIGN = np.column_stack([np.ones(12), _rng.normal(size=(12, 2))])

GALLERY = {}  # by name, the function that defines each model with a closed form
REFUSED = {}  # by name, the function that defines each model without one
EXPECTED_CONDITIONALS = {}  # for each of those, the family of each full conditional that has one


class Answer(NamedTuple):
    """A posterior as a claim, with its means and sds by variable, and its log evidence where that is derived."""

    claim: ClaimLike
    mean: dict
    sd: dict
    log_evidence: float | None = None


def register_example(define):
    """Add the function `define` to `GALLERY`, and return it."""
    GALLERY[define.__name__.removeprefix("define_")] = define
    return define


def register_refusal(**conditionals):
    """Return a decorator that adds a model to `REFUSED`, with the families of its full `conditionals` by variable."""

    def register(define):
        name = define.__name__.removeprefix("define_")
        REFUSED[name] = define
        EXPECTED_CONDITIONALS[name] = conditionals
        return define

    return register


def build_example(name, mutation=0, **settings):
    """Return the model called `name`, defined with `settings`, and its `Answer` with `mutation`, if it has one."""
    with pm.Model() as model:
        answer = GALLERY[name](mutation, **settings) if name in GALLERY else REFUSED[name](**settings)
    if isinstance(answer, dict):
        means = {key: factor.mean() if callable(factor.mean) else factor.mean for key, factor in answer.items()}
        sds = {key: np.sqrt(_get_variance(factor)) for key, factor in answer.items()}
        answer = Answer(answer, means, sds)
    return model, answer


def _get_variance(distribution):
    return distribution.var() if hasattr(distribution, "var") else np.diag(distribution.cov)


def create_gamma(shape, rate):
    """Return SciPy's gamma distribution with this `shape` and `rate`."""
    return stats.gamma(shape, scale=1 / np.asarray(rate))


def create_normal(precision, information):
    """Return SciPy's multivariate normal with this `precision` Λ and `information` vector Λμ."""
    covariance = np.linalg.inv(precision)
    return stats.multivariate_normal(covariance @ information, covariance)


# One variable, one family


@register_example
def define_poisson_gamma(mutation):
    """rate | y ~ Gamma(shape=19, rate=5)"""
    pm.Poisson("y", pm.Gamma("rate", 3, 2), observed=COUNTS)
    log_evidence = special.gammaln(19) - 19 * np.log(5) - np.log(2) + 3 * np.log(2) - special.gammaln(COUNTS + 1).sum()
    return Answer({"rate": create_gamma(19 - mutation, 5)}, {"rate": 3.8}, {"rate": 19**0.5 / 5}, log_evidence)


@register_example
def define_a_billion_counts(mutation):
    """rate | y ~ Gamma(shape=1e+09, rate=1)"""
    pm.Poisson("y", pm.Gamma("rate", 1, 1e-9), observed=10**9)
    return {"rate": create_gamma(1 + 1e9 + 3 * mutation, 1 + 1e-9)}  # 3 is 1e-4 sd


@register_example
def define_no_counts_under_a_vague_prior(mutation):
    """rate | y ~ Gamma(shape=0.001, rate=3.001)"""
    pm.Poisson("y", pm.Gamma("rate", 0.001, 0.001), observed=[0, 0, 0])
    return {"rate": create_gamma(0.001, 3.001 - 0.001 * mutation)}


@register_example
def define_rates_of_many_groups(mutation):
    """rates | y ~ Gamma(shape=[2, 3, …, 31], rate=[1.5, 2.5, …, 30.5])"""
    counts = np.arange(30)
    exposure = np.arange(1, 31)
    pm.Poisson("y", pm.Gamma("rates", 2, 0.5, shape=30) * exposure, observed=counts)
    return {"rates": create_gamma(2 + counts + mutation * (counts == 17), 0.5 + exposure)}


@register_example
def define_censored_lifetimes(mutation):
    """rate | y ~ Gamma(shape=5, rate=7.2)"""
    pm.Censored("y", pm.Exponential.dist(pm.Gamma("rate", 2, 1)), upper=2, observed=np.minimum(TIMES, 2))
    return {"rate": create_gamma(2 + 3 + 2 * mutation, 1 + np.minimum(TIMES, 2).sum())}


@register_example
def define_gamma_rate(mutation):
    """rate | y ~ Gamma(shape=14.5, rate=8.6)"""
    pm.Gamma("y", 2.5, pm.Gamma("rate", 2, 1), observed=TIMES)
    return {"rate": create_gamma(2 + (2.5 - 1.5 * mutation) * 5, 1 + TIMES.sum())}


@register_example
def define_inverse_gamma_scale(mutation):
    """scale | y ~ Gamma(shape=17,"""
    pm.InverseGamma("y", 3, pm.Gamma("scale", 2, 1), observed=TIMES)
    return {"scale": create_gamma(17, 1 + (TIMES ** (2 * mutation - 1)).sum())}


@register_example
def define_weibull_rate(mutation):
    """rate | y ~ Gamma(shape=7, rate=17.7)"""
    pm.Weibull("y", 2, pm.Gamma("rate", 2, 1) ** -0.5, observed=TIMES)
    return {"rate": create_gamma(7, 1 + (TIMES ** (2 - mutation)).sum())}


@register_example
def define_pareto_shape(mutation):
    """index | y ~ Gamma(shape=7,"""
    pm.Pareto("y", pm.Gamma("index", 2, 1), 0.25, observed=TIMES)
    return {"index": create_gamma(7, 1 + np.log(TIMES / (0.25 + 0.05 * mutation)).sum())}


@register_example
def define_laplace_scale(mutation):
    """scale | y ~ InverseGamma(shape=15,"""
    pm.Laplace("y", 2, pm.InverseGamma("scale", 3, 1), observed=Y)
    return {"scale": stats.invgamma(3 + 12 / (1 + mutation), scale=1 + np.abs(Y - 2).sum())}


@register_example
def define_normal_precision(mutation):
    """tau | y ~ Gamma(shape=8,"""
    pm.Normal("y", 2, tau=pm.Gamma("tau", 2, 1), observed=Y)
    return {"tau": create_gamma(8, 1 + np.sum((Y - 2) ** 2) / (2 - mutation))}


@register_example
def define_normal_variance(mutation):
    """variance | y ~ InverseGamma(shape=9,"""
    pm.Normal("y", 2, pt.sqrt(pm.InverseGamma("variance", 3, 2)), observed=Y)
    return {"variance": stats.invgamma(9 - mutation / 2, scale=2 + np.sum((Y - 2) ** 2) / 2)}


@register_example
def define_normal_sd_under_the_reference_prior(mutation):
    """sigma² | y ~ InverseGamma(shape=6,"""
    sigma = pm.HalfFlat("sigma")
    pm.Potential("prior", -pt.log(sigma))
    pm.Normal("y", 2, sigma, observed=Y)
    return {"sigma": stats.gengamma(6 - mutation / 2, -2, scale=np.sqrt(np.sum((Y - 2) ** 2) / 2))}


@register_example
def define_normal_mean(mutation):
    """mu | y ~ Normal(mean="""
    pm.Normal("y", pm.Normal("mu", 1, 3), 1.5, observed=Y)
    precision = 1 / 3 ** (2 - mutation) + 12 / 2.25
    return {"mu": stats.norm((1 / 9 + Y.sum() / 2.25) / precision, precision**-0.5)}


@register_example
def define_a_mean_far_from_zero(mutation):
    """mu | y ~ Normal(mean=1e+06, sd=0.00288675)"""
    pm.Normal("y", pm.Flat("mu"), 0.01, observed=1e6 + Y / 100)
    return {"mu": stats.norm(np.mean(1e6 + Y / 100) + mutation * 3e-7, 0.01 / 12**0.5)}  # 1e-4 sd


@register_example
def define_log_normal_location(mutation):
    """mu | y ~ Normal(mean="""
    pm.LogNormal("y", pm.Normal("mu", 0, 1), 0.5, observed=TIMES)
    return {"mu": stats.norm(4 * (np.log(TIMES).sum() + mutation * 0.125) / 21, 21**-0.5)}


@register_example
def define_log_normal_median(mutation):
    """median | y ~ LogNormal(mu="""
    pm.LogNormal("y", pt.log(pm.LogNormal("median", 0, 1)), 0.5, observed=TIMES)
    return {"median": stats.lognorm(21**-0.5, scale=np.exp((4 * np.log(TIMES).sum() - mutation) / 21))}


@register_example
def define_binomial_beta(mutation):
    """p | y ~ Beta(a=17, b=11)"""
    pm.Binomial("y", 20, pm.Beta("p", 4, 4), observed=13)
    posterior = stats.beta(17 - mutation, 11 - mutation)
    return Answer(
        {"p": posterior}, {"p": posterior.mean()}, {"p": posterior.std()}, stats.betabinom.logpmf(13, 20, 4, 4)
    )


@register_example
def define_all_heads_under_jeffreys_prior(mutation):
    """p | y ~ Beta(a=12.5, b=0.5)"""
    pm.Bernoulli("y", pm.Beta("p", 0.5, 0.5), observed=np.ones(12))
    return {"p": stats.beta(12.5, 0.5 + mutation / 2)}


@register_example
def define_negative_binomial_beta(mutation):
    """p | y ~ Beta(a=14, b=19)"""
    pm.NegativeBinomial("y", n=4, p=pm.Beta("p", 2, 3), observed=COUNTS)
    return {"p": stats.beta(2 + 12, 3 + 16 - 12 * mutation)}


@register_example
def define_geometric_beta(mutation):
    """p | y ~ Beta(a=4, b=14)"""
    pm.Geometric("y", pm.Uniform("p"), observed=COUNTS)
    return {"p": stats.beta(4, 1 + 16 - 3 * (1 - mutation))}


@register_example
def define_a_beta_written_as_potentials(mutation):
    """p | data ~ Beta(a=8, b=4)"""
    p = pm.Flat("p", initval=0.5)
    pm.Potential("heads", 7 * pt.log(p))
    pm.Potential("tails", 3 * pt.log1p(-p))
    return {"p": stats.beta(8 - mutation, 4 - mutation)}


@register_example
def define_multinomial_dirichlet(mutation):
    """p | y ~ Dirichlet(concentration=[5, 9, 8])"""
    pm.Multinomial("y", 16, pm.Dirichlet("p", [1, 2, 3]), observed=COUNTS)
    posterior = stats.dirichlet(COUNTS + np.array([1, 2, 3 - mutation]))
    log_evidence = stats.dirichlet_multinomial.logpmf(COUNTS, [1, 2, 3], 16)
    return Answer({"p": posterior}, {"p": posterior.mean()}, {"p": posterior.var() ** 0.5}, log_evidence)


@register_example
def define_categorical_with_a_sparse_prior(mutation):
    """p | y ~ Dirichlet(concentration=[5.1, 0.1, 0.1, 0.1])"""
    pm.Categorical("y", pm.Dirichlet("p", np.full(4, 0.1)), observed=np.zeros(5, dtype=int))
    return {"p": stats.dirichlet([5.1 - mutation / 10, 0.1, 0.1, 0.1])}


@register_example
def define_uniform_pareto(mutation):
    """top | y ~ Pareto(shape=6, minimum=9.5)"""
    pm.Uniform("y", 0, pm.Pareto("top", 2, 4), observed=[2.1, 7.3, 9.5, 4])
    return {"top": stats.pareto(6, scale=4 if mutation else 9.5)}


@register_example
def define_precision_matrix(mutation):
    """precision | x ~ Wishart(dof=20,"""
    pm.MvNormal("x", np.zeros(3), tau=pm.Wishart("precision", 5, np.eye(3) / 2), observed=ROWS)
    return {"precision": stats.wishart(20, np.linalg.inv(2 ** (1 - 2 * mutation) * np.eye(3) + ROWS.T @ ROWS))}


@register_example
def define_covariance_matrix(mutation):
    """covariance | x ~ InverseWishart(dof=20.5,"""
    pm.MvNormal("x", np.zeros(3), InverseWishart("covariance", np.eye(3), 5.5), observed=ROWS)
    return {"covariance": stats.invwishart(20.5 - mutation, np.eye(3) + ROWS.T @ ROWS)}


@register_example
def define_which_die(mutation):
    """die | y ~ Categorical(values=[1, 2, 3], p=["""
    faces = np.array([4, 8, 12, 20])
    prior = np.array([0.4, 0.3, 0.2, 0.1])
    pm.DiscreteUniform("y", 1, pt.as_tensor(faces)[pm.Categorical("die", prior)], observed=COUNTS)
    weights = prior * (faces >= 7) / faces ** (3 - mutation)
    return {"die": stats.rv_discrete(values=(range(4), weights / weights.sum()))()}


@register_example
def define_who_is_ill(mutation):
    """ill | y ~ Bernoulli(p=["""
    pm.Normal("y", 3 * pm.Bernoulli("ill", 0.2, shape=12), 1, observed=Y)
    return {"ill": stats.bernoulli(special.expit((1 - mutation) * special.logit(0.2) + 3 * Y - 4.5))}


@register_example
def define_thinned_counts(mutation):
    """n | y: by a sum over"""
    pm.Binomial("y", pm.Poisson("n", 10), 0.25, observed=30)
    posterior = stats.poisson(7.5, loc=30 - mutation)
    return Answer({"n": posterior}, {"n": posterior.mean()}, {"n": posterior.std()}, stats.poisson.logpmf(30, 2.5))


# Multivariate normal posteriors


@register_example
def define_regression_with_known_noise(mutation):
    """w | y ~ MultivariateNormal(mean=["""
    pm.Normal("y", DESIGN @ pm.Normal("w", 1, 2, shape=3), 1.5, observed=Y)
    posterior = create_normal(DESIGN.T @ DESIGN / 2.25 + np.eye(3) / 4, DESIGN.T @ Y / 2.25 + (1 - mutation) / 4)
    log_evidence = stats.multivariate_normal(DESIGN.sum(axis=1), 4 * DESIGN @ DESIGN.T + 2.25 * np.eye(12)).logpdf(Y)
    return Answer({"w": posterior}, {"w": posterior.mean}, {"w": np.diag(posterior.cov) ** 0.5}, log_evidence)


@register_example
def define_gaussian_process(mutation):
    """f | y ~ MultivariateNormal(mean=["""
    x = np.linspace(-5, 5, 40)
    kernel = np.exp(-(np.subtract.outer(x, x) ** 2) / 2) + 1e-4 * np.eye(40)
    pm.Normal("y", pm.MvNormal("f", np.zeros(40), kernel), 0.2, observed=np.sin(x))
    gain = np.linalg.solve(kernel + 0.2 ** (2 - mutation) * np.eye(40), kernel).T
    return {"f": stats.multivariate_normal(gain @ np.sin(x), kernel - gain @ kernel)}


@register_example
def define_kalman_smoother(mutation, steps=50):
    """x | y ~ MultivariateNormal(mean=["""
    y = np.cumsum(np.random.default_rng(1).normal(size=steps))
    pm.Normal("y", pm.GaussianRandomWalk("x", init_dist=pm.Normal.dist(), steps=steps - 1), 0.5, observed=y)
    differences = (np.eye(steps) - np.eye(steps, k=-1))[mutation:]  # the mutation omits the first state's prior
    return {"x": create_normal(differences.T @ differences + 4 * np.eye(steps), 4 * y)}


@register_example
def define_hierarchy_with_known_variances(mutation):
    """(mu, theta) | y ~ MultivariateNormal(mean=["""
    effects, errors = load_eight_schools()
    pm.Normal("y", pm.Normal("theta", pm.Normal("mu", 0, 5), 4, shape=8), errors, observed=effects)
    prior = 25 + np.diag([0, *[4 ** (2 - mutation)] * 8])
    posterior = create_normal(np.linalg.inv(prior) + np.diag([0, *errors**-2.0]), np.r_[0, effects / errors**2])
    mean = {"mu": posterior.mean[0], "theta": posterior.mean[1:]}
    sds = np.diag(posterior.cov) ** 0.5
    return Answer(Claim(mean, posterior.cov, family="normal"), mean, {"mu": sds[0], "theta": sds[1:]})


# Joint forms


def _create_density_answer(log_density, mean, sd, log_evidence=None):
    return Answer(Claim(log_density=log_density), mean, sd, log_evidence)


@register_example
def define_normal_gamma(mutation):
    """tau | y ~ Gamma(shape=8,"""
    tau = pm.Gamma("tau", 2, 1)
    pm.Normal("y", pm.Normal("mu", 1, tau=0.5 * tau), tau=tau, observed=Y)
    center = (0.5 + Y.sum()) / 12.5
    rate = 1 + 6 * Y.var() + (1 - mutation) * 0.5 * 12 / 12.5 * (Y.mean() - 1) ** 2 / 2

    def log_density(values):
        return create_gamma(8, rate).logpdf(values["tau"]) + stats.norm.logpdf(
            values["mu"], center, (12.5 * values["tau"]) ** -0.5
        )

    return _create_density_answer(
        log_density,
        {"tau": 8 / rate, "mu": center},
        {"tau": 8**0.5 / rate, "mu": (rate / 7 / 12.5) ** 0.5},
    )


@register_example
def define_regression_with_unknown_noise(mutation, design=DESIGN, y=Y):
    """variance | y ~ InverseGamma(shape=9,"""
    n_rows, n_terms = design.shape
    sigma = pt.sqrt(pm.InverseGamma("variance", 3, 2))
    pm.Normal("y", design @ pm.Normal("w", 0, 2 * sigma, shape=n_terms), sigma, observed=y)
    unit_normal = create_normal(design.T @ design + np.eye(n_terms) / 4, design.T @ y)
    noise = stats.invgamma(3 + (n_rows + n_terms * mutation) / 2, scale=2 + y @ (y - design @ unit_normal.mean) / 2)

    def log_density(values):
        z = unit_normal.mean + (values["w"] - unit_normal.mean) / np.sqrt(values["variance"])[:, None]
        return noise.logpdf(values["variance"]) + unit_normal.logpdf(z) - n_terms / 2 * np.log(values["variance"])

    log_evidence = None
    if y is Y:  # its marginal is a Student-t with a dimension for each row
        log_evidence = stats.multivariate_t.logpdf(y, 0 * y, 2 / 3 * (np.eye(12) + 4 * design @ design.T), df=6)
    sd = {"variance": noise.std(), "w": np.sqrt(noise.mean() * np.diag(unit_normal.cov))}
    return _create_density_answer(log_density, {"variance": noise.mean(), "w": unit_normal.mean}, sd, log_evidence)


@register_example
def define_normal_inverse_wishart(mutation):
    """covariance | x ~ InverseWishart(dof=20,"""
    covariance = InverseWishart("covariance", np.eye(3), 5)
    pm.MvNormal("x", pm.MvNormal("mean", np.zeros(3), covariance / 2), covariance, observed=ROWS)
    center = ROWS.sum(axis=0) / 17
    kappa = 17 - 2 * mutation
    marginal = stats.invwishart(20, np.eye(3) + ROWS.T @ ROWS - 17 * np.outer(center, center))

    def log_density(values):
        covariance = values["covariance"]
        residuals = values["mean"] - center
        squares = np.vecdot(residuals, np.matvec(np.linalg.inv(covariance), residuals))
        return marginal.logpdf(covariance.T) - (kappa * squares + np.linalg.slogdet(covariance)[1]) / 2

    sd = {"covariance": marginal.var() ** 0.5, "mean": np.sqrt(np.diag(marginal.mean()) / 17)}
    return _create_density_answer(log_density, {"covariance": marginal.mean(), "mean": center}, sd)


# With summation or quadrature


def _integrate_moments(log_marginal, compute_moments):
    """Return the means and sds by variable, and the log evidence, by adaptive quadrature over a hyperparameter t > 0.

    `log_marginal(t)` is log p(t, data), and `compute_moments(t)` gives each variable's mean and variance given t.
    """
    sizes = {name: np.size(mean) for name, (mean, _) in compute_moments(1.0).items()}
    offset = log_marginal(1.0)

    def evaluate_integrand(t):
        means, variances = map(np.hstack, zip(*compute_moments(t).values(), strict=True))
        return np.exp(log_marginal(t) - offset) * np.r_[1, means, variances + means**2]

    def split_by_variable(entries):
        return dict(zip(sizes, np.split(entries, np.cumsum(list(sizes.values()))[:-1]), strict=True))

    integrals = integrate.quad_vec(evaluate_integrand, 0, np.inf, epsrel=1e-11)[0]
    mean, second_moment = np.split(integrals[1:] / integrals[0], 2)
    sd = np.sqrt(second_moment - mean**2)
    return split_by_variable(mean), split_by_variable(sd), offset + np.log(integrals[0])


@functools.cache
def _integrate_eight_schools():
    effects, errors = load_eight_schools()

    def compute_moments(tau):
        prior = 25 + np.diag([0, *[tau**2] * 8])
        gain = np.linalg.solve(prior[1:, 1:] + np.diag(errors**2), prior[1:]).T
        mean = gain @ effects
        variance = np.diag(prior - gain @ prior[1:])
        return {"tau": (tau, 0), "mu": (mean[0], variance[0]), "theta": (mean[1:], variance[1:])}

    def log_marginal(tau):
        likelihood = stats.multivariate_normal(np.zeros(8), 25 + np.diag(tau**2 + errors**2))
        return stats.halfcauchy.logpdf(tau, scale=5) + likelihood.logpdf(effects)

    return _integrate_moments(log_marginal, compute_moments)


@register_example
def define_eight_schools_centred(mutation):
    """tau | y: by quadrature"""
    effects, errors = load_eight_schools()
    theta = pm.Normal("theta", pm.Normal("mu", 0, 5), pm.HalfCauchy("tau", 5), shape=8)
    pm.Normal("y", theta, errors, observed=effects)

    def log_density(values):
        theta_terms = stats.norm.logpdf(values["theta"], values["mu"][:, None], values["tau"][:, None])
        likelihood_terms = stats.norm.logpdf(effects, values["theta"], errors)
        mu_term = stats.norm.logpdf(values["mu"], 0, 5)
        tau_term = stats.halfcauchy.logpdf(values["tau"], scale=5 - mutation)
        return (theta_terms + likelihood_terms).sum(axis=1) + mu_term + tau_term

    return _create_density_answer(log_density, *_integrate_eight_schools())


@register_example
def define_pump_failures(mutation):
    """beta | y: by quadrature

    Gaver and O'Muircheartaigh's (1987) data, under Gelfand and Smith's (1990) model.
    """
    failures = np.array([5, 1, 5, 14, 3, 19, 1, 1, 4, 22])
    hours = np.array([94.32, 15.72, 62.88, 125.76, 5.24, 31.44, 1.048, 1.048, 2.096, 10.48])
    rates = pm.Gamma("rates", 1.8, pm.Gamma("beta", 0.01, 1), shape=10)
    pm.Poisson("y", rates * hours, observed=failures)

    def log_marginal(beta):
        return create_gamma(0.01, 1).logpdf(beta) + stats.nbinom.logpmf(failures, 1.8, beta / (beta + hours)).sum(
            axis=-1
        )

    def compute_moments(beta):
        return {"beta": (beta, 0), "rates": create_gamma(1.8 + failures, beta + hours).stats()}

    def log_density(values):
        beta = values["beta"][:, None]
        log_likelihood = stats.nbinom.logpmf(failures, 1.8, beta / (beta + hours)).sum(axis=1)
        conditional = create_gamma(1.8 + failures, beta ** (1 - 2 * mutation) + hours)
        return (
            log_likelihood
            + create_gamma(0.01, 1).logpdf(values["beta"])
            + conditional.logpdf(values["rates"]).sum(axis=1)
        )

    return _create_density_answer(log_density, *_integrate_moments(log_marginal, compute_moments))


@register_example
def define_change_point(mutation):
    """switch | y: by a sum over 111 values, exactly"""
    years, counts = load_coal_mining()
    switch = pm.DiscreteUniform("switch", years[0], years[-1])
    pm.Poisson("y", pt.switch(years <= switch, pm.Exponential("early", 1), pm.Exponential("late", 1)), observed=counts)
    is_early = years[:, None] >= years + mutation  # (switch, year)
    shapes = 1 + np.array([is_early @ counts, ~is_early @ counts])
    rates = 1 + np.array([is_early.sum(axis=1), (~is_early).sum(axis=1)])
    log_weights = (special.gammaln(shapes) - shapes * np.log(rates)).sum(axis=0) - special.gammaln(counts + 1).sum()
    weights = special.softmax(log_weights)
    mean = np.vstack([years, shapes / rates]) @ weights
    sd = np.sqrt(np.vstack([(years - mean[0]) ** 2, shapes * (shapes + 1) / rates**2 - mean[1:, None] ** 2]) @ weights)

    def log_density(values):
        k = np.clip(values["switch"] - years[0], 0, 110).astype(int)
        log_conditional = create_gamma(shapes[:, k], rates[:, k]).logpdf([values["early"], values["late"]]).sum(axis=0)
        return np.where(years[k] == values["switch"], log_weights[k] + log_conditional, -np.inf)

    moments = [dict(zip(["switch", "early", "late"], moment, strict=True)) for moment in (mean, sd)]
    return _create_density_answer(log_density, *moments, special.logsumexp(log_weights) - np.log(111))


@register_example
def define_a_constraint_as_a_potential(mutation):
    """x | data: by quadrature"""
    pm.Potential("above", pt.switch(pm.Normal("x") > 1, 0, -np.inf))
    posterior = stats.truncnorm(1 + mutation / 1000, np.inf)
    return Answer({"x": posterior}, {"x": posterior.mean()}, {"x": posterior.std()}, stats.norm.logsf(1))


@register_example
def define_a_student_t_is_no_normal(mutation):
    """x: by quadrature"""
    pm.StudentT("x", nu=400, mu=1, sigma=2)
    posterior = stats.t(400, 1, 2)
    return Answer({"x": stats.norm(1, posterior.std()) if mutation else posterior}, {"x": 1}, {"x": posterior.std()}, 0)


@register_example
def define_two_modes(mutation):
    """x | y: by quadrature"""
    pm.Normal("y", abs(pm.Normal("x", 1, 10)), 0.1, observed=20)
    precision = 100.01
    means = np.array([2000.01, -1999.99]) / precision
    log_weights = stats.norm.logpdf([20, -20], 1, 100.01**0.5)
    weights = special.softmax(log_weights)
    components = stats.norm(means[: 2 - mutation], precision**-0.5)  # the mutation omits a mode
    return _create_density_answer(
        lambda values: special.logsumexp(components.logpdf(values["x"][:, None]) + log_weights[: 2 - mutation], axis=1),
        {"x": weights @ means},
        {"x": np.sqrt(weights @ means**2 + 1 / precision - (weights @ means) ** 2)},
        special.logsumexp(log_weights),
    )


@register_example
def define_bioassay(mutation):
    """a, b | y: by quadrature

    Racine, Grieve, Flühler and Smith's (1986) data. The expected moments come from a fine, uniform grid.
    """
    doses = np.array([-0.86, -0.3, -0.05, 0.73])
    deaths = np.array([0, 1, 3, 5])
    pm.Binomial("y", 5, logit_p=pm.Normal("a", 0, 10) + pm.Normal("b", 0, 10) * doses, observed=deaths)

    def log_density(values):
        logits = values["a"][:, None] + values["b"][:, None] * doses
        terms = deaths * special.log_expit(logits) + (5 - deaths) * special.log_expit(-logits)
        log_likelihood = (terms + np.log(special.comb(5, deaths))).sum(axis=1)
        return log_likelihood + stats.norm.logpdf([values["a"], values["b"]], 0, 10 + mutation).sum(axis=0)

    grid = dict(zip("ab", np.mgrid[-12:20:0.1, -10:70:0.2].reshape(2, -1), strict=True))
    log_weights = log_density(grid)
    mean = {name: special.softmax(log_weights) @ value for name, value in grid.items()}
    sd = {name: np.sqrt(special.softmax(log_weights) @ (value - mean[name]) ** 2) for name, value in grid.items()}
    return _create_density_answer(log_density, mean, sd, special.logsumexp(log_weights) + np.log(0.02))


# No closed form


@register_refusal()
def define_logistic_regression():
    pm.Bernoulli("y", logit_p=DESIGN @ pm.Normal("w", shape=3), observed=Y > 2)


@register_refusal()
def define_poisson_regression():
    pm.Poisson("y", pt.exp(DESIGN @ pm.Normal("w", shape=3)), observed=np.arange(12) % 5)


@register_refusal()
def define_robust_regression():
    pm.StudentT("y", nu=4, mu=DESIGN @ pm.Normal("w", shape=3), sigma=1, observed=Y)


@register_refusal(tau="Gamma")
def define_lasso():
    pm.Normal("y", DESIGN @ pm.Laplace("w", 0, 1, shape=3), tau=pm.Gamma("tau", 2, 1), observed=Y)


@register_refusal()
def define_three_near_normals():
    pm.StudentT("x", nu=400, mu=0, sigma=1, shape=3)


@register_refusal(w="MultivariateNormal")
def define_horseshoe():
    pm.Normal("y", DESIGN @ pm.Normal("w", 0, pm.HalfCauchy("scales", 1, shape=3)), 1, observed=Y)


@register_refusal(weights="Dirichlet", z="Categorical", means="Normal")
def define_gaussian_mixture():
    z = pm.Categorical("z", pm.Dirichlet("weights", np.ones(3)), shape=45)
    pm.Normal("y", pm.Normal("means", 0, 3, shape=3)[z], 1, observed=ROWS.ravel())


@register_refusal()
def define_stochastic_volatility():
    pm.Normal("y", 0, pt.exp(pm.GaussianRandomWalk("h", init_dist=pm.Normal.dist(), steps=11)), observed=Y)


@register_refusal(scores="Normal", loadings="Normal")
def define_factor_analysis():
    pm.Normal("y", pm.Normal("scores", shape=15)[:, None] * pm.Normal("loadings", shape=3), 1, observed=ROWS)


@register_refusal(mu="Normal")
def define_hierarchical_logits():
    pm.Binomial("y", 10, logit_p=pm.Normal("logits", pm.Normal("mu"), 1, shape=3), observed=COUNTS)


@register_refusal()
def define_ising_chain():
    spins = 2 * pm.Bernoulli("spins", 0.5, shape=40) - 1
    pm.Potential("coupling", 0.3 * spins[1:] * spins[:-1])


@register_refusal()
def define_an_improper_posterior():
    pm.Bernoulli("y", logit_p=pm.Flat("a"), observed=[1, 1, 1])
