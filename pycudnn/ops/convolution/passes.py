"""The three passes of a convolution, through cuDNN or a kernel of ours, for any number of spatial axes.

x is (N, C, spatial...), w is (K, C / groups, spatial...) and y is (N, K, spatial...). Operands may have any
strides and float type: they are brought to `dtype`, in which cuDNN works.
"""

import math
import struct
from collections.abc import Iterable, Iterator
from dataclasses import replace
from itertools import compress
from typing import Any

from pycudnn import dtypes, layout
from pycudnn.array import DeviceArray
from pycudnn.codegen.formula import add_scaled
from pycudnn.codegen.source import index_type, kernel
from pycudnn.codegen.walk import float_arithmetic
from pycudnn.cudnn.convolution import EPILOGUE, Operation, Problem
from pycudnn.dtypes import DType
from pycudnn.layout import Shape
from pycudnn.ops.arithmetic.elementwise import add_copy, add_pointwise
from pycudnn.ops.call import Call, ceil_div, operator
from pycudnn.ops.convolution import own
from pycudnn.ops.convolution.volume_wgrad import add_filter_gradient, unrolled_us
from pycudnn.ops.normalization.batch_norm import add_bias
from pycudnn.ops.staging import is_packed, readable, writable
from pycudnn.runtime.stream import current_stream
from pycudnn.tuning.engines import FIRST_OWN, MOST_PLANS, build_plan, own_engine
from pycudnn.tuning.entry import Entry
from pycudnn.tuning.find import Choice, Policy, Site, find, is_ranked
from pycudnn.window import Window

#: Tensor cores take 16-bit channels in eights.
_CHANNEL_MULTIPLE = 8
#: cuDNN is given no tensor of this many elements. There its fast filter gradients add up in 16 bits.
_TOO_MANY = 2**31


@operator(outputs=1)
def convolution_forward(
    call: Call,
    y: DeviceArray,
    x: DeviceArray,
    w: DeviceArray,
    bias: DeviceArray | None,
    window: Window,
    dtype: DType,
    policy: Policy,
) -> None:
    """y = the cross-correlation of x with w, plus the bias."""
    for x_part, y_part in _parts(x, w, y, window, dtype):
        _convolve(call, "forward", (x_part, w, y_part), window, dtype, policy, bias)


@operator(outputs=1)
def convolution_with_epilogue(
    call: Call,
    y: DeviceArray,
    x: DeviceArray,
    w: DeviceArray,
    bias: DeviceArray,
    residual: DeviceArray | None,
    relu: bool,
    window: Window,
    dtype: DType,
    policy: Policy,
) -> None:
    """The forward pass plus the bias and the residual, rectified if `relu`, as one cuDNN graph.

    There must be a multiple of eight planes, and fewer than 2^31 elements in x and in y.
    """
    problem = problem_of("forward", x.shape, w.shape, y.shape, window, dtype)
    problem = replace(problem, epilogue=epilogue_of(residual is not None, relu))
    staged = [_staged(call, array, shape, dtype) for array, shape in zip((x, w), problem.shapes)]
    staged += [
        writable(call, y, dtype),
        *(readable(call, array, dtype) for array in (residual, bias) if array is not None),
    ]
    _add_execution(call, problem, policy, staged)


def epilogue_of(residual: bool, relu: bool) -> tuple[str, ...]:
    """cuDNN has precompiled engines only for epilogues with a bias."""
    return tuple(compress(EPILOGUE, (residual, True, relu)))


@operator(outputs=1)
def convolution_backward_data(
    call: Call,
    dx: DeviceArray,
    dy: DeviceArray,
    w: DeviceArray,
    bias: DeviceArray | None,
    window: Window,
    dtype: DType,
    policy: Policy,
) -> None:
    """dx = the gradient of x. With a bias on top, this is the forward pass of a transposed convolution."""
    for dx_part, dy_part in _parts(dx, w, dy, window, dtype):
        _convolve(call, "backward_data", (dx_part, w, dy_part), window, dtype, policy, bias)


@operator(outputs=1)
def convolution_backward_filter(
    call: Call,
    dw: DeviceArray,
    x: DeviceArray,
    dy: DeviceArray,
    scale: float,
    window: Window,
    dtype: DType,
    policy: Policy,
) -> None:
    """dw += scale times the gradient of w."""
    for x_part, dy_part in _parts(x, dw, dy, window, dtype):
        problem = problem_of("backward_filter", x_part.shape, dw.shape, dy_part.shape, window, dtype)
        estimate = unrolled_us(problem, policy.limit())
        if estimate < math.inf and estimate < (ranking_for(problem, policy).time_us or 0):
            add_filter_gradient(call, dw, x_part, dy_part, scale, problem)
            continue
        _convolve(call, "backward_filter", (x_part, dw, dy_part), window, dtype, policy, scale=float(scale))


def convolution_plan(
    operation: Operation, x: Shape, w: Shape, y: Shape, window: Window, dtype: DType, policy: Policy
) -> Entry | None:
    """Choose the algorithm for one pass now, so that its first call need not. It is the result's `best`."""
    count = samples_at_once(problem_of(operation, x, w, y, window, dtype))
    return ranking_for(problem_of(operation, (count, *x[1:]), w, (count, *y[1:]), window, dtype), policy)


def precompile_own(problems: Iterable[Problem]) -> None:
    """Start to compile our candidates for these, side by side, unless the cache has ranked them already."""
    site = Site.of(current_stream())
    for problem in problems:
        if (engine := own_engine(problem, site.device)) and not is_ranked(problem, site):
            build_plan(problem, site.device, engine, ()).precompile()  # type: ignore[attr-defined]


def ranking_for(problem: Problem, policy: Policy) -> Entry:
    stream = current_stream()
    with stream.lock:
        return find(problem, policy, Site.of(stream)).entry()


def samples_at_once(problem: Problem) -> int:
    """The whole batch, unless that is too large for cuDNN."""
    batch, sample = problem.input[0], max(math.prod(problem.input[1:]), math.prod(problem.output[1:]))
    if (largest := max(sample, math.prod(problem.filter))) >= _TOO_MANY:
        raise ValueError(f"{problem}: one sample and the filter must each have fewer than 2^31 elements, got {largest}")
    if batch * sample < _TOO_MANY:
        return batch
    return ceil_div(batch, ceil_div(batch, max(1, _TOO_MANY // 2 // sample)))


def _parts(
    x: DeviceArray, w: DeviceArray, y: DeviceArray, window: Window, dtype: DType
) -> Iterator[tuple[DeviceArray, ...]]:
    batch, count = x.shape[0], samples_at_once(problem_of("forward", x.shape, w.shape, y.shape, window, dtype))
    if count == batch:
        yield x, y
        return
    for start in range(0, batch, count):
        yield tuple(a._view((min(count, batch - start), *a.shape[1:]), a._steps, start * a._steps[0]) for a in (x, y))


def problem_of(operation: Operation, x: Shape, w: Shape, y: Shape, window: Window, dtype: DType) -> Problem:
    """What cuDNN is asked to do. In 16 bits, channel counts are padded with zeros to a multiple of eight.

    Its tensor-core engines would pad them too, more slowly than we do while we cast or repack.
    """
    if len({len(x), len(w), len(y)}) > 1 or x[1] % w[1] or w[0] % (x[1] // w[1]) or w[2:] != window.size:
        raise ValueError(f"a filter of shape {w} does not fit an input of shape {x} and a window {window.size}")
    if y != (expected := (x[0], w[0], *window.output_size(x[2:]))):
        raise ValueError(f"expected a convolution's output to have shape {expected}, got {y}")
    if dtype in dtypes.HALVES and x[1] == w[1]:
        planes, channels = (ceil_div(count, _CHANNEL_MULTIPLE) * _CHANNEL_MULTIPLE for count in w[:2])
        x, w, y = (x[0], channels, *x[2:]), (planes, channels, *w[2:]), (y[0], planes, *y[2:])
    return Problem(operation, dtype.name, x, w, y, window.stride, window.padding, window.dilation)


def _convolve(
    call: Call,
    operation: Operation,
    arrays: tuple[DeviceArray, DeviceArray, DeviceArray],
    window: Window,
    dtype: DType,
    policy: Policy,
    bias: DeviceArray | None = None,
    scale: float | None = None,
) -> None:
    """Run one pass on (x, w, y). Its result, plus the bias, overwrites one of them. With a scale, it is added."""
    problem = problem_of(operation, arrays[0].shape, arrays[1].shape, arrays[2].shape, window, dtype)
    out, device = arrays[problem.written], call.stream.device
    # Our kernels take most layouts as they are, so where one may win, the choice comes before any repacking.
    exact = problem.shapes == tuple(array.shape for array in arrays) and sum(map(out._overlaps, arrays)) == 1
    if exact and own.engine_for(problem, device.architecture):
        choice = find(problem, policy, Site.of(call.stream))
        if choice.candidate.engine >= FIRST_OWN:
            own.add_plain(call, problem, arrays, bias, scale)
            _count_hits(call, choice)
            return
    staged = []
    for place, (array, shape) in enumerate(zip(arrays, problem.shapes)):
        if place != problem.written:
            staged.append(_staged(call, array, shape, dtype))
        else:
            direct = scale is None and shape == array.shape and is_packed(array, dtype)
            staged.append(array if direct else call.scratch(shape, dtype))
    # Scratch is a must and workspace is not, so the choice comes last.
    _add_execution(call, problem, policy, staged)
    result = staged[problem.written]._view(out.shape, staged[problem.written]._steps)
    if scale is not None:  # cuDNN fixes alpha in the plan, and cannot add 16-bit results to float32
        add_pointwise(call, out, add_scaled, float_arithmetic(out), [out, result, scale])
    elif staged[problem.written] is not out:
        add_copy(call, out, result)
    if bias is not None:
        add_bias(call, out, bias)


def _staged(call: Call, array: DeviceArray, shape: Shape, dtype: DType) -> DeviceArray:
    return readable(call, array, dtype) if shape == array.shape else _pad(call, array, shape, dtype)


def _add_execution(call: Call, problem: Problem, policy: Policy, arrays: list[DeviceArray]) -> None:
    stream, choice = call.stream, find(problem, policy, Site.of(call.stream))
    if choice.candidate.engine >= FIRST_OWN:
        own.add_plain(call, problem, arrays)
    else:
        addresses = [array._address for array in arrays]
        call.steps.append(choice.plan.bind(stream, addresses, call.workspace(choice.plan.workspace)))
        if len(stream.plans) >= MOST_PLANS:
            stream._forget_calls("workspace")
        stream.plans.add(choice.plan)
    _count_hits(call, choice)


def _count_hits(call: Call, choice: Choice) -> None:
    key, record, expired = call.key, choice.record, choice.expired

    def step(handle: Any) -> None:
        record.hits += 1
        if expired is not None and expired():
            current_stream().calls.pop(key, None)

    call.steps.append(step)


def _pad(call: Call, array: DeviceArray, shape: Shape, dtype: DType) -> DeviceArray:
    padded = call.scratch(shape, dtype)
    order = layout.channels_last_order(len(shape))[::-1]
    axes = [sizes[axis] for sizes in (shape, array.shape, array._steps) for axis in order]
    source = kernel("padding.cu", "pad", FROM=array.dtype, TO=dtype, RANK=len(shape), I=index_type(array, padded))
    blocks = ceil_div(padded.size, 256 * _CHANNEL_MULTIPLE)
    call.launch(source, blocks, 256, padded.size, struct.pack(f"{len(axes)}q", *axes), padded, array)
    return padded
