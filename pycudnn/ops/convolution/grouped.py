"""Depthwise convolutions, and those with groups of up to 64 channels, on the tensor cores of Ampere and later."""

import math
from collections.abc import Iterator
from functools import lru_cache
from itertools import product
from typing import Any, NamedTuple

import numpy as np

from pycudnn import dtypes
from pycudnn.array import DeviceArray
from pycudnn.codegen.source import kernel, pack_divisor, pack_integers
from pycudnn.cudnn.convolution import Problem
from pycudnn.layout import Shape
from pycudnn.ops.call import Call, ceil_div
from pycudnn.ops.convolution.ends import Epilogue, Prologue, add_filter_gradient, pitched
from pycudnn.ops.staging import readable

#: The taps of a window, times the blocks of 8 channels in a group. Each takes a register, or two for the gradient.
_MOST_TERMS = 81
#: With this few, a block starts cheaply, and so takes only a short run of tiles. Over a long one the strips drift
#: apart, and no longer share the lines in the cache. A block that leaves partial sums takes twice as many.
_FEW_TERMS, _SHORT_RUN = 9, 3
#: A filter's gradient of that kind, over this many pixels or more, is quickest if one strip has all the channels.
#: Each then takes this much shared memory, for two tiles that are worth their halo.
_MANY_PIXELS, _BYTES_A_CHANNEL = 1 << 18, 1600


def supports(problem: Problem, architecture: int) -> bool:
    planes, group, *window = problem.filter
    narrow = (group in (1, 2, 4) or group % 8 == 0) and group <= 64 and planes == problem.input[1] > group
    small = math.prod(window) * ceil_div(group, 8) <= _MOST_TERMS and max(window) <= 11
    return architecture >= 80 and narrow and small and problem.stride in ((1, 1), (2, 2))


class _Shape(NamedTuple):
    """Of a pass, as the kernels see it."""

    result: Shape
    group: int
    window: Shape
    stride: int
    #: Whether it is the gradient of the filter, and whether a tile must keep to one image.
    wgrad: bool
    per_image: bool
    sums: int
    #: Whether it does nothing but read large images.
    streams: bool = False


class _Tiling(NamedTuple):
    cost: float
    warps: int
    #: The results in a tile, as images, rows and columns, and the tiles along each of those.
    tile: Shape
    counts: Shape
    slot_bytes: int
    resident: int
    grid: tuple[int, int]


@lru_cache(maxsize=1024)
def _tiling(shape: _Shape, multiprocessors: int, shared_memory: int) -> _Tiling:
    return min(_tilings(shape, multiprocessors, shared_memory))


def _tilings(shape: _Shape, multiprocessors: int, shared_memory: int) -> Iterator[_Tiling]:
    (images, channels, height, width), blocks, (rows, columns) = shape.result, ceil_div(shape.group, 8), shape.window
    wide = ceil_div(width, ceil_div(width, 16))
    together = 1 if shape.per_image or wide < width else min(16 // wide, images)
    heights = {ceil_div(height, parts) for parts in range(ceil_div(height, 16), height + 1)}
    widths = [*range(blocks, min(8, channels // 8) + 1, blocks)]
    if shape.streams and rows * columns * blocks <= _FEW_TERMS and channels * _BYTES_A_CHANNEL <= shared_memory:
        widths = [channels // 8]
    for warps, high in product(widths, heights):
        tile, terms = (together, high, wide), columns * blocks
        pixels = together * ((high - 1) * shape.stride + rows) * ((wide - 1) * shape.stride + columns)
        slot = max((pixels + 16 * high * shape.wgrad) * (warps | 1) * 16, shape.sums * warps * 1024)
        registers = (
            4 * rows * ceil_div(terms, 2) + 2 * rows if shape.wgrad else 4 * high + rows * terms + 8 * shape.sums
        )
        by_registers = 4 * (512 // (ceil_div(max(registers + 48, 80), 8) * 8)) // warps
        resident = min((shared_memory + 1024) // (2 * slot + 3072), by_registers, 8)
        if resident and registers < 208:
            counts, strips = tuple(map(ceil_div, (images, height, width), tile)), ceil_div(channels, 8 * warps)
            rounds = ceil_div(math.prod(counts), max(resident * multiprocessors // strips, 1))
            grid = strips, ceil_div(math.prod(counts), rounds)
            work = warps * (pixels + 16 * high + 64) * ceil_div(math.prod(grid), multiprocessors) * (rounds + 0.5)
            sectors = 1 if strips == 1 else (1 + 0.4 / warps) * (1 + 0.5 * (warps % 2) / warps)
            idling = max(1, 16 / (resident * warps)) ** 0.5 * (1.25 if resident == 1 else 1)
            run = _SHORT_RUN * (2 if shape.sums else 1)
            if rows * terms <= _FEW_TERMS and rounds > 2 * run and not shape.wgrad:
                grid = strips, min(ceil_div(math.prod(counts), run), 2**16 - 1)
            yield _Tiling(work * sectors * idling, warps, tile, counts, slot, resident, grid)


def _launch(
    call: Call, name: str, problem: Problem, shape: _Shape, pitches: Shape, generated: str, **macros: Any
) -> tuple[Any, _Tiling, bytes]:
    """The kernel, its tiling and its `Sizes`."""
    tiling, padding = _tiling(shape, call.multiprocessors, call.stream.device.shared_memory), problem.padding
    source, backward = problem.input, problem.operation == "backward_data"
    if backward:
        source, padding = problem.output, tuple(size - 1 - pad for size, pad in zip(shape.window, padding))
    sizes = pack_integers("i", *source, *shape.result[2:], *padding, *pitches, math.prod(tiling.counts))
    dtype = np.dtype(problem.dtype)
    macros |= {"T": dtype, "TYPE": f'"{dtypes.C_NAMES[dtype]}"', "GROUP": shape.group, "WARPS": tiling.warps}
    macros |= dict(zip(("KH", "KW", "IMAGES", "HIGH", "WIDE"), shape.window + tiling.tile))
    macros |= {"STRIDE": shape.stride, "SPREAD": problem.stride[0] if backward else 1, "FLIPPED": backward}
    alike = macros["SPREAD"] == 2 and (tiling.tile[1] % 2 == 0 or tiling.counts[1] == 1)
    macros["EMPTY_LINES"] = 1 - padding[0] % 2 if alike else -1
    program = kernel(f"{name}.cu", name, generated, SLOT=tiling.slot_bytes, RESIDENT=tiling.resident, **macros)
    return program, tiling, sizes + b"".join(map(pack_divisor, tiling.counts[:0:-1]))


def add_pass(
    call: Call, problem: Problem, source: DeviceArray, weights: DeviceArray, prologue: Prologue, epilogue: Epilogue
) -> None:
    dtype, backward = np.dtype(problem.dtype), problem.operation == "backward_data"
    (source, pitch), weights = pitched(call, source, dtype), readable(call, weights, dtype)
    result, stride = (problem.input, 1) if backward else (problem.output, problem.stride[0])
    before, after = prologue.body(), epilogue.body
    shape = _Shape(result, problem.filter[1], problem.filter[2:], stride, False, epilogue.per_image, after.sums)
    macros = {"PROLOGUE": prologue.fusion is not None, "PER_IMAGE": epilogue.per_image}
    program, tiling, sizes = _launch(
        call, "grouped", problem, shape, (pitch, 0), before.source + after.source, **macros
    )
    partials = epilogue.partials(call, math.prod(tiling.counts[1:]) if epilogue.per_image else tiling.grid[1])
    arguments = source, weights, sizes, before.arguments, after.arguments, partials
    call.launch(program, tiling.grid, 32 * tiling.warps, *arguments, shared=2 * tiling.slot_bytes)
    epilogue.finish(call, partials)


def add_wgrad(
    call: Call, problem: Problem, dw: DeviceArray, x: DeviceArray, dy: DeviceArray, prologue: Prologue, scale: Any
) -> None:
    images, pitches = zip(*(pitched(call, image, np.dtype(problem.dtype)) for image in (x, dy)))
    before, fuses = prologue.body(), prologue.fusion is not None
    streams = not fuses and dy.size // dy.shape[1] >= _MANY_PIXELS
    shape = _Shape(problem.output, problem.filter[1], problem.filter[2:], problem.stride[0], True, False, 0, streams)
    program, tiling, sizes = _launch(call, "grouped_wgrad", problem, shape, pitches, before.source, PROLOGUE=fuses)
    partials = call.scratch((tiling.grid[1] * dw.size,), dtypes.float32)
    arguments = *images, sizes, before.arguments, partials
    call.launch(program, tiling.grid, 32 * tiling.warps, *arguments, shared=2 * tiling.slot_bytes)
    add_filter_gradient(call, dw, partials, scale)
