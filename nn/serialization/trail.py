"""Where a value lies within what is being saved."""

from typing import Any

from nn.serialization.errors import shown

#: None at the root, or the trail of the holder and the key, position or field within it.
Trail = tuple[Any, Any] | None


def dotted(trail: Trail) -> str:
    """As in "net.modules.0.weight". Only the last steps of a long one are given."""
    steps: list[str] = []
    while trail is not None and len(steps) < 24:
        trail, step = trail
        steps.append(shown(step, 40) if isinstance(step, str | int | float) else "_")
    return ".".join(reversed(steps))


def refusal(what: str, trail: Trail, advice: str) -> TypeError:
    return TypeError(f"cannot save {what}{f' (at {dotted(trail)})' * (trail is not None)}: {advice}")
