"""Convolutions of stride 1 on Hopper's matrix units: 1x1 of any width, and small windows over few channels."""

import math
import struct
from collections.abc import Iterator
from functools import lru_cache
from itertools import accumulate, product
from typing import Any, NamedTuple

import numpy as np

from pycudnn import dtypes
from pycudnn.array import DeviceArray
from pycudnn.codegen.source import kernel, pack_divisor, pack_integers
from pycudnn.cudnn.convolution import Problem
from pycudnn.layout import Shape
from pycudnn.ops.call import Call, ceil_div, operator
from pycudnn.ops.convolution import tensor_maps
from pycudnn.ops.convolution.ends import Epilogue, Prologue, add_filter_gradient, pitched
from pycudnn.ops.convolution.hopper import (
    LINE_BYTES,
    MOST_COLUMNS,
    MOST_STAGES,
    REGISTERS,
    SHARED,
    grid_of,
    macros_of,
    threads_of,
)
from pycudnn.ops.convolution.tensor_maps import LINE

#: Beyond these, arithmetic bounds a convolution rather than memory, and cuDNN is the faster.
_DEEPEST, _MOST_WEIGHTS = 2048, 1 << 20
#: A window's weights for 32 planes must fit in shared memory beside two patches.
_DEEPEST_WINDOW, _MOST_WINDOW_WEIGHTS = 9 * 208, 9 * 128 * 128
#: In one launch of arrange.cu. A kernel's arguments may take 4 kB.
_JOBS = 64
#: The bytes that a multiprocessor gets from the L2 cache in a cycle, and the cycles that a load takes in a crowd.
_L2_RATE, _LATENCY = 24, 1800


def supports(problem: Problem, architecture: int) -> bool:
    planes, channels, *window = problem.filter
    if architecture != 90 or problem.groups > 1 or max(problem.stride) > 1 or max(window) > 3:
        return False
    if max(window) == 1:
        return max(planes, channels) <= _DEEPEST and planes * channels <= _MOST_WEIGHTS
    depth = (planes if problem.operation == "backward_data" else channels) * math.prod(window)
    fits = depth <= _DEEPEST_WINDOW or problem.operation == "backward_filter"
    return fits and math.prod(problem.filter) <= _MOST_WINDOW_WEIGHTS


# Weights


def arranged_shape(filter: Shape, transposed: bool) -> Shape:
    """(tiles, planes, 64). The gradient of the input takes the filter `transposed`, and flipped."""
    planes, channels = filter[1::-1] if transposed else filter[:2]
    return ceil_div(ceil_div(channels, 16) * math.prod(filter[2:]), 4), ceil_div(planes, 32) * 32, LINE


@operator(outputs=slice(0, None, 3))
def arrange_weights(call: Call, *operands: Any) -> None:
    """The operands are (out, weight, transposed) for one layer after another. Each `out` is in C order."""
    batches: dict[Any, list[tuple[int, bytes]]] = {}
    for out, w, transposed in zip(*[iter(operands)] * 3):
        if transposed:
            last = sum((size - 1) * step for size, step in zip(w.shape[2:], w._steps[2:]))
            steps = (*w._steps[1::-1], -w._steps[2], -w._steps[3])
            w = w._view((*w.shape[1::-1], *w.shape[2:]), steps, last)
        job = struct.pack("2q8i", out._address, w._address, *w.shape, *w._steps)
        batches.setdefault((out.dtype, w.dtype), []).append((out.size // (32 * LINE), job))
    for (dtype, parameter), jobs in batches.items():
        source = kernel("arrange.cu", "arrange_weights", T=dtype, P=parameter, JOBS=_JOBS)
        for start in range(0, len(jobs), _JOBS):
            counts, fields = zip(*jobs[start : start + _JOBS])
            ends = list(accumulate(counts))
            table = pack_integers("I", *ends, *ends[-1:] * (_JOBS - len(ends)))
            call.launch(source, ends[-1], 256, table + b"".join(fields).ljust(48 * _JOBS, b"\0"))


def add_arranged(call: Call, problem: Problem, w: DeviceArray) -> DeviceArray:
    transposed = problem.operation == "backward_data"
    out = call.scratch(arranged_shape(w.shape, transposed), np.dtype(problem.dtype))
    arrange_weights.__wrapped__(call, out, w, transposed)  # type: ignore[attr-defined]
    return out


# The forward pass, and the gradient of the input


class _Ends(NamedTuple):
    """What the prologue and the epilogue ask of a tiling."""

    table_bytes: int
    prologue_instructions: int
    instructions: int
    sums: int
    row_words: int
    column_words: int

    def registers(self, columns: int, folded: bool) -> int:
        held = columns // 2 + (self.sums * (1 if folded else 8) + 2 * self.row_words) * columns // 32
        passing = self.column_words + 8 * self.sums * folded + 2 * self.row_words + 36
        return held + max(passing, 76 * bool(self.table_bytes))


class _Tiling(NamedTuple):
    cycles: float
    groups: int
    columns: int
    folded: bool
    in_turn: bool
    #: The results in a tile, as images, rows and columns, and the tiles along each of those.
    tile: Shape
    counts: Shape
    input_bytes: int
    slot_bytes: int
    stages: int
    kept_tiles: int


def _patch(result: Shape, window: Shape, rows: int) -> Shape:
    """The fewest patches whose lines, with the halo between them, fit in the product's rows."""
    images, height, width = result
    options = []
    for wide in {ceil_div(width, parts) for parts in range(1, width + 1)}:
        if wide <= min(rows, 250):
            pitch = wide + window[1] - 1
            lines = (rows - wide) // pitch + 1
            high = ceil_div(height, ceil_div(height, lines))
            together = (lines - high) // (high + window[0] - 1) + 1 if (high, wide) == (height, width) else 1
            options.append((min(together, images), high, wide))
    return min(options, key=lambda tile: (math.prod(map(ceil_div, result, tile)), sum(tile)))


@lru_cache(maxsize=1024)
def _tiling(result: Shape, planes: int, steps: int, window: Shape, ends: _Ends, multiprocessors: int) -> _Tiling:
    return min(_tilings(result, planes, steps, window, ends, multiprocessors))


def _tilings(
    result: Shape, planes: int, steps: int, window: Shape, ends: _Ends, multiprocessors: int
) -> Iterator[_Tiling]:
    """Those that fit in registers and shared memory, with a rough count of the cycles that each takes."""
    taps, widths = math.prod(window), range(32, min(planes + 31, 256) + 1, 32)
    for groups, columns, folded in product(REGISTERS, widths, (False, True)[: 1 + bool(ends.sums)]):
        crowded = ends.registers(columns, folded) > REGISTERS[groups] or columns > MOST_COLUMNS[groups]
        if crowded and (groups, columns) != (2, 32):
            continue
        rows, weights = 64 * groups, ceil_div(steps * taps, 4)
        tile: Shape = (1, 1, rows)
        counts: Shape = (1, 1, ceil_div(math.prod(result), rows))
        lines = reach = rows
        if taps > 1:
            tile = _patch(result, window, rows)
            counts, pitch = tuple(map(ceil_div, result, tile)), tile[2] + window[1] - 1
            lines, reach = tile[0] * (tile[1] + window[0] - 1) * pitch, rows + (window[0] - 1) * pitch + window[1]
        strips, shares = grid_of(multiprocessors, ceil_div(planes, columns), math.prod(counts))
        rounds = ceil_div(math.prod(counts), shares) * ceil_div(strips, multiprocessors)
        # For one group, in cycles of a scheduler. A lone warp issues an instruction in every other one.
        products = steps * taps * max(columns / 2, 16 + columns / 4)
        others = steps * 8 * ends.prologue_instructions + columns / 2 * (ends.instructions + 3 + 2 * ends.sums * folded)
        for kept in (weights, 0)[: 1 + (taps == 1)]:
            slot = (ceil_div(max(lines, reach), 8) * 8 + (0 if kept else columns)) * LINE_BYTES
            stages = min((SHARED - kept * columns * LINE_BYTES - ends.table_bytes) // slot, MOST_STAGES)
            if stages >= (2 if taps > 1 else 3):
                in_turn = groups > 1 and taps == 1 and not ends.table_bytes and stages > ceil_div(steps, 4)
                chunk = (lines + (0 if kept else columns)) * min(steps, 4) * 32
                loading = chunk * max(steps / 4, 1) / min(_L2_RATE, chunk * (stages - 1) / _LATENCY)
                working = (groups + 0.3) * products + max(groups + 1, 3) * others
                if in_turn:
                    working = max(groups * max(products, others), products + 2 * others) + others / 2
                cycles = max(loading, working + 300) + min(loading, working) / stages
                cycles = rounds * cycles + kept * columns * LINE_BYTES / _L2_RATE
                sizes = lines * LINE_BYTES, slot, stages, kept
                yield _Tiling(cycles, groups, columns, folded, in_turn, tile, counts, *sizes)


def second_stride(first: Shape, second: Shape) -> int:
    return 1 if first[2:] == second[2:] else 2


def add_pass(
    call: Call,
    problem: Problem,
    source: DeviceArray,
    weights: DeviceArray,
    prologue: Prologue,
    epilogue: Epilogue,
    second: DeviceArray | None = None,
) -> None:
    """`weights` are arranged. A 1x1 window may have a `second` input, of stride 1 or 2, as further channels."""
    dtype, window, backward = np.dtype(problem.dtype), problem.filter[2:], problem.operation == "backward_data"
    images, planes, height, width = problem.input if backward else problem.output
    padding = tuple(size - 1 - pad for size, pad in zip(window, problem.padding)) if backward else problem.padding
    inputs = [pitched(call, image, dtype) for image in (source, second) if image is not None]
    channels, steps = source.shape[1], ceil_div(sum(image.shape[1] for image, _ in inputs), 16)
    before, after = prologue.body(), epilogue.body
    table_bytes, instructions = (
        (channels // 8 * before.spaced_bytes, before.instructions + 1) if prologue.fusion else (0, 0)
    )
    words = after.row_words, after.column_words - 8 * after.sums
    ends = _Ends(table_bytes, instructions, after.instructions, after.sums, *words)
    tiling = _tiling((images, height, width), planes, steps, window, ends, call.multiprocessors)

    stride = 1 if second is None else second_stride(source.shape, second.shape)
    if max(window) > 1:
        box = (tiling.tile[0], *(size + reach - 1 for size, reach in zip(tiling.tile[1:], window)))
        maps = [tensor_maps.patches(*inputs[0], box)] * 2
    else:
        maps = [tensor_maps.rows(*image, 64 * tiling.groups) for image in inputs]
        maps = [maps[0], maps[-1] if stride == 1 else tensor_maps.pixels(*inputs[1], stride, 64 * tiling.groups)]
    tiles = math.prod(tiling.counts)
    sizes = pack_integers("i", images, height, width, planes, channels, ceil_div(channels, LINE), steps, tiles)
    sizes += pack_integers("i", tiling.stages, tiling.input_bytes, tiling.slot_bytes, tiling.kept_tiles, stride)
    sizes += pack_integers("i", *padding, *tiling.tile) + b"".join(map(pack_divisor, tiling.counts[:0:-1]))
    macros = macros_of(dtype, tiling.groups, tiling.columns) | {"KH": window[0], "KW": window[1]}
    macros |= {"STEPS": min(steps, 4) if max(window) == 1 else 4, "PROLOGUE": prologue.fusion is not None}
    macros |= {"FOLDED": tiling.folded, "IN_TURN": tiling.in_turn}
    macros |= {"GATHERED": after.masks_written == 1 and planes % 32 == 0}
    grid = grid_of(call.multiprocessors, ceil_div(planes, tiling.columns), tiles)
    partials = epilogue.partials(call, grid[1])
    shared = tiling.stages * tiling.slot_bytes + tiling.kept_tiles * tiling.columns * LINE_BYTES + table_bytes + 1024
    arguments = *maps, weights, sizes, before.arguments, after.arguments, partials
    program = kernel("product.cu", "product", before.source + after.source, **macros)
    call.launch(program, grid, threads_of(tiling.groups), *arguments, shared=shared)
    epilogue.finish(call, partials)


# The gradient of the filter


def add_wgrad(
    call: Call, problem: Problem, dw: DeviceArray, x: DeviceArray, dy: DeviceArray, prologue: Prologue, scale: Any
) -> None:
    dtype, (planes, channels, *window), (images, _, height, width) = np.dtype(problem.dtype), problem.filter, dy.shape
    operands, pixels, fuses = (
        [pitched(call, image, dtype) for image in (x, dy)],
        dy.size // planes,
        bool(prologue.fusion),
    )
    if max(window) > 1:
        groups, widest, parts = window[0], 64, ceil_div(channels, LINE)
        options = [(size // wide, wide) for size in (128, 64) for wide in (16, 8)]
        high, wide = min(options, key=lambda t: ceil_div(height, t[0]) * ceil_div(width, t[1]) * (t[0] * t[1] + 16))
        counts = images, ceil_div(height, high), ceil_div(width, wide)
        boxes = (1, high + window[0] - 1, wide + window[1] - 1), (1, high, wide)
        maps = [tensor_maps.patches(*image, box) for image, box in zip(operands, boxes)]
        lines = ceil_div(math.prod(boxes[0]), 8) * 8
    else:
        parts = ceil_div(channels, LINE * (3 if fuses and planes > 64 else 4 if planes <= 128 else 2))
        groups = ceil_div(channels, LINE * parts)
        widest = min((REGISTERS[groups] - 32 - 48 * fuses) // 16 * 32, MOST_COLUMNS[groups])
        high, wide = (8 if groups + ceil_div(min(planes, widest), LINE) <= 3 else 4), 16
        counts = ceil_div(pixels, high * wide), 1, 1
        maps, lines = [tensor_maps.rows(*image, high * wide) for image in operands], groups * high * wide
    strips = ceil_div(planes, widest)
    columns, before = ceil_div(planes, 32 * strips) * 32, prologue.body()
    slot = (lines + ceil_div(columns, LINE) * high * wide) * LINE_BYTES
    stages, tiles = min(SHARED // slot, MOST_STAGES), math.prod(counts)
    # Each share leaves a partial gradient. With this many, those take as long to move as a block's tiles do.
    shares = math.isqrt(12 * tiles * slot // dw.size) + 1
    grid = grid_of(call.multiprocessors, strips * parts, min(shares, ceil_div(tiles, 2)))
    partials = call.scratch((grid[1] * dw.size,), dtypes.float32)
    sizes = pack_integers("i", pixels, planes, channels, tiles, stages, *problem.padding)
    sizes += b"".join(map(pack_divisor, (strips, counts[2], counts[1])))
    macros = macros_of(dtype, groups, columns) | {"KH": window[0], "KW": window[1], "PROLOGUE": fuses}
    program = kernel("product_wgrad.cu", "product_wgrad", before.source, PIXELS=high * wide, WIDE=wide, **macros)
    call.launch(
        program, grid, threads_of(groups), *maps, sizes, before.arguments, partials, shared=stages * slot + 1024
    )
    add_filter_gradient(call, dw, partials, scale)
