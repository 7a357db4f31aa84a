"""How long a pod has used no GPU compute, and when that calls for a warning or an eviction."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from gpuslice.objects.pod import Pod
from nodeagent.core.usage import Usage

LONGEST_NOTICE_SECONDS = 900
# A large image takes long to pull, but a pod that never starts must not keep its share for ever.
STARTUP_SECONDS = 1800


class Activity(NamedTuple):
    """A pod's latest reading, over all of its GPUs."""

    pod: Pod
    # None is unknown.
    is_busy: bool | None
    # When the oldest part of it was taken.
    at: float
    has_started: bool = True


def activity_of(
    pod: Pod, gpus: Collection[str], usages: Mapping[str, Usage], *, has_started: bool
) -> Activity:
    found = [usages[gpu].busy.get(pod.metadata.uid) if gpu in usages else None for gpu in gpus]
    if any(found):
        return Activity(pod, True, 0, has_started)
    if not found or None in found:
        return Activity(pod, None, 0, has_started)
    return Activity(pod, False, min(usages[gpu].at for gpu in gpus), has_started)


def notice_seconds(timeout: int) -> float:
    return min(timeout / 2, LONGEST_NOTICE_SECONDS)


@dataclass
class IdleClock:
    """It runs only between two readings that both show no use, and that are close together."""

    seconds: float = 0
    # By how much the busiest member of the pod's gang was last found to be behind.
    _lag: float = 0
    _startup: float = 0
    _is_busy: bool = False
    _read_at: float | None = None
    # By timeout, the count at which its warning runs out. Each timeout has its own, so that
    # editing the pod's cannot put off the namespace's.
    _deadlines: dict[int, float] = field(default_factory=dict)

    @property
    def counted(self) -> float:
        return self.seconds - self._lag

    @property
    def is_known(self) -> bool:
        return self._is_busy or self._read_at is not None

    def is_idle_at(self, now: float, stale_seconds: float) -> bool:
        return self._read_at is not None and now - self._read_at <= stale_seconds

    def advance(self, activity: Activity, stale_seconds: float) -> None:
        before, self._is_busy = self._read_at, bool(activity.is_busy)
        self._read_at = activity.at if activity.is_busy is False else None
        if activity.is_busy:
            self.seconds = self._lag = 0
            self._deadlines.clear()
        elif before is not None and self._read_at is not None:
            passed = self._read_at - before
            if not 0 <= passed <= stale_seconds:
                return
            if activity.has_started or self._startup >= STARTUP_SECONDS:
                self.seconds += passed
            else:
                self._startup += passed

    def follow_gang(self, seconds: float) -> None:
        """`seconds` is the least idle time among the other members."""
        self._lag = max(self._lag, self.seconds - seconds)
        self._deadlines = {t: at for t, at in self._deadlines.items() if self._is_near(t)}

    def keep_to(self, timeouts: Collection[int]) -> None:
        """A timeout that is removed and comes back needs a new warning."""
        self._deadlines = {t: at for t, at in self._deadlines.items() if t in timeouts}

    def unwarned(self, timeouts: Collection[int]) -> list[int]:
        return [each for each in timeouts if each not in self._deadlines and self._is_near(each)]

    def seconds_left(self, warned: Collection[int]) -> float:
        """If it is warned of these timeouts now."""
        return min(
            [*map(notice_seconds, warned), *(at - self.counted for at in self._deadlines.values())]
        )

    def note_warning(self, timeouts: Collection[int]) -> None:
        for each in self.unwarned(timeouts):
            self._deadlines[each] = self.counted + notice_seconds(each)

    def expired(self, timeouts: Collection[int]) -> int | None:
        """Returns the shortest of those that have run out, after a warning."""
        passed = (t for t, at in self._deadlines.items() if t in timeouts and self.counted >= at)
        return min(passed, default=None)

    def _is_near(self, timeout: int) -> bool:
        return self.counted >= timeout - notice_seconds(timeout)
