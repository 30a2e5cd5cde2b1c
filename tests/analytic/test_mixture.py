"""Textbook EM: by hand, against scikit-learn, and as the reference for the fast path."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import special, stats
from sklearn import mixture as sklearn_mixture

from bayestwin.analytic import GaussianMixture, MixturePrior, gaussian
from bayestwin.analytic.clustering.covariance import CovarianceType
from bayestwin.analytic.clustering.parameters import Conjugate
from bayestwin.analytic.mixture import e_step, em, m_step, posterior
from bayestwin.analytic.numerics.moments import Moments
from helpers import make_default_prior, simulate_clusters


def constrain(covariances, weights, covariance_type):
    """Return the constrained M step's covariances (K, D, D), from the unconstrained ones."""
    identity = np.eye(covariances.shape[-1])
    return {
        "full": covariances,
        "tied": np.broadcast_to(np.tensordot(weights, covariances, 1), covariances.shape),
        "diag": covariances * identity,
        "spherical": np.trace(covariances, axis1=1, axis2=2)[:, None, None] / len(identity) * identity,
    }[covariance_type]


def test_one_step_by_hand():
    x = np.array([[0.0], [2.0]])
    near = special.expit(2)  # N(0 | 0, 1) / [N(0 | 0, 1) + N(0 | 2, 1)]
    responsibilities, log_likelihood = e_step(x, np.full(2, 0.5), x, np.ones((2, 1, 1)))
    assert_allclose(responsibilities, [[near, 1 - near], [1 - near, near]])
    assert_allclose(log_likelihood, 2 * np.log(stats.norm.pdf([0, 2]).mean()))
    after = m_step(x, responsibilities)
    assert_allclose(after.means.ravel(), [2 * (1 - near), 2 * near])
    assert_allclose(after.covariances.ravel(), 4 * near * (1 - near))


@pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")
@pytest.mark.parametrize("covariance_type", list(map(CovarianceType, ["full", "tied", "diag", "spherical"])))
@pytest.mark.parametrize(("seed", "rows", "columns"), [(0, 120, 1), (1, 20_000, 3), (2, 600, 33)])
def test_the_fast_path_and_scikit_learn_take_the_textbook_steps(covariance_type, seed, rows, columns):
    """The larger tables reach the fast path's blocks and its shortcut for many columns."""
    x = simulate_clusters(seed, rows, columns, separation=1)
    steps = 4
    weights = np.array([0.2, 0.3, 0.5])
    means = x[:3]
    covariances = np.tile(9.0 * columns * np.eye(columns), (3, 1, 1))
    settings = {"covariance_type": str(covariance_type), "weights_init": weights, "means_init": means, "tol": 0}
    settings |= {"precisions_init": covariance_type.sklearn_layout.pack(np.linalg.inv(covariances)), "max_iter": steps}
    fast = GaussianMixture(3, **settings).fit(x)
    sklearn_fit = sklearn_mixture.GaussianMixture(3, reg_covar=0, init_params="random", random_state=0, **settings).fit(
        x
    )

    log_likelihoods = []
    for _ in range(steps):
        previous_means = means
        responsibilities, log_likelihood = e_step(x, weights, means, covariances)
        log_likelihoods.append(log_likelihood)
        weights, means, covariances = m_step(x, responsibilities)
        covariances = constrain(covariances, weights, covariance_type)
    responsibilities, log_likelihood = e_step(x, weights, means, covariances)

    for other in (fast, sklearn_fit):
        assert_allclose(other.weights_, weights, rtol=1e-9)
        assert_allclose(other.means_, means, atol=1e-9)
        assert_allclose(other.covariances_, covariance_type.sklearn_layout.pack(covariances), atol=1e-9)
        assert np.abs(other.means_ - previous_means).max() > 1e-6
    assert_allclose(fast.lower_bounds_ * rows, log_likelihoods, rtol=1e-12)
    assert_allclose(fast.log_likelihood_, log_likelihood, rtol=1e-12)
    assert_allclose(fast.predict_proba(x), responsibilities, atol=1e-9)


@pytest.mark.parametrize("seed", range(4))
def test_row_weights_are_textbook_steps_on_repeated_rows(seed):
    rng = np.random.default_rng(seed)
    x = simulate_clusters(seed, 60, 1 + seed)
    row_weights = rng.integers(1, 4, len(x))
    start = m_step(x, rng.dirichlet(np.ones(3), len(x)))
    settings = {"weights_init": start.weights, "means_init": start.means, "tol": 0, "max_iter": 3}
    fast = GaussianMixture(3, precisions_init=np.linalg.inv(start.covariances), **settings)
    fast.fit(x, sample_weight=row_weights)
    expected, _ = em(np.repeat(x, row_weights, axis=0), *start, tol=-np.inf, max_iter=4)[-1]
    unweighted, _ = em(x, *start, tol=-np.inf, max_iter=4)[-1]
    assert_allclose(fast.covariances_, expected.covariances, rtol=1e-9)
    assert not np.allclose(fast.covariances_, unweighted.covariances)


@pytest.mark.parametrize("seed", range(4))
def test_the_batched_conjugate_update_is_the_textbook_one(seed):
    rng = np.random.default_rng(seed)
    x = simulate_clusters(seed, 30, 1 + seed)
    prior = make_default_prior(x + 1, 3, "full")
    soft = rng.dirichlet(np.ones(3), len(x))
    hard = np.eye(3)[rng.integers(2, size=len(x))]  # the last component is empty
    batched = prior.update(Moments.from_rows(x, np.stack([soft.T, hard.T])))
    for index, responsibilities in enumerate([soft, hard]):
        expected = Conjugate.from_components(*posterior(x, responsibilities, np.full(3, 4.0), prior.component_prior))
        for name in ("concentration", "centres", "counts", "scales", "dofs"):
            assert_allclose(getattr(batched, name)[index], getattr(expected, name), rtol=1e-11, atol=1e-12)
            assert not np.allclose(getattr(batched, name)[1 - index], getattr(expected, name))


@pytest.mark.parametrize("seed", range(3))
def test_known_labels_give_one_gaussian_for_each_component(seed):
    x = simulate_clusters(seed, 30, 1 + seed)
    labels = np.random.default_rng(seed).integers(2, size=len(x))
    prior = make_default_prior(x, 2, "full").component_prior
    fit = m_step(x, np.eye(2)[labels])
    _, components = posterior(x, np.eye(2)[labels], np.ones(2), prior)
    for k, component in enumerate(components):
        assert_allclose(component.scale, gaussian.posterior(x[labels == k], prior).scale)
        assert_allclose(fit.covariances[k], gaussian.mle(x[labels == k])[1])
        assert not np.allclose(component.scale, gaussian.posterior(x[labels != k], prior).scale)


@pytest.mark.parametrize("shape", [(6,), (6, 1), (6, 3)])
def test_rows_of_the_wrong_shape_are_an_error_and_never_broadcast(shape):
    prior = make_default_prior(simulate_clusters(0), 2, "full").component_prior
    responsibilities = np.full((6, 2), 0.5)
    calls = [
        lambda x: gaussian.posterior(x, prior),
        lambda x: posterior(x, responsibilities, np.ones(2), prior),
        lambda x: e_step(x, *m_step(simulate_clusters(0, row_count=6), responsibilities)),
    ]
    for call in calls:
        call(simulate_clusters(1, row_count=6))
        with pytest.raises(ValueError, match=r"x must have shape \(N, 2\)"):
            call(np.ones(shape))


def test_em_raises_when_a_component_empties():
    x = simulate_clusters(0, column_count=1)
    with pytest.raises(ValueError, match="Nₖ must be positive"):
        em(x, np.full(2, 0.5), np.array([[0.0], [1e9]]), np.ones((2, 1, 1)))


def test_em_raises_the_likelihood_and_stops_at_the_maximum():
    x = simulate_clusters(3)
    path = em(x, np.full(3, 1 / 3), x[:3], np.tile(np.eye(2), (3, 1, 1)))
    log_likelihoods = [log_likelihood for _, log_likelihood in path]
    assert np.diff(log_likelihoods).min() > -1e-9 and len(path) < 1000
    assert log_likelihoods[-1] == pytest.approx(GaussianMixture(3, random_state=0).fit(x).log_likelihood_, abs=1e-6)


@pytest.mark.parametrize(
    "attempt",
    [
        lambda name: MixturePrior.default(np.zeros(2), np.ones(2), 2, name),
        lambda name: MixturePrior(4, np.zeros(2), 1, np.eye(2), 4, name),
        lambda name: GaussianMixture(2, covariance_type=name).fit(simulate_clusters(0)),
    ],
)
def test_an_unknown_covariance_type_is_an_error(attempt):
    attempt("tied")
    with pytest.raises(ValueError, match=r"covariance_type must be one of .*spherical.*; got 'diagonal'"):
        attempt("diagonal")
