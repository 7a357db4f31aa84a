"""What an agent has last measured. None is unknown."""

import msgspec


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
    is_borrowing: bool = msgspec.field(name="borrowing")
    is_throttled: bool = msgspec.field(name="throttled")
    is_spare: bool = msgspec.field(name="spare", default=False)
    # Of the whole pod: how long it has used no compute, and the timeout that applies, if one does.
    idle_seconds: int | None = None
    idle_timeout_seconds: int | None = None

    @property
    def is_over_limit(self) -> bool:
        return (self.used_mib or 0) > self.limit_mib


class GpuReading(msgspec.Struct, frozen=True, rename="camel"):
    used_mib: int | None = msgspec.field(name="usedMiB")
    containers: list[ContainerReading]


# By GPU id, and those by node.
NodeReading = dict[str, GpuReading]
Readings = dict[str, NodeReading]
