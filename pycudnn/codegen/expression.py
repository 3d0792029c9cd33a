"""Typed expression graphs: what a formula or a fused kernel computes for each element."""

import math
import threading
import weakref
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping
from typing import Any

import numpy as np

from pycudnn import dtypes
from pycudnn.dtypes import DType

#: Their `value` says which axes they reduce. The variance is the biased one.
REDUCTIONS = ("sum", "mean", "variance")


class Expr:
    """A node of the graph. Equal ones are the same object, so a common subexpression is there only once.

    `op` is "operand" or "constant", with a `value` and no `args`; "cast", "where" or "erf"; one of `REDUCTIONS`; or
    the name of a ufunc. An operand's `dtype` is what it is converted to when it is read.
    """

    __slots__ = ("__weakref__", "_below", "_keys", "args", "dtype", "op", "value")
    op: str
    args: tuple["Expr", ...]
    dtype: DType
    value: Any
    #: The nodes that it depends on, in the order of `walk`, once it has been walked.
    _below: list["Expr"] | None
    #: Its operands' keys, once they have been asked for.
    _keys: dict[Any, None] | None

    def __new__(cls, op: str, args: tuple["Expr", ...], dtype: DType, value: Any = None) -> "Expr":
        key = op, args, dtype, repr(value) if op == "constant" else value  # 0.0 and -0.0 are equal
        with _lock:
            if (expr := _known.get(key)) is None:
                expr = _known[key] = super().__new__(cls)
                expr.op, expr.args, expr.dtype, expr.value = op, args, dtype, value
                expr._below = expr._keys = None
        return expr


_known: weakref.WeakValueDictionary[Hashable, Expr] = weakref.WeakValueDictionary()
_lock = threading.RLock()


def operand(key: Hashable, dtype: DType) -> Expr:
    return Expr("operand", (), dtype, key)


def constant(value: Any, dtype: DType) -> Expr:
    with np.errstate(all="ignore"):
        return Expr("constant", (), dtype, np.asarray(value).astype(dtype).item())


def cast(expr: Expr, dtype: DType) -> Expr:
    if expr.dtype == dtype:
        return expr
    return constant(expr.value, dtype) if expr.op == "constant" else Expr("cast", (expr,), dtype)


def walk(roots: Iterable[Expr], leaf: Callable[[Expr], bool] | None = None) -> list[Expr]:
    """Each node once, after its arguments. Those of a `leaf` are left out."""
    if leaf is not None:
        return _depth_first(roots, leaf)
    nodes, roots = list[Expr](), list(roots)
    for root in roots:
        if root._below is None:
            root._below = _depth_first(root.args, None)
        nodes += root._below
        nodes.append(root)
    return nodes if len(roots) == 1 else list(dict.fromkeys(nodes))


def _depth_first(roots: Iterable[Expr], leaf: Callable[[Expr], bool] | None) -> list[Expr]:
    order: dict[Any, None] = {}
    stack: list[tuple[Any, Iterator[Expr]]] = [(None, iter(roots))]
    while stack:
        for expr in stack[-1][1]:
            if expr not in order:
                if expr.args and not (leaf and leaf(expr)):
                    stack.append((expr, iter(expr.args)))
                    break
                order[expr] = None
        else:
            order[stack.pop()[0]] = None
    return list(order)[:-1]


def operands_of(*roots: Expr) -> list[Any]:
    """Their keys, each once."""
    keys: dict[Any, None] = {}
    for root in roots:
        if root._keys is None:
            root._keys = {expr.value: None for expr in walk([root]) if expr.op == "operand"}
        keys |= root._keys
    return list(keys)


def rewritten(roots: Iterable[Expr], rule: Callable[[Expr], Expr | None]) -> list[Expr]:
    """The graph, rebuilt from the leaves up. `rule` is shown each rebuilt node, and may give another."""
    roots, new = list(roots), dict[Expr, Expr]()
    for expr in walk(roots):
        args = expr.args and tuple(map(new.__getitem__, expr.args))
        rebuilt = expr if args == expr.args else Expr(expr.op, args, expr.dtype, expr.value)
        new[expr] = rule(rebuilt) or rebuilt
    return [new[root] for root in roots]


def substituted(root: Expr, values: Mapping[Any, Expr]) -> Expr:
    """With an expression in the place of each operand whose key is among the `values`."""

    def rule(expr: Expr) -> Expr | None:
        return cast(values[expr.value], expr.dtype) if expr.op == "operand" and expr.value in values else None

    return rewritten([root], rule)[0] if values else root


def renamed(roots: Iterable[Expr], key: Callable[[Any], Hashable]) -> list[Expr]:
    return rewritten(roots, lambda expr: operand(key(expr.value), expr.dtype) if expr.op == "operand" else None)


@np.errstate(all="ignore")
def evaluate(roots: Iterable[Expr], operands: Any, shape: tuple[int, ...] = ()) -> list[np.ndarray]:
    """In NumPy, with `operands[key]` for each operand. Reductions are over axes of `shape`, and keep them."""
    roots, values = list(roots), dict[Expr, Any]()
    order = walk(roots)
    last_reader = {arg: expr for expr in order for arg in expr.args} | dict.fromkeys(roots)
    for expr in order:
        args = [values[arg] for arg in expr.args]
        if expr.op in ("operand", "constant"):
            result = operands[expr.value] if expr.op == "operand" else expr.value
        elif expr.op in REDUCTIONS:
            result = reduced(expr.op, np.broadcast_to(args[0], shape), expr.value)
        else:
            result = args[0] if expr.op == "cast" else (host_erf if expr.op == "erf" else getattr(np, expr.op))(*args)
        values[expr] = np.asarray(result).astype(expr.dtype, copy=False)
        for arg in expr.args:
            if last_reader[arg] is expr:
                values.pop(arg, None)
    return [values[root] for root in roots]


def reduced(reduction: str, x: np.ndarray, axes: tuple[int, ...]) -> np.ndarray:
    """One of `REDUCTIONS` in NumPy, added up in float64."""
    x = x.astype(dtypes.accumulator(x.dtype), copy=False)
    if reduction == "variance":
        x = np.square(x - reduced("mean", x, axes))
    return (np.sum if reduction == "sum" else np.mean)(x, axes, np.float64, keepdims=True).astype(x.dtype)


def host_erf(x: Any) -> np.ndarray:
    x = np.asarray(x)
    return np.fromiter(map(math.erf, x.ravel().tolist()), np.result_type(x, 1.0), x.size).reshape(x.shape)
