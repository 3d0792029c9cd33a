"""Operators of the layers that are array arithmetic."""

from nn.reference.elementwise import extreme, matrix_product, scatter, sum_into

__all__ = ["extreme", "matrix_product", "scatter", "sum_into"]
