"""The softmax family."""

from nn.arrays import Array, operators
from nn.layers.inplace import protected
from nn.module import Module


class LogSoftMax(Module):
    """x - log(sum(exp(x))) over the C axis of (C,), (N, C), (C, H, W) or (N, C, H, W).

    Under autocast the output is float32.
    """

    def _batch(self, input: Array) -> Array:
        self._accept(input)
        if not 1 <= input.ndim <= 4 or input.size == 0:
            raise self._error(f"expected a non-empty input of 1 to 4 axes, got shape {input.shape}")
        return input[None] if input.ndim % 2 else input

    def updateOutput(self, input: Array) -> Array:
        x = self._batch(input)
        y = self._buffer("output", x.shape, self._place[1], x)
        protected.add(y)
        operators(x).log_softmax_forward(y, x)
        self.output = y if x is input else y[0]
        return self.output

    def updateGradInput(self, input: Array, gradOutput: Array) -> Array:
        if self.gradInput is None:
            return None
        x = self._batch(input)
        self._accept_gradient(gradOutput, input.shape)
        y, dx = self._saved("output", x.shape), self._buffer("gradInput", x.shape, x.dtype, gradOutput)
        operators(x).log_softmax_backward(dx, gradOutput if x is input else gradOutput[None], y)
        self.gradInput = dx if x is input else dx[0]
        return self.gradInput
