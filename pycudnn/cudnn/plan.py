"""From operations to engines, execution plans and launches."""

import threading
from collections.abc import Iterator, Sequence
from functools import lru_cache
from typing import Any, NamedTuple

from pycudnn.cudnn.descriptor import Descriptor
from pycudnn.cudnn.enums import Attr, BehaviorNote, Heuristic, Kind, NumericalNote, Type
from pycudnn.cudnn.library import cudnn, handle

#: (knob type, value) pairs. With an engine's index they name an algorithm.
Knobs = tuple[tuple[int, int], ...]

_MOST_ITEMS = 64  # more than there are knob types or notes
_NOTES = {note.value: note.name for note in NumericalNote}


class Engine(NamedTuple):
    index: int  # type: ignore[assignment]
    knobs: Knobs
    notes: tuple[str, ...]
    compiled_at_run_time: bool


class Plan:
    """An engine, ready to run on one problem."""

    def __init__(self, descriptor: Descriptor, notes: tuple[str, ...]) -> None:
        self.descriptor = descriptor
        self.notes = notes
        self.workspace: int = descriptor.get(Attr.EXECUTION_PLAN_WORKSPACE_SIZE, Type.INT64)[0]
        self.lock = threading.Lock()  # some engines keep launch state in their plan

    def saved(self) -> bytes:
        """cuDNN's own JSON, which has the kernels that it has compiled for this plan."""
        return self.descriptor.text(Attr.EXECUTION_PLAN_JSON_REPRESENTATION)

    def bind(self, stream: Any, addresses: Sequence[int], workspace: int) -> "Execution":
        return Execution(self, stream.device.index, addresses, workspace)


class Execution:
    """A plan with the addresses of its tensors, in the order of their ids. Call it with a CUDA stream."""

    def __init__(self, plan: Plan, device: int, addresses: Sequence[int], workspace: int) -> None:
        self._plan = plan
        self._device = device
        self._pack = (
            Descriptor(Kind.VARIANT_PACK)
            .set(Attr.VARIANT_PACK_UNIQUE_IDS, Type.INT64, *range(len(addresses)))
            .set(Attr.VARIANT_PACK_DATA_POINTERS, Type.VOID_PTR, *addresses)
            .set(Attr.VARIANT_PACK_WORKSPACE, Type.VOID_PTR, workspace)
            .finalize()
        )

    def __call__(self, stream: Any) -> None:
        plan = self._plan
        with plan.lock:
            pointer = handle(self._device).on(int(stream))
            cudnn().cudnnBackendExecute(pointer, plan.descriptor.pointer, self._pack.pointer)


class OperationGraph:
    """Operations to be run as one, on a device given by its index or by `describe_device`'s text.

    A description is enough to list engines and build plans, with no GPU.
    """

    def __init__(self, operations: Sequence[Descriptor], device: int | str) -> None:
        self._device = device
        graph = Descriptor(Kind.OPERATIONGRAPH).link(Attr.OPERATIONGRAPH_OPS, *operations)
        self._graph = self._finalize(graph, Attr.OPERATIONGRAPH_HANDLE, None)

    def _finalize(self, item: Descriptor, by_handle: Attr | None, by_properties: Attr | None) -> Descriptor:
        if isinstance(self._device, int) and by_handle:
            item.set(by_handle, Type.HANDLE, handle(self._device).pointer)
        elif isinstance(self._device, str) and by_properties:
            item.link(by_properties, _properties(self._device))
        return item.finalize()

    def engines(self, mode: Heuristic) -> Iterator[Engine]:
        """What a heuristic suggests, best first."""
        heuristic = Descriptor(Kind.ENGINEHEUR).link(Attr.ENGINEHEUR_OPERATION_GRAPH, self._graph)
        heuristic.set(Attr.ENGINEHEUR_MODE, Type.HEUR_MODE, mode)
        self._finalize(heuristic, None, Attr.ENGINEHEUR_DEVICEPROP)
        count = heuristic.count(Attr.ENGINEHEUR_RESULTS, Type.BACKEND_DESCRIPTOR)
        for config in heuristic.parts(Attr.ENGINEHEUR_RESULTS, Kind.ENGINECFG, count):
            (engine,) = config.parts(Attr.ENGINECFG_ENGINE, Kind.ENGINE)
            knobs = sorted(
                (
                    choice.get(Attr.KNOB_CHOICE_KNOB_TYPE, Type.KNOB_TYPE)[0],
                    choice.get(Attr.KNOB_CHOICE_KNOB_VALUE, Type.INT64)[0],
                )
                for choice in config.parts(Attr.ENGINECFG_KNOB_CHOICES, Kind.KNOB_CHOICE, _MOST_ITEMS)
            )
            index = engine.get(Attr.ENGINE_GLOBAL_INDEX, Type.INT64)[0]
            yield Engine(index, tuple(knobs), _notes(engine), _compiles(engine))

    def _engine(self, index: int) -> Descriptor:
        engine = Descriptor(Kind.ENGINE).link(Attr.ENGINE_OPERATION_GRAPH, self._graph)
        return self._finalize(engine.set(Attr.ENGINE_GLOBAL_INDEX, Type.INT64, index), None, Attr.ENGINE_DEVICEPROP)

    def compiles_at_run_time(self, index: int) -> bool:
        return _compiles(self._engine(index))

    def restored(self, index: int, saved: bytes) -> Plan:
        """Raises CudnnError if the plan was saved for another cuDNN, card or driver, or is cut short."""
        plan = Descriptor(Kind.EXECUTION_PLAN).set(Attr.EXECUTION_PLAN_JSON_REPRESENTATION, Type.CHAR, *saved, 0)
        return self._plan(plan, self._engine(index))

    def _plan(self, plan: Descriptor, engine: Descriptor) -> Plan:
        return Plan(self._finalize(plan, Attr.EXECUTION_PLAN_HANDLE, Attr.EXECUTION_PLAN_DEVICEPROP), _notes(engine))

    def plan(self, index: int, knobs: Knobs) -> Plan:
        """Raises CudnnError if that engine cannot run this graph."""
        engine = self._engine(index)
        config = Descriptor(Kind.ENGINECFG).link(Attr.ENGINECFG_ENGINE, engine)
        choices = [
            Descriptor(Kind.KNOB_CHOICE)
            .set(Attr.KNOB_CHOICE_KNOB_TYPE, Type.KNOB_TYPE, knob)
            .set(Attr.KNOB_CHOICE_KNOB_VALUE, Type.INT64, value)
            .finalize()
            for knob, value in knobs
        ]
        if choices:
            config.link(Attr.ENGINECFG_KNOB_CHOICES, *choices)
        plan = Descriptor(Kind.EXECUTION_PLAN).link(Attr.EXECUTION_PLAN_ENGINE_CONFIG, config.finalize())
        return self._plan(plan, engine)


@lru_cache(maxsize=4)
def _properties(description: str) -> Descriptor:
    properties = Descriptor(Kind.DEVICEPROP)
    return properties.set(Attr.DEVICEPROP_JSON_REPRESENTATION, Type.CHAR, *description.encode(), 0).finalize()


def _compiles(engine: Descriptor) -> bool:
    return BehaviorNote.RUNTIME_COMPILATION in engine.get(Attr.ENGINE_BEHAVIOR_NOTE, Type.BEHAVIOR_NOTE, _MOST_ITEMS)


def _notes(engine: Descriptor) -> tuple[str, ...]:
    notes = engine.get(Attr.ENGINE_NUMERICAL_NOTE, Type.NUMERICAL_NOTE, _MOST_ITEMS)
    return tuple(_NOTES.get(note, f"NOTE_{note}") for note in notes)


def describe_device(device: int) -> str:
    """cuDNN's own JSON description of the current device."""
    properties = Descriptor(Kind.DEVICEPROP).set(Attr.DEVICEPROP_HANDLE, Type.HANDLE, handle(device).pointer)
    return properties.finalize().text(Attr.DEVICEPROP_JSON_REPRESENTATION).decode()
