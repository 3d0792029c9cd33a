"""What the rest of nn needs to treat NumPy arrays and GPU Tensors alike."""

from collections.abc import Callable
from typing import Any

import numpy as np

from nn import reference
from pycudnn import Tensor, layout, ops
from pycudnn.dtypes import DType
from pycudnn.layout import Shape
from pycudnn.ops.source import has_inner_channels

#: A NumPy array or a Tensor. Their shared methods are beyond what a union can say.
Array = Any
#: An array, or a list (a Lua table) of these.
Tree = Any
#: None for the CPU, or the index of a GPU.
Device = int | None

ARRAY_TYPES = (np.ndarray, Tensor)


def operators(array: Array) -> Any:
    """The operators for this array's device. Nothing else in nn chooses between the two."""
    return ops if isinstance(array, Tensor) else reference


def device_of(array: Array) -> Device:
    return array.device if isinstance(array, Tensor) else None


def device_text(device: Device) -> str:
    return "the CPU" if device is None else f"GPU {device}"


def allocate(shape: Shape, dtype: DType, device: Device, c_order: bool = False) -> Array:
    """An uninitialised array in the layout that the device's operators like best, or else in C order."""
    if device is None:
        return np.empty(shape, dtype)
    return Tensor._allocate(shape, layout.packed(shape) if c_order else layout.channels_last(shape), dtype)


def converted(values: Any, dtype: DType, device: Device) -> Array:
    """A new array of this type on this device."""
    result = allocate(np.shape(values), dtype, device)
    result[...] = values
    return result


def owner(array: Array) -> Array:
    """The array whose memory this one views, or else itself."""
    return array.base if isinstance(array.base, ARRAY_TYPES) else array


def is_planar(array: Array) -> bool:
    """Whether this is a Tensor with rows innermost, not channels. Some layers answer such an input in kind."""
    return isinstance(array, Tensor) and not has_inner_channels(array)


def is_writable(array: Array) -> bool:
    return array._writable if isinstance(array, Tensor) else array.flags.writeable


def map_arrays(function: Callable[[Array], Any], tree: Any) -> Any:
    """Apply a function to the arrays within lists, tuples and dicts, leaving anything else as it is."""
    if isinstance(tree, ARRAY_TYPES):
        return function(tree)
    if isinstance(tree, list | tuple):
        items = [map_arrays(function, item) for item in tree]
        return getattr(tree, "_make", type(tree))(items)  # a named tuple has _make
    if type(tree) is dict:
        return {key: map_arrays(function, item) for key, item in tree.items()}
    return tree


def numpy(tensor: Any) -> Any:
    """A host copy of a Tensor or a NumPy array, or of each one in a list, tuple or dict."""
    return map_arrays(lambda array: np.array(array, order="C"), tensor)


def describe(value: Any) -> str:
    """What an error message calls a value."""
    if isinstance(value, ARRAY_TYPES):
        return f"{'a Tensor' if isinstance(value, Tensor) else 'an array'} of shape {value.shape}"
    if isinstance(value, list | tuple):
        return f"a {type(value).__name__} of {len(value)}"
    return "None" if value is None else f"a value of type {type(value).__name__}"
