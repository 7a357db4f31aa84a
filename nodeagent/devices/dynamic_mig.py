"""Keeps one GPU's MIG instances equal to the placements that its node's pods have."""

import logging
import time
from collections.abc import Sequence
from typing import NamedTuple, Protocol

from msgspec.structs import replace

from gpuslice.gpus.mig import Extent, extent_of, placement_id
from gpuslice.objects.units import MIB
from nodeagent.core.device import Device, Placement
from nodeagent.devices.protocol import DriverError, WantedInstance
from nodeagent.host.mig_records import Created, MigRecord

log = logging.getLogger(__name__)

# A reading that takes much longer counts as hung, so further changes wait for the next one.
_SECONDS_FOR_CHANGES = 10


class Profile(NamedTuple):
    id: int
    name: str
    memory_mib: int
    compute_slices: int
    compute_percent: int
    # In memory slices.
    width: int
    starts: tuple[int, ...]


class GpuInstance(NamedTuple):
    number: int
    profile: int
    start: int
    width: int
    # None if it has no compute instance.
    device: Device | None


class MigDriver(Protocol):
    """One GPU's. Only a failure to create or destroy raises DriverError."""

    def profiles(self) -> Sequence[Profile]: ...

    def instances(self) -> list[GpuInstance]: ...

    def create(self, profile: Profile, start: int) -> None:
        """Makes a GPU instance and a compute instance that fills it. A failure leaves nothing."""

    def destroy(self, instance: GpuInstance) -> None:
        """The driver refuses while a process uses it."""


class DynamicMig:
    def __init__(self, gpu: Device, driver: MigDriver, record: MigRecord) -> None:
        self._gpu, self._driver, self._record = gpu, driver, record
        self._placements = {
            placement_id(gpu.id, profile.name, start, profile.width): (profile, start)
            for profile in sorted(driver.profiles(), key=lambda p: (p.memory_mib, p.compute_slices))
            for start in sorted(profile.starts, reverse=True)
        }
        self._ours: dict[str, GpuInstance] = {}
        self._foreign: list[GpuInstance] = []
        # By the placement's id, why it cannot be destroyed, and why it cannot be created.
        self._lingering: dict[str, str] = {}
        self._failures: dict[str, str] = {}
        # Since the last look, which is slow on a busy GPU.
        self._has_changed = False

    def update(
        self, wanted: Sequence[WantedInstance] | None, *, may_create: bool
    ) -> tuple[Device, ...]:
        """Gives what is offered in the GPU's place. With None for wanted, it changes nothing."""
        self._look()
        own = [each for each in wanted or () if each.placement in self._placements]
        if wanted is not None:
            earlier = self._lingering | self._failures
            self._change(own, may_create=may_create)
            if self._has_changed:
                self._look()
            for name, cause in (self._lingering | self._failures).items() - earlier.items():
                log.warning("MIG instance %s: %s", name, cause)
        # Were the record lost, such an instance would be offered while its pod still used it.
        held = {self._key_of(each.placement) for each in own}
        foreign = (
            each.device
            for each in self._foreign
            if each.device and (each.profile, each.start) not in held
        )
        return *foreign, *(self._device(name, is_open=may_create) for name in self._placements)

    def _key_of(self, name: str) -> tuple[int, int]:
        profile, start = self._placements[name]
        return profile.id, start

    def _extent(self, instance: GpuInstance) -> Extent:
        return Extent.at(self._gpu.id, instance.start, instance.width)

    def _look(self) -> None:
        found = {(each.profile, each.start): each for each in self._driver.instances()}
        self._ours, self._has_changed, kept = {}, False, {}
        for name, created in self._record.instances.items():
            instance = found.get(self._key_of(name)) if name in self._placements else None
            uuid = instance.device.id if instance and instance.device else created.uuid
            if instance and (
                not created.uuid or created == Created(created.pod, instance.number, uuid)
            ):
                self._ours[name] = found.pop(self._key_of(name))
                kept[name] = Created(created.pod, instance.number, uuid)
        self._foreign = list(found.values())
        try:
            self._record.store(kept)
        except OSError as error:
            log.warning("cannot record the MIG instances: %s (setting stateDir)", error)

    def _change(self, wanted: list[WantedInstance], *, may_create: bool) -> None:
        deadline = time.monotonic() + _SECONDS_FOR_CHANGES
        self._lingering, self._failures = {}, {}
        for name, instance in list(self._ours.items()):
            # One that a crash has left without its compute instance is made anew.
            if instance.device and WantedInstance(name, self._pod_of(name)) in wanted:
                continue
            try:
                self._driver.destroy(instance)
            except DriverError as error:
                self._lingering[name] = f"its pod has ended, but it cannot be destroyed: {error}"
            else:
                log.info("destroyed the MIG instance %s", name)
                del self._ours[name]
                self._has_changed = True
                if time.monotonic() > deadline:
                    return
        for name, pod in wanted if may_create else ():
            if self._pod_of(name) == pod or time.monotonic() > deadline:
                continue
            if cause := self._obstacle(name) or self._create(name, pod):
                self._failures[name] = f"it cannot be created: {cause}"

    def _pod_of(self, name: str) -> str:
        return self._record.instances[name].pod if name in self._ours else ""

    def _obstacle(self, name: str) -> str:
        extent = extent_of(name)
        for instance in self._foreign:
            if extent.overlaps(self._extent(instance)):
                return f"GPU instance {instance.number}, which is not gpuslice's, is in its way"
        others = (other for other in self._ours if extent.overlaps(extent_of(other)))
        return next((f"the instance {other} of another pod is in its way" for other in others), "")

    def _create(self, name: str, pod: str) -> str:
        """Gives the cause of a failure."""
        before = self._record.instances
        try:
            # First, so that the instance is still ours after a crash in between.
            self._record.store(before | {name: Created(pod)})
            try:
                self._driver.create(*self._placements[name])
            except DriverError as error:
                # Someone else may have taken that very placement just now.
                self._record.store(before)
                return str(error)
        except OSError as error:
            return f"{error} (setting stateDir)"
        log.info("created the MIG instance %s", name)
        profile, start = self._placements[name]
        # The next look tells its number and its device.
        self._ours[name] = GpuInstance(-1, profile.id, start, profile.width, None)
        self._has_changed = True
        return ""

    def _device(self, name: str, *, is_open: bool) -> Device:
        profile, _ = self._placements[name]
        made = self._ours[name].device if name in self._ours else None
        in_the_way = *map(self._extent, self._foreign), *map(extent_of, self._lingering)
        return replace(
            made or replace(self._gpu, files=(), physical_bytes=profile.memory_mib * MIB),
            id=name,
            parent=self._gpu.id,
            model=f"{self._gpu.model} MIG {profile.name}",
            memory_bytes=profile.memory_mib * MIB,
            isolation="mig",
            compute_percent=profile.compute_percent,
            links=(),
            cgroup_limit="",
            runtime_name=made.id if made else "",
            placement=Placement(
                pod=self._pod_of(name) if made else "",
                is_blocked=not is_open or any(map(extent_of(name).overlaps, in_the_way)),
                failure=self._lingering.get(name) or self._failures.get(name, ""),
            ),
        )
