"""What a fused kernel computes, and how its operands lie along the axes that it walks."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from pycudnn import dtypes, layout
from pycudnn.array import DeviceArray
from pycudnn.codegen import expression as ex
from pycudnn.codegen.expression import REDUCTIONS, Expr
from pycudnn.codegen.formula import composed
from pycudnn.layout import Shape

#: A mask has a byte for this many elements along the last axis.
MASK_BITS = 8
#: A reduction along the last axis alone keeps the row in a warp's registers, up to this length.
LONGEST_ROW = 1024
#: Stands for the step of an axis that has parts. It is neither 0 nor 1, so it is taken as any other stride.
_UNEVEN = -1


class Fusion(NamedTuple):
    """An expression for each output, whose operands 0, 1... are the inputs.

    Every array has the rank of `shape`, and is broadcast to it. An input may also be a number. A reduction along
    a short last axis may be used anywhere. All others are over the same axes, and only outputs without those axes
    may use them.
    """

    shape: Shape
    results: tuple[Expr, ...]
    #: The places, among the outputs and then the inputs, of uint8 arrays that hold a bit for each element.
    masks: frozenset[int] = frozenset()
    #: Whether exp, tanh, erf and division may be a few units in the last place out.
    approximate: bool = False

    def is_along_rows(self, reduction: Expr) -> bool:
        return reduction.value == (len(self.shape) - 1,) and self.shape[-1] <= LONGEST_ROW


def outputs_first(operands: Sequence[Any]) -> slice:
    """For an operator whose operands start with its outputs and then a Fusion."""
    return slice(next(place for place, item in enumerate(operands) if isinstance(item, Fusion)))


class Strided(NamedTuple):
    """An array, with a step for each axis of the walk. A mask's are in bytes, and along the last axis it has 1."""

    array: DeviceArray
    steps: Shape
    is_mask: bool = False
    #: If no one step leads along the last axis: the size and the step of each of its parts, innermost first.
    parts: tuple[tuple[int, int], ...] = ()


class Given(NamedTuple):
    """An operand that the skeleton has in registers, such as a convolution's accumulators."""

    number: int = 0


#: As an output: a result that goes back to the skeleton.
RETURNED = Given()


def strided_operands(fusion: Fusion, operands: Sequence[Any]) -> list[Any]:
    def strided(place: int, array: DeviceArray) -> Strided:
        array = DeviceArray(
            array._memory, array._address, array.shape, array._steps, array.dtype
        )  # a Tensor has no hash
        steps = tuple(step * (size > 1) for size, step in zip(array.shape, array._steps))
        return Strided(array, (*steps[:-1], 1), True) if place in fusion.masks else Strided(array, steps)

    return [strided(place, item) if isinstance(item, DeviceArray) else item for place, item in enumerate(operands)]


def with_joined_axes(shape: Shape, items: list[Any], first: int) -> tuple[Shape, list[Any]]:
    """The shape and the operands of a walk whose last axis is all of this shape's from `first` on."""

    def joined(item: Strided) -> Strided:
        sizes, (steps,) = layout.merge_axes(shape, [item.steps], range(first, len(shape)))
        if len(sizes) == 1:
            return item._replace(steps=(*item.steps[:first], *steps))
        return item._replace(steps=(*item.steps[:first], _UNEVEN), parts=tuple(zip(sizes, steps)))

    if first == len(shape) - 1:
        return shape, items
    return (*shape[:first], math.prod(shape[first:])), [joined(x) if isinstance(x, Strided) else x for x in items]


class Sums(NamedTuple):
    """Reductions across blocks, as the terms that each block adds up, and what is then made of the totals."""

    terms: list[Expr]
    #: Squares are taken about these values of a few rows, so that a large mean costs the variance no digits.
    pivots: list[Expr]
    #: By place among the outputs. They read the totals and then the pivots as `Given` operands.
    finals: dict[int, Expr]


def across_blocks(fusion: Fusion, outputs: Sequence[Any], pivoted: bool = True) -> tuple[Shape, Sums]:
    """The axes that are reduced across blocks, if any are."""
    found = [expr for expr in ex.walk(fusion.results) if expr.op in REDUCTIONS and not fusion.is_along_rows(expr)]
    if not found:
        return (), Sums([], [], {})
    axes, count = found[0].value, math.prod(fusion.shape[axis] for axis in found[0].value)
    pivots = list({expr.args[0]: None for expr in found if expr.op == "variance" and pivoted})
    terms: dict[Expr, int] = {}

    def centred(x: Expr) -> Expr:
        return composed(np.subtract, x.dtype, x, Expr("pivot", (), x.dtype, pivots.index(x))) if x in pivots else x

    for expr in found:
        terms.setdefault(first := centred(expr.args[0]), len(terms))
        if expr.op == "variance":
            terms.setdefault(composed(np.square, first.dtype, first), len(terms))

    def final(expr: Expr) -> Expr:
        first, wide = centred(x := expr.args[0]), dtypes.float64
        total = ex.operand(Given(terms[first]), wide)
        pivot = ex.operand(Given(len(terms) + pivots.index(x)), wide) if x in pivots else 0
        if expr.op == "variance":
            squares = ex.operand(Given(terms[composed(np.square, first.dtype, first)]), wide)
            return composed(lambda s, q: np.maximum(q - s * s * (1 / count), 0) * (1 / count), wide, total, squares)
        factors = (1.0, count) if expr.op == "sum" else (1 / count, 1.0)
        return composed(lambda s, p: s * factors[0] + p * factors[1], wide, total, pivot)

    finished = {expr: ex.cast(final(expr), expr.dtype) for expr in found}
    late = (p for p, out in enumerate(outputs) if isinstance(out, Strided) and not any(out.steps[a] for a in axes))
    finals = {place: ex.rewritten([fusion.results[place]], finished.get)[0] for place in late}
    return axes, Sums(list(terms), pivots, finals)
