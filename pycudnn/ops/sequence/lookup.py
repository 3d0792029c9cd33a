"""Rows of a table, (rows, columns), picked by a vector of indices. These may be whole floats."""

import struct

import numpy as np

from pycudnn import dtypes
from pycudnn.array import DeviceArray
from pycudnn.codegen.formula import identity
from pycudnn.codegen.source import kernel, vector_width
from pycudnn.dtypes import DType
from pycudnn.layout import Shape
from pycudnn.ops.arithmetic.elementwise import add_pointwise
from pycudnn.ops.call import Argument, Call, ceil_div, expect_shape, operator, power_of_two
from pycudnn.ops.staging import readable, writable
from pycudnn.settings import config


class _Picks:
    """Launches the kernels of lookup.cu over one vector of indices."""

    def __init__(
        self, call: Call, table: DeviceArray, picked: DeviceArray, indices: DeviceArray, padding: int | None = None
    ) -> None:
        if indices.ndim != 1 or indices.size >= 2**31:
            raise ValueError(f"expected a vector of fewer than 2^31 indices, got shape {indices.shape}")
        self._call, self._count, (self._rows, self._columns) = call, indices.size, table.shape
        self._types = {
            "T": table.dtype,
            "Y": picked.dtype,
            "A": dtypes.accumulator(table.dtype),
            "INDEX": indices.dtype,
        }
        ignored = float("nan" if padding is None else padding)
        self._struct = struct.pack("4qd", readable(call, indices)._address, indices.size, *table.shape, ignored)

    def launch(self, name: str, *arguments: Argument, width: int = 1, group: int = 0, chunks: int = 1) -> None:
        group = group or power_of_two(self._columns // width, 64)
        source = kernel("lookup.cu", name, **self._types, GROUP=group, WIDTH=width)
        self._call.launch(source, (ceil_div(self._count * group, 256), chunks), 256, self._struct, *arguments)

    def count_uses(self) -> DeviceArray:
        usage = _zeros(self._call, (2 * self._rows,), np.dtype(np.int32))
        self.launch("lookup_count_uses", usage, group=1)
        return usage


def _zeros(call: Call, shape: Shape, dtype: DType) -> DeviceArray:
    array = call.scratch(shape, dtype)
    add_pointwise(call, array, identity, dtype, [0])
    return array


@operator(outputs=1)
def lookup_forward(call: Call, y: DeviceArray, table: DeviceArray, indices: DeviceArray, caller: str) -> None:
    """y = table[indices]. A bad index gives zeros, and is reported in `caller`'s name at the next host read."""
    expect_shape("an output", y, (indices.size, table.shape[1]))
    table, y, faults = readable(call, table), writable(call, y), call.stream.device.faults
    site, width = faults.site(index_expectation(caller, table.shape[0])), vector_width(y.shape[1], y.dtype, table.dtype)
    _Picks(call, table, y, indices).launch("lookup_forward", y, table, faults.address, site, width=width)


@operator(outputs=1)
def lookup_renorm(call: Call, table: DeviceArray, indices: DeviceArray, most: float, power: float, caller: str) -> None:
    """Shrink each picked row whose norm is above `most` to that norm."""
    table = writable(call, table, keep=True)
    picks = _Picks(call, table, table, indices)
    picks.launch("lookup_renorm", table, picks.count_uses(), float(most), float(power), group=32)


@operator(outputs=1)
def lookup_backward(
    call: Call,
    dw: DeviceArray,
    dy: DeviceArray,
    indices: DeviceArray,
    scale: float,
    padding: int | None,
    by_uses: bool,
    caller: str,
) -> None:
    """dw[index] += scale * its row of dy, over the number of its uses if `by_uses`. The `padding` row gets nothing."""
    expect_shape("a gradOutput", dy, (indices.size, dw.shape[1]))
    dw, dy, arithmetic = writable(call, dw, keep=True), readable(call, dy), dtypes.accumulator(dw.dtype)
    picks, narrow, weighing = (
        _Picks(call, dw, dy, indices, padding),
        dw.dtype != arithmetic,
        (float(scale), int(by_uses)),
    )
    faults = call.stream.device.faults
    picks.launch("lookup_check", faults.address, faults.site(index_expectation(caller, dw.shape[0])), group=1)
    usage = picks.count_uses() if by_uses or narrow or config.deterministic else None
    if config.deterministic:
        width = vector_width(dw.shape[1], dw.dtype, dy.dtype)
        chunks = min(ceil_div(dw.shape[1], 32 * width), 64)
        picks.launch("lookup_gather", dw, dy, usage, *weighing, width=width, group=32, chunks=chunks)
        return
    sums = _zeros(call, dy.shape, arithmetic) if narrow else dw
    picks.launch("lookup_scatter", sums, dy, usage, *weighing, int(narrow))
    if narrow:
        picks.launch("lookup_settle", dw, sums, usage)


def index_expectation(caller: str, rows: int) -> str:
    return f"{caller}: expected each index to be a whole number from 0 to {rows - 1}"
