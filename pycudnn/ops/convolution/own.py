"""Our own convolution kernels: as candidates beside cuDNN's engines, and with a prologue and an epilogue fused in."""

import math
from collections.abc import Sequence
from concurrent.futures import Future
from types import ModuleType
from typing import Any, NamedTuple

import numpy as np

from pycudnn import dtypes, layout
from pycudnn.array import DeviceArray
from pycudnn.codegen.fusion import Fusion, outputs_first
from pycudnn.cudnn.convolution import Problem
from pycudnn.dtypes import DType
from pycudnn.layout import Shape
from pycudnn.ops.call import Call, Listing, operator, prepared
from pycudnn.ops.convolution import grouped, product
from pycudnn.ops.convolution.ends import TOO_MANY, Epilogue, Prologue
from pycudnn.runtime.kernel import precompile
from pycudnn.runtime.memory import Memory
from pycudnn.runtime.stream import Launcher, Stream
from pycudnn.tuning import engines

#: By the numbers that they have among a problem's engines, which are far above cuDNN's.
KERNELS: dict[int, ModuleType] = {1000: product, 1001: grouped}


def engine_for(problem: Problem, architecture: int) -> int | None:
    """Which of them can run this problem, if one can."""
    plain = np.dtype(problem.dtype) in dtypes.HALVES and not problem.epilogue and problem.dilation == (1, 1)
    fits = problem.input[1] % 8 == problem.output[1] % 8 == 0 and max(map(math.prod, problem.shapes)) < TOO_MANY
    if plain and fits and all(pad < size for pad, size in zip(problem.padding, problem.filter[2:])):
        return next((number for number, own in KERNELS.items() if own.supports(problem, architecture)), None)
    return None


def add_plain(call: Call, problem: Problem, arrays: Sequence[Any], bias: Any = None, scale: Any = None) -> None:
    """One pass on (x, w, y), of any layouts. A filter's gradient is overwritten, or with a `scale` added to."""
    own: Any = grouped if problem.groups > 1 else product
    x, w, y = arrays
    if problem.operation == "backward_filter":
        own.add_wgrad(call, problem, w, x, y, Prologue(), scale)
    else:
        source, out = (x, y) if problem.operation == "forward" else (y, x)
        weights = product.add_arranged(call, problem, w) if own is product else w
        own.add_pass(call, problem, source, weights, Prologue(), Epilogue.plain(out, bias))


class OwnPlan:
    """What algorithm find needs of a candidate. Its workspace holds arranged weights or partial sums."""

    def __init__(self, problem: Problem, engine: int, device: Any) -> None:
        self._problem, self._device = problem, device
        self.notes = ("TENSOR_CORE", f"PYCUDNN_{KERNELS[engine].__name__.rpartition('.')[2].upper()}")
        listing = Listing(device)
        add_plain(listing, problem, self._arrays([1 << 40, 2 << 40, 3 << 40]))
        self.workspace, self._kernels = sum(listing.scratch_used.values()), listing.kernels

    def _arrays(self, addresses: Sequence[int]) -> list[DeviceArray]:
        dtype, index = np.dtype(self._problem.dtype), self._device.index
        pairs = zip(addresses, self._problem.shapes)
        return [DeviceArray(Memory(at, index), at, shape, layout.channels_last(shape), dtype) for at, shape in pairs]

    def precompile(self) -> list[Future[bytes]]:
        return [precompile(kernel, self._device) for kernel in self._kernels]

    def bind(self, stream: Stream, addresses: Sequence[int], workspace: int) -> Launcher:
        steps = prepared(add_plain, (self._problem, self._arrays(addresses)), slice(0), stream, None)

        def run(handle: Any) -> None:
            for step in steps:
                step(handle)

        return run


engines.own_kernels = engines.OwnKernels(engine_for, OwnPlan)


class Fused(NamedTuple):
    """One pass with what is fused into it. The prologue's inputs come after the epilogue's."""

    problem: Problem
    prologue: Fusion | None
    epilogue_inputs: int


def takes_prologue(problem: Problem) -> bool:
    """Each strip of planes applies the prologue afresh, so with many strips a pass of its own is quicker."""
    return problem.groups > 1 or (problem.filter[2:] == (1, 1) and problem.filter[0] < 1024)


def takes_epilogue(problem: Problem, shape: Shape, sums: Sequence[tuple[Shape, DType]], has_masks: bool) -> bool:
    """The epilogue's shape has the result's pixels and channels. For each reduction, `sums` has its axes and type."""
    images, planes, *_ = problem.shapes[problem.written]
    if shape[-1] != planes:
        return shape[-1] % 8 == 0 and problem.groups == 1 and not (sums or has_masks)
    pixels = tuple(range(len(shape) - 1))
    allowed = [pixels, pixels[1:]] if problem.groups > 1 and shape[0] == images else [pixels]
    return len(sums) <= 4 and all(axes in allowed and dtype == dtypes.float32 for axes, dtype in sums)


@operator(outputs=outputs_first)
def fused_convolution(call: Call, *operands: Any) -> None:
    """The forward pass or the input's gradient. The operands are the epilogue's outputs, its `Fusion`, a `Fused`, the
    source, a second source or None, the weights (arranged, unless there are groups), and the two fusions' inputs.
    """
    count = outputs_first(operands).stop
    fusion, (problem, prologue, split), source, second, weights, *inputs = operands[count:]
    planes = problem.shapes[problem.written][1]
    ends = Prologue(prologue, inputs[split:]), Epilogue(operands[:count], fusion, inputs[:split], planes)
    if problem.groups > 1:
        grouped.add_pass(call, problem, source, weights, *ends)
    else:
        product.add_pass(call, problem, source, weights, *ends, second)


@operator(outputs=1)
def fused_wgrad(
    call: Call, dw: DeviceArray, fused: Fused, x: DeviceArray, dy: DeviceArray, scale: float, *inputs: Any
) -> None:
    """dw += scale times the filter's gradient, for the prologue of x."""
    own: Any = grouped if fused.problem.groups > 1 else product
    own.add_wgrad(call, fused.problem, dw, x, dy, Prologue(fused.prologue, inputs), float(scale))
