"""Taking norms, biases and some poolings apart into maps and reductions, which fuse with their neighbours."""

import math
from functools import partial
from typing import Any

import numpy as np

from nn.compiler.target import Target
from nn.ir.builder import Rewriter, bound
from nn.ir.program import Node, Program, Value
from pycudnn import dtypes
from pycudnn.codegen import expression as ex
from pycudnn.codegen.expression import Expr
from pycudnn.codegen.formula import add_scaled
from pycudnn.layout import Shape
from pycudnn.ops.normalization import batch_norm as formulas

#: The most terms of a sum that is written out as a map.
_MOST_TERMS = 8


def decompose(program: Program, target: Target) -> Program:
    return _signs_from_results(_Decomposition(program, target).run_rules())


def _affine(x: Any, gain: Any, shift: Any) -> Any:
    return x * gain + shift


def _linear(dy: Any, x: Any, gain: Any, slope: Any, shift: Any) -> Any:
    return dy * gain + (x * slope + shift)


def _to_winner(dy: Any, winner: Any, tap: Any) -> Any:
    return np.where(winner == tap, dy, 0)


class _Decomposition(Rewriter):
    """A method for each operator, which takes the node and then its operands."""

    def __init__(self, program: Program, target: Target) -> None:
        super().__init__(program)
        self._target = target

    def run_rules(self) -> Program:
        def rule(old: Node, node: Node) -> Any:
            if old.op == "reduce":
                return self._unrolled(old)
            method = getattr(self, f"_{node.op}", None) if node.is_call or node.op == "join" else None
            return method and method(node, *node.operands)

        return self.run(rule)

    def _column(self, vector: Value | None, like: Value, otherwise: float = 0.0) -> Any:
        """A vector along axis 1, or a matrix along axes 0 and 1."""
        if vector is None:
            return otherwise
        shape = (1, *vector.shape)[-2:]
        return self.reshape(vector, shape + (1,) * (len(like.shape) - 2))

    def _summed(self, x: Value) -> Value:
        return self.reduce("sum", x, (0, *range(2, len(x.shape))))

    def _accumulated(self, total: Value | None, term: Value, scale: Any) -> Value | None:
        return total and self.apply(add_scaled, total, self.reshape(term, total.shape), scale, like=total)

    def _join(self, node: Node, axis: int, *parts: Value) -> Any:
        """Slices that lie side by side in one array are one part, so that the array can be made in its place."""
        merged = [parts[0]]
        for part in parts[1:]:
            if part.op == merged[-1].op == "slice":
                (x, first), (y, second) = merged[-1].node.operands, part.node.operands
                alike = x is y and all(first[a] == second[a] for a in range(len(first)) if a != axis)
                if alike and first[axis].step == second[axis].step == 1 and first[axis].stop == second[axis].start:
                    both = range(first[axis].start, second[axis].stop)
                    merged[-1] = self.slice(x, (*first[:axis], both, *first[axis + 1 :]))
                    continue
            merged.append(part)
        return [self.join(axis, merged)]

    def _unrolled(self, old: Node) -> Any:
        """A large sum of a few terms, as over stacked branches, would leave most of a reduction's threads idle."""
        (kind, axes, x), out = old.operands, old.output
        few = x.size <= _MOST_TERMS * out.size and out.size * 64 >= self._target.large and out.dtype in dtypes.FLOATS
        if kind not in ("sum", "mean") or not (few and self._target.inexact and x.size):
            return None

        def term(value: Value, place: dict[int, int]) -> Value:
            sizes = enumerate(value.shape, len(x.shape) - len(value.shape))
            ranges = (range(place[a], place[a] + 1) if a in place and n > 1 else range(n) for a, n in sizes)
            return self.slice(self.new(value), tuple(ranges))

        total = self.fill(0, out.shape, out.dtype)
        for index in np.ndindex(*(x.shape[axis] for axis in axes)):
            place = dict(zip(axes, index))
            if x.op == "map" and len(self.readers[x]) == 1:  # so that it is never written whole
                (expr,) = ex.renamed([bound(x.node)], partial(term, place=place))
                total = self.apply(np.add, total, self.map(expr, out.shape, x.dtype), like=out)
            else:
                total = self.apply(np.add, total, term(x, place), like=out)
        return [self.apply(np.multiply, total, out.size / x.size if kind == "mean" else 1, like=out)]

    # Norms

    def _is_coarse(self, x: Value) -> bool:
        """In 16 bits, the mean can go into a shift at no loss, which leaves fewer coefficients to hold."""
        return self._target.inexact and x.dtype in dtypes.HALVES

    def _normalised(self, y: Value, x: Value, mean: Value, inverse: Value, weight: Any, bias: Any) -> Value:
        gain, bias = self.apply(np.multiply, inverse, self._column(weight, x, 1.0)), self._column(bias, x)
        if self._is_coarse(x):
            return self.apply(_affine, x, gain, self.apply(lambda m, g, b: b - m * g, mean, gain, bias), like=y)
        return self.apply(formulas.normalised, x, mean, gain, bias, like=y)

    def _gradients(
        self, node: Node, dy: Value, x: Value, mean: Value, inverse: Value, weight: Any, training: bool, scale: Any
    ) -> list[Any]:
        dx, (_, grad_weight, grad_bias) = node.output, node.initial or [None] * 3
        dy, axes = self.cast(dy, x.dtype), [axis for axis, size in enumerate(mean.shape) if size == 1]
        sums = self.reduce("sum", dy, axes)
        products = self.reduce("sum", self.apply(formulas.centred_product, dy, x, mean), axes)
        grad_weight = self._accumulated(grad_weight, self._summed(self.apply(np.multiply, products, inverse)), scale)
        grad_bias = self._accumulated(grad_bias, self._summed(sums), scale)
        gain, share = self.apply(np.multiply, inverse, self._column(weight, x, 1.0)), mean.size / x.size
        level, slope = self.apply(np.multiply, sums, share), self.apply(formulas.slope_of, products, inverse, share)
        if dx is not None and not training:
            dx = self.apply(np.multiply, dy, gain, like=dx)
        elif dx is not None and self._is_coarse(x):
            shift = self.apply(lambda m, g, level, slope: (m * slope - level) * g, mean, gain, level, slope)
            dx = self.apply(_linear, dy, x, gain, self.apply(lambda g, s: -g * s, gain, slope), shift, like=dx)
        elif dx is not None:
            dx = self.apply(formulas.detrended, dy, x, mean, gain, level, slope, like=dx)
        return [dx, grad_weight, grad_bias]

    def _batch_norm_statistics(self, node: Node, x: Value, momentum: float) -> Any:
        axes, count = (0, *range(2, len(x.shape))), x.size // x.shape[1]
        fresh = [self.reshape(self.reduce(kind, x, axes), x.shape[1:2]) for kind in ("mean", "variance")]
        moves = zip(node.initial[2:], fresh, formulas.running_shares(momentum, count))
        return fresh + [old and self.apply(formulas.moved, old, new, *shares, like=old) for old, new, shares in moves]

    def _inverse(self, variance: Value, x: Value, eps: float) -> Value:
        return self.apply(formulas.inverse_deviation, self._column(variance, x), eps)

    def _batch_norm_forward(self, node: Node, x: Value, mean: Value, variance: Value, *rest: Any) -> Any:
        weight, bias, eps = rest
        return [self._normalised(node.output, x, self._column(mean, x), self._inverse(variance, x, eps), weight, bias)]

    def _batch_norm_backward(self, node: Node, dy: Value, x: Value, mean: Value, variance: Value, *rest: Any) -> Any:
        weight, eps, training, scale = rest
        inverse = self._inverse(variance, x, eps)
        return self._gradients(node, dy, x, self._column(mean, x), inverse, weight, training, scale)

    def _instance_norm_forward(self, node: Node, x: Value, weight: Any, bias: Any, eps: float) -> Any:
        mean, variance = (self.reduce(kind, x, (2, 3)) for kind in ("mean", "variance"))
        inverse = self.apply(formulas.inverse_deviation, variance, eps)
        y = self._normalised(node.output, x, mean, inverse, weight, bias)
        return y, self.reshape(mean, x.shape[:2]), self.reshape(inverse, x.shape[:2])

    def _instance_norm_backward(self, node: Node, dy: Value, x: Value, mean: Value, inverse: Value, *rest: Any) -> Any:
        weight, scale = rest
        return self._gradients(node, dy, x, self._column(mean, x), self._column(inverse, x), weight, True, scale)

    # Biases

    def _bias_backward(self, node: Node, dy: Value, scale: Any) -> Any:
        return [self._accumulated(node.initial[0], self._summed(dy), scale)]

    def _without_bias(self, node: Node, place: int, dtype: Any) -> Any:
        """The product is then in the type of its arithmetic, whatever its result's."""
        if not self._target.inexact:
            return None
        operands, bias, y = [*node.operands], node.operands[place], node.output
        operands[place] = None
        product = self.add(node.op, [y.like(dtype=dtype)], operands).output
        return [self.apply(np.add, product, self._column(bias, y), like=y)]

    def _convolution_forward(self, node: Node, *operands: Any) -> Any:
        return self._without_bias(node, 2, operands[4])

    _convolution_backward_data = _convolution_forward

    def _linear_forward(self, node: Node, *operands: Any) -> Any:
        return self._without_bias(node, 2, operands[3])

    # Pooling over the whole image

    def _mean_of_image(self, node: Node, x: Value) -> Any:
        if not self._target.inexact or math.prod(node.output.shape[2:]) > 1:
            return None
        return [self.cast(self.reduce("mean", x, range(2, len(x.shape))), node.output.dtype)]

    def _spread_over_image(self, node: Node, dy: Value) -> Any:
        if not self._target.inexact or math.prod(dy.shape[2:]) > 1:
            return None
        return [self.apply(np.multiply, dy, dy.size / node.output.size, like=node.output)]

    def _average_pool_forward(self, node: Node, x: Value, window: Any, _: bool) -> Any:
        return self._mean_of_image(node, x) if window.size == x.shape[2:] and not any(window.padding) else None

    def _average_pool_backward(self, node: Node, dy: Value, window: Any, _: bool) -> Any:
        whole = window.size == node.output.shape[2:] and not any(window.padding)
        return self._spread_over_image(node, dy) if whole else None

    def _region_pool_forward(self, node: Node, x: Value, size: Any, _: Any) -> Any:
        return self._mean_of_image(node, x) if node.outputs[1] is size is None else None

    def _region_pool_backward(self, node: Node, dy: Value, winners: Any, size: Any) -> Any:
        return self._spread_over_image(node, dy) if winners is size is None else None

    # Max pooling

    def _max_pool_forward(self, node: Node, *operands: Any) -> Any:
        """In inference nothing reads the winners."""
        return (
            None if self.readers[node.outputs[1]] else self.add(node.op, [node.output.like(), None], operands).outputs
        )

    def _max_pool_backward(self, node: Node, dy: Value, winners: Value, window: Any) -> Any:
        """Where the windows tile the image it is a map, so its reader can do without the sparse result."""
        dx, count = node.output, math.prod(window.size)
        if not (self._target.inexact and window.tiles(dx.shape[2:]) and count <= _MOST_TERMS and dx.shape[1] % 8 == 0):
            return None

        def split(windows: Shape, taps: Shape) -> Shape:
            return tuple(size for pair in zip(windows, taps) for size in pair)

        ones = (1,) * len(window.size)
        taps = self.join(0, [self.fill(tap, (1,), dtypes.float32) for tap in range(count)])
        taps = self.reshape(taps, split(ones, window.size))
        dy, winners = (self.reshape(x, dy.shape[:2] + split(dy.shape[2:], ones)) for x in (dy, winners))
        like = dx.like(np.broadcast_shapes(dy.shape, taps.shape))
        return [self.reshape(self.apply(_to_winner, dy, winners, taps, like=like), dx.shape)]


def is_relu(node: Node) -> bool:
    if node.op != "map" or len(node.operands) != 2:
        return False
    expr = node.operands[0]
    return expr.op == "maximum" and expr.args == (ex.operand(0, expr.dtype), ex.constant(0, expr.dtype))


def _signs_from_results(program: Program) -> Program:
    """A ReLU's backward pass asks for the sign of its input. Its result has the same, and is what is kept.

    This changes the program itself.
    """
    relus = {node.operands[1]: node.output for node in program.nodes if is_relu(node) and not node.backward}

    def swapped(expr: Expr) -> Expr | None:
        if expr.op in ("less_equal", "greater") and expr.args[1] is ex.constant(0, expr.args[1].dtype):
            x = expr.args[0]
            if x.op == "operand" and x.value in relus and relus[x.value].dtype == x.value.dtype:
                return Expr(expr.op, (ex.operand(relus[x.value], x.dtype), expr.args[1]), expr.dtype)
        return None

    for node in program.nodes:
        if node.op == "map" and node.backward and not relus.keys().isdisjoint(node.inputs):
            (expr,) = ex.rewritten([bound(node)], swapped)
            values = ex.operands_of(expr)
            node.operands = (*ex.renamed([expr], values.index), *values)
    return program
