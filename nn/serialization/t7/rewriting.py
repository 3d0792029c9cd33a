"""Saved objects that are best read as other objects. This works on Lua's values."""

from typing import Any

from nn.serialization.classes import registered
from nn.serialization.errors import FormatError
from nn.serialization.t7 import graph
from nn.serialization.t7.recipe import Fields
from nn.serialization.t7.values import Object, Table

#: Classes that only say where a net runs.
_WRAPPERS = ("nn.DataParallelTable", "nn.GPU")


def unwrapped(value: Any) -> Any:
    """The net within a wrapper, or else the value itself."""
    for _ in range(8):
        if not isinstance(value, Object) or value.name not in _WRAPPERS or registered(value.name):
            return value
        modules = value.table.named().get("modules")
        if not isinstance(modules, Table) or not modules.sequence():
            raise FormatError(f"its {value.name} holds no net")
        value = modules.sequence()[0]
    raise FormatError("a DataParallelTable or a GPU holds itself")


def rewrite(source: Object) -> None:
    if source.name in _REWRITES and not registered(source.name):
        others = [pair for pair in source.table.pairs if not isinstance(pair[0], str)]
        source.name, fields = _REWRITES[source.name](source.table.named())
        source.table = Table(Table.having(fields).pairs + others)


def _common(fields: Fields) -> Fields:
    return {name: fields.get(name) for name in ("train", "output", "gradInput", "_type")}


def _average_pooling(fields: Fields) -> tuple[str, Fields]:
    """Before it had the field `divide`, this class gave the sum of each window."""
    if fields.get("divide"):
        return "nn.SpatialAveragePooling", fields
    if not all(type(fields[name]) is int for name in ("kW", "kH")):
        raise TypeError("kW and kH must be whole numbers")
    mean = Object("nn.SpatialAveragePooling", table=Table.having(fields | {"divide": True, "output": None}))
    scale = Object(
        "nn.MulConstant", table=Table.having(_common(fields) | {"constant_scalar": fields["kW"] * fields["kH"]})
    )
    return "nn.Sequential", _common(fields) | {"modules": Table.listing([mean, scale])}


def _lp_pooling(fields: Fields) -> tuple[str, Fields]:
    """It is a Sequential in Torch7. The oldest kind has a kernel that could be learned, and stays one."""
    power, window, *_ = fields["modules"].sequence()
    if window.name == "nn.SpatialConvolutionMap":
        return "nn.Sequential", _common(fields) | {"modules": fields["modules"]}
    return "nn.SpatialLPPooling", {"nInputPlane": 1} | fields | {
        "modules": None,
        "pnorm": power.table.named().get("pow", 2),
    }


_REWRITES = {
    "nn.SpatialAveragePooling": _average_pooling,
    "nn.SpatialLPPooling": _lp_pooling,
    "nn.gModule": lambda fields: ("nn.gModule", graph.without_nodes(fields)),
}
