"""Our modules within PyTorch models. `import nn` does not import this, and nothing else imports torch."""

from nn.pytorch.wrapper import TorchModule

__all__ = ["TorchModule"]
