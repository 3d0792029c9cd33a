"""ConcatTable."""

from nn.arrays import ARRAY_TYPES, Tree, describe
from nn.component import EMPTY
from nn.containers.container import Composite, Pass, forward
from nn.layers.inplace import protected
from nn.layers.table import add_into
from nn.moving import contents


class ConcatTable(Composite):
    """Gives the same input to each module, and returns the list of their outputs."""

    def _forward(self, input: Tree) -> Tree:
        for array in contents(input):
            if isinstance(array, ARRAY_TYPES):
                protected.add(array)
        return [self._run(position, forward, input) for position in range(len(self.modules))]

    def _backward(self, input: Tree, gradOutput: Tree, run: Pass) -> Tree:
        gradients = self._branches(input, gradOutput, run)
        if self.gradInput is None or any(gradient is None or gradient is EMPTY for gradient in gradients):
            return None  # a sum that lacks a branch would be wrong
        return self._sum("gradInput", input, gradients)

    def _accumulate(self, input: Tree, gradOutput: Tree, run: Pass) -> None:
        self._branches(input, gradOutput, run)

    def _branches(self, input: Tree, gradOutput: Tree, run: Pass) -> list[Tree]:
        if not isinstance(gradOutput, list | tuple) or len(gradOutput) != self.size():
            raise self._error(f"expected a list of {self.size()} gradOutputs, got {describe(gradOutput)}")
        wanted = [(position, gradient) for position, gradient in enumerate(gradOutput) if gradient is not None]
        return [self._run_first(position, run, input, gradient) for position, gradient in wanted]

    def _sum(self, name: str, input: Tree, gradients: list[Tree]) -> Tree:
        gradients = [gradient for gradient in gradients if gradient is not None]
        if not gradients:
            return None
        if isinstance(input, list | tuple):
            parts = zip(input, *gradients, strict=True)
            return [self._sum(f"{name}.{place}", item, list(own)) for place, (item, *own) in enumerate(parts)]
        self._accept_device(input, "input")
        terms = [gradient[0] if gradient.ndim > input.ndim else gradient for gradient in gradients]
        for term in terms:
            if term.shape != input.shape:
                raise self._error(f"expected each branch's gradInput to have shape {input.shape}, got {term.shape}")
        return add_into(self._buffer(name, input.shape, input.dtype, *terms), terms)

    def _diagram(self) -> list[str]:
        return [f"[input -> {{{', '.join(f'({position})' for position in range(self.size()))}}} -> output]"]
