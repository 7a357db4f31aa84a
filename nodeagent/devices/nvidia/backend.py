"""Lists and describes NVIDIA GPUs."""

import ctypes
import os
import time
from collections.abc import Collection
from pathlib import Path
from typing import Any

import msgspec
import pynvml

from gpuslice.gpus.inventory import MAX_GPUS
from nodeagent.core.device import Device
from nodeagent.core.plausibility import is_size
from nodeagent.devices.nvidia.calls import optional
from nodeagent.devices.nvidia.gauges import LOAD_SECONDS, gauges_of
from nodeagent.devices.nvidia.health import XidEvents, problem_of
from nodeagent.devices.nvidia.mig import MigGpus, MigSetup
from nodeagent.devices.protocol import DriverError
from nodeagent.host.cgroups import Cgroups
from nodeagent.host.sysfs import number_in, pci_folder, pcie_root_of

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


class NvidiaBackend:
    def __init__(
        self,
        library: Path,
        sys: Path,
        ram_bytes: int,
        ignored: Collection[int],
        proc: Path,
        mig: MigSetup,
    ) -> None:
        self._mig = MigGpus(proc, mig)
        self.slow_keys: set[str] = set()
        self._library = library
        self._sys = sys
        self._ram_bytes = ram_bytes
        self._ignored_xids = ignored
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
                self._xids = XidEvents(self._ignored_xids)
                self._version = pynvml.nvmlSystemGetDriverVersion()
            count = pynvml.nvmlDeviceGetCount()
        except (OSError, pynvml.NVMLError) as error:
            raise DriverError(str(error)) from None
        if count > MAX_GPUS:
            raise DriverError("the driver reports an impossible number of GPUs")
        handles = {key: handle for key, (handle, _) in list(self._known.items())}
        return dict.fromkeys(map(str, range(count)), "") | self._xids.incidents(handles)

    def read(self, key: str) -> Device:
        try:
            if key not in self._known:
                handle = pynvml.nvmlDeviceGetHandleByIndex(int(key))
                self._known[key] = handle, self._describe(handle)
                self._xids.listen_to(handle)
                self._mig.forget_handle(self._known[key][1])
            handle, device = self._known[key]
            if (optional(pynvml.nvmlDeviceGetMigMode, handle) or [0])[0]:
                self.slow_keys.add(key)
                return self._mig.read(handle, device)
            self.slow_keys.discard(key)
            memory, mode = _memory(handle), optional(pynvml.nvmlDeviceGetComputeMode, handle)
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
                problem=problem_of(handle)
                or (_PROHIBITED if mode == pynvml.NVML_COMPUTEMODE_PROHIBITED else ""),
                gauges=gauges_of(handle, memory, self._window_of(key)),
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
        """Returns seconds, back to the last reading at least. A missed burst would seem idle."""
        now = time.monotonic()
        before, self._read_at[key] = self._read_at.get(key, now), now
        return max(now - before, LOAD_SECONDS)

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
        pci = optional(pynvml.nvmlDeviceGetPciInfo, handle)
        minor = optional(pynvml.nvmlDeviceGetMinorNumber, handle)
        address = _address(pci) if pci else ""
        folder = pci_folder(self._sys, address)
        return Device(
            id=pynvml.nvmlDeviceGetUUID(handle),
            vendor="nvidia",
            model=pynvml.nvmlDeviceGetName(handle),
            memory_bytes=None,
            driver_version=self._version,
            architecture=_ARCHITECTURES.get(optional(pynvml.nvmlDeviceGetArchitecture, handle), ""),
            pci_address=address,
            pcie_root=pcie_root_of(folder),
            numa_node=number_in(folder / "numa_node"),
            links=_links(handle),
            files=() if minor is None else (f"/dev/nvidia{minor}",),
            cgroup_limit="driver" if self._takes_limits(handle) else "",
        )


def _address(pci: Any) -> str:
    """Returns it as sysfs spells it."""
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
        if not optional(pynvml.nvmlDeviceGetNvLinkState, handle, link):
            continue
        kind = optional(pynvml.nvmlDeviceGetNvLinkRemoteDeviceType, handle, link)
        if kind == pynvml.NVML_NVLINK_DEVICE_TYPE_SWITCH:
            ends.add("nvswitch")
        elif far := optional(pynvml.nvmlDeviceGetNvLinkRemotePciInfo, handle, link):
            ends.add(_address(far))
    return tuple(sorted(ends))
