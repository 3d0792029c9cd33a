"""Operators of the layers that are array arithmetic."""

from pycudnn.ops.matmul import matmul as matrix_product
from pycudnn.ops.reduce import sum_into

__all__ = ["matrix_product", "sum_into"]
