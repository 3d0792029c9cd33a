"""Layers that take a batch, or one sample without the batch axis."""

from nn.arrays import Array
from nn.module import Module
from pycudnn.dtypes import DType
from pycudnn.layout import Shape
from pycudnn.window import Window


class Batched(Module):
    """A subclass works on batches only; these methods add and remove the axis around it."""

    def _sample_axes(self) -> tuple[int | str, ...]:
        """A name for each axis of one sample. The first is a number if the channel count is fixed."""
        raise NotImplementedError

    def _batch(self, input: Array) -> Array:
        """The input, checked, with a batch axis."""
        self._accept(input)
        axes, shape = self._sample_axes(), input.shape
        channels = axes[0]
        if len(shape) - len(axes) not in (0, 1) or (isinstance(channels, int) and shape[-len(axes)] != channels):
            sample = ", ".join(map(str, axes))
            raise self._error(f"expected an input of shape (N, {sample}) or ({sample}), got {shape}")
        if 0 in shape:
            raise self._error(f"expected an input with at least one element, got shape {shape}")
        return input if len(shape) > len(axes) else input[None]

    def _batch_gradient(self, gradOutput: Array, shape: Shape, input: Array) -> Array:
        """The gradOutput, checked against the batched output's `shape`, with a batch axis."""
        single = input.ndim < len(shape)
        self._accept_gradient(gradOutput, shape[single:])
        return gradOutput[None] if single else gradOutput

    @staticmethod
    def _like(batch: Array, input: Array) -> Array:
        """A result, without its batch axis if the input had none."""
        return batch if batch.ndim == input.ndim else batch[0]

    def _arithmetic(self) -> DType:
        """The type in which products are taken and the output is given."""
        return self._place[1] if self._autocast is None else self._autocast

    def _slide(self, window: Window, image: Shape) -> Shape:
        return self._checked_by(window.output_size, image)
