"""Convolutions and transposed convolutions."""

import math
from typing import Any, Self

import numpy as np

from nn.core.arguments import flag, listed, real, whole, window_along
from nn.core.arrays import Array, Tree, describe, operators
from nn.core.module import Number
from nn.layers.affine import Affine
from nn.layers.functional import transposed_size
from pycudnn.cudnn.convolution import Operation
from pycudnn.layout import Shape
from pycudnn.settings import check_workspace_limit
from pycudnn.tuning.entry import Candidate, Entry
from pycudnn.tuning.find import Policy
from pycudnn.window import Window

Mode = Candidate | int | None
#: The batched input, the filters, the window, and the output's shape.
Geometry = tuple[Array, Array, Window, Shape]

_OPERATIONS: tuple[Operation, ...] = ("forward", "backward_data", "backward_filter")


class Convolution(Affine):
    """The passes and the algorithm controls of every convolution.

    A transposed convolution is the same three cuDNN operations, with input and output changing places.
    """

    _transposed = False
    #: The letters of the window's axes, in the arrays' order. They end the names of its fields, as in kH and kW.
    _axes = "HW"
    groups = dilationT = dilationW = dilationH = 1
    #: Takes the place of `pycudnn.config.workspace_limit` for this layer.
    workspace_limit: int | None = None
    _fastest = False
    _modes: dict[Operation, Mode] = {}  # noqa: RUF012

    def __init__(
        self, nInputPlane: int, nOutputPlane: int, kW: int, kH: int, dW: int, dH: int, padW: int, padH: int | None
    ) -> None:
        self.nInputPlane, self.nOutputPlane = (whole("nInputPlane", nInputPlane), whole("nOutputPlane", nOutputPlane))
        self.kW, self.kH = whole("kW", kW), whole("kH", kH)
        self.dW, self.dH = whole("dW", dW, default=1), whole("dH", dH, default=1)
        self.padW = whole("padW", padW, least=0, default=0)
        self.padH = whole("padH", padH, least=0, default=0 if self._transposed else self.padW)
        if self.nInputPlane % self.groups or self.nOutputPlane % self.groups:
            raise ValueError(
                f"groups ({self.groups}) must divide nInputPlane ({nInputPlane}) and nOutputPlane ({nOutputPlane})"
            )
        self._create(self._weight_shape(), self.nOutputPlane)

    # Algorithms

    def fastest(self, mode: bool = True) -> Self:
        """Choose algorithms for speed alone, whatever workspace they need."""
        self._fastest = flag("mode", mode, True)
        return self

    def setMode(self, fmode: Mode = None, bdmode: Mode = None, bwmode: Mode = None) -> Self:
        """Pin the algorithms of cuDNN's forward, backward-data and backward-filter operations.

        Each is a candidate from `pycudnn.cache`, or one of cuDNN's old algorithm numbers, which asks for a
        fixed deterministic engine. One that is left out keeps its value. In a transposed convolution,
        `bdmode` governs the forward pass and `fmode` the gradInput.
        """
        modes = dict(self._modes)
        for operation, mode in zip(_OPERATIONS, (fmode, bdmode, bwmode)):
            if isinstance(mode, Candidate) and mode.operation != operation:
                raise self._error(f"setMode expected a candidate for {operation}, got one for {mode.operation}")
            if mode is not None:
                modes[operation] = mode if isinstance(mode, Candidate) else whole("a mode", mode, least=0)
        self._modes = modes
        return self

    def resetMode(self) -> Self:
        """Undo `setMode`."""
        self._modes = {}
        return self

    def createIODescriptors(self, input: Tree) -> Self:
        """Size `output` and choose all three algorithms for this input now, rather than at their first use."""
        x, _, _, shape = self._geometry(input)
        self.output = self._like(self._buffer("output", shape, self._arithmetic(), x), self._image(input))
        self.algorithms(input)
        return self

    def algorithms(self, input: Tree) -> dict[Operation, Entry]:
        """What cuDNN's three operations use for this input, in `setMode`'s order. Empty on the CPU.

        The algorithm in use is each entry's `best`. One that has not been chosen yet is chosen now.
        """
        x, weight, window, shape = self._geometry(input)
        data, result = (shape, x.shape) if self._transposed else (x.shape, shape)
        plan = operators(x).convolution_plan
        found = {op: plan(op, data, weight.shape, result, *self._how(window, op)) for op in _OPERATIONS}
        return {operation: entry for operation, entry in found.items() if entry is not None}

    def clearDesc(self) -> Self:
        """Nothing to drop: plans are kept by problem, outside the module, so none can be stale."""
        return self

    def resetWeightDescriptors(self) -> Self:
        """Check that the weight fits the layer's arguments, type and device. There is nothing to rebuild."""
        self._accept(self._weight_for(self._weight_shape()), "weight")
        return self

    def _how(self, window: Window, operation: Operation) -> tuple[Any, ...]:
        if self.workspace_limit is not None:
            check_workspace_limit(self.workspace_limit)
        return (window, self._arithmetic(), Policy(self._modes.get(operation), self._fastest, self.workspace_limit))

    # Shapes

    def _planes(self) -> tuple[int, int]:
        return self.nInputPlane, self.nOutputPlane

    def _along(self, field: str) -> Shape:
        return tuple(getattr(self, field + axis) for axis in self._axes)

    def _weight_shape(self) -> Shape:
        return self.nOutputPlane, self.nInputPlane // self.groups, *window_along(self._axes, self).size

    def _filters(self, weight: Array) -> Array:
        """A view of the weight, or of its gradient, in the shape that the operators take."""
        return weight

    def _fan_in(self) -> int:
        return math.prod(self._along("k")) * self._planes()[0]

    def _sample_axes(self) -> tuple[int | str, ...]:
        return self._planes()[0], *self._axes

    def _image(self, input: Tree) -> Array:
        return input

    def _output_size(self, input: Tree, window: Window) -> Shape:
        return self._slide(window, input.shape[-len(self._axes) :])

    def _geometry(self, input: Tree) -> Geometry:
        x = self._batch(self._image(input))
        window = window_along(self._axes, self)
        shape = (x.shape[0], self._planes()[1], *self._output_size(input, window))
        return x, self._filters(self._weight_for(self._weight_shape())), window, shape

    # Passes

    def _convolve(self, adjoint: bool, out: Array, source: Array, weight: Array, bias: Array, window: Window) -> None:
        ops = operators(out)
        if adjoint:
            ops.convolution_backward_data(out, source, weight, bias, *self._how(window, "backward_data"))
        else:
            ops.convolution_forward(out, source, weight, bias, *self._how(window, "forward"))

    def _accumulate(self, gradWeight: Array, data: Array, gradient: Array, scale: float, window: Window) -> None:
        how = self._how(window, "backward_filter")
        operators(data).convolution_backward_filter(self._filters(gradWeight), data, gradient, scale, *how)

    def updateOutput(self, input: Tree) -> Array:
        x, weight, window, shape = self._geometry(input)
        y = self._buffer("output", shape, self._arithmetic(), x)
        self._convolve(self._transposed, y, x, weight, self.bias, window)
        self.output = self._like(y, self._image(input))
        return self.output

    def updateGradInput(self, input: Tree, gradOutput: Array) -> Tree:
        if self.gradInput is None:
            return None
        x, weight, window, shape = self._geometry(input)
        dy = self._batch_gradient(gradOutput, shape, self._image(input))
        dx = self._buffer("gradInput", x.shape, x.dtype, x, dy)
        self._convolve(not self._transposed, dx, dy, weight, None, window)
        self.gradInput = self._like(dx, self._image(input))
        return self.gradInput

    def accGradParameters(self, input: Tree, gradOutput: Array, scale: Number = 1.0) -> None:
        x, _, window, shape = self._geometry(input)
        dy, ops = self._batch_gradient(gradOutput, shape, self._image(input)), operators(x)
        scale = real("scale", scale, 1.0)
        if (gradWeight := self.gradWeight) is not None:
            self._accumulate(gradWeight, *((dy, x) if self._transposed else (x, dy)), scale, window)
        if (gradBias := self.gradBias) is not None:
            ops.bias_backward(gradBias, dy, scale)

    def _extras(self) -> list[str]:
        extras = [f"dilation {listed(self, 'dilation')}"] * (max(self._along("dilation")) > 1)
        return extras + [f"{self.groups} groups"] * (self.groups > 1)

    def __repr__(self) -> str:
        padded = any(self._along("pad"))
        parts = ["{} -> {}".format(*self._planes()), listed(self, "k", "x")]
        parts += [listed(self, "d")] * (padded or max(self._along("d")) > 1) + [listed(self, "pad")] * padded
        return f"{self._name()}({', '.join(parts + self._extras())}){self._bias_text()}"


class FullConvolution(Convolution):
    """What the transposed convolutions share."""

    _transposed = True
    adjT = adjW = adjH = 0

    def _adjustments(self) -> Shape:
        adjustments = []
        for axis in self._axes:
            adj, stride = getattr(self, "adj" + axis), getattr(self, "d" + axis)
            if not 0 <= adj < stride:
                raise self._error(f"adj{axis} must be at least 0 and less than d{axis} ({stride}), got {adj}")
            adjustments.append(adj if type(adj) is int else whole(f"adj{axis}", adj, least=0))
        return tuple(adjustments)

    def _weight_shape(self) -> Shape:
        return self.nInputPlane, self.nOutputPlane // self.groups, *window_along(self._axes, self).size

    def _image(self, input: Tree) -> Array:
        if not isinstance(input, list | tuple):
            return input
        if len(input) != 2 or getattr(input[1], "ndim", 0) < len(self._axes):
            found, count = ", ".join(map(describe, input)), "two" if len(self._axes) == 2 else "three"
            raise self._error(f"expected an array, or [x, target] with a target of {count} axes or more; got [{found}]")
        return input[0]

    def _output_size(self, input: Tree, window: Window) -> Shape:
        image = self._image(input).shape[-len(self._axes) :]
        adjustments = self._adjustments()
        if isinstance(input, list | tuple):
            axes = zip(input[1].shape[-len(image) :], *window[:4])
            adjustments = tuple((n + 2 * pad - gap * (k - 1) - 1) % d for n, k, d, pad, gap in axes)
        size = self._checked_by(transposed_size, window, image, adjustments)
        self._slide(window, size)
        return size

    def updateGradInput(self, input: Tree, gradOutput: Array) -> Tree:
        if super().updateGradInput(input, gradOutput) is not None and isinstance(input, list | tuple):
            self.gradInput = [self.gradInput, np.zeros_like(input[1])]
        return self.gradInput

    def _extras(self) -> list[str]:
        return [listed(self, "adj")] * any(self._along("adj")) + super()._extras()


class SpatialConvolution(Convolution):
    """Cross-correlation, from (N, nInputPlane, H, W) to (N, nOutputPlane, oH, oW); N may be left out.

    oH = (H + 2 padH - kH) // dH + 1, and oW likewise. padH defaults to padW. The weight is
    (nOutputPlane, nInputPlane / groups, kH, kW), and starts uniform on ±1/√(kW kH nInputPlane).
    """

    def __init__(
        self,
        nInputPlane: int,
        nOutputPlane: int,
        kW: int,
        kH: int,
        dW: int = 1,
        dH: int = 1,
        padW: int = 0,
        padH: int | None = None,
        groups: int = 1,
    ) -> None:
        self.groups = whole("groups", groups, default=1)
        super().__init__(nInputPlane, nOutputPlane, kW, kH, dW, dH, padW, padH)


class SpatialDilatedConvolution(Convolution):
    """SpatialConvolution with gaps between the taps: oH = (H + 2 padH - dilationH (kH - 1) - 1) // dH + 1."""

    def __init__(
        self,
        nInputPlane: int,
        nOutputPlane: int,
        kW: int,
        kH: int,
        dW: int = 1,
        dH: int = 1,
        padW: int = 0,
        padH: int | None = None,
        dilationW: int = 1,
        dilationH: int = 1,
        groups: int = 1,
    ) -> None:
        self.dilationW = whole("dilationW", dilationW, default=1)
        self.dilationH = whole("dilationH", dilationH, default=1)
        self.groups = whole("groups", groups, default=1)
        super().__init__(nInputPlane, nOutputPlane, kW, kH, dW, dH, padW, padH)


class SpatialConvolutionMM(Convolution):
    """SpatialConvolution with the weight as a matrix, (nOutputPlane, nInputPlane kH kW)."""

    def __init__(
        self,
        nInputPlane: int,
        nOutputPlane: int,
        kW: int,
        kH: int,
        dW: int = 1,
        dH: int = 1,
        padW: int = 0,
        padH: int | None = None,
    ) -> None:
        super().__init__(nInputPlane, nOutputPlane, kW, kH, dW, dH, padW, padH)

    def _weight_shape(self) -> Shape:
        return self.nOutputPlane, self._fan_in()

    def _filters(self, weight: Array) -> Array:
        return weight.reshape(super()._weight_shape())


class SpatialFullConvolution(FullConvolution):
    """Transposed convolution, from (N, nInputPlane, H, W) to (N, nOutputPlane, oH, oW); N may be left out.

    oH = (H - 1) dH - 2 padH + dilationH (kH - 1) + 1 + adjH, and oW likewise; adj lengthens the bottom and the right.
    Given [x, target], it takes the adj that fits target's last two sizes, and target's gradient is zero.
    The weight is (nInputPlane, nOutputPlane / groups, kH, kW), and starts uniform on ±1/√(kW kH nInputPlane).
    """

    def __init__(
        self,
        nInputPlane: int,
        nOutputPlane: int,
        kW: int,
        kH: int,
        dW: int = 1,
        dH: int = 1,
        padW: int = 0,
        padH: int = 0,
        adjW: int = 0,
        adjH: int = 0,
        *,
        dilationW: int = 1,
        dilationH: int = 1,
        groups: int = 1,
    ) -> None:
        self.dilationW = whole("dilationW", dilationW, default=1)
        self.dilationH = whole("dilationH", dilationH, default=1)
        self.groups = whole("groups", groups, default=1)
        self.adjW, self.adjH = (whole("adjW", adjW, least=0, default=0), whole("adjH", adjH, least=0, default=0))
        super().__init__(nInputPlane, nOutputPlane, kW, kH, dW, dH, padW, padH)
        self._adjustments()
