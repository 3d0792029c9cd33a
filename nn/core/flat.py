"""The flat parameter vector.

Parameters follow one another in the order of `parameters()`, a shared one at its first place. Each is
stored channels-last and padded with zeros to a multiple of 8 elements, which keeps every view aligned to
16 bytes. This is the same for every device and type, so optimiser state can move between them.
"""

from __future__ import annotations

import itertools
import math
import operator
import weakref
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from nn.core.arrays import Array, Tree, allocate, describe, device_of, device_text, footprint, map_arrays, owner
from nn.core.component import plain
from nn.core.fields import orphans
from nn.core.freezing import Pair, trained_pairs
from nn.core.moving import held_arrays, rebind
from nn.core.names import entries
from pycudnn import layout
from pycudnn.layout import Shape

if TYPE_CHECKING:
    from nn.core.module import Module

_PADDED_TO = 8


class Flat(NamedTuple):
    parameters: Array
    gradients: Array
    #: The arrays that view them: each parameter, then its gradient.
    views: list[Array]

    def serves(self, pairs: list[tuple[Array, Array]]) -> bool:
        arrays = itertools.chain.from_iterable(pairs)
        same = 2 * len(pairs) == len(self.views) and all(map(operator.is_, arrays, self.views))
        return same and self.parameters not in orphans


class Segment(NamedTuple):
    """A parameter's place in a flat vector. `stop` includes the padding."""

    start: int
    stop: int
    shape: Shape
    #: Its names in the state dict, and each module that holds it with the field's name. None, if it has left the net.
    names: list[str]
    holders: list[tuple[Module, str]]
    #: Whether it has been frozen since the vector was made.
    frozen: bool


#: The module that each flat vector was made for, by the `id` of its memory: an optimiser is given only the vector.
_flattened: weakref.WeakValueDictionary[int, Module] = weakref.WeakValueDictionary()


def distinct(pairs: list[Pair]) -> list[Pair]:
    return list({(id(pair[0]), id(pair[1])): pair for pair in pairs}.values())


def unique_pairs(parameters: list[Array], gradients: list[Array]) -> list[Pair]:
    return distinct(list(zip(parameters, gradients, strict=True)))


def flatten(module: Module, pairs: list[tuple[Array, Array]]) -> Flat:
    """Copy the parameters and gradients into two new vectors, and make the modules use views of those."""
    arrays = [array for pair in pairs for array in pair]
    components = module._components()
    _check(module, arrays, {id(array) for component in components for array in held_arrays(component)})
    device, dtype = (device_of(arrays[0]), arrays[0].dtype) if arrays else module._place
    shapes = [parameter.shape for parameter, _ in pairs]
    vectors = [allocate((_starts(shapes)[-1],), dtype, device) for _ in range(2)]
    for vector in vectors:
        vector[...] = 0
    views = _paired_views(vectors, shapes)
    for view, array in zip(views, arrays):
        view[...] = array
    rebind(components, {id(array): view for array, view in zip(arrays, views)})
    for vector in module._flat[:2] if module._flat is not None else ():
        orphans.add(vector)
    _flattened[id(owner(vectors[0]))] = module
    return Flat(vectors[0], vectors[1], views)


def _starts(shapes: list[Shape]) -> list[int]:
    """Where each parameter starts, and then the vector's length."""
    return [0, *itertools.accumulate(-(-math.prod(shape) // _PADDED_TO) * _PADDED_TO for shape in shapes)]


def _views(vector: Array, shapes: list[Shape]) -> list[Array]:
    views = []
    for start, shape in zip(_starts(shapes), shapes):
        order = layout.channels_last_order(len(shape))
        stored = vector[start : start + math.prod(shape)].reshape([shape[axis] for axis in order])
        views.append(stored.transpose(np.argsort(order).tolist()))
    return views


def _paired_views(vectors: list[Array], shapes: list[Shape]) -> list[Array]:
    return [view for pair in zip(*(_views(vector, shapes) for vector in vectors)) for view in pair]


def current_flat(module: Module) -> Flat | None:
    """What `getParameters` last gave, if the parameters still view it."""
    flat = plain(module)._flat
    return flat if flat is not None and flat.serves(distinct(trained_pairs(module))) else None


def adopt_flat(module: Module, parameters: np.ndarray, gradients: np.ndarray) -> None:
    """Have `getParameters` return these two, if the parameters view them just as `flatten` would have it."""
    pairs = distinct(trained_pairs(module))
    arrays, shapes = [array for pair in pairs for array in pair], [parameter.shape for parameter, _ in pairs]
    if parameters.shape == gradients.shape == (_starts(shapes)[-1],):
        views = _paired_views([parameters, gradients], shapes)
        if all(array.size == 0 or footprint(array) == footprint(view) for array, view in zip(arrays, views)):
            module._flat = Flat(parameters, gradients, arrays)
            _flattened[id(owner(parameters))] = module


def _source(array: Array) -> tuple[Module, Flat] | None:
    """The module whose flat parameters this array is, or is a view of."""
    module = _flattened.get(id(owner(array)))
    if module is None or module._flat is None or owner(module._flat.parameters) is not owner(array):
        return None
    return module, module._flat


def _whole(x: Array) -> tuple[Module, Flat] | None:
    source = _source(x)
    return source if source is not None and footprint(x) == footprint(source[1].parameters) else None


def module_of(x: Array) -> Module | None:
    """The module whose `getParameters` gave this vector."""
    return source[0] if (source := _whole(x)) is not None else None


def why_stale(x: Array) -> str | None:
    """Why updating this array would no longer train the net that it came from, if that is so."""
    if x in orphans:
        return (
            "it no longer belongs to the module, whose parameters have moved or changed type since, or have been "
            "flattened or shared anew; call getParameters() again"
        )
    if (source := _whole(x)) is None:
        return None
    module, flat = source
    gradients = {id(parameter): gradient for parameter, gradient in zip(flat.views[::2], flat.views[1::2])}
    for parameter, gradient in trained_pairs(module):
        if gradients.get(id(parameter)) is not gradient and (id(parameter) in gradients or not _source(parameter)):
            name = next((entry.name for entry in entries(module) if entry.array is parameter), "a parameter")
            return f"it would not train {name}, which was added, replaced or unfrozen since; call getParameters() again"
    return None


def segments(x: Array) -> list[Segment] | None:
    """The parameters within a vector from `getParameters`. None for any other array."""
    if (source := _whole(x)) is None:
        return None
    module, parameters = source[0], source[1].views[::2]
    trained, starts = {id(pair[0]) for pair in trained_pairs(module)}, _starts([array.shape for array in parameters])
    found = {
        id(array): Segment(start, stop, array.shape, [], [], False)
        for array, start, stop in zip(parameters, starts, starts[1:])
    }
    for entry in entries(module, shared=True):
        if (segment := found.get(id(entry.array))) is not None:
            segment.names.append(entry.name)
            segment.holders.append((entry.holder, entry.field))
    return [segment._replace(frozen=bool(segment.names) and key not in trained) for key, segment in found.items()]


def frozen_ranges(x: Array) -> list[tuple[int, int]]:
    """The parts of a vector from `getParameters` that have been frozen since. Neighbours are joined."""
    ranges: list[tuple[int, int]] = []
    for segment in segments(x) or ():
        if segment.frozen:
            start = ranges.pop()[0] if ranges and ranges[-1][1] == segment.start else segment.start
            ranges.append((start, segment.stop))
    return ranges


def flatFromTorch7(net: Module, v: Tree) -> Tree:
    """A vector in the order of Torch7's `net:getParameters()`, as a new one in the order of ours.

    Given an optimiser's dict, it returns a copy in which every vector of that length is converted.
    """
    return _reordered(net, v, to_ours=True)


def flatToTorch7(net: Module, v: Tree) -> Tree:
    """The inverse of `flatFromTorch7`."""
    return _reordered(net, v, to_ours=False)


def _reordered(net: Module, value: Tree, to_ours: bool) -> Tree:
    """Torch7 has the parameters in the same sequence, but each in C order and without padding."""
    shapes = [array.shape for array in {id(array): array for array, _ in trained_pairs(net)}.values()]
    ends = [0, *itertools.accumulate(map(math.prod, shapes))]
    lengths = ends[-1], _starts(shapes)[-1]
    given, wanted = lengths if to_ours else lengths[::-1]
    found: list[Array] = []

    def reorder(vector: Array) -> Array:
        if vector.shape != (given,):
            return vector
        found.append(vector)
        result = np.zeros_like(vector, shape=(wanted,))
        theirs, ours = (vector, result) if to_ours else (result, vector)
        for start, end, view in zip(ends, ends[1:], _views(ours, shapes)):
            part = theirs[start:end].reshape(view.shape)
            (view if to_ours else part)[...] = part if to_ours else view
        return result

    result = map_arrays(reorder, value)
    if not found:
        whose = "Torch7's" if to_ours else "our"
        raise net._error(f"expected a vector of {given} elements, in {whose} flat order; got {describe(value)}")
    return result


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
