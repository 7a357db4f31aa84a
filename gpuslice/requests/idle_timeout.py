"""The idle timeout that a pod or a namespace states, and what is to follow it."""

import re
from collections.abc import Iterable
from typing import NamedTuple

from gpuslice.objects import names
from gpuslice.objects.durations import parse_duration
from gpuslice.objects.pod import Metadata
from gpuslice.requests.statements import unclear

IDLE_KEYS = frozenset((names.IDLE_TIMEOUT, names.IDLE_ACTION))
# A pod could otherwise outlast its eviction by years.
LONGEST_GRACE_SECONDS = 600
_EVICT, _WHEN_NEEDED = "evict", "whenneeded"


class Stated(NamedTuple):
    seconds: int | None = None
    # Why a value is ignored.
    fault: str = ""


def stated_timeout(about: Metadata) -> Stated:
    """Takes the shorter, if there is both an annotation and a label."""
    found, fault = [], ""
    for marks in (about.labels, about.annotations):
        if _action_in(marks) not in ("", _EVICT, _WHEN_NEEDED):
            key = names.IDLE_ACTION
            fault = str(unclear(key, marks[key], "unknown action", key))
        if (text := marks.get(names.IDLE_TIMEOUT, "")).strip():
            try:
                found.append(parse_duration(text))
            except ValueError:
                why = "not a time with a unit"
                fault = str(unclear(names.IDLE_TIMEOUT, text, why, names.IDLE_TIMEOUT))
    return Stated(min(found, default=None), fault)


def waits_until_needed(abouts: Iterable[Metadata]) -> bool:
    """Takes a pod and its namespace. An action that is unclear counts as the milder one."""
    stated = {_action_in(marks) for about in abouts for marks in (about.labels, about.annotations)}
    return any(stated) and _EVICT not in stated


def _action_in(marks: dict[str, str]) -> str:
    return re.sub(r"[\s_-]", "", marks.get(names.IDLE_ACTION, "")).lower()
