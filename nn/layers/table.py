"""Layers that take a list of arrays."""

from collections.abc import Sequence

import numpy as np

from nn.arrays import Array, Tree, describe, operators
from nn.layers.inplace import InPlace


def add_into(out: Array, terms: Sequence[Array]) -> Array:
    """out = the sum of the terms. Only the first two may be `out` itself."""
    pointwise = operators(out).pointwise
    pointwise(out, np.add if len(terms) > 1 else np.positive, *terms[:2])
    for term in terms[2:]:
        pointwise(out, np.add, out, term)
    return out


class CAddTable(InPlace):
    """The sum of a list of arrays of one shape.

    With `inplace` the sum overwrites the first array, and each gradInput is the gradOutput itself.
    """

    def _check(self, input: Tree) -> None:
        if not isinstance(input, list | tuple) or not input:
            raise self._error(f"expected a list of arrays, got {describe(input)}", TypeError)
        for term in input:
            self._accept(term)
            if term.shape != input[0].shape:
                raise self._error(f"expected arrays of one shape, got {[term.shape for term in input]}")

    def updateOutput(self, input: Tree) -> Array:
        self._check(input)
        first, *rest = input
        dtype = first.dtype if all(term.dtype == first.dtype for term in rest) else self._place[1]
        if any(np.may_share_memory(first, term) for term in rest[1:]):
            output = self._buffer("output", first.shape, dtype, *input)
        else:
            output = self._output_for(first, dtype, *rest)
        self.output = add_into(output, input)
        return output

    def updateGradInput(self, input: Tree, gradOutput: Array) -> Tree:
        if self.gradInput is None:
            return None
        self._check(input)
        self._accept_gradient(gradOutput, input[0].shape)
        self.gradInput = [
            gradOutput
            if self.inplace and term.dtype == gradOutput.dtype
            else add_into(self._buffer(f"gradInput.{place}", term.shape, term.dtype, gradOutput), [gradOutput])
            for place, term in enumerate(input)
        ]
        return self.gradInput
