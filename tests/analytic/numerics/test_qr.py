"""The QR factor, against NumPy's."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

from bayestwin.analytic.numerics.qr import compute_r_factor

pytestmark = pytest.mark.filterwarnings("ignore::bayestwin.analytic.RegressionWarning")


@pytest.mark.parametrize("shape", [(0, 3), (1, 1), (2, 5), (7, 3), (300, 40), (40, 70)])
@pytest.mark.parametrize("order", "CF")
def test_the_triangular_factor_is_numpys(shape, order):
    matrix = np.random.default_rng(0).normal(size=shape)
    expected = np.linalg.qr(matrix, mode="r")
    factor = compute_r_factor(matrix.copy(order))
    assert_allclose(factor[: len(expected)], expected, atol=1e-12)
    assert factor.shape == (shape[1],) * 2 and not factor[len(expected) :].any()
