"""How times and comparisons change a ranking. Nothing here touches a device."""

from collections.abc import Callable, Sequence
from dataclasses import replace

from pycudnn.tuning.engines import SUGGESTIONS
from pycudnn.tuning.entry import Candidate, Entry

#: The engine that closes cuDNN's fallback list. It runs almost anything, with no workspace, and slowly.
_PLAIN_ENGINE = 0


def entrants(entry: Entry, limit: float) -> list[Candidate]:
    """The candidates to time under this workspace limit: none if the ranking has all their times already."""
    field = list(entry.candidates)
    if len(field) > 1 and field[-1].engine == _PLAIN_ENGINE and field[-1].time_us is None:
        field.pop()
    field = [item for item in field[: max(0, SUGGESTIONS - len(entry.rejected))] if item.workspace <= limit]
    return field if any(item.time_us is None for item in field) else []


def ranked(entry: Entry, raced: Sequence[Candidate], times: Sequence[float | None]) -> Entry:
    """The entry with these times, fastest first. None stands for a candidate that failed to run."""
    results = {item: replace(item, time_us=time) for item, time in zip(raced, times) if time is not None}
    kept = [results.get(item, item) for item in entry.candidates if item in results or item not in raced]
    kept.sort(key=lambda item: (item.time_us is None, item.time_us))
    failed = [item for item in raced if item not in results]
    return replace(entry, candidates=tuple(kept), source="timed", rejected=(*entry.rejected, *failed))


def judged(entry: Entry, candidate: Candidate, limit: float, agrees: Callable[[Candidate], bool | None]) -> Entry:
    """The entry with this candidate checked, or else rejected. It is unchanged if there is no sound witness.

    `agrees` gives True if a witness's numbers match the candidate's, False if they show it to be wrong, and None
    if the witness cannot run or is wrong itself. Other knobs do not make an engine independent.
    """
    witnesses: dict[int, Candidate] = {}
    for other in sorted(entry.candidates, key=lambda item: item.workspace > limit):
        if other.engine != candidate.engine:
            witnesses.setdefault(other.engine, other)
    verdict = next((verdict for verdict in map(agrees, witnesses.values()) if verdict is not None), None)
    if verdict is None:
        return entry
    if verdict:
        checked = replace(candidate, checked=True)
        return replace(entry, candidates=tuple(checked if c == candidate else c for c in entry.candidates))
    others = tuple(other for other in entry.candidates if other != candidate)
    return replace(entry, candidates=others, rejected=(*entry.rejected, candidate))
