"""Draws of three parameters, and claims about them, for the tests of reading and screening draws."""

import numpy as np
from scipy import signal

from bayestwin.comparisons import Claim, check


def simulate_chains(shape, rho=0.0, seed=0):
    """Return standard normal AR(1) chains of `shape` (chain, draw, ...), with lag-1 autocorrelation `rho`."""
    noise = np.random.default_rng(seed).normal(size=shape)
    noise[:, 0] /= np.sqrt(1 - rho**2)
    return signal.lfilter([np.sqrt(1 - rho**2)], [1, -rho], noise, axis=1)


MEAN = np.array([1.0, -4.0, 9.0])
SD = np.array([2.0, 1.0, 0.3])
DRAWS = MEAN + SD * simulate_chains((4, 1000, 3), 0.2)
FLAT_DRAWS = DRAWS.reshape(-1, 3)
DRAWS_BY_NAME = {"b": DRAWS[..., :2], "s": DRAWS[..., 2]}
CHAIN_INDEX, DRAW_INDEX = np.divmod(np.arange(4000), 1000)
DIVERGED = np.arange(4000) % 100 == 7
NORMAL_DRAWS = simulate_chains((4, 1000), seed=1)


def make_unnamed_claim(shift=0.0):
    return Claim(MEAN + shift * SD, np.diag(SD**2))


def make_named_claim(shift=0.0):
    mean = MEAN + shift * SD
    return Claim({"s": mean[2], "b": mean[:2]}, np.diag(SD[[2, 0, 1]] ** 2))


def make_scalar_claim(mean, sd, **options):
    return Claim([mean], [[sd**2]], **options)


def assert_shift_is_detected(draws, make_claim=make_unnamed_claim):
    """Assert that `draws` agree with `make_claim(0)`, and disagree with the shifted claim `make_claim(0.3)`."""
    assert [check(make_claim(shift), draws).verdict for shift in (0.0, 0.3)] == ["agree", "disagree"]


def assert_inconclusive(claim, draws, cause):
    result = check(claim, draws)
    assert result.verdict == "inconclusive" and cause in result.checks[0].detail, result
