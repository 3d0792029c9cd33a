"""Running two convolutions on half of the batch at a time, to halve a wide activation between them."""

from collections import Counter
from dataclasses import replace
from typing import Any

from nn.compiler.launches import Launch, reduces
from nn.compiler.placement import Buffer, Region
from nn.compiler.target import Target
from pycudnn.codegen.fusion import Fusion
from pycudnn.ops.convolution.own import Fused

#: In units of `Target.large`. Beside moving this many elements, two more launches cost next to nothing.
_WIDE = 32
#: Among the operands of a convolution of one output.
_WEIGHTS = 5


def split_batches(launches: list[Launch], target: Target) -> list[Launch]:
    """For a forward pass that keeps nothing. Only the largest activation is split, and others of nearly its size."""
    users = Counter(buffer for launch in launches for buffer in set(launch.buffers) if buffer.source is None)
    largest, result = max((buffer.nbytes for buffer in users), default=0), list[Launch]()
    for launch in launches:
        pair = [*result[-1:], launch]
        if len(pair) == 2 and all(map(_is_divisible, pair)) and users[wide := pair[0].operands[0].buffer] == 2:
            size = wide.nbytes // wide.dtype.itemsize
            regions = [[region for region in each.regions if region.buffer is wide] for each in pair]
            by_rows = all(own and all((r.offset, r.shape[0] * r.steps[0]) == (0, size) for r in own) for own in regions)
            is_filter = launch.operands[_WEIGHTS].buffer is wide
            if size >= _WIDE * target.large and wide.nbytes >= 0.75 * largest and by_rows and not is_filter:
                half = Buffer(size // 2, wide.dtype)
                result[-1:] = [_half(each, number, wide, half) for number in range(2) for each in pair]
                continue
        result.append(launch)
    return result


def _is_divisible(launch: Launch) -> bool:
    """Whether it is a convolution of ours with one output, in which the two halves have nothing in common."""
    if launch.operator != "fused.fused_convolution":
        return False
    _, fusion, fused, *_ = launch.operands
    if not isinstance(fusion, Fusion) or reduces(fusion):
        return False
    shapes = [fused.problem.input, *(each.shape for each in (fusion, fused.prologue) if each)]
    return all(len(shape) > 1 and shape[0] % 2 == 0 for shape in shapes)


def _half(launch: Launch, number: int, wide: Buffer, half: Buffer) -> Launch:
    """The first half or the second. Both have the buffer `half` in the place of `wide`."""

    def halved(shape: tuple[int, ...]) -> tuple[int, ...]:
        return shape[0] // 2, *shape[1:]

    def part(item: Any) -> Any:
        if isinstance(item, Fusion):
            return item._replace(shape=halved(item.shape))
        if isinstance(item, Fused):
            problem = replace(item.problem, input=halved(item.problem.input), output=halved(item.problem.output))
            return item._replace(problem=problem, prologue=part(item.prologue))
        if not isinstance(item, Region) or item.shape[0] == 1:
            return item
        if item.buffer is wide:
            return item._replace(buffer=half, shape=halved(item.shape))
        return item._replace(offset=item.offset + number * item.shape[0] // 2 * item.steps[0], shape=halved(item.shape))

    operands = tuple(item if place == _WEIGHTS else part(item) for place, item in enumerate(launch.operands))
    return launch._replace(operands=operands, kind=f"{launch.kind}, half of the batch", flops=launch.flops // 2)
