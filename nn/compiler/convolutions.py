"""Choosing how each convolution runs: on a kernel of ours, in a cuDNN graph with an epilogue, or in another form."""

import math
from collections.abc import Container
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from nn.compiler.decomposition import is_relu
from nn.compiler.progress import with_progress
from nn.compiler.target import Target
from nn.core.arrays import steps_of
from nn.ir.builder import Builder, Rewriter
from nn.ir.program import VIEWS, Node, Program, Value
from pycudnn import layout
from pycudnn.codegen import expression as ex
from pycudnn.cudnn.convolution import Problem
from pycudnn.dtypes import DType
from pycudnn.layout import Shape
from pycudnn.ops.convolution.own import takes_prologue
from pycudnn.ops.convolution.passes import precompile_own, ranking_for
from pycudnn.ops.convolution.product import arranged_shape
from pycudnn.ops.convolution.tensor_maps import LINE
from pycudnn.ops.fused.weights import Conversion
from pycudnn.tuning.engines import FIRST_OWN
from pycudnn.tuning.find import Policy

CONVOLUTIONS = {f"convolution_{operation}": operation for operation in ("forward", "backward_data", "backward_filter")}
_LINEAR = {"linear_forward": "forward", "linear_backward_data": "backward_data"}
_LINEAR["linear_backward_weight"] = "backward_filter"
#: The bytes that a pass over memory moves in a microsecond, on an H100, and what a launch costs besides.
BYTES_PER_US, _LAUNCH_US = 2.6e6, 2.0
#: The most channels of two convolutions that are joined. Deeper products are quicker apart.
_DEEPEST_PAIR = 768


def tensors_of(node: Node) -> tuple[Value, Value, Value]:
    """The x, w and y of a pass of a convolution or a linear layer, or their gradients."""
    operation, (first, second, *_) = CONVOLUTIONS.get(node.op) or _LINEAR[node.op], node.operands
    orders = {"forward": (first, second, node.output), "backward_data": (node.output, second, first)}
    return orders.get(operation, (first, node.output, second))


def problem_in(node: Node) -> Problem | None:
    """If it is a pass of a 2-D convolution with no pinned algorithm, or of a linear layer, which is one of 1x1."""
    if node.op in _LINEAR:
        x, w, y = ((*value.shape, 1, 1) for value in tensors_of(node))
        return Problem(_LINEAR[node.op], node.operands[-1].name, x, w, y, (1, 1), (0, 0), (1, 1))  # type: ignore[arg-type]
    if node.op not in CONVOLUTIONS or len(node.output.shape) != 4 or node.operands[-1].mode is not None:
        return None
    (window, dtype, _), shapes = node.operands[-3:], (value.shape for value in tensors_of(node))
    return Problem(CONVOLUTIONS[node.op], dtype.name, *shapes, *window[1:4])  # type: ignore[arg-type]


def is_weight(value: Value) -> bool:
    """Whether it is a module's array, or is made from those in the one launch that prepares them all."""
    while value.op in VIEWS:
        value = value.node.operands[0]
    return value.array is not None or (value.op == "fused.convert_weights" and all(map(is_weight, value.node.inputs)))


def _needs_repacking(value: Value) -> bool:
    """Whether it is a module's filter that is not channels-last, which an operator would repack at each call."""
    is_filter = value.array is not None and len(value.shape) > 3
    return is_filter and not layout.same_steps(value.shape, steps_of(value.array), layout.channels_last(value.shape))


def repacked(b: Builder, value: Value, shape: Shape, dtype: DType) -> Value:
    """A channels-last copy from the launch that prepares weights, padded with zeros to this shape."""
    return b.pure("fused.convert_weights", shape, dtype, *Conversion(None, value)[1:])


def converted(b: Builder, value: Value, dtype: DType) -> Value:
    if (value.dtype == dtype and not _needs_repacking(value)) or not is_weight(value):
        return b.cast(value, dtype)
    if value.op == "reshape":  # so that the array is read as it lies
        return b.reshape(converted(b, value.node.operands[0], dtype), value.shape)
    if value.op == "fused.convert_weights":
        return b.pure(value.op, value.shape, dtype, *value.node.operands)
    return repacked(b, value, value.shape, dtype)


def own_convolution(b: Builder, problem: Any, source: Value, w: Value, second: Value | None = None) -> Value:
    dtype, transposed = np.dtype(problem.dtype), problem.operation == "backward_data"
    if problem.groups == 1:
        w = b.pure("fused.arrange_weights", arranged_shape(w.shape, transposed), dtype, w, transposed)
    result = Value(problem.shapes[problem.written], dtype)
    return b.add("fused.convolve", [result], [problem, source, second, converted(b, w, dtype)]).output


def _is_sum(node: Node) -> bool:
    if node.op != "map":
        return False
    expr = node.operands[0]
    return expr.op == "add" and expr.args == (ex.operand(0, expr.dtype), ex.operand(1, expr.dtype))


def choose_convolutions(program: Program, target: Target) -> Program:
    return _Choice(program, target).run_rules() if target.inexact else program


class _Term(NamedTuple):
    """One of two convolutions that are added."""

    node: Node
    problem: Problem
    bias: Value | None


class _Choice(Rewriter):
    def __init__(self, program: Program, target: Target) -> None:
        super().__init__(program)
        self._target = target
        problems = {node: problem for node in program.nodes if (problem := problem_in(node))}
        possible = {node: problem for node, problem in problems.items() if self._may_be_ours(node, problem)}
        if target.timed:
            precompile_own(set(possible.values()))
        sums = (node for node in program.nodes if _is_sum(node) and not program.has_backward)
        self._pairs = {total: pair for total in sums if (pair := self._match_pair(total, possible))}
        self._paired = {main.node for main, _ in self._pairs.values()}
        raced = with_progress(possible.items(), "Timing convolutions")
        self._ours = {node: problem for node, problem in raced if self._wins(node, problem)}
        #: By the last of its maps: a convolution, and the bias, residual and ReLU that cuDNN can take in.
        self._epilogues: dict[Node, Any] = {}
        for node, problem in problems.items():
            if node.op == "convolution_forward" and node not in self._ours and self._has_epilogues(problem):
                self._match_epilogue(node)
        self._cast_inputs: dict[Any, Value] = {}

    def run_rules(self) -> Program:
        def rule(old: Node, node: Node) -> Any:
            if old in self._epilogues:
                return self._with_epilogue(old, *self._epilogues[old])
            if old in self._ours:
                return self._own(self._ours[old], node)
            if old.op in CONVOLUTIONS or old.op in _LINEAR:
                return self.add(old.op, [old.output.like()], self._typed(node), node.initial).outputs
            pair = self._pairs.get(old)
            return self._pair(old, *pair) if pair and pair[0].node in self._ours else None

        return self.run(rule)

    def _typed(self, node: Node) -> list[Any]:
        """Its operands, with the two arrays in the type of its arithmetic. An operator that pads them converts too.

        In inference a computed filter is repacked by a launch of its own, which a frozen net makes only once.
        """
        operands = [*map(self.new, node.operands)]
        dtype = operands[-1 if node.op in _LINEAR else -2]
        if node.op in _LINEAR or all(value.shape[1] % 8 == 0 for value in tensors_of(node)[::2]):
            operands[:2] = (self._cast(value, dtype) for value in operands[:2])
            computed = not is_weight(w := operands[1]) and w.op != "fused.convert_weights"
            if computed and node.op in CONVOLUTIONS and not self.old.has_backward:
                operands[1] = repacked(self, w, w.shape, dtype)
        return operands

    def _cast(self, value: Value, dtype: DType) -> Value:
        """The backward pass takes an activation as the forward pass has converted it, but a weight as it is now."""
        if is_weight(value):
            return converted(self, value, dtype)
        return self._cast_inputs.get((value, dtype)) or self._cast_inputs.setdefault(
            (value, dtype), self.cast(value, dtype)
        )

    # Our own kernels

    def _may_be_ours(self, node: Node, problem: Problem) -> bool:
        enough = (
            problem.groups > 1
            or math.prod(problem.output) * 16 >= self._target.large * min(problem.output[1], 128) / 128
        )
        whole_image = problem.filter[2:] == problem.input[2:] and problem.groups == 1 and node.op in CONVOLUTIONS
        return self._target.has_kernel(problem) and enough and not whole_image

    def _wins(self, node: Node, problem: Problem) -> bool:
        """Ours may be the slower by as much as the passes over memory that it spares the rest of the net."""
        saved = self._saved_bytes(node, problem)
        if not self._target.timed:
            return problem.groups > 1 or saved >= self._target.large
        policy = node.operands[-1] if node.op in CONVOLUTIONS else Policy()
        entry = ranking_for(problem, policy)
        ours = next((c for c in entry.candidates if c.engine >= FIRST_OWN and c.workspace <= policy.limit()), None)
        if ours is None or ours.time_us is None or entry.time_us is None:
            return ours is not None and (problem.groups > 1 or saved >= self._target.large)
        # Its time includes a launch to arrange the weights, or to add to the gradient, which cuDNN's does not.
        return ours.time_us - _LAUNCH_US <= entry.time_us + saved / BYTES_PER_US + _LAUNCH_US * bool(saved)

    def _saved_bytes(self, node: Node, problem: Problem) -> int:
        sources = node.operands[: 1 + (problem.operation == "backward_filter")]
        saved = sum(2 * value.nbytes for value in sources if self._is_part(value))
        x = sources[0]
        while x.op == "reshape":
            x = x.node.operands[0]
        if problem.operation != "backward_data" and takes_prologue(problem) and self._is_prologue(x):
            saved += 2 * x.nbytes
        if problem.operation == "backward_filter":
            return saved
        shuffles = node.op == "convolution_backward_data" and not node.backward  # see `shuffle_pixels`
        result, readers = node.output, self._through(node.output, ("reshape", "transpose")[: 1 + shuffles])
        if any(reader.op == "reduce" for reader in readers):
            return saved + result.nbytes
        if node in self._paired:  # the shortcut's result is neither written nor read
            return saved + 2 * result.nbytes
        left_to_cudnn = node.op == "convolution_forward" and self._has_epilogues(problem) and self._chain(node)[1]
        fusable = all(reader.op in ("map", "join") for reader in readers)
        return saved + 2 * result.nbytes * (fusable and not left_to_cudnn)

    def _is_part(self, value: Value) -> bool:
        """Whether it may lie among the channels of a wider array, which cuDNN would need copied."""
        if value.op == "join":
            first = value.node.operands[1]
            return any(n.op == "join" and n.output.size > value.size for n in self.readers[first] + self.readers[value])
        return value.op == "slice" or any(reader.op == "join" for reader in self.readers[value])

    def _is_prologue(self, x: Value) -> bool:
        """Whether it is a chain of maps from one array, and cannot be the epilogue of a convolution."""
        value, needs_data = x, False
        while value.op == "map" and len(large := [v for v in value.node.inputs if v.size == x.size]) == 1:
            needs_data |= any(v.size < x.size and not is_weight(v) for v in value.node.inputs)
            (value,) = large
        return value is not x and (needs_data or value.op != "convolution_forward")

    def _through(self, value: Value, views: Container[str]) -> list[Node]:
        """Its readers, and those of such views of it."""
        return [n for r in self.readers[value] for n in (self._through(r.output, views) if r.op in views else [r])]

    def _own(self, problem: Problem, node: Node) -> Any:
        def image(value: Value) -> Value:
            return self.reshape(value, (*value.shape, 1, 1)[:4])

        (first, second, *rest), dtype = node.operands, np.dtype(problem.dtype)
        first = image(self._cast(first, dtype))
        if problem.operation == "backward_filter":
            old = image(node.initial[0])
            operands = problem, first, image(self._cast(second, dtype)), rest[0]
            result = self.add("fused.wgrad", [old.like()], operands, [old]).output
        else:
            result = self.cast(own_convolution(self, problem, first, image(second)), node.output.dtype)
        return [self.reshape(result, node.output.shape)]

    def _match_pair(self, total: Node, possible: Container[Node]) -> tuple[_Term, _Term] | None:
        """In inference, two 1x1 convolutions that are added, as in a shortcut, are one product over both inputs."""
        terms = []
        for value in total.inputs:
            biased = value.op == "map" and _is_sum(value.node) and len(self.readers[value]) == 1
            z, bias = value.node.inputs if biased else (value, None)
            problem = z.op == "convolution_forward" and len(self.readers[z]) == 1 and problem_in(z.node)
            if not problem or (bias and not is_weight(bias)) or z.shape != total.output.shape:
                return None
            if (problem.filter[2:], problem.padding, problem.groups, problem.input[1] % LINE) != ((1, 1), (0, 0), 1, 0):
                return None
            terms.append(_Term(z.node, problem, bias))
        main, shortcut = sorted(terms, key=lambda term: term.node not in possible)
        shallow = main.problem.input[1] + shortcut.problem.input[1] <= _DEEPEST_PAIR
        return (main, shortcut) if shallow and shortcut.problem.stride in ((1, 1), (2, 2)) else None

    def _pair(self, total: Node, main: _Term, shortcut: _Term) -> Any:
        self.layers, dtype = (*shortcut.node.layers, *main.node.layers, *total.layers), np.dtype(main.problem.dtype)
        (x, w), (second, more) = (
            [self._cast(self.new(value), dtype) for value in term.node.operands[:2]] for term in (main, shortcut)
        )
        w = self.join(1, [w, more])
        problem = replace(main.problem, input=(x.shape[0], w.shape[1], *x.shape[2:]), filter=w.shape)
        y, biases = own_convolution(self, problem, x, w, second), (self.new(t.bias) or 0.0 for t in (main, shortcut))
        return [self.apply(lambda y, a, b: y + (a + b), y, *biases, like=total.output)]

    # cuDNN's epilogue

    def _has_epilogues(self, problem: Problem) -> bool:
        """Only in 16 bits are cuDNN's fused graphs as quick as its plain ones."""
        small = max(math.prod(problem.input) * 8 // min(problem.input[1], 8), math.prod(problem.output)) < 2**30
        whole_image = problem.filter[2:] == problem.input[2:] and not any(problem.padding)
        dense = np.dtype(problem.dtype) in self._target.quick_types and problem.groups == 1 and not whole_image
        return dense and small and problem.output[1] % 8 == 0

    def _chain(self, convolution: Node) -> tuple[dict[str, Node], bool]:
        """The maps after it that cuDNN can take in, and whether that leaves no pass over the result."""
        chain, value = {}, convolution.output
        for part in "bias", "residual", "relu":
            node = self.readers[value][0] if len(self.readers[value]) == 1 else None
            if node and node.op == "map" and (node.output.shape, node.output.dtype) == (value.shape, value.dtype):
                other = next((v for v in node.inputs if v is not value), value) if _is_sum(node) else None
                is_bias = other and other.shape == (1, value.shape[1], 1, 1) and other is not value
                is_residual = other and other is not value and (other.shape, other.dtype) == (value.shape, value.dtype)
                if {"bias": is_bias, "residual": is_residual, "relu": is_relu(node)}[part]:
                    chain[part], value = node, node.output
        following = {n.op for n in self._through(value, ["reshape"]) if n.backward == convolution.backward}
        return chain, bool(chain) and "join" not in following and (
            "relu" in chain or following.isdisjoint({"map", "reduce"})
        )

    def _match_epilogue(self, convolution: Node) -> None:
        """Of two convolutions that are added, one takes the sum in, and the other only its bias."""
        chain, complete = self._chain(convolution)
        if "residual" in chain and complete:
            terms = [v for v in chain["residual"].inputs if len(self.readers[v]) == 1 and v.node]
            ours = any(
                node in self._ours
                for v in terms
                for node in [v.node, *(u.node for u in v.node.inputs[:1] if v.op == "map")]
            )
            if ours or [*chain.values()][-1] in self._epilogues:
                chain = {} if ours else {part: node for part, node in chain.items() if part == "bias"}
        if complete and chain:
            self._epilogues[[*chain.values()][-1]] = convolution, chain

    def _with_epilogue(self, last: Node, convolution: Node, chain: dict[str, Node]) -> Any:
        value, addends = convolution.output, {}
        for part, node in chain.items():
            addends[part], value = self.new(next((v for v in node.inputs if v is not value), None)), node.output
        self.layers = tuple(dict.fromkeys(layer for node in (convolution, *chain.values()) for layer in node.layers))
        (x, w, _, window, dtype, policy), planes = self._typed(convolution), value.shape[1:2]
        bias = (
            converted(self, self.reshape(addends["bias"], planes), dtype)
            if "bias" in chain
            else self.fill(0, planes, dtype)
        )
        operands = x, w, bias, addends.get("residual"), "relu" in chain, window, dtype, policy
        return self.add("fused.convolution_with_epilogue", [value.like()], operands).outputs
