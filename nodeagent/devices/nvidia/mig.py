"""The MIG instances of NVIDIA GPUs: reading them, and NVML's calls for dynamic MIG."""

import ctypes
import re
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import msgspec
import pynvml

from nodeagent.core.device import Device, Gauges
from nodeagent.core.mig import is_dynamic
from nodeagent.core.settings import NodeSettings
from nodeagent.devices.dynamic_mig import DynamicMig, GpuInstance, Profile
from nodeagent.devices.nvidia.calls import optional
from nodeagent.devices.nvidia.gauges import processes_on
from nodeagent.devices.nvidia.health import problem_of
from nodeagent.devices.protocol import DriverError, WantedInstance
from nodeagent.host.mig_records import MigRecord
from nodeagent.host.sysfs import text_in

# The plain profiles. The others have media engines or graphics, which a pod cannot ask for.
_MIG_PROFILES = (
    pynvml.NVML_GPU_INSTANCE_PROFILE_1_SLICE,
    pynvml.NVML_GPU_INSTANCE_PROFILE_1_SLICE_REV2,
    pynvml.NVML_GPU_INSTANCE_PROFILE_2_SLICE,
    pynvml.NVML_GPU_INSTANCE_PROFILE_3_SLICE,
    pynvml.NVML_GPU_INSTANCE_PROFILE_4_SLICE,
    pynvml.NVML_GPU_INSTANCE_PROFILE_7_SLICE,
)
_MOST_INSTANCES = 64

# The handles of MIG devices, each with the id of its GPU instance.
_Listing = list[tuple[int, Any]]


class MigSetup(NamedTuple):
    settings: NodeSettings
    records: Path
    wanted: Callable[[], Sequence[WantedInstance] | None]


class MigGpus:
    def __init__(self, proc: Path, setup: MigSetup) -> None:
        self._proc, self._setup = proc, setup
        self._records: dict[str, MigRecord] = {}
        self._dynamic: dict[str, DynamicMig] = {}
        self._capabilities = proc / "driver/nvidia-caps/mig-minors"

    def forget_handle(self, gpu: Device) -> None:
        self._dynamic.pop(gpu.id, None)

    def read(self, handle: Any, gpu: Device) -> Device:
        instances = self._placements(handle, gpu) or tuple(
            device for _, device in self._instances(handle, gpu, _mig_devices(handle))
        )
        problem = problem_of(handle) or ("" if instances else "MIG is on, and has no instance")
        return msgspec.structs.replace(gpu, memory_bytes=0, instances=instances, problem=problem)

    def _placements(self, handle: Any, gpu: Device) -> tuple[Device, ...]:
        """Includes a GPU that is no longer listed, until the last of our instances has gone."""
        mig = self._setup
        if gpu.id not in self._records:
            self._records[gpu.id] = MigRecord(mig.records / f"{gpu.id}.json", self._proc)
        record, is_listed = self._records[gpu.id], is_dynamic(gpu, mig.settings)
        if not is_listed and not record.instances:
            return ()
        if gpu.id not in self._dynamic:
            driver = _MigDriver(handle, lambda listed: dict(self._instances(handle, gpu, listed)))
            self._dynamic[gpu.id] = DynamicMig(gpu, driver, record)
        return self._dynamic[gpu.id].update(mig.wanted(), may_create=is_listed)

    def _instances(
        self, handle: Any, device: Device, listed: _Listing
    ) -> Iterator[tuple[int, Device]]:
        """Describes those MIG devices, each with its GPU instance's id."""
        minors = dict(re.findall(r"(\S+)/access ([0-9]+)", text_in(self._capabilities)))
        celsius = optional(pynvml.nvmlDeviceGetTemperature, handle, pynvml.NVML_TEMPERATURE_GPU)
        gpu = f"gpu{pynvml.nvmlDeviceGetMinorNumber(handle)}"
        slots, seen = pynvml.nvmlDeviceGetMaxMigDeviceCount(handle), set()
        for number, instance in listed:
            # The compute instances of one GPU instance share its memory, so only one is offered.
            if (outer := f"{gpu}/gi{number}") in seen:
                continue
            seen.add(outer)
            inner = f"{outer}/ci{pynvml.nvmlDeviceGetComputeInstanceId(instance)}"
            keys = (
                f"/dev/nvidia-caps/nvidia-cap{minors.get(each, '?')}" for each in (outer, inner)
            )
            memory = pynvml.nvmlDeviceGetMemoryInfo(instance, pynvml.nvmlMemory_v2)
            slices = pynvml.nvmlDeviceGetAttributes(instance).computeInstanceSliceCount
            described = msgspec.structs.replace(
                device,
                id=pynvml.nvmlDeviceGetUUID(instance),
                parent=device.id,
                model=pynvml.nvmlDeviceGetName(instance),
                memory_bytes=memory.total - memory.reserved,
                physical_bytes=memory.total,
                isolation="mig",
                compute_percent=100 * slices // slots,
                links=(),
                files=(*device.files, *keys),
                cgroup_limit="",
                gauges=Gauges(
                    memory.used,
                    celsius=celsius,
                    at=time.monotonic(),
                    processes=processes_on(instance),
                ),
            )
            yield number, described


class _MigDriver:
    def __init__(self, handle: Any, devices: Callable[[_Listing], dict[int, Device]]) -> None:
        self._handle, self._devices = handle, devices
        # From the last listing, the ids of each compute instance and of its GPU instance.
        self._compute: list[tuple[int, int]] = []
        # The calls that take a profile want the id in its info, and not its constant.
        self._infos = {
            constant: info
            for constant in range(pynvml.NVML_GPU_INSTANCE_PROFILE_COUNT)
            if (info := optional(pynvml.nvmlDeviceGetGpuInstanceProfileInfo, handle, constant))
        }

    def profiles(self) -> list[Profile]:
        slots, found = pynvml.nvmlDeviceGetMaxMigDeviceCount(self._handle), []
        for info in filter(None, map(self._infos.get, _MIG_PROFILES)):
            call = pynvml.nvmlDeviceGetGpuInstancePossiblePlacements
            if places := self._listed(call, info.id, pynvml.c_nvmlGpuInstancePlacement_t):
                name, slices = info.name.removeprefix("MIG "), info.sliceCount
                sizes = info.memorySizeMB, slices, 100 * slices // slots, places[0].size
                found.append(Profile(info.id, name, *sizes, tuple(each.start for each in places)))
        return found

    def instances(self) -> list[GpuInstance]:
        listed = _mig_devices(self._handle)
        self._compute = [(pynvml.nvmlDeviceGetComputeInstanceId(d), number) for number, d in listed]
        devices, found = self._devices(listed), []
        for profile in self._infos.values():
            call = pynvml.nvmlDeviceGetGpuInstances
            for instance in self._listed(call, profile.id, pynvml.c_nvmlGpuInstance_t):
                info = pynvml.nvmlGpuInstanceGetInfo(instance)
                place = info.placement.start, info.placement.size
                found.append(GpuInstance(info.id, info.profileId, *place, devices.get(info.id)))
        return found

    def create(self, profile: Profile, start: int) -> None:
        place = pynvml.c_nvmlGpuInstancePlacement_t(start, profile.width)
        whole = getattr(pynvml, f"NVML_COMPUTE_INSTANCE_PROFILE_{profile.compute_slices}_SLICE")
        try:
            instance = pynvml.nvmlDeviceCreateGpuInstanceWithPlacement(
                self._handle, profile.id, ctypes.byref(place)
            )
        except pynvml.NVMLError as error:
            raise DriverError(str(error)) from None
        try:
            info = pynvml.nvmlGpuInstanceGetComputeInstanceProfileInfo(
                instance, whole, pynvml.NVML_COMPUTE_INSTANCE_ENGINE_PROFILE_SHARED
            )
            pynvml.nvmlGpuInstanceCreateComputeInstance(instance, info.id)
        except pynvml.NVMLError as error:
            pynvml.nvmlGpuInstanceDestroy(instance)
            raise DriverError(str(error)) from None

    def destroy(self, instance: GpuInstance) -> None:
        try:
            outer = pynvml.nvmlDeviceGetGpuInstanceById(self._handle, instance.number)
            for inner, number in self._compute:
                if number == instance.number:
                    pynvml.nvmlComputeInstanceDestroy(
                        pynvml.nvmlGpuInstanceGetComputeInstanceById(outer, inner)
                    )
            pynvml.nvmlGpuInstanceDestroy(outer)
        except pynvml.NVMLError as error:
            is_in_use = error.value == pynvml.NVML_ERROR_IN_USE
            raise DriverError("a process still uses it" if is_in_use else str(error)) from None

    def _listed(self, call: Callable[..., Any], profile: int, kind: Any) -> list[Any]:
        found, count = (kind * _MOST_INSTANCES)(), ctypes.c_uint(_MOST_INSTANCES)
        call(self._handle, profile, found, ctypes.byref(count))
        return list(found[: count.value])


def _mig_devices(handle: Any) -> _Listing:
    """Lists them afresh, since a new layout voids handles. On a busy GPU it can take seconds."""
    slots = range(pynvml.nvmlDeviceGetMaxMigDeviceCount(handle))
    devices = (optional(pynvml.nvmlDeviceGetMigDeviceHandleByIndex, handle, n) for n in slots)
    return [(pynvml.nvmlDeviceGetGpuInstanceId(device), device) for device in devices if device]
