"""Entries as JSON. Nothing that is read is taken on trust: whatever is wrong with it raises ValueError."""

import json
import reprlib
from collections.abc import Sequence
from typing import Any, get_args

from pycudnn import dtypes
from pycudnn.cudnn.convolution import EPILOGUE, Operation, Problem
from pycudnn.tuning.entry import Candidate, Entry, Source

FORMAT = 1

_SHAPES = ("input", "filter", "output")
_WINDOW = ("stride", "padding", "dilation")
DTYPES = sorted(map(str, dtypes.FLOATS))


def encode(entry: Entry, local: bool = False) -> dict[str, Any]:
    """Which candidates were checked is `local` knowledge: whoever imports an entry checks again."""

    def candidate(item: Candidate) -> dict[str, Any]:
        names = ("engine", "knobs", "notes", "workspace", "time_us", *["checked"] * local)
        return {name: getattr(item, name) for name in names}

    names = (
        "operation",
        "dtype",
        *_SHAPES,
        *_WINDOW,
        "strides",
        "alignment",
        *["epilogue"] * bool(entry.problem.epilogue),
    )
    return {
        "format": FORMAT,
        **{name: getattr(entry, name) for name in ("id", "device", "cudnn", "cuda", "deterministic", "allow_tf32")},
        "problem": {name: getattr(entry.problem, name) for name in names},
        **{name: getattr(entry, name) for name in ("source", "hits", "tflops")},
        **candidate(entry.best),
        "runners_up": [*map(candidate, entry.runners_up)],
        "rejected": [*map(candidate, entry.rejected)],
    }


def dumps(entries: Sequence[Entry]) -> str:
    """A list with one entry on each line."""
    return "[" + ",\n ".join(json.dumps(encode(entry)) for entry in entries) + "]"


def parse(text: bytes) -> Any:
    try:
        return json.loads(text)
    except (ValueError, RecursionError) as error:
        raise ValueError(f"it is not JSON ({error})") from None


def decode(item: Any, local: bool = False) -> Entry:
    fields = _Fields(item)
    fields.one_of("format", [FORMAT])
    problem = _problem(_Fields(fields["problem"]))

    def candidates(items: list[Any]) -> tuple[Candidate, ...]:
        return tuple(_candidate(_Fields(item), problem.operation, local) for item in items)

    return Entry(
        _text("device", fields["device"]),
        _text("cudnn", fields["cudnn"]),
        _whole("cuda", fields["cuda"]),
        problem,
        fields.one_of("deterministic", [False, True]),
        fields.one_of("allow_tf32", [False, True]),
        candidates([item, *_list("runners_up", fields["runners_up"])]),
        fields.one_of("source", get_args(Source)),
        candidates(_list("rejected", fields["rejected"])),
        _whole("hits", fields["hits"], bits=62),
    )


class _Fields:
    def __init__(self, item: Any) -> None:
        _expect(isinstance(item, dict), "an entry and its parts", "objects", item)
        self._item = item

    def __getitem__(self, name: str) -> Any:
        if name not in self._item:
            raise ValueError(f"the field {name!r} is missing")
        return self._item[name]

    def get(self, name: str, default: Any) -> Any:
        return self._item.get(name, default)

    def one_of(self, name: str, options: Sequence[Any]) -> Any:
        value = self[name]
        _expect(type(value) is type(options[0]) and value in options, name, " or ".join(map(repr, options)), value)
        return value


def _problem(fields: _Fields) -> Problem:
    rank = len(_list("stride", fields["stride"], 1, 3))

    def sizes(name: str, count: int) -> tuple[int, ...]:
        return tuple(_whole(name, size, int(name != "padding")) for size in _list(name, fields[name], count, count))

    operation, epilogue = fields.one_of("operation", get_args(Operation)), _list("epilogue", fields.get("epilogue", []))
    possible = [step for step in EPILOGUE if step in epilogue and operation == "forward"]
    _expect(epilogue == possible, "epilogue", f"some of {list(EPILOGUE)}, after a forward pass", epilogue)
    problem = Problem(
        operation,
        fields.one_of("dtype", DTYPES),
        **{name: sizes(name, rank + 2) for name in _SHAPES},
        **{name: sizes(name, rank) for name in _WINDOW},
        epilogue=tuple(epilogue),
    )
    channels, filter = problem.input[1], problem.filter
    fits = channels % filter[1] == 0 and filter[0] % problem.groups == 0 and filter[0] == problem.output[1]
    _expect(fits, "filter", f"a shape that fits {channels} channels and {problem.output[1]} planes", list(filter))
    fields.one_of("strides", [[list(steps) for steps in problem.strides]])
    fields.one_of("alignment", [problem.alignment])
    return problem


def _candidate(fields: _Fields, operation: Operation, local: bool) -> Candidate:
    time = fields["time_us"]
    _expect(time is None or (type(time) in (int, float) and 1e-3 <= time < 1e12), "time_us", "a time or null", time)
    knobs = [_list("a knob", pair, 2, 2) for pair in _list("knobs", fields["knobs"])]
    return Candidate(
        operation,
        _whole("engine", fields["engine"]),
        tuple((_whole("a knob", knob), _whole("a knob's value", value, -(2**62), 62)) for knob, value in knobs),
        tuple(_text("a note", note) for note in _list("notes", fields["notes"])),
        _whole("workspace", fields["workspace"], bits=48),
        time,
        local and fields.one_of("checked", [False, True]),
    )


def _whole(name: str, value: Any, least: int = 0, bits: int = 31) -> int:
    _expect(type(value) is int and least <= value < 2**bits, name, f"a whole number from {least} to 2^{bits}", value)
    return value


def _text(name: str, value: Any) -> str:
    _expect(type(value) is str and len(value) <= 300 and value.isprintable(), name, "short, printable text", value)
    return value


def _list(name: str, value: Any, least: int = 0, most: int = 128) -> list[Any]:
    _expect(type(value) is list and least <= len(value) <= most, name, f"a list of {least} to {most} items", value)
    return value


def _expect(holds: bool, name: str, wanted: str, value: Any) -> None:
    if not holds:
        raise ValueError(f"expected {name} to be {wanted}, got {reprlib.repr(value)}")
