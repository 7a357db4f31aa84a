"""The idle timeout that a pod or a namespace states."""

from typing import NamedTuple

from gpuslice.objects import names
from gpuslice.objects.durations import parse_duration
from gpuslice.objects.pod import Metadata
from gpuslice.requests.statements import unclear


class Stated(NamedTuple):
    seconds: int | None = None
    # Why a value is ignored.
    fault: str = ""


def stated_timeout(about: Metadata) -> Stated:
    """The shorter, if there is both an annotation and a label."""
    found, fault = [], ""
    for marks in (about.labels, about.annotations):
        if (text := marks.get(names.IDLE_TIMEOUT, "")).strip():
            try:
                found.append(parse_duration(text))
            except ValueError:
                why = "not a time with a unit"
                fault = str(unclear(names.IDLE_TIMEOUT, text, why, names.IDLE_TIMEOUT))
    return Stated(min(found, default=None), fault)
