"""What the agent, which sees the whole GPU, tells a container's limiter."""

from nodeagent.core.settings import NodeSettings
from nodeagent.core.usage import Usage, Use
from nodeagent.core.watchdog import excesses, tolerance_on
from nodeagent.limiter.formats import Account

# Twice the time that a pod is given to end, by default.
_LEAVING_SECONDS = 60


class UntrackedMemory:
    """Measured less counted. Memory that was freed since the reading must not pass for that."""

    def __init__(self) -> None:
        self._bytes = 0
        self._refunds: int | None = None
        self._quiet_since = 0.0

    def update(self, measured: int, measured_at: float, account: Account, now: float) -> int:
        if account.refunds != self._refunds:
            self._refunds, self._quiet_since = account.refunds, now
        gap = max(0, measured - account.bytes)
        self._bytes = gap if self._quiet_since <= measured_at else min(gap, self._bytes)
        return self._bytes


def withheld(usage: Usage, use: Use) -> int:
    """On unified memory no driver stops a burst at the GPU's size: it takes the host's RAM."""
    if not usage.gpu.unified or usage.free is None or use.memory is None:
        return 0
    return max(0, use.share.limit - max(use.share.memory, use.memory + usage.free))


def eviction_wait(usage: Usage, settings: NodeSettings, stale_seconds: float) -> float:
    """Returns how long an allocation within a share should wait for room."""
    if settings.watchdog != "evict":
        return 0
    if excesses(usage, tolerance_on(usage, settings)):
        return stale_seconds + settings.grace_seconds + _LEAVING_SECONDS
    # One may have burst since the last reading.
    return stale_seconds * any(use.share.limit > use.share.memory for use in usage.uses)
