"""Spatial pooling."""

from typing import Self

from nn.arguments import whole
from nn.arrays import Array, operators
from nn.layers.batched import Batched
from pycudnn.layout import Shape
from pycudnn.ops.pooling import winner_type
from pycudnn.window import Window


class Pooling(Batched):
    ceil_mode = False

    def __init__(self, kW: int, kH: int, dW: int, dH: int, padW: int, padH: int) -> None:
        self.kW, self.kH = whole("kW", kW), whole("kH", kH)
        self.dW, self.dH = whole("dW", dW, default=1), whole("dH", dH, default=1)
        self.padW, self.padH = (whole("padW", padW, least=0, default=0), whole("padH", padH, least=0, default=0))
        self._window()

    def ceil(self) -> Self:
        """Round the output's size up: keep a last window that hangs over the edge."""
        self.ceil_mode = True
        return self

    def floor(self) -> Self:
        """Round the output's size down, as by default."""
        self.ceil_mode = False
        return self

    def _sample_axes(self) -> tuple[int | str, ...]:
        return "C", "H", "W"

    def _window(self) -> Window:
        for axis, padding, size in ("H", self.padH, self.kH), ("W", self.padW, self.kW):
            if padding > size // 2:
                raise self._error(f"pad{axis} must be at most half of k{axis} ({size}), got {padding}")
        return Window((self.kH, self.kW), (self.dH, self.dW), (self.padH, self.padW), (1, 1), self.ceil_mode)

    def _geometry(self, input: Array) -> tuple[Array, Window, Shape]:
        x, window = self._batch(input), self._window()
        return x, window, x.shape[:2] + self._slide(window, x.shape[2:])

    def _pool(self, y: Array, x: Array, window: Window) -> None:
        raise NotImplementedError

    def _spread(self, dx: Array, dy: Array, window: Window) -> None:
        raise NotImplementedError

    def updateOutput(self, input: Array) -> Array:
        x, window, shape = self._geometry(input)
        y = self._buffer("output", shape, x.dtype, x)
        self._pool(y, x, window)
        self.output = self._like(y, input)
        return self.output

    def updateGradInput(self, input: Array, gradOutput: Array) -> Array:
        if self.gradInput is None:
            return None
        x, window, shape = self._geometry(input)
        dy = self._batch_gradient(gradOutput, shape, input)
        dx = self._buffer("gradInput", x.shape, x.dtype, dy)
        self._spread(dx, dy, window)
        self.gradInput = self._like(dx, input)
        return self.gradInput

    def __repr__(self) -> str:
        padding = f", {self.padW},{self.padH}" if self.padW or self.padH else ""
        return f"{self._name()}({self.kW}x{self.kH}, {self.dW},{self.dH}{padding})"


class SpatialMaxPooling(Pooling):
    """The largest value of each window, from (N, C, H, W) to (N, C, oH, oW); N may be left out.

    oH = (H + 2 padH - kH) // dH + 1, and oW likewise. The stride defaults to the window. Padding never wins,
    a NaN always does, and a tie sends the whole gradient to the first of its elements, by rows.
    """

    def __init__(
        self, kW: int, kH: int, dW: int | None = None, dH: int | None = None, padW: int = 0, padH: int = 0
    ) -> None:
        super().__init__(kW, kH, kW if dW is None else dW, kH if dH is None else dH, padW, padH)

    def _pool(self, y: Array, x: Array, window: Window) -> None:
        operators(x).max_pool_forward(y, self._buffer("winners", y.shape, winner_type(window)), x, window)

    def _spread(self, dx: Array, dy: Array, window: Window) -> None:
        operators(dx).max_pool_backward(dx, dy, self._saved("winners", dy.shape), window)


class SpatialAveragePooling(Pooling):
    """The mean of each window, with SpatialMaxPooling's shapes. The stride defaults to 1.

    The divisor counts padding unless told otherwise, but never what hangs over the padded edge.
    """

    count_include_pad = True

    def __init__(self, kW: int, kH: int, dW: int = 1, dH: int = 1, padW: int = 0, padH: int = 0) -> None:
        super().__init__(kW, kH, dW, dH, padW, padH)

    def setCountIncludePad(self) -> Self:
        self.count_include_pad = True
        return self

    def setCountExcludePad(self) -> Self:
        self.count_include_pad = False
        return self

    def _pool(self, y: Array, x: Array, window: Window) -> None:
        operators(x).average_pool_forward(y, x, window, self.count_include_pad)

    def _spread(self, dx: Array, dy: Array, window: Window) -> None:
        operators(dx).average_pool_backward(dx, dy, window, self.count_include_pad)
