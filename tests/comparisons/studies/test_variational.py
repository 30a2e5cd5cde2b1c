"""The variational study, which must find its posterior too narrow."""

import numpy as np

from bayestwin.comparisons import Claim, check
from bayestwin.comparisons.result import COARSE_RESOLUTION
from bayestwin.comparisons.studies.variational import check_too_narrow


def test_the_variational_study_is_never_shown_as_an_agreement(cli, tmp_path):
    outcome = cli("compare", "variational", "--out", "out")
    assert outcome.status == 0
    assert "agree" not in outcome.out + outcome.err
    page = (tmp_path / "out/report.html").read_text()
    assert "Verdict: too narrow, as expected" in outcome.out
    assert "The verdict is “too narrow, as expected”" in page
    assert "twins agree" not in page


def test_the_variational_study_fails_when_the_posterior_is_not_too_narrow():
    draws = np.random.default_rng(6).normal(size=(4, 2000, 2))
    assert check_too_narrow(check(Claim([0, 0], np.eye(2)), draws, resolution=COARSE_RESOLUTION)).verdict == "disagree"
