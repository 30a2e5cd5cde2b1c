"""The types that the PyMC models share."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

type Array = NDArray[np.float64]
type Values = Mapping[str, Array]
"""Variables' values, by name."""
type Tensor = Any
"""A PyTensor expression, or an array that stands in for one."""
