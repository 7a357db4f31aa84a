"""Gathers what is known of the GPUs into what the node offers."""

import asyncio
import logging
import time
from collections.abc import Callable, Mapping
from functools import partial

import msgspec

from gpuslice.gpus.inventory import Finding, Inventory
from gpuslice.objects.units import MIB
from gpuslice.runtime.program import forever, running
from nodeagent.core.device import Device, PollResult
from nodeagent.core.device_health import DeviceHealth, Incident
from nodeagent.core.edits import Access
from nodeagent.core.mig import mig_findings
from nodeagent.core.offer import find_conflict, is_hidden, offer
from nodeagent.core.plausibility import OnDropped, checked_poll
from nodeagent.core.settings import NodeSettings
from nodeagent.devices.protocol import Cap, ReaderConfig, WantedInstances
from nodeagent.devices.reader import Reader
from nodeagent.host.drivers import SIMULATED, MissingDrivers, drivers_on
from nodeagent.host.files import Host, read_state, write_atomically
from nodeagent.host.sysfs import ram_bytes
from nodeagent.loops.access import Accesses
from nodeagent.loops.node_checks import NodeChecks

log = logging.getLogger(__name__)

# With CDI off a container would start, and find no GPU.
_CLOSING = ("cdi-off", "rival-plugin")


class Discovery:
    def __init__(
        self,
        host: Host,
        settings: NodeSettings,
        round_seconds: float,
        runtime_name: Callable[[], str],
        on_dropped: OnDropped,
    ) -> None:
        self._on_dropped = on_dropped
        self._settings = settings
        self._round_seconds = round_seconds
        self._drivers = drivers_on(host, settings)
        self._incident_file = host.path(settings.state_dir, "incidents.json")
        stored = read_state(self._incident_file, dict[str, Incident], "past faults are forgotten")
        self._health = DeviceHealth(settings.fault_seconds, stored or {})
        self._ram_mib = ram_bytes(host.path(settings.proc_dir)) // MIB
        self._around = NodeChecks(host, settings, runtime_name)
        self._missing = MissingDrivers(host, settings)
        self.accesses = Accesses(host, settings, self._update)
        self.devices: dict[str, Device] = {}
        self.inventory = Inventory(gpus=())
        # Set once everything has been looked at, so that a restart publishes nothing half-known.
        self.settled = asyncio.Event()
        self.on_update: list[Callable[[], None]] = []
        self._readers = [
            Reader(
                ReaderConfig(source, settings, str(host.root), round_seconds),
                driver.why_absent,
                partial(self._take, source),
            )
            for source, driver in self._drivers.items()
        ]

    def set_caps(self, caps: list[Cap]) -> None:
        for reader in self._readers:
            reader.set_caps(caps)

    def set_instances(self, wanted: WantedInstances) -> None:
        for reader in self._readers:
            reader.set_instances(wanted)

    def usable(self) -> dict[str, Access]:
        found = {name: self.accesses.of(device) for name, device in self.devices.items()}
        return {name: each for name, each in found.items() if isinstance(each, Access)}

    def release_driver(self, causes: Mapping[str, str]) -> None:
        """Lets go of these vendors' drivers, and takes the others again."""
        for source, reader in zip(self._drivers, self._readers, strict=True):
            simulated = next(iter(causes.values()), "")
            reader.pause(simulated if source == SIMULATED else causes.get(source, ""))

    @property
    def has_released_driver(self) -> bool:
        return all(reader.is_resting for reader in self._readers) and not self.accesses.is_busy

    async def run(self) -> None:
        jobs = (
            self.accesses.run(self._round_seconds),
            self._around.run(self._round_seconds * 2, self._update),
        )
        async with running(*jobs, *(reader.run() for reader in self._readers)):
            await forever()

    def _take(self, source: str, seen: PollResult) -> None:
        # With no GPU at all, the cause may have changed though its words have not.
        is_old = not seen.gpus and seen.problem == self._health.problems.get(source)
        if is_old and self.devices and not self.has_released_driver:
            return
        seen = checked_poll(seen, self._ram_mib * MIB, self._on_dropped)
        self._health.update(source, seen, time.time())
        if seen.incidents:
            try:
                write_atomically(self._incident_file, msgspec.json.encode(self._health.incidents))
            except OSError as error:
                log.warning("a restart will forget this fault: %s (setting stateDir)", error)
        self._update()

    def _update(self) -> None:
        everything = self._health.devices(time.time())
        shown = [device for device in everything if not is_hidden(device, self._settings)]
        readable = [device for device in shown if self._health.can_read(device)]
        existing = [device for device in readable if device.exists]
        self.accesses.want(existing)
        if not self.settled.is_set() and not self._has_looked_at(existing):
            return
        self.devices = {device.id: self._with_access(device) for device in shown}
        gpus = offer([self.devices.get(d.id, d) for d in everything], self._settings, self._ram_mib)
        if readable:
            findings = self._around.runtime_findings.copy()
            if conflict := find_conflict(self._around.advertised or (), everything, self.devices):
                findings.append(Finding("rival-plugin", conflict))
            findings += _compute_mode_findings(readable, self._settings)
            findings += mig_findings(readable, self._settings)
            problem = "; ".join(each.text for each in findings if each.check in _CLOSING)
        else:
            problem = self._why_no_gpus(hidden=len(everything) - len(shown))
            is_meant = any(reader.is_resting for reader in self._readers)
            findings = [] if is_meant else list(self._missing.findings(self._health.problems))
        self.inventory = Inventory(gpus=gpus, problem=problem, findings=tuple(findings))
        self.settled.set()
        for listener in self.on_update:
            listener()

    def _has_looked_at(self, readable: list[Device]) -> bool:
        return (
            len(self._health.problems) == len(self._drivers)
            and not self._health.awaiting
            and self._around.advertised is not None
            and all(self.accesses.of(device) is not None for device in readable)
        )

    def _with_access(self, device: Device) -> Device:
        access = self.accesses.of(device)
        if not access and not device.placement:
            access = "its CDI spec is being prepared"
        if isinstance(access, str) and not device.problem:
            return msgspec.structs.replace(device, problem=access)
        return device

    def _why_no_gpus(self, hidden: int) -> str:
        causes = [
            f"{driver.label}: {self._health.problems[source] or 'no usable GPU'}"
            for source, driver in self._drivers.items()
        ]
        return "waiting for a GPU. " + "; ".join(causes + ([f"{hidden} hidden"] if hidden else []))


def _compute_mode_findings(devices: list[Device], settings: NodeSettings) -> list[Finding]:
    exclusive = ", ".join(each.id for each in devices if each.is_exclusive)
    if not exclusive or settings.containers_per_card == 1:
        return []
    text = f"the compute mode EXCLUSIVE_PROCESS allows only one container on GPU {exclusive}"
    return [Finding("compute-mode", text)]
