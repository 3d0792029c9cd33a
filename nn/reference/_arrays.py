"""Operators of the layers that are array arithmetic."""

from nn.reference.elementwise import matrix_product, sum_into

__all__ = ["matrix_product", "sum_into"]
