"""Work on each channel (axis 1) over all the other axes: batch normalisation and biases."""

import numpy as np

from pycudnn import dtypes
from pycudnn.array import DeviceArray
from pycudnn.dtypes import DType
from pycudnn.ops.call import Argument, Call, ceil_div, expect_shape, operator, power_of_two
from pycudnn.ops.elementwise import add_pointwise
from pycudnn.ops.source import kernel, vector_width
from pycudnn.ops.staging import readable, writable
from pycudnn.ops.walk import float_arithmetic

_ROWS_PER_THREAD = 4  # BATCH in channels.cu

#: Threads in a block, bytes of a row in a tile, and the most blocks for each multiprocessor. Sums want few
#: blocks and narrow tiles, since one block has to add up all the others' results.
_SUMMING = (512, 128, 1)
_STREAMING = (256, 512, 16)


def _launch(
    call: Call, name: str, summing: bool, x: DeviceArray, parameter: DType, *arguments: Argument, **macros: int
) -> None:
    threads, tile_bytes, most_blocks = _SUMMING if summing else _STREAMING
    channels = x.shape[1]
    rows, width = x.size // channels, vector_width(channels, x.dtype)
    lanes = power_of_two(channels // width, min(32, tile_bytes // (width * x.dtype.itemsize)))
    tiles = ceil_div(channels, lanes * width)
    shares = min(ceil_div(rows, threads // lanes * _ROWS_PER_THREAD), most_blocks * call.multiprocessors // tiles)
    shares = max(shares, 1)
    arithmetic = dtypes.accumulator(x.dtype)
    if summing:
        arguments = (call.scratch((tiles, shares, 2 * lanes * width), arithmetic), call.tickets, *arguments)
    macros |= {f"{name}_IS_WANTED": 1, "THREADS": threads, "LANES": lanes, "WIDTH": width}
    source = kernel("channels.cu", name, T=x.dtype, P=parameter, A=arithmetic, **macros)
    call.launch(source, (tiles, shares), threads, rows, channels, *arguments)


def _vector_type(x: DeviceArray, **vectors: DeviceArray | None) -> DType:
    """Check that each vector has an element for each channel. Returns the type of the first that is there."""
    if x.ndim in (0, 1, 3):
        raise ValueError(f"expected an array of shape (N, C), or (N, C, H, W) and beyond; got {x.shape}")
    for name, vector in vectors.items():
        expect_shape(name, vector, x.shape[1:2])
    present = (vector.dtype for vector in vectors.values() if vector is not None)
    return next(present, dtypes.accumulator(x.dtype))


def add_bias(call: Call, y: DeviceArray, bias: DeviceArray) -> None:
    """y += bias, along axis 1."""
    expect_shape("a bias", bias, y.shape[1:2])
    column = bias._view(bias.shape + (1,) * (y.ndim - 2), bias._steps + (0,) * (y.ndim - 2))
    add_pointwise(call, y, np.add, float_arithmetic(y), [y, column])


@operator(outputs=1)
def bias_backward(call: Call, grad_bias: DeviceArray, dy: DeviceArray, scale: float) -> None:
    """grad_bias += scale times the sum of dy over every axis but 1."""
    parameter = _vector_type(dy, gradBias=grad_bias)
    dy, totals = readable(call, dy), writable(call, grad_bias, keep=True)
    _launch(call, "add_channel_sums", True, dy, parameter, totals, dy, float(scale))


@operator(outputs=4)
def batch_norm_statistics(
    call: Call,
    mean: DeviceArray,
    variance: DeviceArray,
    running_mean: DeviceArray | None,
    running_var: DeviceArray | None,
    x: DeviceArray,
    momentum: float,
) -> None:
    """Each channel's mean and biased variance. The running variance moves toward the unbiased one."""
    _vector_type(x, mean=mean, variance=variance, running_mean=running_mean, running_var=running_var)
    x, arithmetic = readable(call, x), dtypes.accumulator(x.dtype)
    fresh = [writable(call, vector, arithmetic) for vector in (mean, variance)]
    running = [writable(call, vector, arithmetic, keep=True) for vector in (running_mean, running_var)]
    _launch(call, "statistics", True, x, arithmetic, *fresh, *running, x, float(momentum))


@operator(outputs=1)
def batch_norm_forward(
    call: Call,
    y: DeviceArray,
    x: DeviceArray,
    mean: DeviceArray,
    variance: DeviceArray,
    weight: DeviceArray | None,
    bias: DeviceArray | None,
    eps: float,
) -> None:
    """y = (x - mean) / sqrt(variance + eps) * weight + bias."""
    expect_shape("an output", y, x.shape)
    _vector_type(x, mean=mean, variance=variance)
    parameter = _vector_type(x, weight=weight, bias=bias)
    statistics = [readable(call, vector, dtypes.accumulator(x.dtype)) for vector in (mean, variance)]
    affine = [readable(call, vector, parameter) for vector in (weight, bias)]
    x, y = readable(call, x), writable(call, y, x.dtype)
    _launch(call, "normalise", False, x, parameter, y, x, *statistics, *affine, float(eps))


@operator(outputs=3)
def batch_norm_backward(
    call: Call,
    dx: DeviceArray | None,
    grad_weight: DeviceArray | None,
    grad_bias: DeviceArray | None,
    dy: DeviceArray,
    x: DeviceArray,
    mean: DeviceArray,
    variance: DeviceArray,
    weight: DeviceArray | None,
    eps: float,
    training: bool,
    scale: float,
) -> None:
    """Overwrite dx and accumulate the other two. With `training`, the statistics are those of x itself."""
    expect_shape("a gradOutput", dy, x.shape)
    expect_shape("a gradInput", dx, x.shape)
    _vector_type(x, mean=mean, variance=variance)
    parameter = _vector_type(x, weight=weight, gradWeight=grad_weight, gradBias=grad_bias)
    arithmetic = dtypes.accumulator(x.dtype)
    x, dy = readable(call, x), readable(call, dy, x.dtype)
    statistics = [readable(call, vector, arithmetic) for vector in (mean, variance)]
    trend: list[DeviceArray | None] = [None, None]
    if training or grad_weight is not None or grad_bias is not None:
        trend = [call.scratch(mean.shape, arithmetic) for _ in range(2)]
        grads = [writable(call, vector, parameter, keep=True) for vector in (grad_weight, grad_bias)]
        arguments = (*trend, *grads, dy, x, *statistics, float(eps), float(scale))
        _launch(call, "gradient_sums", True, x, parameter, *arguments)
    if dx is not None:
        dx, weight = writable(call, dx, x.dtype), readable(call, weight, parameter)
        arguments = (dx, dy, x, *statistics, weight, *trend, float(eps))
        _launch(call, "input_gradient", False, x, parameter, *arguments, TRAINING=training)
