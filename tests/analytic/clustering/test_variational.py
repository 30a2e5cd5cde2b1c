"""Variational Bayes."""

import numpy as np
from numpy.testing import assert_allclose

from bayestwin.analytic import GaussianMixture
from bayestwin.analytic.clustering.variational import fit_variational
from helpers import make_default_prior, simulate_clusters


def test_variational_bayes_matches_scikit_learn():
    from sklearn.mixture import BayesianGaussianMixture

    x = simulate_clusters(5, component_count=2, separation=3)
    prior = make_default_prior(x, 2, "full")
    responsibilities = GaussianMixture(2, random_state=0).fit(x).predict_proba(x)
    _, components = fit_variational(x, responsibilities, np.full(2, 4.0), prior.component_prior)
    settings = {
        "weight_concentration_prior": 4,
        "mean_prior": prior.centre,
        "mean_precision_prior": 0.1,
        "degrees_of_freedom_prior": prior.dof,
    }
    sklearn_fit = BayesianGaussianMixture(
        n_components=2,
        weight_concentration_prior_type="dirichlet_distribution",
        covariance_prior=prior.scale,
        reg_covar=0,
        tol=1e-13,
        max_iter=5000,
        random_state=0,
        **settings,
    ).fit(x)
    assert_allclose(
        [q.scale / q.dof for q in components], sklearn_fit.covariances_[sklearn_fit.means_[:, 0].argsort()], atol=1e-5
    )
