"""Checks on the arguments of constructors and methods. None is Lua's nil: it asks for the default."""

import math
from functools import lru_cache
from numbers import Integral, Real
from typing import Any

from pycudnn.window import Window


def whole(name: str, value: Any, least: float = 1, default: int | None = None) -> int:
    """`value` as an int. A whole float will do, since `/` gives one in Python as it does in Lua."""
    if value is None and default is not None:
        return default
    if isinstance(value, bool) or not isinstance(value, Real):
        raise TypeError(f"{name} must be a whole number, got {value!r}")
    if not (isinstance(value, Integral) or float(value).is_integer()):
        raise ValueError(f"{name} must be a whole number, got {value!r}")
    if value < least:
        raise ValueError(f"{name} must be at least {least}, got {value!r}")
    return int(value)  # type: ignore[call-overload]


def real(
    name: str, value: Any, default: float | None = None, least: float = -math.inf, most: float = math.inf
) -> float:
    if value is None and default is not None:
        return default
    if isinstance(value, bool | str) or not hasattr(value, "__float__"):
        raise TypeError(f"{name} must be a number, got {value!r}")
    number = float(value)
    if not (math.isfinite(number) and least <= number <= most):
        bounds = f" from {least} to {most}" if most < math.inf else f" of at least {least}" * (least > -math.inf)
        raise ValueError(f"{name} must be a finite number{bounds}, got {value!r}")
    return number


def flag(name: str, value: Any, default: bool = False) -> bool:
    if value is None:
        return default
    if value not in (True, False):
        raise TypeError(f"{name} must be True or False, got {value!r}")
    return bool(value)


@lru_cache(maxsize=1024)
def window_of(
    kH: Any, kW: Any, dH: Any, dW: Any, padH: Any, padW: Any, dilationH: Any, dilationW: Any, ceil: Any = False
) -> Window:
    """A layer's window. It is checked at each call because the layer's fields can be assigned."""
    size, stride = (whole("kH", kH), whole("kW", kW)), (whole("dH", dH), whole("dW", dW))
    padding = whole("padH", padH, least=0), whole("padW", padW, least=0)
    return Window(size, stride, padding, (whole("dilationH", dilationH), whole("dilationW", dilationW)), bool(ceil))
