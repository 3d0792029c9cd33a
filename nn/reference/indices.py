"""Checking indices and class targets, which may be whole floats."""

import numpy as np
from numpy import ndarray


def checked_indices(values: ndarray, count: int, expectation: str) -> ndarray:
    bad = ~((values >= 0) & (values < count) & (values == np.floor(values)))
    if bad.any():
        raise ValueError(f"{expectation}, got {values[bad][0]:.15g}")
    return values.astype(np.intp)
