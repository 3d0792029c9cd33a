"""The compiler's view of a layer, or of several that have been fused."""

from dataclasses import dataclass, replace
from typing import Any, Self

from nn.compiler.builder import BackwardBuilder, Buffer, Builder


@dataclass(eq=False)
class Node:
    """It writes its passes down through a builder. `forward` comes first, and may keep buffers for `backward`."""

    #: The layers that it stands for, in order.
    modules: list[Any]
    inputs: list[Buffer]
    output: Buffer

    def forward(self, b: Builder) -> None:
        raise NotImplementedError

    def backward(self, b: BackwardBuilder) -> None:
        """Take the output's gradient from the builder, and give it terms of the inputs'."""
        raise NotImplementedError

    def absorbing(self, following: "Node", **changes: Any) -> Self:
        """One node for this and the one that reads its output, whose other inputs come after this one's."""
        inputs = self.inputs + [value for value in following.inputs if value is not self.output]
        return replace(
            self, modules=self.modules + following.modules, inputs=inputs, output=following.output, **changes
        )

    @property
    def residual(self) -> Buffer | None:
        """For a layer of one input, what an absorbed sum adds to its result."""
        return self.inputs[1] if len(self.inputs) > 1 else None

    def remarks(self) -> list[str]:
        return []

    def __str__(self) -> str:
        remarks = self.remarks()
        return " + ".join(map(repr, self.modules)) + f" [{', '.join(remarks)}]" * bool(remarks)
