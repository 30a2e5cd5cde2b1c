"""The estimators reject invalid settings and weights, and say what is allowed."""

import numpy as np
import pytest

from bayestwin.analytic import BasisRegression, GaussianMixture
from helpers import simulate_curve

INVALID_VALUES = {
    BasisRegression: {
        "basis": ["cubic", 3, None],
        "terms": [0, 2.5, 2001, "many"],
        "prior": ["jeffreys", None, np.eye(2)],
        "fit_intercept": ["no", None],
        "period": [0, -1, np.inf, "year"],
    },
    GaussianMixture: {
        "n_components": [0, 201, 2.0, None],
        "prior": ["flat", 1],
        "n_init": [0, "all"],
        "init_params": ["random"],
        "stopping": ["never", ["gain"]],
        "tol": [-1, np.nan, None],
        "max_iter": [0, "auto"],
        "reg_covar": [-1e-6],
    },
}
SETTINGS = [(estimator, name) for estimator, names in INVALID_VALUES.items() for name in names]


@pytest.mark.parametrize(("estimator", "name"), SETTINGS)
def test_the_error_names_an_invalid_setting(estimator, name):
    for value in INVALID_VALUES[estimator][name]:
        with pytest.raises(ValueError, match=f"(?s)^{name}.* must be .*; got "):
            estimator(**{name: value}).fit(*simulate_curve(0))


@pytest.mark.parametrize("weights", [np.ones(59), np.ones((60, 2)), -np.ones(60), np.zeros(60), np.full(60, np.nan)])
def test_invalid_row_weights_are_rejected(weights):
    with pytest.raises(ValueError, match="weight"):
        BasisRegression().fit(*simulate_curve(0), weights)


def test_a_scalar_weight_is_broadcast_to_all_rows():
    scalar_fit = BasisRegression().fit(*simulate_curve(0), 2)
    array_fit = BasisRegression().fit(*simulate_curve(0), np.full(60, 2))
    assert scalar_fit.log_evidence_ == array_fit.log_evidence_
