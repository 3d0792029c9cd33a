"""Convolutions and transposed convolutions, with what cuDNN or our products can do in the same kernel."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from nn.compiler.builder import SCALE, BackwardBuilder, Buffer, Builder, Product
from nn.compiler.nodes.node import Node
from nn.compiler.target import Target
from pycudnn import dtypes
from pycudnn.cudnn.convolution import Operation
from pycudnn.layout import Shape
from pycudnn.ops.fused.blocks import Blocked
from pycudnn.ops.fused.tensor_maps import LINE
from pycudnn.ops.fused.weights import Conversion
from pycudnn.window import Window

#: Beyond this many channels in, arithmetic bounds a product rather than memory, and cuDNN is the faster.
_DEEPEST_PRODUCT = 512
#: The same where cuDNN has the epilogue too.
_DEEPEST_SUM = 256


@dataclass(eq=False)
class Convolution(Node):
    """As in cuDNN, the window slides over the `image`, which for a transposed convolution is the output."""

    window: Window
    #: A batch norm in evaluation that is folded into the weight and the bias.
    norm: Any = None
    relu: bool = False
    #: Whether a batch norm takes the bias away again, so that its gradient is zero.
    bias_cancels: bool = False
    blocked: Blocked | None = None
    #: Whether it runs as a matrix product, its window being the whole image.
    dense: bool = False

    @property
    def layer(self) -> Any:
        return self.modules[0]

    @property
    def image(self) -> Buffer:
        return self.output if self.layer._transposed else self.inputs[0]

    @property
    def result(self) -> Buffer:
        return self.inputs[0] if self.layer._transposed else self.output

    @property
    def has_epilogue(self) -> bool:
        return self.layer.bias is not None or len(self.modules) > 1

    def is_free(self, target: Target) -> bool:
        """Whether it may be posed differently: a dense convolution on tensor cores, with no algorithm pinned."""
        small = max(self.image.size * 8 // min(self.image.shape[1], 8), self.result.size) < 2**30
        dense = self.output.dtype in target.quick_types and self.layer.groups == 1 and self.result.shape[1] % 8 == 0
        return target.inexact and dense and small and not self.layer._modes

    def takes_epilogue(self, target: Target) -> bool:
        return self.is_free(target) and not self.layer._transposed and not self.dense

    def is_product(self, target: Target) -> bool:
        """Whether it is a large 1x1 convolution that widens or narrows, for the kernels of `fused.hopper`."""
        narrow, wide = sorted((self.image, self.result), key=lambda value: value.shape[1])
        plain = self.window[:3] == ((1, 1), (1, 1), (0, 0)) and self.inputs[0].dtype == self.output.dtype
        fits = narrow.shape[1] % LINE == wide.shape[1] % LINE == 0 and narrow.shape[1] <= _DEEPEST_PRODUCT
        return target.products and self.takes_epilogue(target) and plain and fits and wide.size >= target.large

    def how(self, operation: Operation) -> tuple[Any, ...]:
        return self.layer._how(self.blocked.window if self.blocked else self.window, operation)

    def _operator(self, operation: Operation) -> str:
        return f"fused.dense_{operation}" if self.dense else f"convolution_{operation}"

    def forward(self, b: Builder) -> None:
        self._x, y, bias, weight = self.inputs[0], self.output, self.layer.bias, self._weight(b)
        if self.layer._transposed:
            self._x = self._as_result(b, self._x)
            self._spread(b, y, self._x, weight, bias)
            return
        self._x = self._as_image(b, self._x)
        y, residual = self._as_result(b, y), self.residual and self._as_result(b, self.residual)
        if not self.has_epilogue or not self.takes_epilogue(b.target):
            b.call(self._operator("forward"), y, self._x, weight, bias, *self.how("forward"))
        elif residual and self.is_product(b.target) and self._x.shape[1] <= min(y.shape[1], _DEEPEST_SUM):
            bias = self._bias(b, dtypes.float32)
            b.call("fused.product", y, None, self._x, None, weight, bias, residual, self.relu, None)
        else:
            operands = self._x, weight, self._bias(b, y.dtype), residual, self.relu
            b.call("fused.convolution_with_epilogue", y, *operands, *self.how("forward"))

    def backward(self, b: BackwardBuilder) -> None:
        x, layer = self.inputs[0], self.layer
        grad_bias = None if self.bias_cancels else b.accumulated(layer.gradBias)
        if self.relu:
            operands = *b.two_terms(self.output), self.output, None, "relu", SCALE
            b.call("fused.rectifier_backward", dy := self.output.like(), grad_bias, *operands)
        else:
            dy = b.gradient(self.output)
            if grad_bias is not None:
                b.call("bias_backward", grad_bias, dy, SCALE)
        if self.residual is not None:
            b.give(self.residual, dy)
        dy = self._as_image(b, dy) if layer._transposed else self._as_result(b, dy)
        if b.accumulated(layer.gradWeight) is not None:
            with b.aside():
                self._accumulate(b, *((dy, self._x) if layer._transposed else (self._x, dy)))
        if x not in b.wanted:
            return

        def alone(dx: Buffer) -> None:
            if layer._transposed:
                result = self._as_result(b, dx)
                b.call(self._operator("forward"), result, dy, self._weight(b), None, *self.how("forward"))
            else:
                self._spread(b, dx, dy, self._weight(b), None)

        def joined(dx: Buffer, other: Buffer | None, mask: Buffer | None) -> None:
            turned = Conversion(Buffer((x.shape[1], dy.shape[1], 1, 1), x.dtype), layer.weight, transposed=True)
            b.call("fused.product", dx, None, dy, None, b.convert(turned), None, other, False, mask)

        if self.is_product(b.target) and x.shape[1] > dy.shape[1]:
            b.give(x, Product(alone, joined))
        else:
            alone(dx := x.like())
            b.give(x, dx)

    def _spread(self, b: Builder, image: Buffer, result: Buffer, weight: Any, bias: Any) -> None:
        if self.blocked is None:
            b.call(self._operator("backward_data"), image, result, weight, bias, *self.how("backward_data"))
            return
        blocks = Buffer(self.blocked.x, self.output.dtype)
        b.call(self._operator("backward_data"), blocks, result, weight, None, *self.how("backward_data"))
        b.call("fused.from_blocks", image, blocks, bias, self.blocked.x_cut, None)

    def _accumulate(self, b: Builder, image: Buffer, result: Buffer) -> None:
        gradient, how = self.layer.gradWeight, self.how("backward_filter")
        if self.blocked is None:
            b.call(self._operator("backward_filter"), gradient, image, result, SCALE, *how)
            return
        b.call("pointwise", blocks := Buffer(self.blocked.w, self.output.dtype), np.positive, 0.0)
        b.call(self._operator("backward_filter"), blocks, image, result, 1.0, *how)
        b.call("fused.from_blocks", gradient, blocks, None, self.blocked.w_cut, SCALE)

    def _as_image(self, b: Builder, image: Buffer) -> Buffer:
        if self.blocked is None:
            return image
        b.call("fused.to_blocks", blocks := Buffer(self.blocked.x, self.output.dtype), image, self.blocked.x_cut)
        return blocks

    def _as_result(self, b: Builder, result: Buffer) -> Buffer:
        return b.viewed(result, self.blocked.y) if self.blocked else result

    def _conversion(self, shape: Shape, dtype: Any, source: Any) -> Conversion:
        norm = self.norm
        folded = (norm.weight, norm.bias, norm.running_mean, norm.running_var, norm.eps) if norm else ()
        return Conversion(Buffer(shape, dtype), source, *folded)

    def _weight(self, b: Builder) -> Any:
        weight, dtype = self.layer.weight, self.output.dtype
        if self.norm is not None:
            weight = b.convert(self._conversion(weight.shape, dtype, weight))
        if self.blocked is not None:
            b.prepare("fused.to_blocks", blocks := Buffer(self.blocked.w, dtype), weight, self.blocked.w_cut)
            return blocks
        padded = weight.shape[0] % 8 or weight.shape[1] % 8  # then it is converted along with that
        return weight if padded and not self.dense else b.converted(weight, dtype)

    def _bias(self, b: Builder, dtype: Any) -> Buffer:
        bias = b.convert(self._conversion(self.output.shape[1:2], dtype, self.layer.bias))
        if self.blocked is None or self.blocked.w_cut.copies == 1:
            return bias
        b.prepare("pointwise", repeated := Buffer((self.blocked.w_cut.copies, bias.size), dtype), np.positive, bias)
        return repeated.view((repeated.size,))

    def remarks(self) -> list[str]:
        blocks = [f"over blocks of {'x'.join(map(str, self.blocked.x_cut.block[::-1]))}"] if self.blocked else []
        return ["folded"] * (self.norm is not None) + blocks + ["as a matrix"] * self.dense


@dataclass(eq=False)
class SumOfConvolutions(Node):
    """Two 1x1 convolutions whose results are added, as one product over both inputs. For inference."""

    main: Convolution
    #: It may have a stride.
    shortcut: Convolution

    def forward(self, b: Builder) -> None:
        parts, y = (self.main, self.shortcut), self.output
        weight = Buffer((y.shape[1], sum(value.shape[1] for value in self.inputs), 1, 1), y.dtype)
        b.prepare("fused.join", weight, *(part._weight(b) for part in parts))
        biases = [part._bias(b, dtypes.float32) for part in parts]
        b.prepare("pointwise", bias := biases[0].like(), np.add, *biases)
        stride = self.shortcut.window.stride[0]
        b.call("fused.product", y, None, *self.inputs, weight, bias, None, self.main.relu, None, stride)

    def remarks(self) -> list[str]:
        return [*self.main.remarks(), "one product"]
