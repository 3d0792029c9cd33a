"""From a traced program to executables: the passes in their order, and the memory that they share."""

from collections.abc import Collection

from nn.compiler.collector import collector_paused
from nn.compiler.convolutions import choose_convolutions
from nn.compiler.decomposition import decompose
from nn.compiler.dumps import Dump
from nn.compiler.executable import Executable
from nn.compiler.folding import fold_norms
from nn.compiler.fusion import Fuser, constants_of, weights_first
from nn.compiler.kernels import Kernel, Kernels
from nn.compiler.launches import Launch, launches_of
from nn.compiler.memory import Lifetimes, by_lifetime, lifetimes, side_by_side
from nn.compiler.padding import pad_channels
from nn.compiler.placement import Buffer, Placement
from nn.compiler.recomputation import Recomputation
from nn.compiler.reshaping import reshape_convolutions, shuffle_pixels
from nn.compiler.splitting import split_batches
from nn.compiler.target import Target
from nn.ir.program import Program, Value
from pycudnn.layout import Shape

#: Each takes a program and a target, and gives a program that computes the same.
PASSES = (fold_norms, decompose, pad_channels, shuffle_pixels, choose_convolutions, reshape_convolutions)

_ALWAYS = (-1, 1 << 62)


class Schedule:
    """The blocks of memory are "kept", which lasts from the forward pass to the backward pass; "transient", which
    lasts for a pass; and under `frozen`, "constant", which `prepare` fills.
    """

    def __init__(self, program: Program, target: Target, steps: dict[Value, Shape], frozen: bool) -> None:
        self._device, self._dump = target.device, Dump()
        self._dump.program("trace", program)
        for step in PASSES:
            program = step(program, target)
            self._dump.program(step.__name__, program)
        weights = {v: None for node in program.nodes if not node.backward for v in node.inputs if v.array is not None}
        self._kernels = kernels = Kernels(Placement(program, target, steps), target)
        kernels.inline_maps()
        recomputation = Recomputation(kernels, weights)
        recomputation.freeze() if frozen else recomputation.run()
        kernels.inline_maps()
        forward, backward = ([kernel for kernel in kernels.list if kernel.backward == flag] for flag in (False, True))

        ends = {node.operands[0] for node in program.nodes if node.op == "store" and node.backward}
        self._ends = {end: value for end, value in kernels.stored.items() if end in ends}
        made = {value for kernel in forward for value in kernel.writes} | {
            join for join in kernels.parts if not join.node.backward
        }
        backward = self._fuse(backward, set(self._ends.values()))
        fused_reads = {value for kernel in backward for value in kernel.reads if value in made}
        self._fullest = backward
        wanted = fused_reads | {value for end, value in kernels.stored.items() if end not in ends}

        constants = constants_of(forward, kernels) if frozen else set()
        # A buffer that the pass writes to is not constant, whatever else is in it.
        while moving := {kernels.regions[v].buffer for k in forward if k not in constants for v in k.writes}:
            mixed = {k for k in constants if any(kernels.regions[v].buffer in moving for v in [*k.writes, *k.reads])}
            if not mixed:
                break
            constants -= mixed
        rest = self._fuse([kernel for kernel in forward if kernel not in constants], wanted)
        needed = {value for kernel in rest for value in kernel.reads}
        first = launches_of(self._fuse([kernel for kernel in forward if kernel in constants], needed), kernels)
        launches = launches_of(rest, kernels)
        launches = launches if program.has_backward else split_batches(launches, target)
        spans, once = lifetimes(launches), lifetimes(first)
        self.constant = side_by_side(buffer for buffer in once if buffer in spans and buffer.source is None)
        #: The buffers of the forward pass that the backward pass reads, which may be among its outputs.
        self.saved = {kernels.regions[value].buffer for value in fused_reads}
        self.kept = side_by_side(buffer for buffer in spans if buffer in self.saved and buffer.source is None)
        self.prepare = self._executable(first, {})
        self.forward = self._executable(launches, {b: (spans[b][0], _ALWAYS[1]) for b in self.kept.offsets})
        self._dump.launches("forward", launches)

    def _fuse(self, kernels: list[Kernel], wanted: set[Value]) -> list[Kernel]:
        return Fuser(self._kernels, wanted).run(weights_first(kernels, self._kernels))

    @collector_paused()
    def backward(self, ends: Collection[Value], retain: bool) -> Executable:
        """The part of the backward pass that stores into these. Without `retain`, it reuses the kept memory."""
        kernels, dropped = self._kernels, {self._kernels.regions[end].buffer for end in self._ends if end not in ends}
        fused = kernels.needed(self._fullest, [value for end, value in self._ends.items() if end in ends])
        launches = launches_of(fused, kernels)
        spans = lifetimes(launches)
        busy = {b: _ALWAYS if retain else (-1, spans[b][1]) for b in self.kept.offsets if retain or b in spans}
        self._dump.launches("backward", launches)
        return self._executable(launches, busy, dropped)

    @property
    def ends(self) -> Collection[Value]:
        """The targets of the backward pass's stores."""
        return self._ends.keys()

    def _executable(self, launches: list[Launch], busy: Lifetimes, dropped: Collection[Buffer] = ()) -> Executable:
        """A call with several results may write some that are `dropped`. Those go to transient memory."""
        homes = {
            b: (name, at)
            for name, plan in [("kept", self.kept), ("constant", self.constant)]
            for b, at in plan.offsets.items()
        }
        spans = {
            b: span for b, span in lifetimes(launches).items() if b not in homes and (b.source is None or b in dropped)
        }
        plan, border = by_lifetime(spans, self.kept, busy), self.kept.size
        homes |= {b: ("kept", at) if at < border else ("transient", at - border) for b, at in plan.offsets.items()}
        return Executable(self._device, launches, homes, plan.size)
