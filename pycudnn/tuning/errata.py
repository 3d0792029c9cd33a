"""Engines that are known to be wrong. Stored rankings and pins are held against this list too, at each use."""

from typing import NamedTuple

from pycudnn.cudnn.convolution import Operation
from pycudnn.tuning.entry import Key


class Erratum(NamedTuple):
    operation: Operation
    engine: int
    trouble: str
    #: The versions of cuDNN: from `since` up to, and not including, `until`.
    since: tuple[int, ...] = (9,)
    until: tuple[int, ...] = (10,)
    #: The number of spatial axes, and the card's architecture, where only one is affected.
    axes: int | None = None
    architecture: int | None = None


#: These are the engines that PyTorch blocks.
ERRATA = (
    Erratum("forward", 23, "gives wrong results", (9, 8), (9, 15), axes=3),
    Erratum("backward_data", 23, "gives wrong results", axes=3),
    Erratum("forward", 5, "does not repeat to the bit", (9, 23, 1), (9, 24), architecture=86),
    Erratum("forward", 58, "makes an illegal access", (9, 23), architecture=120),
    Erratum("backward_data", 63, "makes an illegal access", (9, 23), architecture=120),
    Erratum("backward_filter", 63, "makes an illegal access", (9, 23), architecture=120),
)


def known_trouble(key: Key, engine: int) -> str | None:
    for erratum in ERRATA:
        if (
            (erratum.operation, erratum.engine) == (key.problem.operation, engine)
            and erratum.since <= tuple(map(int, key.cudnn.split("."))) < erratum.until
            and erratum.axes in (None, len(key.problem.stride))
            and (erratum.architecture is None or f"sm_{erratum.architecture}," in key.device)
        ):
            return erratum.trouble
    return None
