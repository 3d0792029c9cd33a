"""One call of a stack of recurrent layers, and where each matrix and bias lies in its flat weight."""

from collections.abc import Iterator
from typing import Any, NamedTuple

from pycudnn.dtypes import DType

#: The number of gates in each kind of cell, in the order of cudnnRNNMode_t.
GATES = {"CUDNN_RNN_RELU": 1, "CUDNN_RNN_TANH": 1, "CUDNN_LSTM": 4, "CUDNN_GRU": 3}
#: cuDNN's limit.
MOST_STEPS = 65535


class Stack(NamedTuple):
    mode: str
    inputs: int
    hidden: int
    layers: int
    directions: int

    def _widths(self) -> list[int]:
        """The size of the input to each direction of each layer."""
        return [self.inputs] * self.directions + [self.hidden * self.directions] * self.directions * (self.layers - 1)

    @property
    def weights(self) -> int:
        return GATES[self.mode] * self.hidden * sum(width + self.hidden + 2 for width in self._widths())

    def parts(self, weight: Any) -> Iterator[tuple[Any, Any, Any, Any]]:
        """For each direction of each layer, views of the input's matrix, the state's matrix and their biases.

        In each, the gates follow one another. All the matrices come before all the biases, as in cuDNN.
        """
        rows, widths = GATES[self.mode] * self.hidden, self._widths()
        start, bias = 0, self.weights - 2 * rows * len(widths)
        for width in widths:
            middle, end = start + rows * width, start + rows * (width + self.hidden)
            matrices = weight[start:middle].reshape(rows, width), weight[middle:end].reshape(rows, self.hidden)
            yield *matrices, weight[bias : bias + rows], weight[bias + rows : bias + 2 * rows]
            start, bias = end, bias + 2 * rows


class Recurrence(NamedTuple):
    stack: Stack
    #: How many sequences reach each step. It never grows. The rows of the input are those of step 0, then 1, ...
    batches: tuple[int, ...]
    #: The type in which products are taken.
    dtype: DType
    #: The probability of dropping an output of each layer but the last.
    dropout: float = 0.0
    #: Whether to ask cuDNN for the kernels that keep the weights on the chip.
    persistent: bool = False

    @property
    def state_shape(self) -> tuple[int, int, int]:
        return self.stack.layers * self.stack.directions, self.batches[0], self.stack.hidden


def conjugate(counts: tuple[int, ...]) -> tuple[int, ...]:
    """From the sequences' lengths to the batch size at each step, or back. The counts must not grow."""
    result: list[int] = []
    for number in range(len(counts), 0, -1):
        result += [number] * (counts[number - 1] - len(result))
    return tuple(result)
