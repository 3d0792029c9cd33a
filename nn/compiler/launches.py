"""From fused kernels to calls of operators, on regions that have no memory yet."""

import math
from typing import Any, NamedTuple

from nn.compiler.accesses import Access, accesses_of, as_fusion, common_shape, shape_of
from nn.compiler.fusion import BATCHED, breaks_of
from nn.compiler.kernels import Kernel, Kernels
from nn.compiler.placement import Buffer, Region, base_of
from nn.compiler.recomputation import image_at, whole_operands
from nn.ir.program import Value
from pycudnn import dtypes
from pycudnn.codegen import expression as ex
from pycudnn.codegen.expression import REDUCTIONS, Expr
from pycudnn.codegen.fusion import Fusion
from pycudnn.ops.arithmetic.loop import first_of_columns
from pycudnn.ops.convolution.ends import CONVOLVED
from pycudnn.ops.convolution.own import Fused

_WEIGHT_GRADIENTS = ("convolution_backward_filter", "fused.wgrad", "linear_backward_weight")
#: The bytes from which a weight's gradient fills the GPU by itself, and gains nothing from the second stream.
_FILLS_THE_GPU = 96 << 20


class Launch(NamedTuple):
    #: A name in `pycudnn.ops` and `nn.reference`.
    operator: str
    #: A `Value` among them is a number that comes with each run.
    operands: tuple[Any, ...]
    layers: tuple[Any, ...]
    #: What it does, for people.
    kind: str
    flops: int = 0
    #: Whether it runs on the second stream, since nothing else in the pass touches what it writes.
    aside: bool = False

    @property
    def regions(self) -> list[Region]:
        return [item for item in self.operands if isinstance(item, Region)]

    @property
    def buffers(self) -> list[Buffer]:
        return [region.buffer for region in self.regions]

    @property
    def nbytes(self) -> int:
        """The least that it can move."""
        counts = (math.prod(n for n, step in zip(r.shape, r.steps) if step) for r in self.regions)
        return sum(count * region.buffer.dtype.itemsize for count, region in zip(counts, self.regions))


def launches_of(kernels: list[Kernel], program: Kernels) -> list[Launch]:
    launches: list[Launch] = []
    made = set[Value]()
    for kernel in kernels:
        if all(value.size == 0 for value in kernel.writes):
            continue
        launch = _generated(kernel, program) if kernel.call is None else _called(kernel, program)
        if (
            launch.operator in BATCHED
            and launches
            and launches[-1].operator == launch.operator
            and made.isdisjoint(kernel.reads)
        ):
            launches[-1] = launches[-1]._replace(operands=launches[-1].operands + launch.operands)
        else:
            launches.append(launch._replace(layers=()) if launch.operator in BATCHED else launch)
            made = set()
        made.update(kernel.writes)
    return launches


def _is_coarse(accesses: list[Access], program: Kernels) -> bool:
    types = {access.value.dtype for access in accesses if access.is_whole} & dtypes.FLOATS
    return program.target.inexact and bool(types) and types <= dtypes.HALVES


def _fusion(kernel: Kernel, program: Kernels) -> tuple[list[Any], Fusion, list[Any]]:
    """What a kernel writes in 16 bits it also uses so, or its sums would be of other values than later kernels read."""
    halves = {e: t.value.dtype for t, e in kernel.results.items() if t.is_whole and t.value.dtype in dtypes.HALVES}
    rounded: dict[Expr, Expr] = {}
    for expr in ex.walk(kernel.results.values()):
        new = Expr(expr.op, tuple(rounded[arg] for arg in expr.args), expr.dtype, expr.value)
        computed = expr.dtype == dtypes.float32 and (expr.args or expr.value is CONVOLVED)
        rounded[expr] = ex.cast(ex.cast(new, halves[expr]), expr.dtype) if expr in halves and computed else new
    results = {}
    for target, expr in kernel.results.items():
        args = tuple(rounded[arg] for arg in expr.args)
        own = target.value.dtype == halves.get(expr)
        results[target] = Expr(expr.op, args, expr.dtype, expr.value) if own else rounded[expr]
    shape: Any = shape_of(kernel.size, results, breaks_of(kernel))
    written = [target for target in results if target.is_whole and target.value.dtype in dtypes.FLOATS]
    coarse = _is_coarse(written or kernel.accesses, program) or (not written and kernel.call is not None)
    return as_fusion(shape, results, program.regions, coarse)


def reduces(fusion: Fusion) -> bool:
    return any(expr.op in REDUCTIONS for expr in ex.walk(fusion.results))


def _generated(kernel: Kernel, program: Kernels) -> Launch:
    outputs, fusion, inputs = _fusion(kernel, program)
    if len(outputs) == 1 and fusion.results[0].op == "operand" and not fusion.masks and isinstance(inputs[0], Region):
        same = inputs[0].buffer.dtype == outputs[0].buffer.dtype
        shuffles = first_of_columns(fusion) < len(fusion.shape) - 1
        if (same or inputs[0].steps[-1] > 1) and not shuffles:  # it has a tiled kernel for transpositions
            return Launch("fused.copy", (*outputs, *inputs), kernel.layers, "copy")
    return Launch("fused.loop", (*outputs, fusion, *inputs), kernel.layers, "reduction" if reduces(fusion) else "map")


def _called(kernel: Kernel, program: Kernels) -> Launch:
    call: Any = kernel.call

    def region(item: Any) -> Any:
        return program.regions[item] if isinstance(item, Value) and item.name != "scale" else item

    operator, operands, kind = call.op, [*map(region, call.operands)], call.op.removeprefix("fused.").replace("_", " ")
    outputs, flops = [*map(region, call.outputs)], _flops(call)
    if call.op in ("fused.convolve", "fused.wgrad"):
        problem, x, *_ = call.operands
        prologue, factors = None, list[Any]()
        if kernel.prologue is not None:
            (source,) = whole_operands(kernel.prologue)
            expr = ex.renamed([kernel.prologue], lambda key: CONVOLVED if key == source else key)[0]
            shape: Any = common_shape(x.size, (access.axes for access in accesses_of(expr)), x.shape[1:2])
            _, prologue, factors = as_fusion(shape, {None: expr}, program.regions, x.dtype in dtypes.HALVES)
            operands[1] = image_at(source, x, program.regions)
        kind = f"our convolution {problem.operation.replace('_', ' ')}{', prologue' * bool(prologue)}"
        if call.op == "fused.wgrad":
            operator, operands = "fused.fused_wgrad", [Fused(problem, prologue, 0), *operands[1:], *factors]
        else:
            outputs, fusion, inputs = _fusion(kernel, program)
            operands = [fusion, Fused(problem, prologue, len(inputs)), *operands[1:], *inputs, *factors]
            plain = [expr.op for expr in fusion.results] == ["operand"]
            operator, kind = "fused.fused_convolution", kind + ", epilogue" * (not plain) + ", sums" * reduces(fusion)
    launch = Launch(operator, (*outputs, *operands), kernel.layers, kind, flops)
    alone = call.op in _WEIGHT_GRADIENTS and base_of(call.initial[0]).array is not None and outputs[0].buffer.source
    return launch._replace(aside=bool(alone) and call.output in program.unread and launch.nbytes < _FILLS_THE_GPU)


def _flops(call: Any) -> int:
    if call.op in ("fused.convolve", "fused.wgrad"):
        return call.operands[0].flops
    if call.op.startswith(("convolution_", "linear_", "fused.convolution")):
        first, second = call.operands[:2]
        filter, result = (
            (call.output, second)
            if call.op in _WEIGHT_GRADIENTS
            else (second, first if "data" in call.op else call.output)
        )
        return 2 * result.size * filter.size // filter.shape[0]
    return 2 * call.output.size * call.operands[0].shape[-1] if call.op == "matrix_product" else 0
