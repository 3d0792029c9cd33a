"""Layers whose weight or table is an input, as in torch.nn.functional."""

from functools import lru_cache
from typing import Any

from nn.core.arguments import flag, whole
from nn.core.arrays import Array, Tree, operators
from nn.core.module import Module
from nn.layers.trees import expect_list, zero_gradient
from pycudnn import dtypes
from pycudnn.layout import Shape
from pycudnn.tuning.find import Policy
from pycudnn.window import Window


def _sizes(name: str, value: Any, least: int) -> int | Shape:
    if isinstance(value, list | tuple):
        return tuple(whole(name, item, least) for item in value)
    return whole(name, value, least)


class Convolve(Module):
    """A convolution of [x, weight] or [x, weight, bias], with x of shape (N, C, H, W) or (N, C, T, H, W).

    The arguments and the weight's shape are those of PyTorch's `conv2d` and `conv3d`, or with `transposed` of
    `conv_transpose2d` and `conv_transpose3d`. Each size is a number, or a tuple in the order of the axes.
    """

    def __init__(
        self,
        stride: int | Shape = 1,
        padding: int | Shape = 0,
        dilation: int | Shape = 1,
        groups: int = 1,
        *,
        transposed: bool = False,
        output_padding: int | Shape = 0,
    ) -> None:
        self.stride, self.dilation = _sizes("stride", stride, 1), _sizes("dilation", dilation, 1)
        self.padding, self.output_padding = _sizes("padding", padding, 0), _sizes("output_padding", output_padding, 0)
        self.groups = whole("groups", groups, default=1)
        self.transposed = flag("transposed", transposed)

    def _geometry(self, input: Tree) -> tuple[Shape, tuple[Window, Any, Policy]]:
        """The output's shape, and the last arguments of the operators."""
        expect_list(self, input, items="arrays")
        for array in input:
            self._accept(array)
        shapes = [array.shape for array in input]
        if len(input) not in (2, 3) or {len(shape) for shape in shapes[:2]} not in ({4}, {5}) or 0 in shapes[0]:
            raise self._error(f"expected [x, weight] or [x, weight, bias], with 4 or 5 axes in x; got shapes {shapes}")
        (batch, channels, *image), (rows, columns, *size) = shapes[:2]
        inputs, planes = (rows, columns * self.groups) if self.transposed else (columns * self.groups, rows)
        if channels != inputs or rows % self.groups or shapes[2:] not in ([], [(planes,)]):
            raise self._error(f"arrays of shapes {shapes} do not fit each other in {self.groups} groups")
        fields = self.stride, self.padding, self.dilation, self.output_padding
        *steps, extra = ((field,) * len(size) if isinstance(field, int) else tuple(field) for field in fields)
        if {len(field) for field in (*steps, extra)} != {len(size)}:
            raise self._error(f"its arguments do not have a size for each axis of an image of size {tuple(image)}")
        window = Window(tuple(size), steps[0], steps[1], steps[2])
        result = self._checked_by(window.output_size, tuple(image)) if not self.transposed else ()
        result = result or self._checked_by(transposed_size, window, tuple(image), extra)
        return (batch, planes, *result), (window, self._arithmetic(), Policy(None, False, None))

    def updateOutput(self, input: Tree) -> Array:
        shape, how = self._geometry(input)
        x, weight, bias = (*input, None)[:3]
        self.output, ops = self._buffer("output", shape, self._arithmetic(), *input), operators(x)
        convolve = ops.convolution_backward_data if self.transposed else ops.convolution_forward
        convolve(self.output, x, weight, bias, *how)
        return self.output

    def updateGradInput(self, input: Tree, gradOutput: Array) -> Tree:
        if self.gradInput is None:
            return None
        shape, how = self._geometry(input)
        self._accept_gradient(gradOutput, shape)
        (x, weight, *_), ops = input, operators(gradOutput)
        dx = self._buffer("gradInput", x.shape, x.dtype, x, gradOutput)
        convolve = ops.convolution_forward if self.transposed else ops.convolution_backward_data
        convolve(dx, gradOutput, weight, None, *how)
        dw, *rest = zero_gradient(self, "gradInput", input[1:])
        ops.convolution_backward_filter(dw, *((gradOutput, x) if self.transposed else (x, gradOutput)), 1.0, *how)
        for db in rest:
            ops.bias_backward(db, gradOutput, 1.0)
        self.gradInput = [dx, dw, *rest]
        return self.gradInput

    def __repr__(self) -> str:
        extra = f", transposed=True, output_padding={self.output_padding}" * self.transposed
        return f"{self._name()}({self.stride}, {self.padding}, {self.dilation}, {self.groups}{extra})"


@lru_cache(maxsize=1024)
def transposed_size(window: Window, image: Shape, extra: Shape) -> Shape:
    """The size that the window takes to `image`, with `extra` pixels at the end that it leaves out."""
    if any(not 0 <= more < stride for more, stride in zip(extra, window.stride)):
        raise ValueError(f"the output's padding must be less than the stride {window.stride}, got {extra}")
    axes = zip(image, extra, *window[:4])
    size = tuple((n - 1) * d - 2 * pad + gap * (k - 1) + 1 + more for n, more, k, d, pad, gap in axes)
    if min(size) < 1:
        raise ValueError(f"an image of size {image} is too small: the output's size would be {size}")
    return size


def _picked(module: Module, name: str, table: Array, indices: Array) -> Array:
    """The rows, as a matrix."""
    rows = module._buffer(name, (indices.size, table.size // len(table)), table.dtype, table, indices)
    operators(table).lookup_forward(rows, table.reshape(len(table), -1), indices.reshape(-1), module._name())
    return rows


def _added(module: Module, name: str, like: Array, start: Any, indices: Array, rows: Array) -> Array:
    """An array like another, which is `start` with each of the rows added at its index."""
    sums = module._buffer(name, (len(like), like.size // len(like)), dtypes.accumulator(like.dtype), like, rows)
    sums.reshape(like.shape)[...] = start
    matrix = rows.reshape(indices.size, -1)
    operators(like).lookup_backward(sums, matrix, indices.reshape(-1), 1.0, None, False, module._name())
    return sums.reshape(like.shape).astype(like.dtype, copy=False)


class Take(Module):
    """table[indices], from [table, indices] to an array of shape (*indices.shape, *table.shape[1:]).

    Indices are as in LookupTable, and their gradient is zero.
    """

    def _shape(self, input: Tree) -> Shape:
        expect_list(self, input, 2, "arrays")
        table, indices = input
        self._accept(table) if getattr(table, "dtype", None) in dtypes.FLOATS else self._accept_device(table, "input")
        self._accept_device(indices, "input")
        if not (table.ndim and table.size and indices.size):
            raise self._error(f"expected a table with rows, and some indices; got {table.shape} and {indices.shape}")
        return indices.shape + table.shape[1:]

    def updateOutput(self, input: Tree) -> Array:
        shape, (table, indices) = self._shape(input), input
        floats = table if table.dtype in dtypes.FLOATS else table.astype(dtypes.float64)
        self.output = _picked(self, "output", floats, indices).reshape(shape).astype(table.dtype, copy=False)
        return self.output

    def updateGradInput(self, input: Tree, gradOutput: Array) -> Tree:
        if self.gradInput is None:
            return None
        shape, (table, indices) = self._shape(input), input
        if table.dtype not in dtypes.FLOATS:
            self.gradInput = zero_gradient(self, "gradInput", input)
            return self.gradInput
        self._accept_gradient(gradOutput, shape)
        gradient = _added(self, "gradInput.0", table, 0, indices, gradOutput)
        self.gradInput = [gradient, zero_gradient(self, "gradInput.1", indices)]
        return self.gradInput


class AddRows(Module):
    """From [table, indices, rows], a copy of the table with rows[i] added to row indices[i], as in `index_add`.

    Indices are a vector as in LookupTable, and may repeat. Their gradient is zero.
    """

    def _check(self, input: Tree) -> None:
        expect_list(self, input, 3, "arrays")
        table, indices, rows = input
        self._accept(table)
        self._accept(rows)
        self._accept_device(indices, "input")
        if not (table.ndim and table.size and rows.size) or rows.shape != (*indices.shape, *table.shape[1:]):
            raise self._error(f"expected a row of the table for each index, got shapes {[x.shape for x in input]}")

    def updateOutput(self, input: Tree) -> Array:
        self._check(input)
        self.output = _added(self, "output", input[0], *input)
        return self.output

    def updateGradInput(self, input: Tree, gradOutput: Array) -> Tree:
        if self.gradInput is not None:
            self._check(input)
            table, indices, rows = input
            self._accept_gradient(gradOutput, table.shape)
            picked = _picked(self, "gradInput.2", gradOutput, indices).reshape(rows.shape)
            gradients = gradOutput, zero_gradient(self, "gradInput.1", indices), picked
            self.gradInput = [gradient.astype(x.dtype, copy=False) for gradient, x in zip(gradients, input)]
        return self.gradInput
