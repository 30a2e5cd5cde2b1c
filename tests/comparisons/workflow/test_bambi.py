"""The workflow on the PyMC models that Bambi builds."""

import arviz as az
import bambi
import numpy as np
import pandas as pd
import pytest
from scipy import special

from bayestwin.comparisons import run_workflow

pytestmark = pytest.mark.filterwarnings("ignore:For backward compatibility, 'str' dtypes")  # from pandas, to Bambi


def simulate_table(family):
    rng = np.random.default_rng(0)
    table = pd.DataFrame({"x": rng.normal(size=160), "g": np.repeat(list("abcdefghijklmnop"), 10)})
    predictor = 0.3 + 0.8 * table["x"].to_numpy()
    utilities = np.outer(predictor, [0, 1, -1]) + rng.gumbel(size=(160, 3))
    responses = {
        "gaussian": rng.normal(predictor + np.repeat(rng.normal(size=16), 10)),
        "bernoulli": rng.binomial(1, special.expit(predictor)),
        "poisson": rng.poisson(np.exp(predictor)),
        "categorical": np.array(["u", "v", "w"])[utilities.argmax(axis=1)],
        "negativebinomial": rng.negative_binomial(1, special.expit(-1 - predictor)),
    }
    return table.assign(y=responses[family])


def build_model(formula, table, family):
    model = bambi.Model(formula, table, family=family)
    model.build()
    return model.backend.model


@pytest.mark.parametrize(
    ("family", "formula", "prior_names"),
    [
        pytest.param("gaussian", "y ~ x + (1|g)", {"sigma", "Intercept", "x", "1|g_sigma"}, marks=pytest.mark.long),
        ("bernoulli", "y ~ x", {"Intercept", "x"}),
        ("poisson", "y ~ x", {"Intercept", "x"}),
        ("categorical", "y ~ x", {"Intercept", "x"}),
    ],
)
def test_a_well_specified_bambi_model_passes_every_step(family, formula, prior_names, tmp_path):
    workflow = run_workflow(build_model(formula, simulate_table(family), family))
    assert workflow.result.verdict == ("agree" if workflow.closed_form else "inconclusive")
    assert all(step.facts for step in workflow.steps.values())
    assert workflow.warnings == []
    assert set(workflow.draws["log_prior"].data_vars) == prior_names
    assert workflow.steps["loo"].facts["standard_error"] == pytest.approx(az.loo(workflow.draws).se)
    assert "Intercept" in workflow.write_report(tmp_path / "report.html").read_text()


def test_an_overdispersed_bambi_poisson_model_warns():
    workflow = run_workflow(build_model("y ~ x", simulate_table("negativebinomial"), "poisson"))
    assert "root mean square of the residuals" in workflow.warnings[0]
