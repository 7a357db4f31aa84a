"""What every source of GPUs provides. Any call may block for ever, or crash the process."""

from collections.abc import Collection
from pathlib import Path
from typing import NamedTuple, Protocol

import msgspec

from nodeagent.core.device import Device
from nodeagent.core.settings import NodeSettings


class DriverError(Exception):
    pass


class Backend(Protocol):
    # The GPUs that can take many seconds to read although nothing is wrong.
    @property
    def slow_keys(self) -> Collection[str]: ...

    def list_devices(self) -> dict[str, str]:
        """A key for each GPU, with the fault that it has announced since the last call, if any."""

    def read(self, key: str) -> Device: ...

    def limit(self, key: str, cgroup: Path, size: int) -> None:
        """Only for a GPU that has a cgroup_limit."""


class Cap(msgspec.Struct, frozen=True):
    """A container's limit on one GPU."""

    gpu: str
    pod_uid: str
    container_id: str
    bytes: int


class WantedInstance(NamedTuple):
    placement: str
    pod_uid: str


class WantedInstances(msgspec.Struct, frozen=True):
    """The MIG placements of all the node's pods. Where two overlap, the first has its way."""

    instances: tuple[WantedInstance, ...]


class ReaderConfig(msgspec.Struct, frozen=True):
    """What a child process is to read, and how."""

    backend: str
    settings: NodeSettings
    host_root: str
    every_seconds: float
    # GPUs that crashed an earlier child.
    skipped: tuple[str, ...] = ()
    # None while the pods are not known.
    wanted: WantedInstances | None = None
