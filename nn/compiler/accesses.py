"""How a kernel's elements, counted in the order of memory, map to those of its operands.

Seen so, shapes and transpositions are gone: a map can be fused with the one before it if it reads just what that wrote.
"""

import itertools
import math
from collections.abc import Iterable, Sequence
from functools import lru_cache
from operator import mul
from typing import Any, NamedTuple

from nn.compiler.placement import Region
from nn.ir.program import Value
from pycudnn import layout
from pycudnn.codegen import expression as ex
from pycudnn.codegen.expression import REDUCTIONS, Expr
from pycudnn.codegen.fusion import MASK_BITS, Fusion
from pycudnn.layout import Shape

#: The size and the step of each axis, innermost first, with none that could be merged.
Axes = tuple[tuple[int, int], ...]

#: A kernel with nothing else to go by takes its elements in rows of up to this length.
_ROW = 2048


class Access(NamedTuple):
    """The key of an operand in a kernel's expressions. The `value` is no view, and the offset is in its buffer."""

    value: Value
    offset: int
    axes: Axes

    @property
    def count(self) -> int:  # type: ignore[override]
        """Of the distinct elements."""
        return math.prod(size for size, step in self.axes if step)

    @property
    def is_whole(self) -> bool:
        """Whether it has an element for each of the kernel's."""
        return all(step or size == 1 for size, step in self.axes)

    @property
    def is_mask(self) -> bool:
        return self.value.name == "mask"

    @property
    def nbytes(self) -> int:
        return self.count // MASK_BITS if self.is_mask else self.count * self.value.dtype.itemsize


@lru_cache(maxsize=1024)
def axes_of(shape: Shape, steps: Shape, order: Sequence[int]) -> Axes:
    sizes, (merged,) = layout.merge_axes(shape, [steps], order)
    return tuple(zip(sizes, merged))


def _merged(axes: list[tuple[int, int]]) -> Axes:
    shape, steps = zip(*axes[::-1]) if axes else ((), ())
    return axes_of(shape, steps, range(len(shape)))


def accesses_of(*exprs: Expr) -> list[Access]:
    return [key for key in ex.operands_of(*exprs) if isinstance(key, Access)]


def lifted(access: Access, pattern: Axes) -> Access | None:
    """An access of a kernel over a reduction's results, as one of the kernel that reduces.

    `pattern` has a step of 0 along the reduced axes.
    """
    waiting, axes = [*access.axes[::-1]], []
    for size, kept in pattern:
        axes += [] if kept else [(size, 0)]
        while kept and size > 1:
            own, step = waiting.pop()
            taken = min(own, size)
            if own % taken or size % taken:
                return None
            axes.append((taken, step))
            waiting += [(own // taken, step * taken)] * (own > taken)
            size //= taken
    return access._replace(axes=_merged(axes))


def in_order_of(lead: Access, accesses: list[Access]) -> dict[Access, Access]:
    """A map's accesses, as they are if it takes its elements in the order in which `lead` has them in memory.

    Empty if that would break up the runs of eight that a thread moves at once.
    """
    shape = common_shape(lead.count, (access.axes for access in accesses))
    if shape is None or shape[-1] % 8 or lead.axes[0][1] != 1 or any(access.is_mask for access in accesses):
        return {}
    order = layout.memory_order(steps_along(lead.axes, shape))
    return {access: access._replace(axes=axes_of(shape, steps_along(access.axes, shape), order)) for access in accesses}


def common_shape(size: int, walks: Iterable[Axes], breaks: Iterable[int] = ()) -> Shape | None:
    """The fewest axes, outermost first, along which each of these walks has a constant step."""
    ends = {1, size, *breaks}
    for axes in set(walks):
        ends.update(itertools.accumulate((length for length, _ in axes), mul))
    pairs = list(itertools.pairwise(sorted(ends)))
    return None if any(b % a for a, b in pairs) else tuple(b // a for a, b in pairs[::-1]) or (1,)


@lru_cache(maxsize=1024)
def steps_along(axes: Axes, shape: Shape) -> Shape:
    steps, waiting, taken = [], [*axes[::-1]], 1
    for size in shape[::-1]:
        steps.append(waiting[-1][1] * taken)
        taken *= size
        if taken == waiting[-1][0] and len(waiting) > 1:
            waiting, taken = waiting[:-1], 1
    return tuple(steps[::-1])


def shape_of(size: int, results: dict[Access, Expr], breaks: Iterable[int] = ()) -> Shape | None:
    """That of a `Fusion` of these results, or None if there can be none."""
    nodes = ex.walk(results.values())
    accesses = [*results, *(e.value for e in nodes if e.op == "operand" and isinstance(e.value, Access))]
    reductions = [expr for expr in nodes if expr.op in REDUCTIONS]
    shape = common_shape(size, [*(a.axes for a in accesses), *(expr.value for expr in reductions)], breaks)
    if shape is None:
        return None
    # The rows of a transposition stay whole, since a block's rows then share the lines that it reads.
    turns = any(len(access.axes) > 1 and access.axes[0][1] > access.axes[1][1] > 0 for access in accesses)
    if not (reductions or breaks or turns) and shape[-1] > _ROW and (row := math.gcd(shape[-1], _ROW)) >= 64:
        shape = (*shape[:-1], shape[-1] // row, row)
    fusion, masks = Fusion(shape, ()), any(access.is_mask for access in accesses)
    across = {
        e: axes for e in reductions if not fusion.is_along_rows(Expr(e.op, (), e.dtype, axes := reduced_axes(e, shape)))
    }
    if len(set(across.values())) > 1 or (masks and shape[-1] % MASK_BITS):
        return None
    if any(access.is_mask and steps_along(access.axes, shape)[-1] != 1 for access in accesses):
        return None  # its bits are packed along the last axis
    if any(target.is_mask and not target.is_whole for target in results):
        return None  # what finishes a sum writes no bits
    for axes in set(across.values()):
        late = {t: not any(steps_along(t.axes, shape)[axis] for axis in axes) for t in results}
        early = [*(expr for t, expr in results.items() if not late[t]), *(expr.args[0] for expr in across)]
        finals = ex.walk([expr for t, expr in results.items() if late[t]], across.__contains__)
        if any(expr in across for expr in ex.walk(early)) or any(
            e.op in REDUCTIONS and e not in across for e in finals
        ):
            return None
        if len(shape) - 1 in axes and (masks or len(across) < len(reductions)):
            return None
    return shape


def reduced_axes(reduction: Expr, shape: Shape) -> Shape:
    return tuple(axis for axis, step in enumerate(steps_along(reduction.value, shape)) if not step)


def as_fusion(
    shape: Shape, results: dict[Any, Expr], regions: dict[Value, Region], approximate: bool
) -> tuple[list[Any], Fusion, list[Any]]:
    """The outputs, the `Fusion` and the inputs. A result whose key is None has no output."""

    def region(key: Any) -> Any:
        if not isinstance(key, Access):
            return key
        steps = steps_along(key.axes, shape)
        sizes = tuple(size if step else 1 for size, step in zip(shape, steps))
        if key.is_mask:
            sizes, steps = (*sizes[:-1], sizes[-1] // MASK_BITS), (*(step // MASK_BITS for step in steps[:-1]), 1)
        return Region(regions[key.value].buffer, key.offset, sizes, steps)

    def rule(expr: Expr) -> Expr | None:
        if expr.op == "operand" and expr.value in places:
            return ex.operand(places[expr.value], expr.dtype)
        return Expr(expr.op, expr.args, expr.dtype, reduced_axes(expr, shape)) if expr.op in REDUCTIONS else None

    inputs = [key for key in ex.operands_of(*results.values()) if isinstance(key, Access | Value)]
    places = {key: place for place, key in enumerate(inputs)}
    masks = frozenset(place for place, key in enumerate([*results, *inputs]) if isinstance(key, Access) and key.is_mask)
    fusion = Fusion(shape, tuple(ex.rewritten(results.values(), rule)), masks, approximate)
    return [*map(region, results)], fusion, [*map(region, inputs)]
