"""The module that `nn.compile` returns."""

import textwrap
from collections import defaultdict
from collections.abc import Hashable
from functools import lru_cache
from typing import Any, NamedTuple, Self

from nn.arguments import real
from nn.arrays import ARRAY_TYPES, Array, Device, Tree, describe, device_of
from nn.compiler.lowering import PASSES, Lowered, Wire
from nn.compiler.nodes import KNOWN
from nn.compiler.program import Clock
from nn.compiler.stage import Fused, Opaque, Request, Storage, Values, paired
from nn.compiler.target import Target
from nn.component import EMPTY
from nn.containers.container import Composite
from nn.layers.shape import Identity
from nn.layers.trees import leaves as items_of
from nn.layers.trees import map_leaves, sum_gradients, without_gained_axis, zero_gradient
from nn.module import Module, Number
from nn.protection import protect_all, protect_repeats
from nn.watch import Use, note, watch
from pycudnn import config
from pycudnn.runtime.queue import thread

#: How many arrangements of a net, and how many plans of each, are kept. The least recently made go first.
_MOST_NETS, _MOST_STAGES = 4, 16
_PLAIN = frozenset({bool, int, float, str, type(None)})
_RESULTS = frozenset(
    {
        "output",
        "gradInput",
        "_buffers",
        "_flat",
        "_spare",
        "_protected",
        "_trail",
        "_plans",
        "_clock",
        "forwardnodes",
        "_branching",
    }
)


class _Net:
    """The lowered net, for one state of its modules, and the stages that have been planned for it."""

    def __init__(self, net: Module, input: Tree, modules: list[Module]) -> None:
        self.lowered = Lowered(net, input)
        self.training = any(leaf.module.train for leaf in self.lowered.leaves)
        self.stages: dict[int, dict[Hashable, Fused | Opaque]] = {}
        #: Keeps alive what the state knows only by its `id`.
        self.held = [modules, *map(_settings, modules)]


class _Plans:
    def __init__(self, parameters: dict[int, Array]) -> None:
        self.parameters = parameters
        self.nets: dict[Hashable, _Net] = {}
        self.storage: dict[Hashable, Storage] = {}
        #: Whether the last forward pass was followed by a backward pass.
        self.differentiated = False

    def storage_for(self, device: Device, name: Hashable) -> Storage:
        return self.storage.get((device, name)) or self.storage.setdefault((device, name), Storage(device))


class _Trail(NamedTuple):
    """What a forward pass leaves for the backward pass."""

    plans: _Plans
    net: _Net
    values: Values
    #: The position of each stage, the stage, and what it has left.
    stages: list[tuple[int, Any, Any]]
    recording: object


class Compiled(Composite):
    """Runs `modules[0]` by a plan. See `nn.compile`."""

    _results = (*Module._results, "_trail", "_plans")
    _plans: _Plans | None = None
    _trail: _Trail | None = None
    _clock: Clock | None = None

    def __init__(self, net: Module, frozen: bool, fuses: bool = True) -> None:
        self.modules = [net]
        self.frozen, self._fuses = frozen, fuses
        self.train, self._place, self._autocast = net.train, net._place, net._autocast

    def _plain(self) -> Module:
        return self.modules[0]

    def insert(self, module: Module, index: int | None = None) -> Self:
        raise self._error("change the net that it was made from instead", TypeError)

    def remove(self, index: int | None = None) -> Self:
        raise self._error("change the net that it was made from instead", TypeError)

    def getParameters(self) -> tuple[Array, Array]:
        return self._plain().getParameters()

    def zeroGradParameters(self) -> None:
        self._plain().zeroGradParameters()

    def _clear(self) -> None:
        super()._clear()
        self._plans = self._trail = None

    def _fields(self) -> dict[str, Any]:
        return {name: value for name, value in super()._fields().items() if name not in _RESULTS}

    # Forward

    def _forward(self, input: Tree) -> Tree:
        self._trail = None
        plans, net = self._net_for(input)
        lowered, stages, position = net.lowered, [], 0
        values: Values = dict(zip(items_of(lowered.input), items_of(input)))
        expects_backward, plans.differentiated = plans.differentiated, False
        self._protect(lowered, values, list(values))
        while position < len(lowered.leaves):
            stage = self._stage(net, position, values, expects_backward)
            stages.append((position, stage, self._execute(plans, stage, position, values)))
            self._protect(lowered, values, stage.outputs)
            position += len(stage.leaves)
        fused = (leaf.module for _, stage, _ in stages if isinstance(stage, Fused) for leaf in stage.leaves)
        for module in (*fused, *lowered.containers):
            if module.output is not EMPTY:
                module._clear()
        self._trail = _Trail(plans, net, values, stages, thread.recording)
        return map_leaves(values.__getitem__, lowered.output)

    def _net_for(self, input: Tree) -> tuple[_Plans, _Net]:
        """A frozen net is taken at its word that only its own type, device and mode may change."""
        modules = self.modules if self.frozen else self._watch()
        plans = self._current_plans(modules)
        note(self._plain(), Use.READ)
        key = (repr(map_leaves(lambda _: 0, input)), *map(_state, modules))
        if key not in plans.nets:
            if any(module.train for module in self._plain().listModules() if self.frozen):
                raise self._error("a frozen net is for inference; call evaluate() on it")
            _remember(plans.nets, key, _Net(self._plain(), input, modules), _MOST_NETS)
        return plans, plans.nets[key]

    def _current_plans(self, modules: list[Module]) -> _Plans:
        """Plans name the parameters' arrays, so they go when one of those is replaced."""
        parameters = {id(slot.value): slot.value for module in modules for slot in module._slots.values()}
        if self._plans is None or parameters.keys() != self._plans.parameters.keys():
            self._plans = _Plans(parameters)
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

    def _stage(self, net: _Net, position: int, values: Values, differentiable: bool) -> Fused | Opaque:
        live = [values[wire] for wire in net.lowered.live[position]]
        inference = not (differentiable or net.training)
        key = (inference, config.deterministic, *map(_signature, live))
        stages = net.stages.setdefault(position, {})
        if key not in stages:
            leaves = net.lowered.leaves
            first = next((values[wire] for wire in items_of(leaves[position].input)), None)
            target = self._target(device_of(first), inference)
            fused = Fused(net.lowered, position, values, target, self.frozen) if self._fuses else None
            _remember(stages, key, fused if fused and fused.leaves else Opaque(leaves[position]), _MOST_STAGES)
        return stages[key]

    def _target(self, device: Device, inference: bool) -> Target:
        return Target.of(device, inference)

    def _execute(self, plans: _Plans, stage: Fused | Opaque, name: Hashable, values: Values) -> Any:
        if isinstance(stage, Opaque):
            return stage.forward(values, self._clock)
        own, shared = (plans.storage_for(stage.target.device, key) for key in (name, None))
        return stage.forward(values, own, shared, self._clock)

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
        lowered, data = trail.net.lowered, data and self.gradInput is not None
        values = trail.values | dict(zip(items_of(lowered.input), items_of(input)))
        wanted = frozenset(w for w in lowered.readers if (data and w.origins) or (scale is not None and w.trained))
        request, refused = Request(wanted, scale, self._clock), set[Wire]()
        terms: dict[Wire, list[Tree]] = defaultdict(list)
        for wire, gradient in self._checked_by(lambda: list(paired(lowered.output, gradOutput))):
            terms[wire] += [] if gradient is None else [gradient]
        for place in reversed(range(len(trail.stages))):
            stage, left = self._differentiable(trail, place, values)
            gradients = {wire: _total(trail, wire, values[wire], terms[wire]) for wire in stage.outputs if terms[wire]}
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
        results = {w: _total(trail, w, values[w], terms[w]) for w in items_of(lowered.input) if w not in refused}
        return self._keep(map_leaves(results.get, lowered.input) if results else None)

    def _trail_for(self, input: Tree) -> _Trail:
        note(self, Use.RAN)
        if self.frozen:
            raise self._error("a frozen net has no backward pass; compile it without frozen=True")
        if (trail := self._trail) is None:
            raise self._error("the backward pass needs a forward pass first")
        before = [trail.values[wire] for wire in items_of(trail.net.lowered.input)]
        if [*map(_signature, items_of(input))] != [*map(_signature, before)]:
            expected = ", ".join(f"{describe(item)} in {getattr(item, 'dtype', None)}" for item in before)
            raise self._error(f"expected the input of the last forward pass, {expected}; got {describe(input)}")
        if self._current_plans(self._watch()) is not trail.plans:
            raise self._error("its parameters have been moved or replaced since the forward pass; run that again")
        if (recording := thread.recording) is not None and recording is not trail.recording:
            recording.conditions.append(lambda: self._trail is not None and _marks(self._trail) == _marks(trail))
        return trail

    def _differentiable(self, trail: _Trail, place: int, values: Values) -> tuple[Any, Any]:
        """A stage that was planned for inference has kept nothing, so it runs again by a plan that does."""
        trail.plans.differentiated = True
        position, stage, left = trail.stages[place]
        if isinstance(stage, Fused) and stage.target.inference:
            stage, again = self._stage(trail.net, position, values, True), dict(values)
            left = self._execute(trail.plans, stage, (position, "again"), again)
            trail.values.update({wire: again[wire] for wire in stage.outputs})
            values.update({wire: again[wire] for wire in stage.outputs})
            trail.stages[place] = position, stage, left
        return stage, left

    def _label(self) -> str:
        return f"nn.compile({self._plain()._name()})"

    def __repr__(self) -> str:
        if self._trail is None:
            lines = ["(it is planned at the first forward pass, for the input's shape)", repr(self._plain())]
        else:
            lines = []
            for _, stage, _ in self._trail.stages:
                lines += [line + " [as it is]" * isinstance(stage, Opaque) for line in stage.lines()]
        return "\n".join([f"{self._label()} {{", *(textwrap.indent(line, "  ") for line in lines), "}"])


def _state(module: Any) -> Hashable:
    """Whatever a plan might depend on."""
    fields = (value if type(value) in _PLAIN else id(value) for value in _settings(module))
    return id(module), type(module), module.train, module.gradInput is None, *fields, *map(id, module.modules)


def _settings(module: Any) -> list[Any]:
    """A module that runs as it is may change its attributes at every call, and no plan depends on them."""
    return [value for name, value in vars(module).items() if name not in _RESULTS] if _may_vanish(type(module)) else []


@lru_cache(maxsize=1024)
def _may_vanish(cls: type) -> bool:
    own = next(base for base in cls.__mro__ if base.__module__.startswith("nn."))
    return (issubclass(cls, (*KNOWN, Composite, Identity)) or hasattr(cls, "_wire")) and all(
        getattr(cls, name) is getattr(own, name) for name in PASSES
    )


def _signature(value: Tree) -> Hashable:
    return (value.shape, value.dtype, device_of(value)) if isinstance(value, ARRAY_TYPES) else None


def _marks(trail: _Trail) -> list[int]:
    """What a CUDA graph of the backward pass has built in."""
    blocks = [id(item) for _, stage, left in trail.stages for item in (stage, left and left[0])]
    return blocks + [
        id(trail.values[wire]._memory) for _, stage, left in trail.stages if left for wire in stage.outputs
    ]


def _remember(memory: dict[Any, Any], key: Hashable, value: Any, most: int) -> None:
    if len(memory) >= most:
        del memory[next(iter(memory))]
    memory[key] = value


def _total(trail: _Trail, wire: Wire, value: Tree, terms: list[Tree]) -> Tree:
    if len(terms) == 1:
        return without_gained_axis(terms[0], value)
    storage: Any = trail.plans.storage_for(device_of(next(iter(items_of(value)), None)), "sums")
    name = str(list(trail.values).index(wire))
    return sum_gradients(storage, name, value, terms) if terms else zero_gradient(storage, name, value)
