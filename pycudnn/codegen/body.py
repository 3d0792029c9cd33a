"""Writing the body of a fused kernel: a C++ struct that a handwritten skeleton calls for each row (body.cuh)."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from pycudnn import dtypes, layout
from pycudnn.codegen import expression as ex
from pycudnn.codegen.expression import REDUCTIONS, Expr
from pycudnn.codegen.formula import composed
from pycudnn.codegen.fusion import MASK_BITS, Given, Strided, Sums
from pycudnn.codegen.source import VECTOR_BYTES, index_type, pack_divisor
from pycudnn.codegen.statements import c_type, c_value
from pycudnn.layout import Shape

_BY_ROW, _BY_COLUMN = 1, 2
_INSTRUCTIONS = {"erf": 16, "tanh": 10, "exp": 4, "divide": 4, "reciprocal": 4}


class Walk(NamedTuple):
    """How a skeleton sees the axes of `shape`: it counts through the `outer` ones, the `rows`, and one of columns."""

    shape: Shape
    outer: Shape
    rows: Shape
    column: int | None
    #: A thread takes `spans` runs of `width` adjacent columns.
    width: int = 1
    spans: int = 1

    def size(self, axes: Shape) -> int:
        return math.prod(self.shape[axis] for axis in axes)

    @property
    def columns(self) -> int:
        return 1 if self.column is None else self.shape[self.column]


def is_aligned(item: Strided, column: int, width: int) -> bool:
    """Whether runs of this many columns can be moved as vectors."""
    multiple = min(width, VECTOR_BYTES // item.array.dtype.itemsize)
    (length, innermost), *parts = item.parts or [(width, item.steps[column])]
    others = [*(step for axis, step in enumerate(item.steps) if axis != column), *(step for _, step in parts)]
    start = item.array._address // item.array.dtype.itemsize
    return innermost == 1 and length % width == 0 and math.gcd(multiple, start, *others) == multiple


class Body:
    """`source` declares the struct, and `arguments` are the bytes of its `Arguments`.

    `results` pairs each output with its expression. An operand's key is a `Given`, or its place among the `inputs`.
    """

    def __init__(
        self,
        name: str,
        walk: Walk,
        results: Sequence[tuple[Any, Expr]],
        inputs: Sequence[Any],
        sums: Sums | None = None,
        approximate: bool = False,
    ) -> None:
        self._walk, self._inputs, self._approximate = walk, inputs, approximate
        self._levels: dict[Expr, int] = {}
        terms, pivots = sums[:2] if sums else ([], [])
        roots = [*(expr for _, expr in results), *terms, *pivots]
        if approximate and any(expr.op == "divide" for expr in ex.walk(roots)):
            roots = ex.rewritten(roots, self._cheaper)
        order, outputs = ex.walk(roots), [target for target, _ in results]
        self._numbers = {expr: number for number, expr in enumerate(order)}
        loads = [expr for expr in order if expr.op == "operand" and isinstance(self._item(expr), Strided)]
        self._arrays = [*(t for t in outputs if isinstance(t, Strided)), *dict.fromkeys(map(self._item, loads))]
        self.index_type = index_type(*(item.array for item in self._arrays)) if self._arrays else "int"
        self.index_type = self.index_type if math.prod(walk.shape) < 2**31 - 2**24 else "i64"
        self.sum_type = max((term.dtype for term in terms), key=lambda dtype: dtype.itemsize, default=dtypes.float32)
        self.sums = len(terms) + len(pivots)
        self._fields: dict[str, tuple[str, bytes]] = {}
        steps = [item.steps for item in self._arrays]
        self._merged = {name: layout.merge_axes(walk.shape, steps, getattr(walk, name)) for name in ("outer", "rows")}

        moving = [expr for expr in order if self._level(expr) & _BY_ROW]
        read = dict.fromkeys([*(arg for expr in moving for arg in expr.args), *roots])
        self._hoisted = [
            e for e in read if not self._level(e) & _BY_ROW and not self._is_uniform(e) and e.op != "pivot"
        ]
        fetched = dict.fromkeys(self._item(expr) for expr in loads if self._level(expr) & _BY_ROW)
        count = walk.width * walk.spans
        #: In words: what a thread holds for its columns, and what it fetches for one row.
        self.column_words = sum(count if self._level(e) else 1 for e in self._hoisted) + count * self.sums
        #: At most, of a `Spaced` in body.cuh.
        self.spaced_bytes = (sum(count if self._level(e) else 1 for e in self._hoisted) * 4 // 16 + 3) * 16
        self.row_words = sum(self._words(item) for item in fetched)
        #: Roughly, for each element.
        self.instructions = sum(_INSTRUCTIONS.get(expr.op, 1) for expr in moving) + len(outputs) + self.sums
        self.masks_written = sum(isinstance(target, Strided) and target.is_mask for target in outputs)

        columns = [f"{c_type(e)} t{self._numbers[e]}{'[N]' * bool(self._level(e))};" for e in self._hoisted]
        begin = self._statements(self._hoisted, hoisting=True)
        begin += [self._each(e, f"c.{self._name(e, True)} = {self._name(e, True)};") for e in self._hoisted]
        ends = len(outputs), len(outputs) + len(terms)
        visit = [*self._statements(roots[: ends[1]]), *map(self._store, outputs, roots)]
        visit += [f"EACH sums[{k}][i] += {self._name(term)};" for k, term in enumerate(roots[ends[0] : ends[1]])]
        sample = self._statements(roots[ends[1] :])
        sample += [f"EACH to[{k}][i] += {self._name(pivot)};" for k, pivot in enumerate(roots[ends[1] :])]
        functions = {
            "BEGIN": [*self._positions("outer"), *begin],
            "FETCH": [*self._positions("outer", "rows"), *(self._fetch(item, "d.") for item in fetched)],
            "VISIT": [*self._positions("outer", "rows"), *visit],
            "SAMPLE": sample,
        }
        fields = sorted(self._fields.items(), key=lambda field: -(len(field[1][1]) == 8))
        self.arguments = b"".join(data for _, (_, data) in fields).ljust(8, b"\0")
        self.arguments += bytes(-len(self.arguments) % 8)
        lines = [
            f"typedef {self.index_type} I; typedef {dtypes.C_NAMES[self.sum_type]} Sum;",
            f"static constexpr int WIDTH = {walk.width}, SPANS = {walk.spans}, N = {count};",
            f"static constexpr int SUMS = {self.sums}, PIVOTS = {len(pivots)};",
            f"struct alignas(8) Arguments {{ {' '.join(f'{kind} {field};' for field, (kind, _) in fields)} }};",
            f"struct alignas(16) Columns {{ {' '.join(columns)}{' Sum pivot[PIVOTS][N];' * bool(pivots)} }};",
            f"struct Data {{ {' '.join(map(self._declaration, fetched))} }};",
            *(f"{head} {{" + "".join(f"\n        {s}" for s in body) + "\n    }" for head, body in functions.items()),
        ]
        self.source = f"struct {name} {{" + "".join(f"\n    {line}" for line in lines) + "\n};\n"

    # What varies along what

    def _item(self, operand: Expr) -> Any:
        return operand.value if isinstance(operand.value, Given) else self._inputs[operand.value]

    def _level_of(self, item: Any) -> int:
        if not isinstance(item, Strided):
            return (_BY_ROW | _BY_COLUMN) * isinstance(item, Given)
        by_column = self._walk.column is not None and item.steps[self._walk.column] != 0
        return _BY_ROW * any(item.steps[axis] for axis in self._walk.rows) | _BY_COLUMN * by_column

    def _level(self, root: Expr) -> int:
        if root in self._levels:
            return self._levels[root]
        for expr in ex.walk([root], self._levels.__contains__):
            if expr not in self._levels:
                level = self._level_of(self._item(expr)) if expr.op == "operand" else _BY_COLUMN * (expr.op == "pivot")
                for arg in expr.args:  # what reads a pivot cannot be hoisted, since pivots are found after `begin`
                    level |= self._levels[arg] | _BY_ROW * (arg.op == "pivot")
                self._levels[expr] = level & _BY_ROW if expr.op in REDUCTIONS else level
        return self._levels[root]

    def _is_uniform(self, expr: Expr) -> bool:
        return expr.op == "constant" or (expr.op == "operand" and not isinstance(self._item(expr), Strided | Given))

    def _cheaper(self, expr: Expr) -> Expr | None:
        """A division by what is the same for all rows becomes a multiplication."""
        if expr.op == "divide" and [self._level(x) & _BY_ROW for x in expr.args] == [_BY_ROW, 0]:
            x, divisor = expr.args
            return composed(lambda x, divisor: x * np.reciprocal(divisor), expr.dtype, x, divisor)
        return None

    # Arguments

    def _field(self, name: str, kind: str, data: bytes) -> str:
        self._fields[name] = kind, data
        return f"a.{name}"

    def _number(self, name: str, value: Any, dtype: Any) -> str:
        """Sizes and users' numbers are arguments, so that layers of all sizes share a kernel."""
        wide = dtype if dtype.itemsize >= 4 else np.dtype(np.int32)
        return self._field(name, dtypes.C_NAMES[wide], np.asarray(value).astype(wide).tobytes())

    def _step(self, name: str, step: int) -> str:
        return self._number(name, step, np.dtype(np.int32 if self.index_type == "int" else np.int64))

    def _positions(self, *groups: str) -> list[str]:
        """Statements that find the position along each axis of the group, innermost first."""
        lines = []
        for group in groups:
            sizes, last = (sizes := self._merged[group][0]), f"{group}{len(sizes) - 1}"
            lines.append(f"[[maybe_unused]] I {last} = {'row' if group == 'rows' else 'at.outer'};")
            for number, size in enumerate(sizes[:-1]):
                divisor = self._field(f"{group}_size{number}", "Divisor", pack_divisor(size))
                lines.append(f"[[maybe_unused]] I {group}{number} = {divisor}.take({last});")
        return lines

    def _pointer(self, item: Strided) -> str:
        """To the first column of this row, or to where it would be if all lay as this thread's run does."""
        number = self._arrays.index(item)
        kind, address = f"{dtypes.C_NAMES[item.array.dtype]}*", np.uint64(item.array._address).tobytes()
        terms = [
            f"{group}{axis} * {self._step(f'{group}_step{number}_{axis}', step)}"
            for group in ("outer", "rows")
            for axis, step in enumerate(self._merged[group][1][number])
            if step
        ]
        if item.parts and self._is_vector(item):
            terms.append(f"({self._column_offsets(item)}(at.column) - at.column)")
        return self._field(f"array{number}", kind, address) + f" + ({' + '.join(terms)})" * bool(terms)

    def _is_vector(self, item: Strided) -> bool:
        column: Any = self._walk.column
        return is_aligned(item, column, self._walk.width)

    def _run_argument(self, item: Strided) -> str:
        """The last argument of `read_run` and `write_run`, which they take if a run is not one vector."""
        return "" if self._is_vector(item) else f", {self._column_offsets(item)}"

    def _column_offsets(self, item: Strided) -> str:
        """A function from a column to its offset."""
        column: Any = self._walk.column
        *inner, (_, last) = item.parts or [(0, item.steps[column])]
        name, text = f"column{self._arrays.index(item)}", "I offset = 0;"
        for part, (size, step) in enumerate(inner):
            divisor = self._field(f"{name}_size{part}", "Divisor", pack_divisor(size))
            text += f" offset += {divisor}.take(column) * {self._step(f'{name}_step{part}', step)};"
        return f"[&](I column) {{ {text} return offset + column * {self._step(f'{name}_step', last)}; }}"

    # Statements

    def _words(self, item: Strided) -> int:
        elements = self._walk.width if self._level_of(item) & _BY_COLUMN and not item.is_mask else 1
        return self._walk.spans * -(-elements * item.array.dtype.itemsize // 4)

    def _declaration(self, item: Strided) -> str:
        kind, name = dtypes.C_NAMES[item.array.dtype], f"data{self._arrays.index(item)}"
        if not self._level_of(item) & _BY_COLUMN:
            return f"{kind} {name};"
        return f"u32 {name}[SPANS];" if item.is_mask else f"Pack<{kind}, WIDTH> {name}[SPANS];"

    def _fetch(self, item: Strided, holder: str) -> str:
        name = f"{holder}data{self._arrays.index(item)}"
        if not self._level_of(item) & _BY_COLUMN:
            return f"{name} = *({self._pointer(item)});"
        if item.is_mask:
            return f"read_mask<WIDTH>({name}, at, {self._pointer(item)});"
        return f"read_run({name}, at, {self._pointer(item)}{self._run_argument(item)});"

    def _store(self, target: Any, expr: Expr) -> str:
        value = f"[&](int i) {{ return {self._name(expr)}; }}"
        if not isinstance(target, Strided):
            return f"EACH returned[i] = {self._name(expr)};"
        if not self._level_of(target) & _BY_COLUMN:
            return f"write_one(at, {self._pointer(target)}, {value});"
        if target.is_mask:
            assert self._walk.width == MASK_BITS
            return f"write_mask<SPANS>(at, {self._pointer(target)}, {value});"
        return f"write_run<WIDTH, SPANS>(at, {self._pointer(target)}, {value}{self._run_argument(target)});"

    def _name(self, expr: Expr, hoisting: bool = False) -> str:
        number = self._numbers[expr]
        if expr.op == "pivot":
            return f"c.pivot[{expr.value}][i]"
        if self._is_uniform(expr):
            value = expr.value if expr.op == "constant" else self._item(expr)
            if expr.op == "constant" and (not math.isfinite(value) or (2 * value % 1 == 0 and abs(value) <= 6)):
                return c_value(expr, [])
            return f"{c_type(expr)}({self._number(f'number{number}', value, expr.dtype)})"
        holder = "" if hoisting or self._level(expr) & _BY_ROW else "c."
        return f"{holder}t{number}{'[i]' * bool(self._level(expr) & _BY_COLUMN)}"

    def _each(self, expr: Expr, statement: str) -> str:
        return "EACH " * bool(self._level(expr) & _BY_COLUMN) + statement

    def _statements(self, roots: Sequence[Expr], hoisting: bool = False) -> list[str]:
        """For the nodes that are the same in every row, or else for the others."""
        order = ex.walk(roots, lambda expr: not hoisting and not self._level(expr) & _BY_ROW)
        order = [e for e in order if hoisting != bool(self._level(e) & _BY_ROW) and not self._is_uniform(e)]
        order = [expr for expr in order if expr.op != "pivot"]
        items = dict.fromkeys(self._item(expr) for expr in order if expr.op == "operand" and hoisting)
        lines = [f"{self._declaration(item)} {self._fetch(item, '')}" for item in items]
        for expr in order:
            if expr.op == "cast" and expr.dtype in dtypes.HALVES and self._level(expr) == _BY_ROW | _BY_COLUMN:
                # In pairs, as a store rounds them, so that the work is shared.
                lines.append(f"auto t{self._numbers[expr]} = packed<{c_type(expr)}>(t{self._numbers[expr.args[0]]});")
                continue
            declaration = f"{c_type(expr)} t{self._numbers[expr]}{'[N]' * bool(self._level(expr) & _BY_COLUMN)};"
            lines.append(f"{declaration} {self._each(expr, f'{self._name(expr, hoisting)} = ')}")
            lines[-1] += f"{self._value(expr, hoisting)};"
        return lines

    def _value(self, expr: Expr, hoisting: bool) -> str:
        args = [self._name(arg, hoisting) for arg in expr.args]
        if expr.op in REDUCTIONS:
            return f"row_{expr.op}<WIDTH, SPANS>(at, [&](int i) {{ return {args[0]}; }})"
        if expr.op != "operand":
            return c_value(expr, args, self._approximate and not hoisting)
        if isinstance(item := self._item(expr), Given):
            return f"{c_type(expr)}(given[{item.number}][i])"
        name = f"{'' if hoisting else 'd.'}data{self._arrays.index(item)}"
        if self._level(expr) & _BY_COLUMN:
            name += "[i / WIDTH] >> i % WIDTH & 1" if item.is_mask else "[i / WIDTH].at[i % WIDTH]"
        return f"{c_type(expr)}({name})"
