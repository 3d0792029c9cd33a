"""Fused maps and reductions: any number of results from one pass over memory."""

import math
from collections.abc import Sequence
from typing import Any

from pycudnn.array import DeviceArray
from pycudnn.codegen import expression as ex
from pycudnn.codegen.body import Body, Walk, is_aligned
from pycudnn.codegen.fusion import (
    MASK_BITS,
    Fusion,
    Strided,
    Sums,
    across_blocks,
    outputs_first,
    strided_operands,
    with_joined_axes,
)
from pycudnn.codegen.source import VECTOR_BYTES, kernel, pack_divisor, pack_integers
from pycudnn.layout import Shape
from pycudnn.ops.call import Call, ceil_div, operator, power_of_two

_THREADS = 256
#: Below this many rows, holding coefficients in registers does not pay for idle threads.
_FEW_ROWS = 16
#: A last axis that is shorter than the first of these is joined with others, to a length between the other two.
_SHORT, _ENOUGH_COLUMNS, _MOST_COLUMNS = 8, 64, 4096


@operator(outputs=outputs_first)
def loop(call: Call, *operands: Any) -> None:
    """The operands are the outputs, a `Fusion`, and its inputs. An output may be an input too, but not overlap one."""
    count = outputs_first(operands).stop
    add_loop(call, operands[:count], operands[count], operands[count + 1 :])


def add_loop(call: Call, outputs: Sequence[DeviceArray], fusion: Fusion, inputs: Sequence[Any]) -> None:
    items = strided_operands(fusion, [*outputs, *inputs])
    reduced, sums = across_blocks(fusion, items[: len(outputs)])
    shape, items = with_joined_axes(fusion.shape, items, first_of_columns(fusion))
    targets, sources = items[: len(outputs)], items[len(outputs) :]
    along_rows = any(expr.op in ex.REDUCTIONS and fusion.is_along_rows(expr) for expr in ex.walk(fusion.results))
    walk = _walk(shape, reduced, [item for item in items if isinstance(item, Strided)])
    vectors = walk.columns // walk.width
    lanes = _row_lanes(vectors, bool(reduced)) if along_rows else _lanes(vectors, walk.size(walk.rows), bool(reduced))
    walk = walk._replace(spans=ceil_div(vectors, lanes) if along_rows else 1)
    results = [pair for place, pair in enumerate(zip(targets, fusion.results)) if place not in sums.finals]
    body = Body("Body", walk, results, sources, sums, fusion.approximate)

    outers, rows, depth = walk.size(walk.outer), walk.size(walk.rows), _THREADS // lanes
    batch = 8 if reduced and body.row_words <= 4 else 4 if body.row_words <= 9 else 2 if body.row_words <= 20 else 1
    if math.prod(fusion.shape) <= 4 * _THREADS * call.multiprocessors and not reduced:
        batch = 1
    registers = body.column_words + batch * body.row_words + 3 * walk.width * walk.spans + 16
    resident = 1 if not reduced or registers > 136 else 2 if registers > 84 else 3
    tiles, batches = ceil_div(vectors, lanes * walk.spans), ceil_div(rows, depth * batch)
    # Blocks that sum all run at once, since each leaves a partial sum. The others come in many waves.
    most = (resident if reduced else 32) * call.multiprocessors
    each = ceil_div(batches, max(most // max(outers * tiles, 1), 1))
    shares = ceil_div(batches, each)
    partials = call.scratch((shares * body.sums * outers * walk.columns,), body.sum_type) if reduced else None
    grid = pack_integers("q", outers, rows, walk.columns) + b"".join(map(pack_divisor, (lanes, tiles, shares)))
    source = kernel("loop.cu", "loop", body.source, BATCH=batch, RESIDENT=resident, ROW_LANES=lanes * along_rows)
    grid += pack_integers("i", depth, batches, each)
    call.launch(source, outers * shares * tiles, _THREADS, grid, body.arguments, partials)
    if partials is not None:
        add_totals(call, walk, sums, targets, sources, partials)


def add_totals(
    call: Call, walk: Walk, sums: Sums, targets: Sequence[Any], sources: Sequence[Any], partials: DeviceArray
) -> None:
    """Finish the reductions over the walk's rows. `partials` is (shares, sums, outer, columns), flattened."""
    count, totals = walk.size(walk.outer) * walk.columns, len(sums.terms) + len(sums.pivots)
    results = [(targets[place], expr) for place, expr in sums.finals.items()]
    body = Body("Body", Walk(walk.shape, (), walk.outer, walk.column), results, sources)
    shares = partials.size // (count * totals)
    # More threads on each place shorten a small sum, and slow one that fills the GPU without them.
    depth = power_of_two(min(ceil_div(shares, 4), ceil_div(512 * call.multiprocessors, count)), 64)
    source = kernel("totals.cu", "totals", body.source, TOTALS=totals, PARTIAL=partials.dtype)
    call.launch(source, ceil_div(count * depth, 512), 512, count, walk.columns, shares, depth, body.arguments, partials)


def first_of_columns(fusion: Fusion) -> int:
    """The axis from which on all are walked as one. A last axis as short as a shuffle's would waste most of a warp."""
    first = len(fusion.shape) - 1
    if fusion.shape[-1] >= _SHORT or fusion.masks:
        return first
    reduced = {axis for expr in ex.walk(fusion.results) if expr.op in ex.REDUCTIONS for axis in expr.value}
    while first and reduced.isdisjoint((first - 1, first)) and math.prod(fusion.shape[first:]) < _ENOUGH_COLUMNS:
        if math.prod(fusion.shape[first - 1 :]) > _MOST_COLUMNS:
            break
        first -= 1
    return first


def _walk(shape: Shape, reduced: Shape, arrays: list[Strided]) -> Walk:
    """The rows are what is reduced, or else the axes along which the coefficients stay the same."""
    last = len(shape) - 1
    if last in reduced:
        return Walk(shape, tuple(axis for axis in range(last) if axis not in reduced), reduced, None)
    coefficients = [a for a in arrays if a.steps[last] and any(n > 1 and not s for n, s in zip(shape, a.steps))]
    rows = reduced or tuple(axis for axis in range(last) if not any(a.steps[axis] for a in coefficients))
    if not reduced and math.prod(shape[axis] for axis in rows) < _FEW_ROWS:
        rows = tuple(range(last))
    moving = [a for a in arrays if a.steps[last] and (not rows or any(a.steps[axis] for axis in rows))]
    width = math.gcd(shape[last], 8, VECTOR_BYTES // min((a.array.dtype.itemsize for a in moving), default=16))
    while width > 1 and not all(is_aligned(a, last, width) for a in moving if a.steps[last] == 1):
        width //= 2
    width = MASK_BITS if any(array.is_mask for array in arrays) else width
    return Walk(shape, tuple(axis for axis in range(last) if axis not in rows), rows, last, width)


def _row_lanes(vectors: int, summing: bool) -> int:
    """The threads that share a row that is reduced. Fewer need fewer shuffles, and more registers for their sums."""
    return power_of_two(vectors if summing else max(ceil_div(vectors, 3), min(vectors, 4)), 32)


def _lanes(vectors: int, rows: int, summing: bool) -> int:
    """The threads across a tile: the whole row if it is short, and otherwise whole cache lines, with few to spare."""
    if not summing and rows < 8:
        return min(vectors, _THREADS // power_of_two(rows, 8))
    return vectors if vectors <= 32 else min(range(32, 7, -4), key=lambda lanes: ceil_div(vectors, lanes) * lanes)
