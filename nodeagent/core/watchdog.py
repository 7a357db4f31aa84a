"""Decides who has passed a limit, and who must leave a GPU."""

from collections.abc import Iterator
from typing import NamedTuple

from gpuslice.objects.pod import Metadata
from gpuslice.objects.units import MIB
from nodeagent.core.offer import amount
from nodeagent.core.settings import NodeSettings
from nodeagent.core.usage import Usage, Use

# A GPU is short once this part of it is free, if pods have yet to take more of their shares.
_HEADROOM = 0.05

OVER_LIMIT = "over_limit"
# The metric has this word for it.
BURSTING = "borrowing"
SPARE = "spare"


class Excess(NamedTuple):
    """A pod that holds more than it allocated."""

    pod: Metadata
    bytes: int
    # Its container that is furthest over.
    use: Use


class Verdict(NamedTuple):
    newly_over: list[Use]
    victim: Excess | None = None
    cause: str = ""


def tolerance_on(usage: Usage, settings: NodeSettings) -> int:
    return amount(settings.tolerance, usage.gpu.memory_mib, 0) * MIB


def _by_pod(usage: Usage) -> Iterator[list[Use]]:
    pods: dict[str, list[Use]] = {}
    for use in usage.uses:
        pods.setdefault(use.share.pod.uid, []).append(use)
    return iter(pods.values())


def _above_share(uses: list[Use]) -> int:
    return sum(use.memory or 0 for use in uses) - uses[0].share.pod_memory


def excesses(usage: Usage, tolerance: int) -> list[Excess]:
    """Returns the largest first. The tolerance is for what the limiter cannot see coming."""
    found = []
    for uses in _by_pod(usage):
        worst = max(uses, key=lambda use: (use.memory or 0) - use.share.memory)
        may_burst = worst.share.limit > worst.share.memory
        excess = _above_share(uses)
        if excess > (0 if may_burst else tolerance) and usage.is_enforced(worst.share):
            found.append(Excess(worst.share.pod, excess, worst))
    return sorted(found, key=lambda each: (-each.bytes, each.pod.uid))


def is_short(usage: Usage) -> bool:
    staying = (uses for uses in _by_pod(usage) if not uses[0].share.pod.deletion_timestamp)
    unclaimed = sum(max(0, -_above_share(uses)) for uses in staying)
    headroom = min(unclaimed, _HEADROOM * usage.gpu.memory_mib * MIB)
    return usage.free is not None and usage.free < headroom


class Watchdog:
    """One GPU's. The grace period runs on an unbroken row of fresh readings."""

    def __init__(self, settings: NodeSettings, stale_seconds: float) -> None:
        self._settings = settings
        self._stale_seconds = stale_seconds
        self._read_at = 0.0
        self._over_since: dict[tuple[str, str, str], float] = {}
        self._short_since: float | None = None
        self._evicted: set[str] = set()
        self._spared_until: dict[str, float] = {}

    def is_fresh(self, usage: Usage, now: float) -> bool:
        return usage.at > self._read_at and now - usage.at <= self._stale_seconds

    def judge(self, usage: Usage, now: float, *, is_starved: bool = False) -> Verdict:
        """`is_starved` tells that the driver has refused a container some of its own share."""
        at, grace = usage.at, self._settings.grace_seconds
        if not self.is_fresh(usage, now):
            return Verdict([])
        if at - self._read_at > self._stale_seconds:
            self._over_since, self._short_since = {}, None
        self._read_at = at
        tolerance = tolerance_on(usage, self._settings)
        newly_over = self._note_who_is_over(usage, tolerance)

        present = {use.share.pod.uid for use in usage.uses}
        self._evicted &= present
        self._spared_until = {uid: end for uid, end in self._spared_until.items() if end > now}
        over = excesses(usage, tolerance)
        staying = [each for each in over if not self._is_leaving(each.pod)]
        # What a leaving pod gives back may be enough, and spare pods go before any that bursts.
        can_wait = len(staying) < len(over) or any(use.share.is_spare for use in usage.uses)
        if can_wait or not (is_starved or is_short(usage)):
            self._short_since = None
        elif self._short_since is None:
            self._short_since = at

        candidates = [each for each in staying if each.pod.uid not in self._spared_until]
        overdue = {key[0] for key, since in self._over_since.items() if at - since >= grace}
        for excess in candidates:
            if excess.pod.uid in overdue:
                return Verdict(newly_over, excess, OVER_LIMIT)
        if candidates and self._short_since is not None and at - self._short_since >= grace:
            return Verdict(newly_over, candidates[0], BURSTING)
        return Verdict(newly_over)

    def note_eviction(self, pod_uid: str, now: float) -> None:
        """Readings from before it no longer count."""
        self._evicted.add(pod_uid)
        self._read_at = now

    def spare(self, pod_uid: str, now: float) -> None:
        """Spares it for a while, so that the next in line gets its turn."""
        self._spared_until[pod_uid] = now + self._settings.grace_seconds + self._stale_seconds

    def _is_leaving(self, pod: Metadata) -> bool:
        return bool(pod.deletion_timestamp) or pod.uid in self._evicted

    def _note_who_is_over(self, usage: Usage, tolerance: int) -> list[Use]:
        before = self._over_since
        over = [
            use
            for use in usage.uses
            if (use.memory or 0) > use.share.limit + tolerance and usage.is_enforced(use.share)
        ]
        self._over_since = {use.share.key: before.get(use.share.key, usage.at) for use in over}
        return [use for use in over if use.share.key not in before]
