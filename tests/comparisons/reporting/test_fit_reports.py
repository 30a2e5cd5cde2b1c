"""The renderers of a fit's summary. Every field has a distinct value, so a swapped or dropped one fails a test.

Verification audits only the summary, so these tests are what checks the JSON, the terminal and the report.
`benchmarks/mutations.py` runs this file alone, so it imports no test helper.
"""

import json
import re
from dataclasses import fields, replace
from html import unescape

import numpy as np
import pytest

from bayestwin.analytic.clustering.covariance import CovarianceType
from bayestwin.analytic.clustering.intervals import Intervals
from bayestwin.analytic.clustering.model_selection import CandidateModel
from bayestwin.analytic.regression.diagnostics.finding import Finding
from bayestwin.analytic.regression.least_squares import LeastSquares
from bayestwin.comparisons.estimators.mixtures.summary import ConfusionTable, MixtureSummary
from bayestwin.comparisons.estimators.regression.summary import CandidateSize, RegressionSummary
from bayestwin.comparisons.estimators.rows import TableSummary
from bayestwin.comparisons.reporting import mixture_report, page, regression_report, terminal
from bayestwin.comparisons.reporting.section import RenderedFigure, Table
from bayestwin.io.raw_table import RowReason, RowReport
from bayestwin.text import to_json

DROPPED_ROWS = np.array([14, 15, 16])
LEFT_OUT = {RowReason.BLANK: np.array([8, 9]), RowReason.MISSING_VALUES_OR_ZERO_WEIGHT: DROPPED_ROWS}
TABLE = TableSummary(
    column_names=["size", "day"],
    date_columns=["day"],
    weights_column="count",
    rows_used=1200,
    rows_dropped=3,
    dropped_row_numbers=DROPPED_ROWS,
    emptiest_column="size",
    file_rows=RowReport(1206, 1, LEFT_OUT),
    notices=["A notice."],
)
TABLE_JSON = {
    "rows_used": 1200,
    "rows_dropped": 3,
    "file_rows": {
        "total": 1206,
        "header_row": 1,
        "used": 1200,
        "left_out": [
            {"reason": "blank", "count": 2, "rows": [8, 9]},
            {"reason": "with missing values or zero weight", "count": 3, "rows": [14, 15, 16]},
        ],
    },
    "notices": ["A notice."],
}
TABLE_PARAGRAPHS = [
    "Columns used: size, day.",
    "Rows in the file: 1,206 = 1 header + 1,200 used + 2 blank + 3 with missing values or zero weight.",
    "Rows used: 1,200; 3 dropped for missing values or zero weight (rows 14, 15, 16), most of all in 'size'. "
    "Each row counts 'count' times.",
]
FIGURE = RenderedFigure("fit", "A caption.", b"png", False)

REGRESSION = RegressionSummary(
    table=TABLE,
    response_column="cost",
    response="log(cost / 2)",
    quantity="cost / 2",
    is_response_transformed=True,
    formula="log(cost / 2) ~ spline(size) + poly(day)",
    basis=None,
    prior="reference",
    term_names=["first", "second"],
    mle=LeastSquares(np.array([1.1, 1.2]), np.array([2.1, 2.2]), 3.1),
    posterior_mean=np.array([4.1, 4.2]),
    posterior_sd=np.array([5.1, 5.2]),
    covariance=np.array([[6.1, 6.2], [6.3, 6.4]]),
    probability=0.8,
    interval=np.array([[7.1, 7.2], [7.3, 7.4]]),
    degrees_of_freedom=8.1,
    noise_interval=np.array([9.1, 9.2]),
    is_noiseless=False,
    r_squared=0.1234,
    log_evidence=-10.12,
    loo_rmse=11.1,
    loo_mean_log_density=-12.1234,
    loo_row_count=1100,
    candidates=[CandidateSize(21, {"size": 22, "day": 23}, -24.5), CandidateSize(25, {"size": 26, "day": 27}, -20.25)],
    candidates_use_zellner_prior=True,
    candidates_discount_copies=False,
    findings=[Finding("curvature", "A finding.", "cost ~ size", (31, 32))],
    notes=["A note."],
)

CANDIDATES = [
    CandidateModel(3, CovarianceType.TIED, -31.1, 32.1, 33.1),
    CandidateModel(2, CovarianceType.SPHERICAL, -34.1, 35.1, 30.1),
    CandidateModel(4, CovarianceType.FULL, problem="A problem."),
]
MIXTURE = MixtureSummary(
    table=TABLE,
    column_labels=["size", "day (days)"],
    cluster_names=["small", "large"],
    covariance_type=CovarianceType.SPHERICAL,
    weights=np.array([0.321, 0.567]),
    means=np.array([[1.1, 1.2], [1.3, 1.4]]),
    sds=np.array([[2.1, 2.2], [2.3, 2.4]]),
    covariances=np.array([[[3.1, 3.2], [3.3, 3.4]], [[3.5, 3.6], [3.7, 3.8]]]),
    noise_weight=0.112,
    intervals=Intervals(
        0.7,
        np.array([[0.21, 0.42], [0.53, 0.74]]),
        np.array([[[4.1, 4.2], [4.3, 4.4]], [[4.5, 4.6], [4.7, 4.8]]]),
        np.array([[[5.1, 5.2], [5.3, 5.4]], [[5.5, 5.6], [5.7, 5.8]]]),
        allow_for_overlap=False,
    ),
    no_intervals_reason=None,
    converged=False,
    log_likelihood=-6.123,
    bic=7.12,
    icl=8.34,
    criterion="icl",
    candidates=CANDIDATES,
    leading_candidates=[CANDIDATES[1], CANDIDATES[0]],
    outlier_rows=np.array([41, 42]),
    confusion=ConfusionTable("species", ["ant", "bee"], [-1, 0, 1], np.array([[51, 52, 53], [54, 55, 56]]), 0.678),
)


def render_json(renderer, summary):
    return json.loads(to_json(renderer.render_json(summary)))


def test_regression_json():
    assert render_json(regression_report, REGRESSION) == TABLE_JSON | {
        "y": "cost",
        "columns": ["size", "day"],
        "formula": "log(cost / 2) ~ spline(size) + poly(day)",
        "basis": None,
        "prior": "reference",
        "terms": 2,
        "term_names": ["first", "second"],
        "mle": {"coefficients": [1.1, 1.2], "standard_errors": [2.1, 2.2], "residual_sd": 3.1},
        "map": [4.1, 4.2],
        "posterior": {
            "mean": [4.1, 4.2],
            "covariance": [[6.1, 6.2], [6.3, 6.4]],
            "interval": [[7.1, 7.2], [7.3, 7.4]],
            "degrees_of_freedom": 8.1,
            "noise_sd_interval": [9.1, 9.2],
        },
        "r_squared": 0.1234,
        "log_evidence": -10.12,
        "loo": {"rmse": 11.1, "mean_log_density": -12.1234, "rows": 1100},
        "prediction_is": "median",
        "selection": [
            {"terms": 21, "sizes": {"size": 22, "day": 23}, "log_evidence": -24.5},
            {"terms": 25, "sizes": {"size": 26, "day": 27}, "log_evidence": -20.25},
        ],
        "findings": [{"kind": "curvature", "message": "A finding.", "formula": "cost ~ size", "rows": [31, 32]}],
        "notes": ["A note."],
    }


def test_regression_section():
    section = regression_report.render_section(REGRESSION, [FIGURE])
    assert section.title == "log(cost / 2) ~ spline(size) + poly(day), reference prior"
    assert section.equations[1] == r"p(w, \sigma) \propto 1 / \sigma"
    assert section.body == [
        Table(
            "Coefficients for log(cost / 2)",
            ["term", "posterior mean", "sd", "10%", "90%", "MLE", "std. error"],
            [["first", "4.1", "5.1", "7.1", "7.2", "1.1", "2.1"], ["second", "4.2", "5.2", "7.3", "7.4", "1.2", "2.2"]],
        ),
        "Noise sd 9.1 to 9.2, with 80% probability. Residual sd 3.1. R² 0.1234.",
        "Leave-one-out error 11.1, in the units of cost / 2: the typical miss on a new row.",
        "Log evidence -10.12. Leave-one-out log density -12.1234 a row, on 1,100 random rows.",
        "Predictions are medians of cost / 2. The other figures are for log(cost / 2).",
        "A note.",
        "Check the model: A finding.",
        "    --formula 'cost ~ size'",
        FIGURE,
        *TABLE_PARAGRAPHS,
        "Dates are counted in days since 1970-01-01.",
        Table(
            "Sizes by evidence, under Zellner's prior",
            ["size", "day", "terms", "log evidence", "less the best"],
            [["26", "27", "25", "-20.25", "chosen"], ["22", "23", "21", "-24.5", "-4.25"]],
        ),
    ]


def test_regression_with_a_basis_and_known_noise():
    summary = replace(REGRESSION, formula=None, basis="spline", prior="gaussian", mle=None, noise_interval=None)
    summary = replace(
        summary, is_response_transformed=False, candidates_use_zellner_prior=False, candidates_discount_copies=True
    )
    result = render_json(regression_report, summary)
    assert (result["basis"], result["mle"], result["prediction_is"]) == ("spline", None, "mean")
    assert list(result["posterior"]) == ["mean", "covariance", "interval"]
    section = regression_report.render_section(summary, [])
    assert section.title == "log(cost / 2): spline basis, gaussian prior"
    assert section.body[0].rows[0] == ["first", "4.1", "5.1", "7.1", "7.2", "–", "–"]
    assert section.body[1] == "R² 0.1234."
    assert section.body[-1] == Table(
        "Sizes by evidence: the terms for each input, counting the constant, with mere copies of a row counted once",
        ["terms", "log evidence", "less the best"],
        [["21", "-24.5", "-4.25"], ["25", "-20.25", "chosen"]],
    )


def test_noiseless_regression_omits_the_quality_paragraphs():
    body = regression_report.render_section(REGRESSION, []).body
    assert regression_report.render_section(replace(REGRESSION, is_noiseless=True), []).body == [body[0], *body[4:]]


def test_mixture_json():
    keys = ["components", "covariance_type", "log_likelihood", "bic", "icl", "problem"]
    selection = [
        [3, "tied", -31.1, 32.1, 33.1, None],
        [2, "spherical", -34.1, 35.1, 30.1, None],
        [4, "full", None, None, None, "A problem."],
    ]
    assert render_json(mixture_report, MIXTURE) == TABLE_JSON | {
        "columns": ["size", "day (days)"],
        "components": 2,
        "cluster_names": ["small", "large"],
        "covariance_type": "spherical",
        "covariance_model": "VII",
        "depends_on_units": True,
        "criterion": "icl",
        "log_likelihood": -6.123,
        "bic": 7.12,
        "icl": 8.34,
        "converged": False,
        "weights": [0.321, 0.567],
        "means": [[1.1, 1.2], [1.3, 1.4]],
        "covariances": [[[3.1, 3.2], [3.3, 3.4]], [[3.5, 3.6], [3.7, 3.8]]],
        "intervals": {
            "probability": 0.7,
            "weights": [[0.21, 0.42], [0.53, 0.74]],
            "means": [[[4.1, 4.2], [4.3, 4.4]], [[4.5, 4.6], [4.7, 4.8]]],
            "sds": [[[5.1, 5.2], [5.3, 5.4]], [[5.5, 5.6], [5.7, 5.8]]],
            "allow_for_overlap": False,
        },
        "no_intervals_reason": None,
        "noise_weight": 0.112,
        "outliers": {"count": 2, "rows": [41, 42]},
        "selection": [dict(zip(keys, values, strict=True)) for values in selection],
        "confusion": {"labels": ["ant", "bee"], "clusters": [-1, 0, 1], "counts": [[51, 52, 53], [54, 55, 56]]},
        "adjusted_rand_index": 0.678,
    }


def test_mixture_section():
    section = mixture_report.render_section(MIXTURE, [FIGURE])
    assert section.title == "2 components, spherical (VII) covariance"
    assert section.equations[0].endswith(r"+ \pi_0 / V")
    assert section.body.pop(-2).name == "selection"
    assert section.body == [
        Table(
            "Clusters: mean ± sd",
            ["column", "small", "large"],
            [
                ["weight", "0.321", "0.567"],
                ["size", "1.1 ± 2.1", "1.3 ± 2.3"],
                ["day (days)", "1.2 ± 2.2", "1.4 ± 2.4"],
            ],
        ),
        FIGURE,
        "Outliers: 2 (rows 41, 42). The noise component's weight is 0.112.",
        Table(
            "Credible intervals, 70%",
            ["column", "small", "large"],
            [
                ["weight", "0.21 to 0.42", "0.53 to 0.74"],
                ["size: mean", "4.1 to 4.2", "4.5 to 4.6"],
                ["size: sd", "5.1 to 5.2", "5.5 to 5.6"],
                ["day (days): mean", "4.3 to 4.4", "4.7 to 4.8"],
                ["day (days): sd", "5.3 to 5.4", "5.7 to 5.8"],
            ],
        ),
        "2 components, spherical (VII) covariance: log-likelihood -6.123, BIC 7.12, ICL 8.34.",
        "VII stands for: spheres, different sizes.",
        "This covariance model depends on the columns' units: rescaling a column can change the clusters. "
        "Those that do not are EEI, VEI, EVI, VVI, EEE, VEE, EVV and VVV.",
        *TABLE_PARAGRAPHS,
        Table(
            "The leading models, by ICL: lower is better, and the first is the choice",
            ["model", "components", "log-likelihood", "BIC", "ICL", "meaning"],
            [
                ["VII", "2", "-34.1", "35.1", "30.1", "spheres, different sizes"],
                ["EEE", "3", "-31.1", "32.1", "33.1", "same orientation, shape and size"],
            ],
        ),
        Table(
            "'species' against the clusters: adjusted Rand index 0.678",
            ["species", "outliers", "small", "large"],
            [["ant", "51", "52", "53"], ["bee", "54", "55", "56"]],
        ),
    ]


def test_mixture_without_names_noise_intervals_or_labels():
    summary = replace(MIXTURE, cluster_names=None, outlier_rows=None, confusion=None, candidates=CANDIDATES[:1])
    summary = replace(summary, intervals=None, no_intervals_reason="a reason")
    result = render_json(mixture_report, summary)
    assert (result["outliers"], result["intervals"], result["no_intervals_reason"]) == (None, None, "a reason")
    assert "confusion" not in result
    body = mixture_report.render_section(summary, []).body
    assert body[0].header == ["column", "cluster 0", "cluster 1"]
    assert body[1] == "No credible intervals: a reason."
    assert body[-3:] == TABLE_PARAGRAPHS


@pytest.mark.parametrize(("renderer", "summary"), [(regression_report, REGRESSION), (mixture_report, MIXTURE)])
def test_terminal_and_page_show_every_cell_in_order(capsys, renderer, summary):
    section = renderer.render_section(summary, [])
    texts = []
    for item in section.body:
        if isinstance(item, Table):
            texts += [item.title, *item.header, *(cell for row in item.rows for cell in row)]
        elif isinstance(item, str):
            texts.append(item.strip())
    pattern = r"[\s─]+".join(map(re.escape, texts))
    terminal.print_body(section)
    assert re.search(pattern, capsys.readouterr().out)
    html = re.sub(r"<figure>.*?</figure>|<[^>]*>", " ", page.render("Title", [section]))
    assert re.search(pattern, unescape(html))


@pytest.mark.parametrize(("renderer", "summary"), [(regression_report, REGRESSION), (mixture_report, MIXTURE)])
def test_every_field_is_rendered(renderer, summary):
    read_names = set()

    class RecordingSummary:
        def __getattr__(self, name):
            read_names.add(name)
            return getattr(summary, name)

    renderer.render_json(RecordingSummary())
    renderer.render_section(RecordingSummary(), [])
    assert {field.name for field in fields(summary)} <= read_names
