"""Fusing kernels: each joins the one that made what it reads, or one that reads the same, if it can."""

from collections import defaultdict
from dataclasses import replace
from typing import Any

from nn.compiler.accesses import Access, accesses_of, in_order_of, lifted, reduced_axes
from nn.compiler.kernels import TINY, Kernel, Kernels, fits
from nn.ir.program import RANDOM, Value
from pycudnn.codegen import expression as ex
from pycudnn.codegen.expression import REDUCTIONS, Expr
from pycudnn.layout import Shape
from pycudnn.ops.convolution.ends import CONVOLVED
from pycudnn.ops.convolution.own import takes_epilogue

#: How far back a kernel looks for one that reads the same. Its results would take memory for all that while.
_SIBLINGS = 3
#: The most that a kernel sums across its blocks, and the most whole arrays that a convolution's epilogue reads.
_MOST_SUMS, _MOST_IN_EPILOGUE = 5, 3
#: These prepare all the weights of a pass in one launch each, in this order.
BATCHED = ("fused.convert_weights", "fused.arrange_weights")


def breaks_of(kernel: Kernel) -> Shape:
    """A convolution's epilogue has to walk rows of its channels."""
    return kernel.call.output.shape[1:2] if kernel.call else ()


def constants_of(kernels: list[Kernel], program: Kernels) -> set[Kernel]:
    """Those that depend on the modules' arrays alone, and change none."""
    known, found, stored = set[Value](), set(), set(program.stored.values())

    def is_known(value: Value) -> bool:
        return (
            value in known
            or value.array is not None
            or (value in program.parts and all(map(is_known, program.parts[value])))
        )

    for kernel in kernels:
        pure = kernel.call is None or kernel.call.op not in RANDOM
        scaled = any(isinstance(key, Value) for key in ex.operands_of(*kernel.results.values()))
        shared = any(program.regions[value].buffer.source for value in kernel.writes) or not stored.isdisjoint(
            kernel.writes
        )
        if pure and not scaled and not shared and kernel.reads and all(map(is_known, kernel.reads)):
            known.update(kernel.writes)
            found.add(kernel)
    return found


def weights_first(kernels: list[Kernel], program: Kernels) -> list[Kernel]:
    """So that they are batched, and ready for the epilogues of the convolutions that come before their readers."""
    constants, first, rest = constants_of(kernels, program), [], []
    levels: dict[Value, int] = {}

    def level_of(value: Value) -> int:
        return max(map(level_of, program.parts[value])) if value in program.parts else levels.get(value, -1)

    for kernel in kernels:
        if kernel in constants:
            level = max(map(level_of, kernel.reads)) + 1
            op = kernel.call.op if kernel.call else ""
            level = max(level, 1) if op == BATCHED[1] else level
            levels.update(dict.fromkeys(kernel.writes, level))
            first.append(((level, BATCHED.index(op) if op in BATCHED else len(BATCHED)), kernel))
        else:
            rest.append(kernel)
    return [*(kernel for _, kernel in sorted(first, key=lambda pair: pair[0])), *rest]


class Fuser:
    """For the kernels of one pass. `wanted` are the values that are read after it."""

    def __init__(self, program: Kernels, wanted: set[Value]) -> None:
        self._program, self._wanted = program, wanted
        self._fused: list[Kernel] = []
        #: The place of the kernel that makes each value, and of the last that has read through each access.
        self._made: dict[Value, int] = {}
        self._read: dict[Access, int] = {}

    def run(self, kernels: list[Kernel]) -> list[Kernel]:
        for kernel in kernels:
            ready = len(self._fused) if kernel.last else max(map(self._place_of, kernel.reads), default=-1)
            place = next((place for place in self._hosts(kernel, ready) if self._join(place, kernel)), None)
            if place is None:
                place = len(self._fused)
                self._fused.append(replace(kernel, results=dict(kernel.results)))
            self._made.update(dict.fromkeys(kernel.writes, place))
            self._read.update(dict.fromkeys(kernel.accesses, place))
        self._fused = self._program.needed(self._fused, self._wanted)
        self._recompute()
        return self._program.needed(self._fused, self._wanted)

    def _place_of(self, value: Value) -> int:
        if value not in self._made and value in self._program.parts:
            self._made[value] = max(map(self._place_of, self._program.parts[value]))
        return self._made.get(value, -1)

    def _hosts(self, kernel: Kernel, ready: int) -> list[int]:
        if kernel.call is not None or kernel.last:
            return []
        recent = max(ready + 1, len(self._fused) - _SIBLINGS)
        siblings = [
            place for access in kernel.accesses if access.is_whole and (place := self._read.get(access, -1)) >= recent
        ]
        neighbour = [len(self._fused) - 1] * (kernel.size < TINY and len(self._fused) - 1 > ready)
        return list(dict.fromkeys([ready] * (ready >= 0) + siblings + neighbour))

    def _join(self, place: int, kernel: Kernel) -> bool:
        host, ((target, expr),) = self._fused[place], kernel.results.items()
        if not host.results:
            return False
        if (moved := self._as_host_walks(place, kernel)) is None:
            return False
        if moved:
            target, (expr,) = moved[target], ex.renamed([expr], lambda key: moved.get(key, key))
        own = [access for access in accesses_of(expr) if self._place_of(access.value) == place]
        if any(access not in host.results for access in own):
            return False
        values = {access: self._program.as_read(access, host.results[access]) for access in own}
        results = host.results | {target: ex.substituted(expr, values)}
        if not self._allows(host, results):
            return False
        host.results = results
        host.add_layers(kernel.layers)
        return True

    def _as_host_walks(self, place: int, kernel: Kernel) -> dict[Access, Any] | None:
        """The kernel's accesses, if the host would have to walk them in another way. None if it cannot."""
        host, accesses = self._fused[place], [*kernel.results, *kernel.accesses]
        if host.size != kernel.size:  # it may work on the results of the host's reductions
            patterns = {e.value: None for e in ex.walk(host.results.values()) if e.op in REDUCTIONS}
            fitting = (pattern for pattern in patterns if Access(accesses[0].value, 0, pattern).count == kernel.size)
            if not kernel.is_map or (pattern := next(fitting, None)) is None:
                return None
            moved = {access: lifted(access, pattern) for access in accesses}
            return None if None in moved.values() else moved
        shuffled = [a for a in kernel.accesses if self._place_of(a.value) == place and a not in host.results]
        if host.call is None or not kernel.is_map or not shuffled or not shuffled[0].is_whole:
            return {}
        return in_order_of(shuffled[0], accesses)

    def _allows(self, kernel: Kernel, results: dict[Access, Expr]) -> bool:
        if (shape := fits(kernel.size, results, breaks_of(kernel))) is None:
            return False
        reductions = [expr for expr in ex.walk(results.values()) if expr.op in REDUCTIONS]
        if len(reductions) > _MOST_SUMS:
            return False
        if kernel.call is None:
            return True
        sums = [(reduced_axes(expr, shape), expr.dtype) for expr in reductions]
        reads = accesses_of(*results.values())
        whole, masks = sum(a.is_whole and not a.is_mask for a in reads), any(a.is_mask for a in [*results, *reads])
        return whole <= _MOST_IN_EPILOGUE and takes_epilogue(kernel.call.operands[0], shape, sums, masks)

    def _recompute(self) -> None:
        """A result that is written only for other kernels goes into them, if they then move fewer bytes in all."""
        readers: dict[Value, list[Kernel]] = defaultdict(list)
        for kernel in self._fused:
            for value in kernel.reads:
                readers[value].append(kernel)
        pinned = self._program.pinned() | self._wanted
        for kernel in self._fused:
            for target, expr in list(kernel.results.items()):
                others = [other for other in readers[target.value] if other is not kernel]
                plain = not any(e.op in REDUCTIONS or e.value is CONVOLVED for e in ex.walk([expr]))
                if target.is_whole and target.value not in pinned and plain and self._pays(kernel, target, others):
                    values = {target: self._program.as_read(target, expr)}
                    new = [{t: ex.substituted(e, values) for t, e in other.results.items()} for other in others]
                    if all(map(self._allows, others, new)):
                        del kernel.results[target]
                        for other, results in zip(others, new):
                            other.results = results
                            other.add_layers(kernel.layers[:1] if kernel.results else kernel.layers)
                            for access in accesses_of(expr):
                                readers[access.value] += [other] * (other not in readers[access.value])

    def _pays(self, kernel: Kernel, target: Access, others: list[Kernel]) -> bool:
        operands, change = accesses_of(kernel.results[target]), -target.nbytes
        if len(kernel.results) == 1:
            change -= sum(access.nbytes for access in operands)
        for other in others:
            read = other.accesses
            prologue = accesses_of(other.prologue) if other.prologue else []
            elsewhere = target.value in other.arrays or any(
                a.value is target.value for a in [*read, *prologue] if a != target or a in prologue
            )
            if elsewhere:
                return False
            change += sum(access.nbytes for access in operands if access not in read) - target.nbytes
        return change < 0
