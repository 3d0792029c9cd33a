"""When a layer that was asked to work in place really may."""

from nn.arguments import flag
from nn.arrays import Array, is_writable
from nn.fields import Marks
from nn.module import Module
from nn.watch import Use, note
from pycudnn.dtypes import DType

#: Outputs that their own layer's backward pass reads, so that no later layer may overwrite them.
protected = Marks()


class InPlace(Module):
    """With `inplace`, the output overwrites the input, unless that is read-only or protected.

    A gradOutput is overwritten only if a Sequential has offered it, as the private buffer of the next layer.
    So the caller's gradOutput, and one that several branches share, survive the backward pass.
    """

    inplace = False
    _spare: Array = None

    def __init__(self, inplace: bool = False) -> None:
        self.inplace = flag("inplace", inplace)

    def _overwrites(self) -> bool:
        return self.inplace

    def _output_for(self, input: Array, dtype: DType, *others: Array) -> Array:
        if self._overwrites() and input.dtype == dtype and is_writable(input) and input not in protected:
            note(self, Use.FORWARD)
            return input
        return self._buffer("output", input.shape, dtype, input, *others)

    def _gradient_for(self, input: Array, gradOutput: Array) -> Array:
        spare, self._spare = self._spare, None
        if self.inplace and gradOutput is spare and gradOutput.dtype == input.dtype:
            return gradOutput
        return self._buffer("gradInput", input.shape, input.dtype, gradOutput)
