"""Torch7's format. Bytes become Lua's values, and those become Python's; writing goes the other way."""

from collections.abc import Callable
from typing import Any, BinaryIO

from nn.serialization.t7.exporter import Exporter
from nn.serialization.t7.importer import Importer
from nn.serialization.t7.reader import parse
from nn.serialization.t7.writing import write


def writer(value: Any) -> Callable[[BinaryIO], None]:
    """What cannot be saved is refused now, before any file is made."""
    root, views = Exporter().export(value)
    return lambda file: write(file, root, views)


def read(file: BinaryIO, ascii: bool) -> tuple[Any, list[Any], list[str]]:
    """The value, the objects of classes within it, and what the user should know of them."""
    importer = Importer()
    return importer.convert(parse(file, ascii)), importer.instances, list(importer.cautions)
