"""What an agent has last measured. None is unknown."""

import math

import msgspec

from gpuslice.objects.durations import written_duration

# A shorter pause between two batches is nothing to act on.
_NOTABLY_IDLE_SECONDS = 300
_LITTLE_OF_A_SHARE = 0.2
_IDLE_FATES = {
    "evict": "will be evicted",
    "evict-with-gang": "will be evicted if its whole gang is idle",
    "gang": "kept by its gang",
    "budget": "kept by a disruption budget",
    "when-needed": "kept by idle-action when-needed",
    "refused": "kept, as its eviction fails",
}


class ContainerReading(msgspec.Struct, frozen=True, kw_only=True, rename="camel"):
    namespace: str
    pod: str
    container: str
    claim: str = ""
    share_mib: int = msgspec.field(name="shareMiB")
    limit_mib: int = msgspec.field(name="limitMiB")
    used_mib: int | None = msgspec.field(name="usedMiB")
    cores: int
    used_cores: int | None
    is_bursting: bool = msgspec.field(name="borrowing")
    is_throttled: bool = msgspec.field(name="throttled")
    is_spare: bool = msgspec.field(name="spare", default=False)
    # Of the whole pod: how long it has used no compute, and the timeout that applies, if one does.
    idle_seconds: int | None = None
    idle_timeout_seconds: int | None = None
    # What follows that timeout, or what keeps the pod. A newer agent may know more of these.
    idle_fate: str = ""

    @property
    def holder(self) -> tuple[str, str, bool]:
        """Returns the namespace and name of what has the share, and whether that is a claim."""
        return self.namespace, self.claim or self.pod, bool(self.claim)

    @property
    def is_over_limit(self) -> bool:
        return (self.used_mib or 0) > self.limit_mib

    @property
    def uses_little(self) -> bool:
        return self.used_mib is not None and self.used_mib < _LITTLE_OF_A_SHARE * self.share_mib

    @property
    def is_idle(self) -> bool:
        least = min(_NOTABLY_IDLE_SECONDS, (self.idle_timeout_seconds or math.inf) / 2)
        return (self.idle_seconds or 0) >= least

    def idleness_in_words(self) -> str:
        """Says how long the pod has been idle, and whether it will go."""
        text = f"idle for {written_duration(self.idle_seconds or 0)}"
        if not self.idle_timeout_seconds:
            return f"{text}, with no timeout"
        text += f" of {written_duration(self.idle_timeout_seconds)}"
        return f"{text}: {_IDLE_FATES[self.idle_fate]}" if self.idle_fate in _IDLE_FATES else text


class GpuReading(msgspec.Struct, frozen=True, rename="camel"):
    used_mib: int | None = msgspec.field(name="usedMiB")
    containers: list[ContainerReading]


# By GPU id, and those by node.
NodeReading = dict[str, GpuReading]
Readings = dict[str, NodeReading]
