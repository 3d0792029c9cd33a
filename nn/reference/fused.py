"""The operators of `pycudnn.ops.fused`."""

import math
from typing import Any

import numpy as np
from numpy import ndarray

from nn.reference.batch_norm import column
from nn.reference.convolution import convolution_backward_data, convolution_backward_filter, convolution_forward
from nn.reference.elementwise import quiet, wide
from pycudnn.codegen.expression import REDUCTIONS, evaluate, reduced
from pycudnn.codegen.fusion import Fusion, outputs_first
from pycudnn.cudnn.convolution import Problem
from pycudnn.dtypes import DType
from pycudnn.layout import Shape, as_slices
from pycudnn.ops.convolution.ends import CONVOLVED
from pycudnn.ops.convolution.own import Fused
from pycudnn.ops.convolution.product import arranged_shape, second_stride
from pycudnn.ops.fused.blocks import Cut
from pycudnn.ops.fused.weights import conversions, folded
from pycudnn.ops.normalization.batch_norm import inverse_deviation
from pycudnn.tuning.find import Policy
from pycudnn.window import Window


@quiet
def copy(out: ndarray, source: ndarray) -> None:
    out[...] = source


def write_slice(out: ndarray, source: ndarray, ranges: tuple[range, ...]) -> None:
    out[as_slices(ranges)] = source


@quiet
def reduce_axes(out: ndarray, kind: str, axes: Shape, x: ndarray) -> None:
    if kind in REDUCTIONS and wide(x[:0]).dtype.kind == "f":
        out[...] = reduced(kind, x, axes)
    elif kind.startswith("arg"):
        last = np.moveaxis(wide(x), axes, range(-len(axes), 0))
        out[...] = getattr(np, kind)(last.reshape(out.size, -1), 1).reshape(out.shape)
    else:
        out[...] = getattr(np, kind.replace("product", "prod"))(wide(x), axes, keepdims=True)


# Generated kernels


def _results(fusion: Fusion, first: int, inputs: Any, given: ndarray | None = None) -> list[ndarray]:
    """`first` is the place of the first input among the operands."""
    operands: dict[Any, Any] = {CONVOLVED: None if given is None else given.reshape(fusion.shape)}
    for place, item in enumerate(inputs):
        operands[place] = np.unpackbits(item, -1, bitorder="little") if first + place in fusion.masks else item
    return evaluate(fusion.results, operands, fusion.shape)


@quiet
def _write(outputs: Any, fusion: Fusion, inputs: Any, given: ndarray | None = None) -> None:
    for place, (out, result) in enumerate(zip(outputs, _results(fusion, len(outputs), inputs, given))):
        is_mask = place in fusion.masks
        out[...] = np.packbits(np.broadcast_to(result, fusion.shape), -1, "little") if is_mask else result


def loop(*operands: Any) -> None:
    count = outputs_first(operands).stop
    _write(operands[:count], operands[count], operands[count + 1 :])


# Our own convolutions


def _arrangement(filter: Shape, transposed: bool) -> ndarray:
    """For each place in the arranged weights, one more than the element that goes there, or 0."""
    numbers = np.arange(1, math.prod(filter) + 1).reshape(filter)
    numbers = numbers.swapaxes(0, 1)[..., ::-1, ::-1] if transposed else numbers
    (tiles, planes, _), steps = arranged_shape(filter, transposed), -(-numbers.shape[1] // 16)
    padded = np.zeros((planes, steps * 16, math.prod(filter[2:])), int)
    padded[: len(numbers), : numbers.shape[1]] = numbers.reshape(*numbers.shape[:2], -1)
    depth = padded.reshape(planes, steps, 16, -1).swapaxes(2, 3).reshape(planes, -1)
    depth = np.pad(depth, [(0, 0), (0, tiles * 64 - depth.shape[1])])
    lines = depth.reshape(-1, 4, 4, 2, tiles, 8, 8).swapaxes(1, 2).reshape(planes, tiles, 8, 8).swapaxes(0, 1)
    swizzle = np.arange(8) ^ np.arange(planes)[:, None] % 8
    return np.take_along_axis(lines, swizzle[None, ..., None], 2).reshape(tiles, planes, 64)


@quiet
def arrange_weights(*operands: Any) -> None:
    for out, w, transposed in zip(*[iter(operands)] * 3):
        out[...] = np.concatenate([np.zeros(1, w.dtype), w.ravel()])[_arrangement(w.shape, transposed)]


def _how(problem: Problem) -> tuple[Window, DType, Policy]:
    window = Window(problem.filter[2:], problem.stride, problem.padding, problem.dilation)
    return window, np.dtype(problem.dtype), Policy()


def convolve(out: ndarray, problem: Problem, source: ndarray, second: ndarray | None, weights: ndarray) -> None:
    """What `fused_convolution` is before anything has been fused into it."""
    backward = problem.operation == "backward_data"
    if problem.groups == 1:
        flat = np.empty(math.prod(problem.filter) + 1, weights.dtype)
        flat[_arrangement(problem.filter, backward)] = weights
        weights = flat[1:].reshape(problem.filter)
    if second is not None:
        stride = second_stride(source.shape, second.shape)
        source = np.concatenate([source, second[..., ::stride, ::stride]], 1)
    (convolution_backward_data if backward else convolution_forward)(out, source, weights, None, *_how(problem))


def wgrad(dw: ndarray, problem: Problem, x: ndarray, dy: ndarray, scale: float) -> None:
    """The same for `fused_wgrad`."""
    convolution_backward_filter(dw, x, dy, scale, *_how(problem))


def _after_prologue(image: ndarray, prologue: Fusion | None, inputs: Any) -> ndarray:
    if prologue is None:
        return image
    pixels = np.moveaxis(image, 1, -1)
    return np.moveaxis(_results(prologue, 1, inputs, pixels)[0].reshape(pixels.shape).astype(image.dtype), -1, 1)


@quiet
def fused_convolution(*operands: Any) -> None:
    count = outputs_first(operands).stop
    fusion, (problem, prologue, split), source, second, weights, *inputs = operands[count:]
    result = np.empty(problem.shapes[problem.written], wide(weights[:0]).dtype)
    convolve(result, problem, _after_prologue(source, prologue, inputs[split:]), second, weights)
    if problem.groups > 1:  # that kernel passes its results through memory
        result[...] = result.astype(source.dtype)
    _write(operands[:count], fusion, inputs[:split], np.moveaxis(result, 1, -1))


@quiet
def fused_wgrad(dw: ndarray, fused: Fused, x: ndarray, dy: ndarray, scale: float, *inputs: Any) -> None:
    wgrad(dw, fused.problem, _after_prologue(x, fused.prologue, inputs), dy, scale)


# cuDNN's epilogue, and weights with a batch norm folded in


@quiet
def convolution_with_epilogue(
    y: ndarray,
    x: ndarray,
    w: ndarray,
    bias: ndarray,
    residual: ndarray | None,
    relu: bool,
    window: Window,
    dtype: DType,
    policy: Policy,
) -> None:
    total = np.empty_like(wide(y))
    convolution_forward(total, x, w, bias, window, dtype, policy)
    total += 0 if residual is None else wide(residual)
    y[...] = np.maximum(total, 0) if relu else total


def _rows(x: ndarray, dtype: DType) -> ndarray:
    return np.moveaxis(wide(x, dtype), 1, -1).reshape(-1, x.shape[1])


def _parts(kept: ndarray, w: ndarray) -> list[ndarray]:
    weight, spread, variance, mean = np.split(kept, np.cumsum([w.size, w.size, len(w)]))
    return [weight.reshape(len(w), -1), spread.reshape(len(w), -1), variance, mean]


def _gain(gain: ndarray | None, variance: ndarray, eps: float) -> tuple[ndarray, ndarray]:
    inverse = inverse_deviation(variance, eps)
    return inverse, inverse * (1 if gain is None else wide(gain))


@quiet
def fold_forward(
    folded: ndarray,
    folded_bias: ndarray,
    kept: ndarray,
    running_mean: ndarray | None,
    running_var: ndarray | None,
    x: ndarray,
    w: ndarray,
    bias: ndarray | None,
    gain: ndarray | None,
    shift: ndarray | None,
    eps: float,
    momentum: float,
) -> None:
    rows, (weight, spread, variance, mean) = _rows(x, folded.dtype).astype(np.float64), _parts(kept, w)
    weight[...], mean[...] = w.reshape(weight.shape), rows.mean(0)
    spread[...] = weight @ np.cov(rows, rowvar=False, bias=True)
    variance[...] = np.maximum((spread * weight).sum(1), 0)
    folded[...] = (_gain(gain, variance, eps)[1][:, None] * weight).reshape(folded.shape)
    folded_bias[...] = (0 if shift is None else wide(shift)) - _rows(folded, folded.dtype) @ mean
    if running_mean is not None:
        running_mean += momentum * (weight @ mean + (0 if bias is None else wide(bias)) - running_mean)
    if running_var is not None:
        running_var += momentum * (variance * len(rows) / (len(rows) - 1) - running_var)


@quiet
def fold_backward(
    adjoint: ndarray | None,
    adjoint_bias: ndarray | None,
    grad_w: ndarray | None,
    grad_gain: ndarray | None,
    grad_shift: ndarray | None,
    g: ndarray,
    x: ndarray,
    kept: ndarray,
    w: ndarray,
    gain: ndarray | None,
    eps: float,
    scale: float,
) -> None:
    gradients, (old, spread, variance, mean) = _rows(g, g.dtype).astype(np.float64), _parts(kept, w)
    centred, sums, count = gradients.T @ (_rows(x, g.dtype) - mean), gradients.sum(0), len(gradients)
    inverse, factor = _gain(gain, variance, eps)
    dot = (centred * old).sum(1)
    slope = (dot * inverse**2)[:, None]
    for total, term in (
        (grad_w, factor[:, None] * (centred - slope * spread)),
        (grad_gain, dot * inverse),
        (grad_shift, sums),
    ):
        if total is not None:
            total[...] = wide(total) + scale * term.reshape(total.shape)
    if adjoint is not None and adjoint_bias is not None:
        scaled = (factor[:, None] * _rows(w, w.dtype)).T
        adjoint[...] = np.hstack([scaled, -scaled @ (slope * old) / count]).reshape(adjoint.shape)
        adjoint_bias[...] = 0
        adjoint_bias[0] = -_rows(adjoint, adjoint.dtype) @ np.hstack([sums / count, mean])


@quiet
def convert_weights(*operands: Any) -> None:
    for out, source, gain, shift, mean, variance, eps in conversions(operands):
        values = 0 if source is None else wide(source)
        if variance is not None:
            mean, shift = (0 if vector is None else wide(vector) for vector in (mean, shift))
            gain, variance = (1 if v is None else wide(v).reshape(-1, *[1] * (out.ndim - 1)) for v in (gain, variance))
            values = folded(values, mean, gain, variance, eps, shift)
        out[...] = 0
        out[tuple(map(slice, np.shape(values if variance is None else out)))] = values


# Space to depth


def _canvas(blocks: ndarray, image: ndarray, cut: Cut) -> tuple[ndarray, list[ndarray]]:
    """Zeros for all copies: the view of them that is the blocks' pixels, and the views that are the image."""
    (rows, columns), (top, left), (images, channels, height, width) = blocks.shape[2:], cut.padding, image.shape
    size = rows * cut.block[0], columns * cut.block[1]
    reach = max(size[0], top + height), max(size[1], left + cut.copies * cut.shift + width)
    canvas = np.zeros((len(blocks), channels, *reach), np.float32)
    pixels = canvas[..., : size[0], : size[1]].reshape(
        len(blocks), channels, rows, cut.block[0], columns, -1, copy=False
    )
    starts = [(copy * images, left + copy * cut.shift) for copy in range(cut.copies)]
    copies = [canvas[n : n + images, :, top : top + height, x : x + width] for n, x in starts]
    return pixels.transpose(0, 3, 5, 1, 2, 4), copies


@quiet
def to_blocks(blocks: ndarray, image: ndarray, cut: Cut) -> None:
    pixels, copies = _canvas(blocks, image, cut)
    for copy in copies:
        copy[...] = image
    blocks[...] = 0
    blocks[:, : pixels[0, ..., 0, 0].size] = pixels.reshape(len(blocks), -1, *blocks.shape[2:])


@quiet
def from_blocks(image: ndarray, blocks: ndarray, bias: ndarray | None, cut: Cut, scale: float | None) -> None:
    pixels, copies = _canvas(blocks, image, cut)
    pixels[...] = blocks[:, : pixels[0, ..., 0, 0].size].reshape(pixels.shape)
    total = sum(copies) + (0 if bias is None else column(bias, image))
    image[...] = total if scale is None else wide(image) + scale * total
