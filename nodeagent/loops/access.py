"""Keeps, for each GPU, what a container needs in order to use it."""

import asyncio
from collections.abc import Callable, Sequence
from typing import NoReturn

from gpuslice.runtime.errors import Failure
from gpuslice.runtime.program import wait_at_most
from nodeagent.core.device import Device
from nodeagent.core.edits import Access
from nodeagent.core.settings import NodeSettings
from nodeagent.host.drivers import SIMULATED, drivers_on
from nodeagent.host.files import Host

# In rounds of readings. A package upgrade replaces the libraries under a driver that still runs.
_RECHECK_ROUNDS = 15

_Version = tuple[str, str, tuple[str, ...]]


def _version(device: Device) -> _Version:
    return device.id, device.driver_version, device.files


class Accesses:
    def __init__(self, host: Host, settings: NodeSettings, changed: Callable[[], None]) -> None:
        self._drivers = drivers_on(host, settings)
        self._changed = changed
        self._wanted: dict[_Version, Device] = {}
        self._found: dict[_Version, Access | str] = {}
        self._work = asyncio.Event()
        # nvidia-ctk, while it runs, has the driver open.
        self.is_busy = False

    def want(self, devices: Sequence[Device]) -> None:
        self._wanted = {_version(device): device for device in devices}
        if self._wanted.keys() != self._found.keys():
            self._work.set()

    def of(self, device: Device) -> Access | str | None:
        """A text is why it cannot be had; None is not known yet."""
        return self._found.get(_version(device))

    async def run(self, round_seconds: float) -> NoReturn:
        while True:
            await wait_at_most(_RECHECK_ROUNDS * round_seconds, self._work)
            self._work.clear()
            self.is_busy = bool(self._wanted)
            found = await asyncio.to_thread(self._find_all, self._wanted)
            self.is_busy = False
            if found != self._found or not self._wanted:
                self._found = found
                self._changed()

    def _find_all(self, wanted: dict[_Version, Device]) -> dict[_Version, Access | str]:
        for driver in self._drivers.values():
            driver.forget_files()
        return {version: self._find(device) for version, device in wanted.items()}

    def _find(self, device: Device) -> Access | str:
        driver = self._drivers.get(SIMULATED) or self._drivers[device.vendor]
        known = self.of(device)
        try:
            return driver.access(device, known if isinstance(known, Access) else None)
        except Failure as cause:
            return str(cause)
