"""cudnn.torch's flags, as attributes of the package."""

from types import ModuleType

from pycudnn import config


def _flag(name: str) -> property:
    return property(lambda _: getattr(config, name), lambda _, value: setattr(config, name, value))


class WithFlags(ModuleType):
    """`cudnn.benchmark = True` is `pycudnn.config.benchmark = True`. A plain module would ignore it."""

    benchmark = _flag("benchmark")
    fastest = _flag("fastest")
    verbose = _flag("verbose")
