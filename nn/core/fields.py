"""Parameters and statistics as attributes that keep their storage."""

from __future__ import annotations

import threading
import weakref
from collections.abc import Callable
from functools import lru_cache
from typing import TYPE_CHECKING, Any

import numpy as np

from nn.core.arrays import Array, Device, converted, owner
from nn.core.pickling import pickled_by_name
from nn.core.watch import Use, note, watch
from pycudnn.dtypes import DType
from pycudnn.layout import Shape

if TYPE_CHECKING:
    from nn.core.component import Component

#: A device, and the type that a module was given.
Place = tuple[Device, DType]


@pickled_by_name
class Slot:
    """Holds one array. Modules that share it hold the same slot, so they follow it when it moves."""

    #: For a parameter that has been frozen, the slot of the gradient that it had.
    gradient: Slot | None = None

    def __init__(self, value: Array, place: Place, least: DType | None) -> None:
        self.value = value
        self.place = place
        #: The narrowest type that it may have, whatever the module's.
        self.least = least

    def __getstate__(self) -> dict[str, Any]:
        return {"value": self.value, "place": self.place, "least": self.least}


def at_least(least: DType | None, dtype: DType) -> DType:
    return dtype if least is None or dtype.itemsize >= least.itemsize else least


class _Sketch(threading.local):
    #: Set while a constructor runs for a module whose arrays will come from a file. It says whether a field is
    #: one of those, which then gets a stand-in of the right shape and no size. No random numbers are drawn.
    stands_in: Callable[[Component, str, Shape], bool] | None = None


sketch = _Sketch()


class _Substitutes(threading.local):
    #: What is read in the place of these slots' arrays, while a layer runs untraced in a frozen compiled net.
    arrays: dict[Slot, Array] = {}  # noqa: RUF012


substitutes = _Substitutes()


class Stored:
    """An attribute that copies what is assigned to it. None removes the array.

    `gradient` names the field that is made and removed along with this one.
    """

    def __init__(self, gradient: str | None = None, least: DType | None = None) -> None:
        self._gradient = gradient
        self.least = least

    def __set_name__(self, cls: type, name: str) -> None:
        self._name = name

    def __get__(self, holder: Component | None, cls: type | None = None) -> Array:
        if holder is None:
            return self
        if watch.uses is not None:  # a step comes here hundreds of times
            note(holder, Use.READ)
        slot = holder._slots.get(self._name)
        return slot and substitutes.arrays.get(slot, slot.value)

    def __set__(self, holder: Component, values: Any) -> None:
        name, slot = self._name, holder._slots.get(self._name)
        if values is None:
            if slot is not None:
                holder._removed = {**holder._removed, name: slot.value.shape}
                holder._slots = {other: kept for other, kept in holder._slots.items() if other != name}
            if self._gradient:
                setattr(holder, self._gradient, None)
            return
        if slot is not None and values is slot.value:  # the end of `module.weight -= step`
            return
        shape = np.shape(values)
        expected = holder._removed.get(name, shape) if slot is None else slot.value.shape
        if shape != expected:
            raise ValueError(f"{holder._label()}: expected {name} to have shape {expected}, got {shape}")
        if slot is not None:
            slot.value[...] = values
            return
        device, dtype = holder._place
        if sketch.stands_in is not None and sketch.stands_in(holder, name, shape):
            array = np.ndarray(shape, dtype, np.zeros(1, dtype), strides=(0,) * len(shape))
        else:
            array = converted(values, at_least(self.least, dtype), device)
        holder._slots = {**holder._slots, name: Slot(array, holder._place, self.least)}
        if self._gradient and self._gradient not in holder._slots:
            setattr(holder, self._gradient, np.broadcast_to(dtype.type(0), shape))


def gradient_fields(holder: Component) -> dict[str, str]:
    """The name of each stored parameter that its class declares, with that of its gradient."""
    return _gradient_fields(type(holder).__mro__)


@lru_cache(1024)
def _gradient_fields(classes: tuple[type, ...]) -> dict[str, str]:
    attributes = {name: value for base in reversed(classes) for name, value in vars(base).items()}
    return {name: a._gradient for name, a in attributes.items() if isinstance(a, Stored) and a._gradient}


class Marks:
    """A set of arrays' memories, by identity, which keeps none of them alive."""

    def __init__(self) -> None:
        self._owners: weakref.WeakValueDictionary[int, Array] = weakref.WeakValueDictionary()

    def add(self, array: Array) -> None:
        self._owners[id(owner(array))] = owner(array)

    def __contains__(self, array: Array) -> bool:
        return id(owner(array)) in self._owners


#: Storage that parameters have left, so that updating it trains nothing. It is global since an optimiser has only
#: the array, and a NumPy array takes no attributes.
orphans = Marks()
