"""A placed program as a list of kernels: at first one for each node, but for maps that only one other reads."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from typing import Any

from nn.compiler.accesses import Access, accesses_of, axes_of, shape_of
from nn.compiler.placement import Placement, base_of
from nn.compiler.target import Target
from nn.ir.program import RANDOM, Node, Value
from pycudnn import dtypes, layout
from pycudnn.codegen import expression as ex
from pycudnn.codegen.expression import REDUCTIONS, Expr
from pycudnn.layout import Shape
from pycudnn.ops.convolution.ends import CONVOLVED

#: Bounds on one kernel, which keep it in registers and its source short: the nodes of its expressions, the arrays
#: that it reads or writes for each element, and all its arrays.
MOST_NODES, MOST_WHOLE, MOST_ARRAYS = 256, 10, 40
#: The elements below which a launch costs more than its work.
TINY = 1 << 14


@dataclass(eq=False)
class Kernel:
    """Generated code for `size` elements, or a `call` of an operator, or one of our convolutions, which is both."""

    size: int = 0
    #: By where they are written. The keys of their operands are `Access`es, `CONVOLVED`, or a number's `Value`.
    results: dict[Access, Expr] = field(default_factory=dict)
    call: Node | None = None
    #: What the call's first array is made of, from the one whole operand that it then reads in its place.
    prologue: Expr | None = None
    layers: tuple[Any, ...] = ()
    backward: bool = False
    #: Whether it must come after all the kernels before it.
    last: bool = False

    @property
    def accesses(self) -> list[Access]:
        return accesses_of(*self.results.values())

    @property
    def arrays(self) -> list[Value]:
        """What the call is given as arrays."""
        inputs = self.call.inputs if self.call else []
        return [base_of(value) for value in inputs[bool(self.prologue) :] if value.name != "scale"]

    @property
    def reads(self) -> list[Value]:
        accesses = accesses_of(*self.results.values(), *filter(None, [self.prologue]))
        return list(dict.fromkeys([*self.arrays, *(access.value for access in accesses)]))

    @property
    def writes(self) -> list[Value]:
        if self.call is None or self.call.op == "fused.convolve":
            return [target.value for target in self.results]
        return [value for value in self.call.outputs if value]

    @property
    def is_map(self) -> bool:
        return self.call is None and len(self.results) == 1 and next(iter(self.results)).is_whole

    def add_layers(self, layers: Iterable[Any]) -> None:
        self.layers = tuple(dict.fromkeys([*self.layers, *layers]))


def fits(size: int, results: dict[Access, Expr], breaks: Iterable[int] = ()) -> Shape | None:
    """The shape of one kernel that gives these results, if there can be one."""
    nodes = ex.walk(results.values())
    arrays = {*results, *(expr.value for expr in nodes if expr.op == "operand" and isinstance(expr.value, Access))}
    small = len(nodes) <= MOST_NODES and len(arrays) <= MOST_ARRAYS
    return shape_of(size, results, breaks) if small and sum(a.is_whole for a in arrays) <= MOST_WHOLE else None


class Kernels:
    """What the passes after placement work on."""

    def __init__(self, placement: Placement, target: Target) -> None:
        self.target, self.regions, self._placement = target, placement.regions, placement
        self.stored = {target: base_of(value) for target, value in placement.stored.items()}
        #: The values that make up each join.
        self.parts = {n.output: [*map(base_of, n.inputs)] for n in placement.nodes if n.op == "join"}
        self.list = [self._kernel(node) for node in placement.nodes if node.op != "join"]
        #: The values that are stored, and that nothing reads.
        self.unread = set(self.stored.values()).difference(*(kernel.reads for kernel in self.list))

    def access(self, value: Value, shape: Shape, order: Shape) -> Any:
        if value.name == "scale":
            return value
        region = self._placement.region(value)
        steps = layout.broadcast(region.shape, region.steps, shape)
        return Access(base_of(value), region.offset, axes_of(shape, steps, order))

    def image_access(self, value: Value) -> Access:
        """As a convolution walks it."""
        return self.access(value, value.shape, layout.channels_last_order(4))

    def _kernel(self, node: Node) -> Kernel:
        kernel = Kernel(layers=node.layers, backward=node.backward, last=node in self._placement.last)
        for value in node.inputs:
            self._placement.region(value)
        if node.op == "map":
            shape, order = node.output.shape, self._placement.order_of(node)
            keys = [self.access(value, shape, order) for value in node.operands[1:]]
            (expr,) = ex.renamed(node.operands[:1], keys.__getitem__)
            kernel.size, kernel.results = node.output.size, {self.access(node.output, shape, order): expr}
        elif node.op == "reduce" and node.operands[0] in REDUCTIONS and node.output.dtype in dtypes.FLOATS:
            (kind, _, x), order = node.operands, self._placement.order_of(node)
            source, target = (self.access(value, x.shape, order) for value in (x, node.output))
            dense = layout.packed(node.output.shape, order)
            pattern = axes_of(x.shape, layout.broadcast(node.output.shape, dense, x.shape), order)
            expr = Expr(kind, (ex.operand(source, node.output.dtype),), node.output.dtype, pattern)
            kernel.size, kernel.results = x.size, {target: expr}
        elif node.op == "reduce":
            kernel.call = Node("fused.reduce_axes", node.outputs, node.operands)
        else:
            kernel.call = node
            if node.op == "fused.convolve":
                result = ex.operand(CONVOLVED, dtypes.accumulator(node.output.dtype))
                kernel.size, kernel.results = node.output.size, {self.image_access(node.output): result}
        return kernel

    def pinned(self) -> set[Value]:
        """The values that must be in memory whoever reads them."""
        return {*self.stored.values(), *(part for parts in self.parts.values() for part in parts)}

    def as_read(self, target: Access, expr: Expr) -> Expr:
        """A result for another to use directly. Where that is allowed, it is not rounded to 16 bits on the way."""
        dtype = target.value.dtype
        return expr if self.target.inexact and dtype in dtypes.HALVES else ex.cast(expr, dtype)

    def inline_maps(self) -> None:
        """Move each map into its reader if it has just one, or if it is tiny and waits for nothing in its pass."""
        readers, pinned = Counter(value for kernel in self.list for value in kernel.reads), self.pinned()
        maps: dict[Access, Kernel] = {}
        for kernel in self.list:
            accesses = kernel.accesses if kernel.call is None else []
            for access in accesses:
                source, alone = maps.get(access), sum(a.value is access.value for a in accesses) == 1
                if source and source.backward == kernel.backward and alone:
                    values = {access: self.as_read(access, source.results[access])}
                    results = {target: ex.substituted(expr, values) for target, expr in kernel.results.items()}
                    if fits(kernel.size, results):
                        kernel.results, kernel.layers, own = results, source.layers, kernel.layers
                        kernel.add_layers(own)
            if kernel.is_map and (target := next(iter(kernel.results))).value not in pinned:
                ready = kernel.size < TINY and all(
                    v.node is None or v.node.backward != kernel.backward for v in kernel.reads
                )
                if ready or readers[target.value] == 1:
                    maps[target] = kernel
        self.list = self.needed(self.list, self.stored.values())

    def needed(self, kernels: list[Kernel], wanted: Iterable[Value]) -> list[Kernel]:
        """Those that these values depend on, or that draw random numbers."""
        live, found = set[Value](), []

        def add(values: Iterable[Value]) -> None:
            waiting = list(values)
            while waiting:
                if (value := waiting.pop()) not in live:
                    live.add(value)
                    waiting += self.parts.get(value, ())

        add(wanted)
        for kernel in reversed(kernels):
            if not live.isdisjoint(kernel.writes) or (kernel.call and kernel.call.op in RANDOM):
                results = {target: expr for target, expr in kernel.results.items() if target.value in live}
                found.append(kernel if len(results) == len(kernel.results) else replace(kernel, results=results))
                add(found[-1].reads)
        return found[::-1]
