"""Operators of the layers that are array arithmetic."""

from pycudnn.ops.matmul import matmul as matrix_product
from pycudnn.ops.reduce import extreme, sum_into
from pycudnn.ops.scattering import scatter

__all__ = ["extreme", "matrix_product", "scatter", "sum_into"]
