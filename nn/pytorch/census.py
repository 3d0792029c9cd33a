"""What a module holds, under names in PyTorch's manner, such as "2.0.weight"."""

from typing import Any

from nn.arrays import ARRAY_TYPES, Array
from nn.compiler.compiled import Compiled
from nn.component import Component
from nn.module import Module


class Census:
    """What is shared has the name of its first place. A compiled net has the names of the plain one."""

    def __init__(self, module: Module) -> None:
        parameters, gradients = module.parameters() or ([], [])
        self.components: list[Component] = []
        self.parameters: dict[str, Array] = {}
        #: Running statistics, and the other stored arrays that are not trained.
        self.buffers: dict[str, Array] = {}
        self._trained, self._seen = set(map(id, parameters)), set(map(id, gradients))
        self._visit(module, "")
        if len(self.parameters) < len(self._trained):
            raise module._error("TorchModule needs parameters() to return attributes, not views or copies of them")

    def _visit(self, value: Any, path: str) -> None:
        if not isinstance(value, _HOLDERS) or id(value) in self._seen:
            return
        self._seen.add(id(value))
        if isinstance(value, Component):
            self._enter(value, path)
        elif id(value) in self._trained:
            self.parameters[path[:-1]] = value
        elif not isinstance(value, ARRAY_TYPES):
            for key, item in value.items() if isinstance(value, dict) else enumerate(value):
                self._visit(item, f"{path}{key}.")

    def _enter(self, component: Component, path: str) -> None:
        self.components.append(component)
        for name, slot in component._slots.items():
            if id(slot.value) not in self._seen:
                self._seen.add(id(slot.value))
                (self.parameters if id(slot.value) in self._trained else self.buffers)[path + name] = slot.value
        for position, child in enumerate(getattr(component, "modules", ())):
            self._visit(child, path if isinstance(component, Compiled) else f"{path}{position}.")
        for name, value in component._fields().items():
            if isinstance(value, _HOLDERS):
                self._visit(value, f"{path}{name}.")


_HOLDERS = (Component, list, tuple, dict, *ARRAY_TYPES)
