"""Layers that compute nothing. They take any type on either device."""

import math
from typing import Any, Self

from nn.arguments import whole
from nn.arrays import ARRAY_TYPES, Array, Tree, describe
from nn.module import Module
from pycudnn.layout import Shape


def _expect_like(module: Module, gradOutput: Tree, shape: Shape) -> None:
    if not isinstance(gradOutput, ARRAY_TYPES) or gradOutput.shape != shape:
        raise module._error(f"expected a gradOutput of shape {shape}, like the output; got {describe(gradOutput)}")


class Identity(Module):
    """Returns its input, an array or a list, as it is."""

    def updateOutput(self, input: Tree) -> Tree:
        self.output = input
        return input

    def updateGradInput(self, input: Tree, gradOutput: Tree) -> Tree:
        if self.gradInput is not None:
            if isinstance(input, ARRAY_TYPES):
                _expect_like(self, gradOutput, input.shape)
            self.gradInput = gradOutput
        return self.gradInput


class View(Module):
    """Reshapes to `size`, given as numbers or one tuple, of which one may be -1.

    Elements follow their logical order, whatever the strides. What is left over becomes a batch axis. A
    batch of one looks like no batch, so `setNumInputDims` says how many axes a sample has.
    """

    numInputDims: int | None = None

    def __init__(self, *sizes: Any, size: Any = None) -> None:
        self.resetSize(*(sizes if size is None else (*sizes, size)))

    def resetSize(self, *sizes: Any) -> Self:
        given = sizes[0] if len(sizes) == 1 and isinstance(sizes[0], list | tuple) else sizes
        size = tuple(whole("each size", item, least=-1) for item in given)
        if not size or 0 in size or size.count(-1) > 1:
            raise ValueError(f"View's sizes must be positive, with at most one -1; got {size}")
        self.size = size
        return self

    def setNumInputDims(self, numInputDims: int | None) -> Self:
        self.numInputDims = None if numInputDims is None else whole("numInputDims", numInputDims)
        return self

    def _shape(self, input: Array) -> Shape:
        if not isinstance(input, ARRAY_TYPES):
            raise self._error(f"expected an array, got {describe(input)}", TypeError)
        leading = max(input.ndim - (self.numInputDims or input.ndim), 0)
        batch, sample = math.prod(input.shape[:leading]), math.prod(input.shape[leading:])
        spare, remainder = divmod(sample, abs(math.prod(self.size)))
        if remainder:
            raise self._error(f"an input of shape {input.shape} does not divide into this size")
        shape = tuple(spare if size == -1 else size for size in self.size)
        batch *= 1 if -1 in self.size else spare
        return (batch, *shape) if leading or batch != 1 else shape

    def updateOutput(self, input: Array) -> Array:
        shape = self._shape(input)
        self.output = input.reshape(shape)
        return self.output

    def updateGradInput(self, input: Array, gradOutput: Array) -> Array:
        if self.gradInput is not None:
            _expect_like(self, gradOutput, self._shape(input))
            self.gradInput = gradOutput.reshape(input.shape)
        return self.gradInput

    def __repr__(self) -> str:
        return f"{self._name()}({', '.join(map(str, self.size))})"
