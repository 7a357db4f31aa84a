"""NVIDIA GPUs, through NVML."""

import ctypes
import os
import re
import time
from collections.abc import Callable, Collection, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import msgspec
import pynvml

from gpuslice.model.inventory import MAX_GPUS
from nodeagent.core.device import Device, Gauges, Process
from nodeagent.core.mig import is_dynamic
from nodeagent.core.plausibility import is_size
from nodeagent.core.settings import NodeSettings
from nodeagent.devices.dynamic_mig import DynamicMig, GpuInstance, Profile
from nodeagent.devices.protocol import DriverError, WantedInstance
from nodeagent.host.cgroups import Cgroups
from nodeagent.host.mig_records import MigRecord
from nodeagent.host.sysfs import number_in, pci_folder, pcie_root_of, text_in

# By the immediate action in NVIDIA's Xid catalogue. A tenant can raise many of these at will.
_RESTART_THE_PROGRAM = {
    *(8, 11, 13, 25, 31, 32, 39, 40, 41, 60, 68, 69, 70, 71, 72, 75, 76, 77, 80),
    *(82, 83, 84, 85, 86, 88, 89, 94, *range(96, 106), *range(126, 136), 139),
}
_IGNORE = {
    14,
    37,
    38,
    43,
    44,
    63,
    66,
    67,
    92,
    93,
    106,
    107,
    108,
    121,
    137,
    141,
    152,
    153,
    157,
    160,
    161,
}
# 45 and 154 only follow another event. NVIDIA's device plugin takes 109 for a program's fault.
_HARMLESS_XIDS = _RESTART_THE_PROGRAM | _IGNORE | {45, 109, 154}
_XIDS = {
    48: "double-bit ECC error",
    64: "memory could not be remapped",
    74: "NVLink error",
    79: "fallen off the bus",
    95: "uncontained ECC error",
    119: "firmware timeout",
    120: "firmware error",
    140: "unrecoverable ECC error",
}
_GENERATIONS = (
    "kepler",
    "maxwell",
    "pascal",
    "volta",
    "turing",
    "ampere",
    "ada",
    "hopper",
    "blackwell",
)
_ARCHITECTURES = dict(enumerate(_GENERATIONS, start=pynvml.NVML_DEVICE_ARCH_KEPLER))
_EXCLUSIVE_MODES = (
    pynvml.NVML_COMPUTEMODE_EXCLUSIVE_PROCESS,
    pynvml.NVML_COMPUTEMODE_EXCLUSIVE_THREAD,
)
_PROHIBITED = "its compute mode is PROHIBITED; run nvidia-smi --compute-mode=DEFAULT"
_RECOVERY_ACTION = 230
_REBOOTS = (2, 7)
_NO_ANSWER = (
    pynvml.NVML_ERROR_NOT_SUPPORTED,
    pynvml.NVML_ERROR_FUNCTION_NOT_FOUND,
    pynvml.NVML_ERROR_INVALID_ARGUMENT,
    pynvml.NVML_ERROR_NO_PERMISSION,
    pynvml.NVML_ERROR_NOT_FOUND,
)
_EVENTS_PER_POLL = 1000
_LOAD_SECONDS = 2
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


class MigSetup(NamedTuple):
    settings: NodeSettings
    records: Path
    wanted: Callable[[], Sequence[WantedInstance] | None]


class NvidiaBackend:
    def __init__(
        self,
        library: Path,
        sys: Path,
        ram_bytes: int,
        ignored: Collection[int],
        proc: Path = Path("/proc"),
        mig: MigSetup | None = None,
    ) -> None:
        self._proc = proc
        self._mig = mig
        self._records: dict[str, MigRecord] = {}
        self._dynamic: dict[str, DynamicMig] = {}
        self._capabilities = proc / "driver/nvidia-caps/mig-minors"
        self._library = library
        self._sys = sys
        self._ram_bytes = ram_bytes
        self._harmless = _HARMLESS_XIDS.union(ignored)
        self._events: Any = None
        self._version = ""
        self._known: dict[str, tuple[Any, Device]] = {}
        self._discrete: set[str] = set()
        self._read_at: dict[str, float] = {}

    def list_devices(self) -> dict[str, str]:
        try:
            if not self._version:
                # pynvml asks for the bare name, which then matches the copy that is loaded.
                ctypes.CDLL(str(self._library))
                pynvml.nvmlInit()
                self._events = _optional(pynvml.nvmlEventSetCreate)
                self._version = pynvml.nvmlSystemGetDriverVersion()
            count = pynvml.nvmlDeviceGetCount()
        except (OSError, pynvml.NVMLError) as error:
            raise DriverError(str(error)) from None
        if count > MAX_GPUS:
            raise DriverError("the driver reports an impossible number of GPUs")
        return dict.fromkeys(map(str, range(count)), "") | self._incidents()

    def read(self, key: str) -> Device:
        try:
            if key not in self._known:
                handle = pynvml.nvmlDeviceGetHandleByIndex(int(key))
                self._known[key] = handle, self._describe(handle)
                self._listen_to(handle)
                self._dynamic.pop(self._known[key][1].id, None)
            handle, device = self._known[key]
            if (_optional(pynvml.nvmlDeviceGetMigMode, handle) or [0])[0]:
                return self._mig_instances(handle, device)
            memory, mode = _memory(handle), _optional(pynvml.nvmlDeviceGetComputeMode, handle)
            unified = not memory or not memory.total or self._is_about_all_ram(memory.total)
            if not unified and is_size(memory.total):
                self._discrete.add(device.id)
            return msgspec.structs.replace(
                device,
                memory_bytes=memory.total - memory.reserved if memory and memory.total else None,
                physical_bytes=memory.total if memory else 0,
                # One answer of 0 must not make a discrete GPU as large as the RAM.
                unified=unified and device.id not in self._discrete,
                is_exclusive=mode in _EXCLUSIVE_MODES,
                problem=_problem(handle)
                or _PROHIBITED * (mode == pynvml.NVML_COMPUTEMODE_PROHIBITED),
                gauges=_gauges(handle, memory, self._window_of(key)),
            )
        except pynvml.NVMLError as error:
            self._known.pop(key, None)
            raise DriverError(str(error)) from None

    def limit(self, key: str, cgroup: Path, size: int) -> None:
        # A soft limit would be added to the cgroup's ancestors, and stay there when it is deleted.
        limits = pynvml.c_nvmlSetMemoryLimits_v1_t(os.fsencode(cgroup), 0, size)
        try:
            pynvml.nvmlDeviceSetMemoryLimits_v1(self._known[key][0], limits)
        except pynvml.NVMLError as error:
            raise DriverError(str(error)) from None

    def _window_of(self, key: str) -> float:
        """In seconds, back to the last reading at least. A missed burst would pass for idleness."""
        now = time.monotonic()
        before, self._read_at[key] = self._read_at.get(key, now), now
        return max(now - before, _LOAD_SECONDS)

    def _mig_instances(self, handle: Any, gpu: Device) -> Device:
        instances = self._placements(handle, gpu) or tuple(
            device for _, device in self._instances(handle, gpu)
        )
        problem = _problem(handle) or ("" if instances else "MIG is on, and has no instance")
        return msgspec.structs.replace(gpu, memory_bytes=0, instances=instances, problem=problem)

    def _placements(self, handle: Any, gpu: Device) -> tuple[Device, ...]:
        """Also on a GPU that is no longer listed, until the last of our instances has gone."""
        if not (mig := self._mig):
            return ()
        if gpu.id not in self._records:
            self._records[gpu.id] = MigRecord(mig.records / f"{gpu.id}.json", self._proc)
        record, is_listed = self._records[gpu.id], is_dynamic(gpu, mig.settings)
        if not is_listed and not record.instances:
            return ()
        if gpu.id not in self._dynamic:
            driver = _MigDriver(handle, lambda: dict(self._instances(handle, gpu)))
            self._dynamic[gpu.id] = DynamicMig(gpu, driver, record)
        return self._dynamic[gpu.id].update(mig.wanted(), may_create=is_listed)

    def _instances(self, handle: Any, device: Device) -> Iterator[tuple[int, Device]]:
        """With their GPU instances' ids. Looked up each time, since a new layout voids handles."""
        minors = dict(re.findall(r"(\S+)/access ([0-9]+)", text_in(self._capabilities)))
        celsius = _optional(pynvml.nvmlDeviceGetTemperature, handle, pynvml.NVML_TEMPERATURE_GPU)
        gpu = f"gpu{pynvml.nvmlDeviceGetMinorNumber(handle)}"
        slots, seen = pynvml.nvmlDeviceGetMaxMigDeviceCount(handle), set()
        for number, instance in _mig_devices(handle):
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
                    processes=_processes(instance),
                ),
            )
            yield number, described

    def _takes_limits(self, handle: Any) -> bool:
        cgroups = Cgroups(self._sys)
        if not cgroups.is_unified:
            return False
        try:
            limits = pynvml.c_nvmlGetMemoryLimits_v1_t(os.fsencode(cgroups.root))
            pynvml.nvmlDeviceGetMemoryLimits_v1(handle, limits)
        except pynvml.NVMLError as error:
            return bool(error.value == pynvml.NVML_ERROR_NOT_FOUND)
        return True

    def _is_about_all_ram(self, size: int) -> bool:
        """A discrete GPU that happens to match the RAM does not match it this closely."""
        return abs(size - self._ram_bytes) < self._ram_bytes / 500

    def _describe(self, handle: Any) -> Device:
        pci = _optional(pynvml.nvmlDeviceGetPciInfo, handle)
        minor = _optional(pynvml.nvmlDeviceGetMinorNumber, handle)
        address = _address(pci) if pci else ""
        folder = pci_folder(self._sys, address)
        return Device(
            id=pynvml.nvmlDeviceGetUUID(handle),
            vendor="nvidia",
            model=pynvml.nvmlDeviceGetName(handle),
            memory_bytes=None,
            driver_version=self._version,
            architecture=_ARCHITECTURES.get(
                _optional(pynvml.nvmlDeviceGetArchitecture, handle), ""
            ),
            pci_address=address,
            pcie_root=pcie_root_of(folder),
            numa_node=number_in(folder / "numa_node"),
            links=_links(handle),
            files=() if minor is None else (f"/dev/nvidia{minor}",),
            cgroup_limit="driver" if self._takes_limits(handle) else "",
        )

    def _listen_to(self, handle: Any) -> None:
        wanted = pynvml.nvmlEventTypeXidCriticalError | pynvml.nvmlEventTypeDoubleBitEccError
        supported = _optional(pynvml.nvmlDeviceGetSupportedEventTypes, handle) or 0
        if self._events and wanted & supported:
            _optional(pynvml.nvmlDeviceRegisterEvents, handle, wanted & supported, self._events)

    def _incidents(self) -> dict[str, str]:
        keys = {_identity(handle): key for key, (handle, _) in list(self._known.items())}
        incidents = {}
        for _ in range(_EVENTS_PER_POLL if self._events else 0):
            try:
                event = pynvml.nvmlEventSetWait(self._events, 0)
            except pynvml.NVMLError:
                # None is left, or a GPU is lost, which reading it will show.
                break
            xid = event.eventData if event.eventType == pynvml.nvmlEventTypeXidCriticalError else 48
            if xid not in self._harmless and (key := keys.get(_identity(event.device))):
                incidents[key] = f"Xid {xid}: {_XIDS.get(xid, 'see the kernel log')}"
        return incidents


class _MigDriver:
    def __init__(self, handle: Any, devices: Callable[[], dict[int, Device]]) -> None:
        self._handle, self._devices = handle, devices
        # The calls that take a profile want the id in its info, and not its constant.
        self._infos = {
            constant: info
            for constant in range(pynvml.NVML_GPU_INSTANCE_PROFILE_COUNT)
            if (info := _optional(pynvml.nvmlDeviceGetGpuInstanceProfileInfo, handle, constant))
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
        devices, found = self._devices(), []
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
            for number, device in list(_mig_devices(self._handle)):
                if number == instance.number:
                    inner = pynvml.nvmlDeviceGetComputeInstanceId(device)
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


def _mig_devices(handle: Any) -> Iterator[tuple[int, Any]]:
    """Each with the id of its GPU instance."""
    for slot in range(pynvml.nvmlDeviceGetMaxMigDeviceCount(handle)):
        if device := _optional(pynvml.nvmlDeviceGetMigDeviceHandleByIndex, handle, slot):
            yield pynvml.nvmlDeviceGetGpuInstanceId(device), device


def _optional(call: Callable[..., Any], *arguments: Any) -> Any:
    """None for what this GPU or driver does not have. A broken GPU still raises."""
    try:
        return call(*arguments)
    except pynvml.NVMLError as error:
        if error.value in _NO_ANSWER:
            return None
        raise


def _identity(handle: Any) -> int | None:
    return ctypes.cast(handle, ctypes.c_void_p).value


def _address(pci: Any) -> str:
    """As sysfs spells it."""
    return f"{pci.domain:04x}:{pci.bus:02x}:{pci.device:02x}.0"


def _memory(handle: Any) -> Any:
    try:
        return pynvml.nvmlDeviceGetMemoryInfo(handle, pynvml.nvmlMemory_v2)
    except pynvml.NVMLError as error:
        # Only this answer means unified memory. Any other must not pass for a GPU as big as RAM.
        if error.value == pynvml.NVML_ERROR_NOT_SUPPORTED:
            return None
        raise


def _links(handle: Any) -> tuple[str, ...]:
    ends = set()
    for link in range(pynvml.NVML_NVLINK_MAX_LINKS):
        if not _optional(pynvml.nvmlDeviceGetNvLinkState, handle, link):
            continue
        kind = _optional(pynvml.nvmlDeviceGetNvLinkRemoteDeviceType, handle, link)
        if kind == pynvml.NVML_NVLINK_DEVICE_TYPE_SWITCH:
            ends.add("nvswitch")
        elif far := _optional(pynvml.nvmlDeviceGetNvLinkRemotePciInfo, handle, link):
            ends.add(_address(far))
    return tuple(sorted(ends))


def _problem(handle: Any) -> str:
    uncorrected = pynvml.NVML_MEMORY_ERROR_TYPE_UNCORRECTED, pynvml.NVML_VOLATILE_ECC
    if _optional(pynvml.nvmlDeviceGetTotalEccErrors, handle, *uncorrected):
        return "uncorrectable ECC errors; reset the GPU"
    fields = _optional(pynvml.nvmlDeviceGetFieldValues, handle, [_RECOVERY_ACTION])
    if fields and fields[0].nvmlReturn == pynvml.NVML_SUCCESS and fields[0].value.uiVal:
        return f"the driver asks for a {'reboot' if fields[0].value.uiVal in _REBOOTS else 'reset'}"
    return ""


def _gauges(handle: Any, memory: Any, window: float) -> Gauges:
    at = time.monotonic()
    rates = _optional(pynvml.nvmlDeviceGetUtilizationRates, handle)
    milliwatts = _optional(pynvml.nvmlDeviceGetPowerUsage, handle)
    return Gauges(
        memory_used=memory.used if memory and memory.total else None,
        load=rates and rates.gpu / 100,
        celsius=_optional(pynvml.nvmlDeviceGetTemperature, handle, pynvml.NVML_TEMPERATURE_GPU),
        watts=milliwatts and milliwatts / 1000,
        processes=_processes(handle, window),
        at=at,
    )


def _processes(handle: Any, window: float = _LOAD_SECONDS) -> dict[int, Process] | None:
    """A failure here is no fault of the GPU's."""
    try:
        listed = pynvml.nvmlDeviceGetComputeRunningProcesses(handle)
        listed += _optional(pynvml.nvmlDeviceGetGraphicsRunningProcesses, handle) or []
    except pynvml.NVMLError:
        return None
    loads = _loads(handle, window) if listed else None
    return {
        each.pid: Process(each.usedGpuMemory, None if loads is None else loads.get(each.pid, 0))
        for each in listed
    }


def _loads(handle: Any, window: float) -> dict[int, float] | None:
    """Each process's latest sample of work. An idle one has none."""
    since = int((time.time() - window) * 1e6)
    try:
        samples = pynvml.nvmlDeviceGetProcessUtilization(handle, since)
    except pynvml.NVMLError as error:
        return {} if error.value in (pynvml.NVML_SUCCESS, pynvml.NVML_ERROR_NOT_FOUND) else None
    ordered = sorted(samples, key=lambda each: (each.smUtil > 0, each.timeStamp))
    return {each.pid: each.smUtil / 100 for each in ordered}
