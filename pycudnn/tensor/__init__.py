"""Tensor: a strided device array that follows NumPy."""

from pycudnn.tensor import functions  # noqa: F401  (it registers NumPy's functions)
from pycudnn.tensor.creation import asarray, empty, full, ones, zeros
from pycudnn.tensor.tensor import Tensor

__all__ = ["Tensor", "asarray", "empty", "full", "ones", "zeros"]
