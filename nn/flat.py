"""The flat parameter vector.

Parameters follow one another in the order of `parameters()`, a shared one at its first place. Each is
stored channels-last and padded with zeros to a multiple of 8 elements, which keeps every view aligned to
16 bytes. This is the same for every device and type, so optimiser state can move between them.
"""

from __future__ import annotations

from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from nn.arrays import Array, allocate, device_of, device_text
from nn.fields import orphans
from nn.moving import held_arrays, rebind
from pycudnn import layout

if TYPE_CHECKING:
    from nn.module import Module

_PADDED_TO = 8


class Flat(NamedTuple):
    parameters: Array
    gradients: Array
    #: The arrays that view them: each parameter, then its gradient.
    views: list[Array]

    def serves(self, pairs: list[tuple[Array, Array]]) -> bool:
        arrays = [array for pair in pairs for array in pair]
        same = len(arrays) == len(self.views) and all(a is b for a, b in zip(arrays, self.views))
        return same and self.parameters not in orphans


def unique_pairs(parameters: list[Array], gradients: list[Array]) -> list[tuple[Array, Array]]:
    return list({(id(pair[0]), id(pair[1])): pair for pair in zip(parameters, gradients, strict=True)}.values())


def flatten(module: Module, pairs: list[tuple[Array, Array]]) -> Flat:
    """Copy the parameters and gradients into two new vectors, and make the modules use views of those."""
    arrays = [array for pair in pairs for array in pair]
    components = module._components()
    _check(module, arrays, {id(array) for component in components for array in held_arrays(component)})
    device, dtype = (device_of(arrays[0]), arrays[0].dtype) if arrays else module._place
    starts = np.cumsum([0, *(-(-parameter.size // _PADDED_TO) * _PADDED_TO for parameter, _ in pairs)]).tolist()
    vectors = [allocate((starts[-1],), dtype, device) for _ in range(2)]
    for vector in vectors:
        vector[...] = 0
    views = []
    for start, pair in zip(starts, pairs):
        for vector, array in zip(vectors, pair):
            order = layout.channels_last_order(array.ndim)
            stored = vector[start : start + array.size].reshape([array.shape[axis] for axis in order])
            views.append(stored.transpose(np.argsort(order).tolist()))
            views[-1][...] = array
    rebind(components, {id(array): view for array, view in zip(arrays, views)})
    return Flat(vectors[0], vectors[1], views)


def _check(module: Module, arrays: list[Array], held: set[int]) -> None:
    if len({id(array) for array in arrays}) < len(arrays):
        raise module._error(
            "getParameters needs a shared parameter's gradient to be shared too, and the other way round: "
            'share "weight", "bias", "gradWeight" and "gradBias" together'
        )
    places = {f"{array.dtype} on {device_text(device_of(array))}" for array in arrays}
    if len(places) > 1:
        raise module._error(f"getParameters needs one type and device, got {' and '.join(sorted(places))}", TypeError)
    for parameter, gradient in zip(arrays[::2], arrays[1::2]):
        if parameter.shape != gradient.shape:
            raise module._error(f"a parameter has shape {parameter.shape}, but its gradient {gradient.shape}")
    if any(id(array) not in held for array in arrays):
        raise module._error("getParameters needs parameters() to return attributes, not views or copies of them")
