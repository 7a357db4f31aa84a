"""What every source of GPUs provides. Any call may block for ever, or crash the process."""

from typing import Protocol

import msgspec

from nodeagent.core.device import Device
from nodeagent.core.settings import NodeSettings


class DriverError(Exception):
    pass


class Backend(Protocol):
    def survey(self) -> dict[str, str]:
        """A key for each card, with the fault that it has announced since the last call, if any."""

    def read(self, key: str) -> Device: ...


class Order(msgspec.Struct, frozen=True):
    """What a child process is to read, and how."""

    backend: str
    settings: NodeSettings
    host_root: str
    every_seconds: float
    # Cards that crashed an earlier child.
    skipped: tuple[str, ...] = ()
