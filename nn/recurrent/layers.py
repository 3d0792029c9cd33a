"""The recurrent layers of cudnn.torch."""

import math
from typing import Any, Self

import numpy as np

from nn.core.arguments import flag, real, whole
from nn.core.arrays import Array, Tree, operators
from nn.core.module import Number
from nn.core.protection import protected
from nn.core.random import uniform
from nn.layers.options import probability
from nn.recurrent import packing
from nn.recurrent.states import Stateful
from pycudnn.recurrence import GATES, MOST_STEPS, Recurrence, Stack

_DIRECTIONS = {"CUDNN_UNIDIRECTIONAL": 1, "CUDNN_BIDIRECTIONAL": 2}


class RNN(Stateful):
    """A stack of recurrent layers: h' = max(0, W x + bW + R h + bR), or another cell if `mode` says so.

    From (T, N, inputSize) to (T, N, hiddenSize * numDirections); with `batchFirst`, N comes before T. One sequence
    may be (T, inputSize). A packed input, [rows, batch sizes], gives packed rows. In training, `dropout` falls
    between the layers.

    The states are (numLayers * numDirections, N, hiddenSize). Assign `hiddenInput` and `gradHiddenOutput`, which
    are otherwise zero, and read `hiddenOutput` and `gradHiddenInput`. With `rememberStates`, a call goes on from
    the last one's states. `weight` is one vector with the biases in it; see `weights` and `biases`.
    """

    mode = "CUDNN_RNN_RELU"
    bidirectional = "CUDNN_UNIDIRECTIONAL"
    numDirections = 1
    inputMode = "CUDNN_LINEAR_INPUT"
    batchFirst = False
    dropout = 0.0
    persistent = False

    #: What the last forward pass was given, beyond what the shapes of the buffers say.
    _posed: tuple[Any, ...] = ()
    #: Whether `updateGradInput` has left a trail that `accGradParameters` has not used up.
    _has_trail = False

    def __init__(
        self,
        inputSize: int,
        hiddenSize: int,
        numLayers: int = 1,
        batchFirst: bool = False,
        dropout: Number = 0.0,
        rememberStates: bool = False,
    ) -> None:
        self.inputSize = whole("inputSize", inputSize)
        self.hiddenSize = whole("hiddenSize", hiddenSize)
        self.numLayers = whole("numLayers", numLayers, default=1)
        self.batchFirst = flag("batchFirst", batchFirst)
        self.dropout = probability("dropout", dropout, 0.0)
        self.rememberStates = flag("rememberStates", rememberStates)
        self.reset()

    # Parameters

    def _stack(self) -> Stack:
        if self.mode not in GATES:
            raise self._error(f"mode must be one of {', '.join(GATES)}, got {self.mode!r}")
        if self.inputMode != "CUDNN_LINEAR_INPUT":
            raise self._error(f"inputMode must be CUDNN_LINEAR_INPUT, got {self.inputMode!r}")
        if _DIRECTIONS.get(self.bidirectional) != self.numDirections:
            raise self._error(
                f"bidirectional and numDirections must be a pair of {_DIRECTIONS}, "
                f"got {self.bidirectional!r} and {self.numDirections!r}"
            )
        sizes = (whole(name, getattr(self, name)) for name in ("inputSize", "hiddenSize", "numLayers", "numDirections"))
        return Stack(self.mode, *sizes)

    def _weight_for(self, stack: Stack) -> Array:
        if self.weight is None or self.weight.shape != (stack.weights,):
            found = None if self.weight is None else self.weight.shape
            raise self._error(f"its fields call for a weight of shape {(stack.weights,)}, not {found}; call reset()")
        return self.weight

    def reset(self, stdv: Number | None = None) -> Self:
        """Draw the weight uniformly on ±stdv, by default ±1/√hiddenSize, and zero its gradient.

        The weight takes the size that the fields call for.
        """
        stack = self._stack()
        bound = real("stdv", stdv, 1 / math.sqrt(stack.hidden), least=0)
        if self.weight is None or self.weight.shape != (stack.weights,):
            self.weight = None
            self._removed = {}
            self.weight = np.zeros(stack.weights, np.float32)
        elif self.gradWeight is not None:
            self.gradWeight[...] = 0
        uniform(self.weight, -bound, bound)
        return self

    def weights(self) -> list[list[Array]]:
        """For each direction of each layer, views of W for each gate and then of R, each of hiddenSize rows."""
        return self._gates(slice(0, 2))

    def biases(self) -> list[list[Array]]:
        """Views of the biases, in the order of `weights`."""
        return self._gates(slice(2, 4))

    def _gates(self, which: slice) -> list[list[Array]]:
        stack = self._stack()
        starts = range(0, GATES[stack.mode] * stack.hidden, stack.hidden)
        layers = stack.parts(self._weight_for(stack))
        return [[part[start : start + stack.hidden] for part in parts[which] for start in starts] for parts in layers]

    # Settings and packing

    def setPersist(self, persistent: bool = True) -> Self:
        """Ask for cuDNN's persistent kernels, which suit small batches. It raises if the sizes do not suit them."""
        self.persistent = flag("persistent", persistent)
        return self

    def setSync(self, sync: bool = True) -> Self:
        """There is nothing to set: cuDNN's work is always in order with the rest of the stream."""
        return self

    def clearDesc(self) -> Self:
        """There is nothing to drop: a module holds no descriptors."""
        return self

    @staticmethod
    def packPaddedSequence(input: Array, lengths: Any, batchFirst: bool = False) -> list[Any]:
        """From (T, N, ...) and N lengths, the longest first, to [rows, batch sizes]."""
        return packing.pack(input, lengths, flag("batchFirst", batchFirst))

    @staticmethod
    def padPackedSequence(seq: Any, batchFirst: bool = False) -> tuple[Array, list[int]]:
        """From [rows, batch sizes] to (T, N, ...), padded with zeros, and the lengths."""
        return packing.pad(seq, flag("batchFirst", batchFirst))

    # The passes

    def _sequence(self, input: Tree) -> tuple[Array, Recurrence]:
        """The input, checked and with its steps outermost, and the recurrence to run on it."""
        stack, packed = self._stack(), isinstance(input, list | tuple)
        x, batches = self._checked_by(packing.unpacked, input) if packed else (input, ())
        self._accept(x)
        if x.ndim not in ((2,) if packed else (2, 3)) or x.shape[-1] != stack.inputs or x.size == 0:
            axes = "rows" if packed else "N, T" if self.batchFirst else "T, N"
            raise self._error(f"expected a non-empty input of shape ({axes}, {stack.inputs}), got {x.shape}")
        x = self._turned(x)
        batches = batches or (x.shape[1] if x.ndim == 3 else 1,) * len(x)
        if len(batches) > MOST_STEPS:
            raise self._error(f"expected at most {MOST_STEPS} steps, got {len(batches)}; rememberStates joins calls")
        dropout = probability("dropout", self.dropout, 0.0) if self.train and stack.layers > 1 else 0.0
        dtype = self._arithmetic()
        return x, Recurrence(stack, batches, dtype, dropout, self.persistent)

    def _turned(self, sequence: Array) -> Array:
        return sequence.transpose(1, 0, 2) if self.batchFirst and sequence.ndim == 3 else sequence

    def _states(self, pattern: str, make: Any) -> list[Array]:
        """`make(name)` for the hidden state and for the cell's, which is None except in an LSTM."""
        hidden, cell = (pattern.format(kind, kind.title()) for kind in ("hidden", "cell"))
        return [make(hidden), make(cell) if self.mode == "CUDNN_LSTM" else None]

    def updateOutput(self, input: Tree) -> Array:
        x, problem = self._sequence(input)
        stack, ops = problem.stack, operators(x)
        weight, dtype = self._weight_for(stack), problem.dtype
        self._begin(("hidden", "cell") if self.mode == "CUDNN_LSTM" else ("hidden",), problem)
        y = self._buffer("output", (*x.shape[:-1], stack.hidden * stack.directions), dtype, x)
        protected.add(y)
        last = self._states("{0}Output", lambda name: self._buffer(name, problem.state_shape, dtype))
        self._posed, self._has_trail = (problem.batches, problem.dropout, self.train), False
        reserve = self._buffer("reserve", *ops.rnn_reserve(problem)) if self.train else None
        ops.rnn_forward(y, *last, reserve, x, *self._states("{0}", self._buffers.get), weight, problem)
        self.output = self._turned(y)
        return self.output

    def _differentiate(self, x: Array, gradOutput: Array, problem: Recurrence) -> Array:
        """Find the gradients of the input and the first states, and leave the trail that the weight's needs."""
        stack, ops, shape = problem.stack, operators(x), problem.state_shape
        y, weight = self._saved("output", (*x.shape[:-1], stack.hidden * stack.directions)), self._weight_for(stack)
        if self._posed != (problem.batches, problem.dropout, self.train) or y.dtype != problem.dtype:
            raise self._error("the backward pass needs a forward pass first, on the same input and in the same mode")
        self._accept_gradient(gradOutput, self._turned(y).shape)
        first = self._states("{0}", lambda name: self._saved(name, shape))
        given = self._states("grad{1}Output", lambda name: self._given(name, problem))
        size, kind = ops.rnn_reserve(problem)
        if self.train:
            reserve = self._saved("reserve", size)
        else:  # evaluation keeps nothing, so it is repeated
            reserve, spare = self._buffer("reserve", size, kind), [s if s is None else np.empty_like(s) for s in first]
            ops.rnn_forward(np.empty_like(y), *spare, reserve, x, *first, weight, problem)
        dx, trail = self._buffer("gradInput", x.shape, x.dtype, x, gradOutput), self._buffer("trail", size, kind)
        found = self._states("grad{1}Input", lambda name: self._buffer(name, shape, problem.dtype, *_arrays(given)))
        ops.rnn_backward_data(dx, *found, trail, self._turned(gradOutput), *given, y, *first, weight, reserve, problem)
        return self._turned(dx)

    def updateGradInput(self, input: Tree, gradOutput: Array) -> Array:
        if self.gradInput is None:
            return None
        x, problem = self._sequence(input)
        self.gradInput, self._has_trail = self._differentiate(x, gradOutput, problem), True
        return self.gradInput

    def accGradParameters(self, input: Tree, gradOutput: Array, scale: Number = 1.0) -> None:
        x, problem = self._sequence(input)
        scale = real("scale", scale, 1.0)
        if not (self._has_trail and "trail" in self._buffers):
            self._differentiate(x, gradOutput, problem)
        self._has_trail = False
        if self.gradWeight is not None:
            trail, first, y = (self._buffers[name] for name in ("trail", "hidden", "output"))
            self._accept_gradient(gradOutput, self._turned(self._saved("output", (*x.shape[:-1], y.shape[-1]))).shape)
            operators(x).rnn_backward_weight(self.gradWeight, trail, x, first, y, scale, problem)

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in super().__getstate__().items() if name not in ("_posed", "_has_trail")}

    def __repr__(self) -> str:
        return f"{self._name()}({self.inputSize} -> {self.hiddenSize}, {self.numLayers} deep)"


def _arrays(states: list[Array]) -> list[Array]:
    return [state for state in states if state is not None]


class RNNReLU(RNN):
    """h' = max(0, W x + bW + R h + bR). `RNN` gives the shapes."""


class RNNTanh(RNN):
    """h' = tanh(W x + bW + R h + bR). `RNN` gives the shapes."""

    mode = "CUDNN_RNN_TANH"


class LSTM(RNN):
    """c' = f c + i g and h' = o tanh(c'). The gates, in the order i, f, g, o, are each W x + bW + R h + bR.

    g goes through tanh and the others through a sigmoid. `RNN` gives the shapes. The cell's state has the fields
    `cellInput`, `cellOutput`, `gradCellInput` and `gradCellOutput`.
    """

    mode = "CUDNN_LSTM"


class GRU(RNN):
    """h' = (1 - z) n + z h, where n = tanh(W x + bW + r (R h + bR)). The gates are in the order r, z, n.

    r and z are each sigmoid(W x + bW + R h + bR). `RNN` gives the shapes.
    """

    mode = "CUDNN_GRU"


class Bidirectional(RNN):
    bidirectional = "CUDNN_BIDIRECTIONAL"
    numDirections = 2

    def __init__(
        self, inputSize: int, hiddenSize: int, numLayers: int = 1, batchFirst: bool = False, dropout: Number = 0.0
    ) -> None:
        super().__init__(inputSize, hiddenSize, numLayers, batchFirst, dropout)


class BLSTM(Bidirectional):
    """An `LSTM` each way in every layer, from (T, N, inputSize) to (T, N, 2 hiddenSize): forwards, then backwards."""

    mode = "CUDNN_LSTM"


class BGRU(Bidirectional):
    """A `GRU` each way in every layer, from (T, N, inputSize) to (T, N, 2 hiddenSize): forwards, then backwards."""

    mode = "CUDNN_GRU"
