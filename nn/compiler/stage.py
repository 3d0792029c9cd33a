"""A run of leaves that is executed as one: nodes that the compiler knows, or a single module as it is."""

from collections.abc import Iterator
from contextlib import contextmanager
from itertools import takewhile
from typing import Any, NamedTuple

import numpy as np

from nn.arrays import ARRAY_TYPES, Array, Device, Tree, allocate, describe, device_of, device_text
from nn.compiler.builder import SCALE, BackwardBuilder, Buffer, Builder, Step
from nn.compiler.lowering import Leaf, Lowered, Wire
from nn.compiler.memory import side_by_side
from nn.compiler.nodes import Node, node_for
from nn.compiler.program import Clock, Program
from nn.compiler.rules import rewrite
from nn.compiler.target import Target
from nn.component import Component
from nn.containers.container import _locate, skipped
from nn.layers.trees import leaves as items_of
from nn.layers.trees import map_leaves
from nn.protection import protected
from pycudnn import dtypes

#: What each wire carries, or its gradient.
Values = dict[Wire, Tree]


class Storage(Component):
    """Arrays that outlive a plan, so that another shape or mode takes no more memory."""

    def __init__(self, device: Device) -> None:
        self._place = (device, dtypes.float32)

    def block(self, name: str, size: int) -> Array:
        block = self._buffers.get(name)
        if block is not None and block.size >= size:
            return block
        return self._buffer(name, (size,), np.dtype(np.uint8))


class Request(NamedTuple):
    """What a backward pass is asked for."""

    #: The wires whose gradients are needed.
    wanted: frozenset[Wire]
    #: None leaves the parameters' gradients alone.
    scale: float | None
    clock: Clock | None


class Opaque:
    """A module that runs by its own methods."""

    def __init__(self, leaf: Leaf) -> None:
        self.leaves, self.inputs, self.outputs = [leaf], items_of(leaf.input), [leaf.output]
        self._leaf, self._module = leaf, leaf.module

    @contextmanager
    def _running(self, clock: Clock | None) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            if self._leaf.place:
                _locate(error, self._leaf.place, self._module)
            raise
        if clock is not None:
            clock(self.lines()[0])

    def forward(self, values: Values, clock: Clock | None) -> None:
        input = map_leaves(values.__getitem__, self._leaf.input)
        if not self._leaf.stops:
            with self._running(clock):
                input = self._module.forward(input)
        values[self._leaf.output] = input

    def backward(self, values: Values, gradients: Values, request: Request, left: None) -> list[tuple[Wire, Tree]]:
        """A gradient of None is one that the module refuses to give."""
        module, gradOutput = self._module, gradients.get(self._leaf.output)
        if self._leaf.stops or gradOutput is None:
            return [(self.inputs[0], None)] * self._leaf.stops
        input, unwanted = map_leaves(values.__getitem__, self._leaf.input), request.wanted.isdisjoint(self.inputs)
        with self._running(request.clock):
            kept = module.gradInput
            module.gradInput = None if unwanted else kept
            try:
                passes = (module._gradient, ()) if request.scale is None else (module.backward, (request.scale,))
                gradInput = passes[0](input, gradOutput, *passes[1])
            finally:
                module.gradInput = kept if unwanted else module.gradInput
        return [] if unwanted else list(paired(self._leaf.input, gradInput))

    def lines(self) -> list[str]:
        return [] if self._leaf.stops else [self._leaf.labelled(self._module._label())]


def paired(tree: Tree, gradient: Tree) -> Iterator[tuple[Wire, Tree]]:
    if isinstance(tree, Wire):
        yield tree, None if skipped(gradient) else gradient
        return
    if skipped(gradient):
        gradient = [None] * len(tree)
    if not isinstance(gradient, list | tuple) or len(gradient) != len(tree):
        raise ValueError(f"expected a list of {len(tree)} gradients, got {describe(gradient)}")
    for pair in zip(tree, gradient):
        yield from paired(*pair)


class Fused:
    """Known layers, for one shape and type of each input. It is empty if the leaf at `start` is not known."""

    def __init__(self, net: Lowered, start: int, values: Values, target: Target, frozen: bool) -> None:
        self.target = target
        self._buffers: dict[Wire, Buffer] = {
            wire: Buffer(value.shape, value.dtype)
            for wire in net.live[start]
            if isinstance(value := values[wire], ARRAY_TYPES) and device_of(value) == target.device
        }
        nodes: list[Any] = list(takewhile(bool, (self._node(leaf, net) for leaf in net.leaves[start:])))
        self.leaves = net.leaves[start : start + len(nodes)]
        read = {wire for leaf in self.leaves for wire in items_of(leaf.input)}
        self.inputs = [wire for wire in net.live[start] if wire in read]
        end = start + len(nodes)
        self._producers = {leaf.output: leaf.module for leaf in self.leaves}
        self.outputs = [wire for wire in self._producers if max(net.readers[wire], default=0) >= end]
        if nodes:
            self._leaf_of = {id(leaf.module): leaf for leaf in self.leaves}
            self.nodes = rewrite(nodes, [self._buffers[wire] for wire in self.outputs], target)
            self._plan(net, frozen)

    def _node(self, leaf: Leaf, net: Lowered) -> Node | None:
        if (
            leaf.stops
            or id(leaf.module) in net.watched
            or any(wire not in self._buffers for wire in items_of(leaf.input))
        ):
            return None
        if node := node_for(leaf.module, map_leaves(self._buffers.get, leaf.input), self.target.device):
            self._buffers[leaf.output] = node.output
        return node

    def _label(self, node: Node) -> str:
        return self._leaf_of[id(node.modules[0])].labelled(str(node))

    def lines(self) -> list[str]:
        return [*map(self._label, self.nodes)]

    def _plan(self, net: Lowered, frozen: bool) -> None:
        b = Builder(self.target, [self._buffers[wire] for wire in self.inputs])
        for node in self.nodes:
            b.label = self._label(node)
            node.forward(b)
        read: set[Buffer] = set()
        if not self.target.inference:
            fullest = self._backward_steps(
                self.inputs, {wire: self._buffers[wire].like() for wire in self.outputs}, True
            )
            read = {buffer for step in fullest[0] for buffer in step.buffers()}
        #: The arrays that come with a call: inputs, then outputs. A user's layer may overwrite what it is given.
        self._late = {wire: self._buffers[wire] for wire in self.inputs}
        for wire in self.outputs:
            readers = (net.leaves[position].module for position in net.readers[wire] if position < len(net.leaves))
            buffer = self._buffers[wire]
            buffer.internal |= buffer in read and any(not type(m).__module__.startswith("nn.") for m in readers)
            self._late[wire] = b.exported(buffer, buffer.dtype)
        self._protected = [wire for wire in self.outputs if self._late[wire] in read]
        preparations = b.preparations()
        constants = [buffer for step in preparations for buffer in step.buffers()] if frozen else []
        kept = [buffer for step in b.steps for buffer in step.buffers() if buffer in read and buffer not in b.given]
        self._lasting = side_by_side(dict.fromkeys(constants + kept))
        self._forward = Program(self.target, preparations * (not frozen) + b.steps, b.given, self._lasting)
        self._backwards: dict[Any, tuple[Program, dict[Wire, Buffer], dict[Wire, Buffer]]] = {}
        self._transient_size = self._forward.transient.size
        self._constants = None
        if frozen:
            self._constants = block = allocate((self._lasting.size,), np.dtype(np.uint8), self.target.device)
            Program(self.target, preparations, (), self._lasting).run(block, block, {})
        elif not self.target.inference:  # or else the first backward pass would outgrow the block
            late = {*self._late.values(), *fullest[1].values(), *fullest[2].values()}
            needed = Program(self.target, fullest[0], late, self._lasting).transient.size
            self._transient_size = max(self._transient_size, needed)

    def _backward_steps(
        self, wanted: list[Wire], gradients: dict[Wire, Buffer], parameters: bool
    ) -> tuple[list[Step], dict[Wire, Buffer], dict[Wire, Buffer]]:
        """The steps, and the buffers that stand for the outputs' gradients and the inputs'."""
        needed = {self._buffers[wire] for wire in wanted}
        for node in self.nodes:
            if not needed.isdisjoint(node.inputs) or (parameters and any(m._own_pairs() for m in node.modules)):
                needed.add(node.output)
        b = BackwardBuilder(self.target, list(gradients.values()), needed, parameters)
        for wire, gradient in gradients.items():
            b.give(self._buffers[wire], gradient)
        for node in reversed(self.nodes):
            if b.has_gradient(node.output):
                b.label = self._label(node)
                node.backward(b)
        values = {wire: self._buffers[wire] for wire in wanted if b.has_gradient(self._buffers[wire])}
        results = {wire: b.exported(b.gradient(value), value.dtype) for wire, value in values.items()}
        accumulated = [id(pair[1]) for leaf in self.leaves for pair in leaf.module._own_pairs()]
        if len(set(accumulated)) < len(accumulated):  # two streams might add to a shared gradient at once
            b.steps = [step._replace(job=0) for step in b.steps]
        return b.preparations() + b.steps, gradients, results

    def forward(
        self, values: Values, own: Storage, shared: Storage, clock: Clock | None
    ) -> tuple[Array, Storage, Storage]:
        """Returns what the backward pass needs."""
        inputs = [values[wire] for wire in self.inputs]
        for number, wire in enumerate(self.outputs):
            values[wire] = own._buffer(f"output {number}", self._late[wire].shape, self._late[wire].dtype, *inputs)
        for wire in self._protected:
            protected.add(values[wire])
        lasting = own.block("kept", self._lasting.size) if self._constants is None else self._constants
        late = {buffer: values[wire] for wire, buffer in self._late.items()}
        self._forward.run(lasting, shared.block("transient", self._transient_size), late, clock)
        return lasting, own, shared

    def backward(self, values: Values, gradients: Values, request: Request, left: Any) -> list[tuple[Wire, Tree]]:
        given = {wire: self._checked(wire, gradients[wire]) for wire in self.outputs if gradients.get(wire) is not None}
        wanted, (lasting, own, shared) = [wire for wire in self.inputs if wire in request.wanted], left
        key = (*wanted, request.scale is None, *((wire, gradient.dtype) for wire, gradient in given.items()))
        if key not in self._backwards:
            buffers = {wire: Buffer(gradient.shape, gradient.dtype) for wire, gradient in given.items()}
            steps, buffers, results = self._backward_steps(wanted, buffers, request.scale is not None)
            outside = {*self._late.values(), *buffers.values(), *results.values()}
            self._backwards[key] = Program(self.target, steps, outside, self._lasting), buffers, results
        program, buffers, results = self._backwards[key]
        late: dict[Any, Any] = {buffer: values[wire] for wire, buffer in self._late.items()}
        late |= {buffers[wire]: gradient for wire, gradient in given.items()}
        arrays = list(late.values())
        for number, buffer in enumerate(results.values()):
            late[buffer] = own._buffer(f"gradInput {number}", buffer.shape, buffer.dtype, *arrays)
        late[SCALE] = request.scale or 0.0
        program.run(lasting, shared.block("transient", program.transient.size), late, request.clock)
        return [(wire, late[buffer]) for wire, buffer in results.items()]

    def _checked(self, wire: Wire, gradient: Tree) -> Array:
        output, module = self._late[wire], self._producers[wire]
        if not isinstance(gradient, ARRAY_TYPES) or gradient.shape != output.shape:
            raise module._error(
                f"expected a gradOutput of shape {output.shape}, like the output; got {describe(gradient)}"
            )
        if (device_of(gradient), gradient.dtype) != (self.target.device, output.dtype):
            module._accept(gradient, "gradOutput")
            if device_of(gradient) != self.target.device:
                raise module._error(f"expected the gradOutput on {device_text(self.target.device)}", TypeError)
        return gradient
