"""Noting which modules and criteria a step uses, so that `nn.capture` can tell when it must capture anew."""

import threading
from enum import IntEnum
from typing import Any


class Use(IntEnum):
    #: A parameter was read.
    READ = 0
    #: A pass ran, which may rely on what an earlier forward pass left.
    RAN = 1
    #: The forward pass ran.
    FORWARD = 2


class _Watch(threading.local):
    #: The fullest use of each object, while this thread rehearses or captures a step.
    uses: dict[Any, Use] | None = None


watch = _Watch()


def note(user: Any, use: Use) -> None:
    if (uses := watch.uses) is not None:
        uses[user] = max(use, uses.get(user, use))
