"""`nn.capture`: a Python function that replays as a CUDA graph."""

import functools
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, TypeVar, cast

import numpy as np

from nn.arrays import ARRAY_TYPES, map_arrays
from nn.component import Component
from nn.moving import contents
from nn.optim.state import is_optimiser_dict
from nn.watch import Use, watch
from pycudnn import CaptureError, Tensor, config
from pycudnn.runtime.graph import Graph, Recording
from pycudnn.runtime.queue import thread

Step = TypeVar("Step", bound=Callable[..., Any])

#: How many graphs one function keeps. The least recently used goes first.
_MOST_GRAPHS = 16


def capture(step: Step) -> Step:
    """Make `step` replay as a CUDA graph, which takes Python and launch costs out of it.

    Each call is exactly one step: the first runs as usual, the second is captured and replayed, and later
    ones only replay. Tensor arguments are copied in and Tensor results copied out. Optimiser configs are
    read again and random numbers drawn afresh. Whatever else the function reads from Python is frozen.
    A new argument shape or non-Tensor argument, a new mode, or new parameter storage captures anew.
    Reading a Tensor from the host inside raises CaptureError. On the CPU the function just runs.
    """
    variants: list[_Variant] = []

    @functools.wraps(step)
    def captured(*args: Any, **kwargs: Any) -> Any:
        if thread.recording is not None:  # it is part of a larger captured step
            return step(*args, **kwargs)
        arguments = _Arguments(args, kwargs)
        variants[:] = [variant for variant in variants if variant.is_sound()]
        if (variant := _matching(variants, arguments)) is not None:
            variants.append(variants.pop(variants.index(variant)))
            return variant.replay(step, arguments)
        rehearsal = Recording()
        with rehearsal.active(), _watching() as uses:
            result = step(*args, **kwargs)
        variants[:] = [variant for variant in variants if variant.is_sound()]
        # A step that sets its own modes may have come back to a state that there is a graph for.
        if rehearsal.used_gpu and _matching(variants, arguments) is None:
            variants[:] = [*variants[1 - _MOST_GRAPHS :], _Variant(arguments, rehearsal, uses)]
        return map_arrays(_copied_out, result)

    return cast(Step, captured)


@contextmanager
def _watching() -> Iterator[dict[Component, Use]]:
    watch.uses = {}
    try:
        yield watch.uses
    finally:
        watch.uses = None


def _copied_out(array: Any) -> Any:
    return array.copy()


def _matching(variants: list["_Variant"], arguments: "_Arguments") -> "_Variant | None":
    signature = (thread.stream, config.key, arguments.signature)
    return next((v for v in reversed(variants) if v.signature == signature and v.modes == v.read_modes()), None)


class _Identity:
    """Compares by identity, and keeps its object alive so that no other can take its place."""

    def __init__(self, value: object) -> None:
        self.value = value

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Identity) and other.value is self.value

    def __hash__(self) -> int:
        return id(self.value)


class _Arguments:
    """A call's Tensors, and everything else about its arguments."""

    def __init__(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        self._args, self._kwargs = args, kwargs
        self.tensors: list[Tensor] = []
        self.has_host_array = False
        self.signature = (self._describe(args), tuple(kwargs), self._describe(tuple(kwargs.values())))

    def _describe(self, value: Any) -> object:
        if isinstance(value, Tensor):
            self.tensors.append(value)
            return value.shape, value.dtype
        if isinstance(value, np.ndarray):
            self.has_host_array = True
            return np.ndarray
        if isinstance(value, list | tuple):
            return type(value), *map(self._describe, value)
        if _is_batch(value):
            return tuple(value), *map(self._describe, value.values())
        return (type(value), value) if isinstance(value, int | float | str | np.generic) else _Identity(value)

    def call(self, step: Callable[..., Any], tensors: list[Tensor]) -> Any:
        """Call `step` with other Tensors in the place of these."""
        replacements = iter(tensors)

        def swap(value: Any) -> Any:
            if isinstance(value, Tensor):
                return next(replacements)
            if isinstance(value, list | tuple):
                return getattr(value, "_make", type(value))([swap(item) for item in value])
            return {key: swap(item) for key, item in value.items()} if _is_batch(value) else value

        return step(*swap(self._args), **{name: swap(value) for name, value in self._kwargs.items()})


def _is_batch(value: Any) -> bool:
    """Whether this is a dict of data. An optimiser's dict, which comes to hold Tensors too, is not."""
    if type(value) is not dict or is_optimiser_dict(value):
        return False
    return any(isinstance(item, ARRAY_TYPES) for item in contents(value))


class _Variant:
    """The step for one signature and one state of the modules that it uses."""

    def __init__(self, arguments: _Arguments, rehearsal: Recording, uses: dict[Component, Use]) -> None:
        self.signature = (thread.stream, config.key, arguments.signature)
        self._uses = uses
        self.modes = self.read_modes()
        self._storage = self._read_storage()
        self._conditions = rehearsal.conditions
        self._written = [id(tensor._memory) in rehearsal.written for tensor in arguments.tensors]
        # An argument that the step writes, such as the flat parameters, may also be reached by other ways.
        # So it is used where it lies, for as long as the same one is passed.
        self._in_place = {place: t._key for place, t in enumerate(arguments.tensors) if self._written[place]}
        self._graph: Graph | None = None

    def read_modes(self) -> list[Any]:
        return [
            (
                getattr(component, "train", None),
                component._autocast,
                component.gradInput is None,
                # A backward pass alone reads the buffers that some other call has filled.
                use == Use.RAN and getattr(component.output, "_key", None),
            )
            for component, use in self._uses.items()
        ]

    def _read_storage(self) -> list[Any]:
        return [
            (
                (component._place, component._moves),
                [*(slot.value for slot in component._slots.values()), *getattr(component, "modules", ())],
            )
            for component in self._uses
        ]

    def is_sound(self) -> bool:
        """False once parameters, structure or optimiser state have changed, which is for good."""
        for (place, held), (old_place, old_held) in zip(self._read_storage(), self._storage):
            if place != old_place or list(map(id, held)) != list(map(id, old_held)):
                return False
        return all(holds() for holds in self._conditions)

    def replay(self, step: Callable[..., Any], arguments: _Arguments) -> Any:
        tensors = arguments.tensors
        for place in [place for place, key in self._in_place.items() if tensors[place]._key != key]:
            del self._in_place[place]
            self._graph = None
        graph = self._graph or self._record(step, arguments)
        copies = [(place, own) for place, own in enumerate(self._inputs) if place not in self._in_place]
        for place, own in copies:
            own[...] = tensors[place]
        graph.replay()
        for place, own in copies:
            if self._written[place]:
                tensors[place][...] = own
        for component, state in self._results:
            component.output, component.gradInput, component._buffers = state
        return map_arrays(_copied_out, self._result)

    def _record(self, step: Callable[..., Any], arguments: _Arguments) -> Graph:
        if arguments.has_host_array:
            raise CaptureError(
                "a NumPy argument would be frozen into the CUDA graph; pass pycudnn.asarray(x) to a captured step"
            )
        for component, use in self._uses.items():
            if use == Use.FORWARD and isinstance(component.output, np.ndarray | np.generic):
                raise CaptureError(f"{component._label()} runs on the CPU, so a CUDA graph cannot replay it")
        self._inputs: list[Any] = [
            tensor if place in self._in_place else np.empty_like(tensor)
            for place, tensor in enumerate(arguments.tensors)
        ]
        graph = Graph()
        with graph.active():
            self._result = arguments.call(step, self._inputs)
        self._results = [
            (component, (component.output, component.gradInput, component._buffers))
            for component, use in self._uses.items()
            if use != Use.READ
        ]
        self._conditions, self._graph = graph.conditions, graph
        return graph
