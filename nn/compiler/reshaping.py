"""Convolutions that run better in another shape: as matrix products, with a pixel shuffle, or over blocks."""

import math
from dataclasses import replace
from typing import Any

import numpy as np

from nn.compiler.convolutions import BYTES_PER_US, CONVOLUTIONS, converted, is_weight, problem_in, tensors_of
from nn.compiler.target import Target
from nn.ir.builder import Rewriter
from nn.ir.program import Node, Program, Value
from pycudnn.cudnn.convolution import Problem
from pycudnn.layout import Shape
from pycudnn.ops.convolution.passes import epilogue_of, problem_of, ranking_for
from pycudnn.ops.fused.blocks import Blocked

#: An image with more channels than this fills the tensor cores as it is.
_FEW_CHANNELS = 4
#: So do more planes than this. With fewer, a window this wide has most of its pixels in common with its neighbours.
_FEW_PLANES, _WIDE_WINDOW = 8, 5
_WITH_EPILOGUE, _WGRAD = "fused.convolution_with_epilogue", "convolution_backward_filter"


def reshape_convolutions(program: Program, target: Target) -> Program:
    return _Reshaping(program, target).run_rules() if target.inexact else program


def shuffle_pixels(program: Program, target: Target) -> Program:
    """A transposed convolution whose windows tile its result is one of 1x1, and then a pixel shuffle.

    The shuffle costs nothing if a map, such as the bias, has to pass over the result anyway, or is its epilogue.
    """
    b = Rewriter(program)

    def tiles(node: Node) -> bool:
        if node.op != "convolution_backward_data" or (problem := problem_in(node)) is None:
            return False
        tiled = node.operands[-3].tiles(problem.input[2:]) and problem.stride != (1, 1) and problem.groups == 1
        quick = np.dtype(problem.dtype) in target.quick_types and problem.input[1] % 8 == problem.output[1] % 8 == 0
        return tiled and quick and [reader.op for reader in b.readers[node.output]] == ["map"]

    def rule(old: Node, node: Node) -> Any:
        if old not in tiling:
            return None
        (x, w, _, window, dtype, policy), out = node.operands, node.output
        (images, _, height, width), (planes, channels, *size) = x.shape, w.shape
        w = b.reshape(b.transpose(converted(b, w, dtype), (0, 2, 3, 1)), (planes, -1, 1, 1))
        operands = x, w, None, window._replace(size=(1, 1), stride=(1, 1)), dtype, policy
        y = b.add(node.op, [out.like((images, w.shape[1], height, width))], operands).output
        y = b.reshape(b.transpose(y, (0, 2, 3, 1)), (images, height, width, *size, channels))
        return [b.reshape(b.transpose(y, (0, 5, 1, 3, 2, 4)), out.shape)]

    tiling = set(filter(tiles, program.nodes)) if target.inexact else set()
    return b.run(rule) if tiling else program


def _problem(node: Node) -> Problem | None:
    if node.op != _WITH_EPILOGUE:
        return problem_in(node) if node.op in CONVOLUTIONS else None
    x, w, _, residual, relu, *how = node.operands
    problem: Any = problem_in(Node("convolution_forward", node.outputs, (x, w, None, *how)))
    return replace(problem, epilogue=epilogue_of(residual is not None, relu))


def _layer_of(problem: Problem) -> Problem:
    """The same for all three passes if they must agree on a form, to share the image's blocks."""
    return replace(problem, operation="forward", epilogue=()) if problem.input[1] <= _FEW_CHANNELS else problem


class _Reshaping(Rewriter):
    def __init__(self, program: Program, target: Target) -> None:
        super().__init__(program)
        self._target, self._blocks = target, dict[Any, Value]()
        self._problems = {node: problem for node in program.nodes if (problem := _problem(node))}
        layers: dict[Problem, list[Node]] = {}
        for node, problem in self._problems.items():
            layers.setdefault(_layer_of(problem), []).append(node)
        self._forms = {layer: self._best_form(layer, nodes) for layer, nodes in layers.items() if self._has_few(layer)}

    def run_rules(self) -> Program:
        def rule(old: Node, node: Node) -> Any:
            if (problem := self._problems.get(old)) is None:
                return None
            whole = problem.filter[2:] == problem.input[2:] and not any(problem.padding) and max(problem.dilation) == 1
            if whole and problem.groups == 1 and not problem.epilogue:
                return [self._as_matrices(problem, node)]
            return (form := self._forms.get(_layer_of(problem))) and [self._over_blocks(problem, node, form)]

        return self.run(rule)

    def _regrouped(self, value: Value, shape: Shape) -> Value:
        """An image of this shape, or a matrix, with the same elements in channels-last order."""
        value = self.transpose(value, (0, 2, 3, 1)) if len(value.shape) == 4 else value
        if len(shape) == 2:
            return self.reshape(value, shape)
        return self.transpose(self.reshape(value, (shape[0], *shape[2:], shape[1])), (0, 3, 1, 2))

    def _as_matrices(self, problem: Problem, node: Node) -> Value:
        """For a window that is the whole image."""

        def matrix(value: Value) -> Value:
            return self._regrouped(value, (value.shape[0], value.size // value.shape[0]))

        names = {"forward": "linear_forward", "backward_data": "linear_backward_data"}
        rest = {"forward": [None], "backward_data": [], "backward_filter": node.operands[2:3]}[problem.operation]
        out, operands = node.output, [*map(matrix, node.operands[:2]), *rest, node.operands[-2]]
        result = out.like((out.shape[0], out.size // out.shape[0]))
        self.add(
            names.get(problem.operation, "linear_backward_weight"), [result], operands, [*map(matrix, node.initial)]
        )
        return self._regrouped(result, out.shape)

    # Space to depth

    def _has_few(self, layer: Problem) -> bool:
        """Tensor cores idle on an image of few channels, and on a filter of few planes."""
        quick = np.dtype(layer.dtype) in self._target.quick_types and layer.groups == 1 and layer.output[1] % 8 == 0
        small = max(math.prod(layer.input) * 8 // layer.input[1], math.prod(layer.output)) < 2**30
        plain = max(layer.dilation) == 1 and math.prod(layer.stride) <= 256
        planes, channels, _, width = layer.filter
        few_planes = planes <= _FEW_PLANES and width >= _WIDE_WINDOW and channels % 8 == 0 and channels < 2**16
        return quick and small and plain and (channels <= _FEW_CHANNELS or few_planes)

    def _best_form(self, layer: Problem, nodes: list[Node]) -> Blocked | None:
        """Blocks of three widths are timed against the convolution as it is, with its channels padded."""
        window, is_image = nodes[0].operands[-3], layer.input[1] <= _FEW_CHANNELS
        make, spans = (Blocked.of, (4, 2, 1)) if is_image else (Blocked.strided, (4, 8, 2))
        forms = [*(make(layer.input, layer.output, window, n) for n in spans if layer.output[3] % n == 0), None]
        # The first layer's gradient of its input is seldom asked for.
        sure = {self._problems[n]: n for n in nodes if not (is_image and n.backward and n.op != _WGRAD)}

        def time_us(form: Blocked | None) -> float:
            total = 0.0
            for problem, node in sure.items():
                *shapes, own_window = form[:4] if form else (*problem.shapes, window)
                reshaped = problem_of(problem.operation, *shapes, own_window, np.dtype(problem.dtype))  # type: ignore[arg-type,call-arg]
                entry = ranking_for(replace(reshaped, epilogue=problem.epilogue), node.operands[-1])
                total += (entry.time_us or math.inf) + 2 * math.prod(reshaped.input) / BYTES_PER_US
            return total

        return min(forms, key=time_us) if self._target.timed else forms[0]

    def _in_blocks(self, value: Value, shape: Shape, cut: Any, dtype: Any) -> Value:
        """The backward pass takes the image's blocks from the forward pass, but cuts the weights again."""
        key = value, shape, cut, is_weight(value) and self.backward
        return self._blocks.get(key) or self._blocks.setdefault(
            key, self.pure("fused.to_blocks", shape, dtype, value, cut)
        )

    def _over_blocks(self, problem: Problem, node: Node, form: Blocked) -> Value:
        out, (dtype, policy) = node.output, node.operands[-2:]
        x, w, y = (*node.operands[:2], out) if problem.epilogue else tensors_of(node)
        how = form.window, dtype, policy
        if problem.operation == "backward_data":
            operands = [self._regrouped(y, form.y), self._in_blocks(w, form.w, form.w_cut, dtype), None, *how]
            blocks = self.add(node.op, [Value(form.x, dtype)], operands).output
            if form.x_cut is None:
                return self.cast(blocks, out.dtype)
            return self.add("fused.from_blocks", [out.like()], [blocks, None, form.x_cut, None]).output
        x = x if form.x_cut is None else self._in_blocks(x, form.x, form.x_cut, dtype)
        if problem.operation == "backward_filter":
            operands = [x, self._regrouped(y, form.y), 1.0, *how]
            blocks = self.add(node.op, [Value(form.w, dtype)], operands, [self.fill(0, form.w, dtype)]).output
            return self.add(
                "fused.from_blocks", [out.like()], [blocks, None, form.w_cut, node.operands[2]], node.initial
            ).output
        rest: Any = [None]
        if problem.epilogue:
            bias, residual, relu = node.operands[2:5]
            bias = self.join(0, [converted(self, bias, dtype)] * form.w_cut.copies)
            rest = [bias, residual and self._regrouped(residual, form.y), relu]
        result = self.add(
            node.op, [Value(form.y, dtype)], [x, self._in_blocks(w, form.w, form.w_cut, dtype), *rest, *how]
        )
        return self._regrouped(result.output, out.shape)
