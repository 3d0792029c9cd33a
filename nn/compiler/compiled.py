"""The module that `nn.compile` returns."""

import textwrap
from collections import defaultdict
from collections.abc import Mapping
from typing import Any, NamedTuple, Self, cast

from nn.compiler.collector import collector_paused
from nn.compiler.executable import Observer
from nn.compiler.lowering import Lowered, Values, Wire
from nn.compiler.opaque import Opaque, Request, paired
from nn.compiler.plans import MOST_NETS, MOST_STAGES, Net, Plans, layouts, remember, signature, state
from nn.compiler.stage import Fused, Stage
from nn.compiler.target import Target
from nn.compiler.tracing import Trace
from nn.containers.container import Composite
from nn.core.arguments import real
from nn.core.arrays import Array, Device, Tree, describe, device_of
from nn.core.component import EMPTY
from nn.core.module import Module, Number
from nn.core.protection import protect_all, protect_repeats
from nn.core.watch import Use, note, unwatched, watch
from nn.layers.modes import is_training
from nn.layers.trees import leaves as items_of
from nn.layers.trees import map_leaves, sum_gradients, without_gained_axis, zero_gradient
from pycudnn import config
from pycudnn.runtime.stream import thread


class _Trail(NamedTuple):
    """What a forward pass leaves for the backward pass. It is never changed, since each replay puts it back."""

    plans: Plans
    net: Net
    values: Values
    #: The position of each stage, the stage, and what it has left.
    stages: list[tuple[int, Any, Any]]
    #: Whether the stages were planned for inference, and so have kept nothing.
    inference: bool
    recording: object
    #: Whether a backward pass has reused what the stages kept.
    spent: bool = False

    def marks(self) -> list[int]:
        """What a CUDA graph of the backward pass has built in."""
        held: list[Any] = []
        for _, stage, left in self.stages:
            arrays = (
                [left.kept, *left.outputs.values(), *items_of([self.values[w] for w in stage.outputs])] if left else []
            )
            held += [stage, *(array._memory for array in arrays)]
        return [*map(id, held), self.spent]

    def total(self, wire: Wire, value: Tree, terms: list[Tree]) -> Tree:
        if len(terms) == 1:
            return without_gained_axis(terms[0], value)
        storage: Any = self.plans.storage_for(device_of(next(iter(items_of(value)), None)), "sums")
        name = str(wire.number)
        return sum_gradients(storage, name, value, terms) if terms else zero_gradient(storage, name, value)


class Compiled(Composite):
    """Runs `modules[0]` by a plan. See `nn.compile`."""

    _results = (*Module._results, "_trail", "_plans")
    _plans: Plans | None = None
    _trail: _Trail | None = None
    _observer: Observer | None = None
    retain = True

    def __init__(self, net: Module, frozen: bool, fuses: bool = True, retain: bool = True) -> None:
        self.modules = [net]
        self.frozen, self.retain, self._fuses = frozen, retain, fuses
        self.train, self._place, self._autocast = net.train, net._place, net._autocast

    def _plain(self) -> Module:
        return self.modules[0]

    def insert(self, module: Module, index: int | None = None) -> Self:
        raise self._error("change the net that it was made from instead", TypeError)

    def remove(self, index: int | None = None) -> Self:
        raise self._error("change the net that it was made from instead", TypeError)

    @collector_paused()
    def getParameters(self) -> tuple[Array, Array]:
        return self._plain().getParameters()

    def zeroGradParameters(self) -> None:
        self._plain().zeroGradParameters()

    def loadStateDict(self, state: Mapping[str, Any], strict: bool = True) -> Self:
        super().loadStateDict(state, strict)
        return self.clearState() if self.frozen else self

    def _clear(self) -> None:
        super()._clear()
        self._plans = self._trail = None

    def _fields(self) -> dict[str, Any]:
        return {
            name: value for name, value in super()._fields().items() if name not in ("_trail", "_plans", "_observer")
        }

    # Forward

    def _forward(self, input: Tree) -> Tree:
        self._trail = None
        plans, net = self._net_for(input)
        lowered, stages, position = net.lowered, [], 0
        values: Values = dict(zip(items_of(lowered.input), items_of(input)))
        inference, plans.differentiated = not (plans.differentiated or net.training), False
        self._protect(lowered, values, list(values))
        while position < len(lowered.leaves):
            stage = self._stage(plans, net, position, values, inference)
            if isinstance(stage, Opaque):
                stage.forward(values, self._observer)
                left = None
            else:
                left = stage.forward(values, plans.storage_for(stage.target.device, position), self._observer)
            stages.append((position, stage, left))
            self._protect(lowered, values, stage.outputs)
            position += len(stage.leaves)
        fused = (module for _, stage, _ in stages if isinstance(stage, Fused) for module in stage.modules)
        for module in (*fused, *lowered.containers):
            if module.output is not EMPTY:
                module._clear()
        self._trail = _Trail(plans, net, values, stages, inference, thread.recording)
        return map_leaves(values.__getitem__, lowered.output)

    def _net_for(self, input: Tree) -> tuple[Plans, Net]:
        """A frozen net is taken at its word that only its own type, device and mode may change."""
        modules = self.modules if self.frozen else self._watch()
        plans = self._current_plans(modules)
        note(self._plain(), Use.READ)
        key = (repr(map_leaves(lambda _: 0, input)), *map(state, modules))
        if key not in plans.nets:
            if self.frozen and any(map(is_training, self._plain().listModules())):
                raise self._error("a frozen net is for inference; call evaluate() on it")
            with unwatched():
                remember(plans.nets, key, Net(self._plain(), input, modules), MOST_NETS)
        return plans, plans.nets[key]

    def _current_plans(self, modules: list[Module]) -> Plans:
        parameters = _parameters(modules)
        if self._plans is None or parameters.keys() != self._plans.parameters.keys():
            self._plans = Plans(parameters)
        return self._plans

    def _watch(self) -> list[Module]:
        modules = self._plain().listModules()
        for module in modules if watch.uses is not None else ():
            note(module, Use.READ)
        return modules

    @staticmethod
    def _protect(lowered: Lowered, values: Values, fresh: list[Wire]) -> None:
        protect_all([values[wire] for wire in fresh if len(lowered.readers[wire]) > 1])
        protect_repeats([values[wire] for wire in fresh])

    def _stage(self, plans: Plans, net: Net, position: int, values: Values, inference: bool) -> Stage:
        lowered, stages = net.lowered, net.stages.setdefault(position, {})
        inputs = [values[wire] for wire in lowered.inputs_from(position)] if self._fuses else []
        if self.frozen:  # all stages are made anew together, so that they copy the weights at the same time
            inputs += [values[wire] for wire in items_of(lowered.input)]
        key = (inference, config.deterministic, config.hopper, signature(inputs), layouts(inputs))
        if key not in stages:
            with unwatched(), collector_paused():
                remember(stages, key, self._new_stage(plans, lowered, position, values, inference), MOST_STAGES)
        return stages[key]

    def _new_stage(self, plans: Plans, lowered: Lowered, position: int, values: Values, inference: bool) -> Stage:
        leaf = lowered.leaves[position]
        device = device_of(next(iter(items_of(map_leaves(values.__getitem__, leaf.input))), None))
        if self._fuses and (trace := Trace(lowered, position, values, device, not self.frozen)).leaves:
            shared = plans.storage_for(device, "shared")
            return Fused(lowered, trace, values, self._target(device), shared, inference, self.frozen)
        return Opaque(leaf, self.frozen)

    def _target(self, device: Device) -> Target:
        return Target.of(device)

    # Backward

    def updateGradInput(self, input: Tree, gradOutput: Tree) -> Tree:
        return self._differentiate(input, gradOutput, True, None)

    def accGradParameters(self, input: Tree, gradOutput: Tree, scale: Number = 1.0) -> None:
        """The layers' gradOutputs are not kept, so this works them out again. `backward` does it once."""
        self._differentiate(input, gradOutput, False, real("scale", scale, 1.0))

    def backward(self, input: Tree, gradOutput: Tree, scale: Number | None = 1.0) -> Tree:
        return self._differentiate(input, gradOutput, True, real("scale", scale, 1.0))

    def _differentiate(self, input: Tree, gradOutput: Tree, data: bool, scale: Number | None) -> Tree:
        trail = self._trail_for(input)
        if gradOutput is None:
            raise self._error("expected a gradOutput like the output, got None", TypeError)
        lowered, data = trail.net.lowered, data and self.gradInput is not None
        values = trail.values | dict(zip(items_of(lowered.input), items_of(input)))
        for stop in lowered.stops:
            values[stop.output] = values[stop.input]
        trail.plans.differentiated = True
        if trail.inference:
            trail = self._trail = self._run_again(trail, values)
        retain = self.retain or scale is None
        request, refused = Request(lowered.wanted[data, scale is not None], scale, retain, self._observer), set[Wire]()
        terms: dict[Wire, list[Tree]] = defaultdict(list)
        for wire, gradient in self._checked_by(paired, lowered.output, gradOutput):
            terms[wire].append(gradient)
        self._trail = trail if retain else trail._replace(spent=True)
        for _, stage, left in reversed(trail.stages):
            gradients = {wire: trail.total(wire, values[wire], terms[wire]) for wire in stage.outputs if terms[wire]}
            for wire, gradient in stage.backward(values, gradients, request, left):
                if gradient is not None:
                    terms[wire].append(gradient)
                elif wire.trained and scale is not None:
                    raise self._error(
                        f"{stage.leaves[0].module._label()} gave no gradInput, which the parameters before it need; "
                        "it must not be None there, and updateGradInput must have set it"
                    )
                else:
                    refused |= wire.origins
        if not data:
            return None
        results = {w: trail.total(w, values[w], terms[w]) for w in items_of(lowered.input) if w not in refused}
        return self._keep(map_leaves(results.get, lowered.input) if results else None)

    def _trail_for(self, input: Tree) -> _Trail:
        note(self, Use.RAN)
        if self.frozen:
            raise self._error("a frozen net has no backward pass; compile it without frozen=True")
        if (trail := self._trail) is None:
            raise self._error("the backward pass needs a forward pass first")
        if trail.spent:
            raise self._error("with retain=False a backward pass reuses the activations, so each needs a forward pass")
        before = [trail.values[wire] for wire in items_of(trail.net.lowered.input)]
        if [*map(signature, items_of(input))] != [*map(signature, before)]:
            expected = ", ".join(f"{describe(item)} in {getattr(item, 'dtype', None)}" for item in before)
            raise self._error(f"expected the input of the last forward pass, {expected}; got {describe(input)}")
        if not trail.plans.parameters.keys() <= _parameters(self._watch()).keys():  # a MapTable may have gained some
            raise self._error("its parameters have been moved or replaced since the forward pass; run that again")
        if not all(module.parametersFrozen for module in trail.net.frozen_modules):
            raise self._error("the backward pass needs a forward pass first, with the same modules frozen")
        if (recording := thread.recording) is not None and recording is not trail.recording:
            recording.conditions.append(lambda: self._trail is not None and self._trail.marks() == trail.marks())
        return trail

    def _run_again(self, trail: _Trail, values: Values) -> _Trail:
        """Each fused stage, by a plan that keeps what it will need. The outputs that others have seen stay."""
        stages = []
        for position, stage, left in trail.stages:
            if not stage.keeps:
                stage = cast(Fused, self._stage(trail.plans, trail.net, position, values, False))
                storage = trail.plans.storage_for(stage.target.device, (position, "again"))
                left = stage.forward(dict(values), storage, self._observer)
            stages.append((position, stage, left))
        return trail._replace(stages=stages, inference=False)

    def _label(self) -> str:
        return f"nn.compile({self._plain()._name()})"

    def __repr__(self) -> str:
        if self._trail is None:
            lines = ["(it is planned at the first forward pass, for the input's shape)", repr(self._plain())]
        else:
            lines = [line for _, stage, _ in self._trail.stages for line in stage.lines()]
        return "\n".join([f"{self._label()} {{", *(textwrap.indent(line, "  ") for line in lines), "}"])


def _parameters(modules: list[Module]) -> dict[int, Array]:
    return {id(slot.value): slot.value for module in modules for slot in module._slots.values()}
