"""The faults of an NVIDIA GPU: those that last, and those that the driver announces once."""

import ctypes
from collections.abc import Collection, Mapping
from typing import Any

import pynvml

from nodeagent.devices.nvidia.calls import optional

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
_RECOVERY_ACTION = 230
_REBOOTS = (2, 7)
_EVENTS_PER_POLL = 1000


class XidEvents:
    def __init__(self, ignored: Collection[int]) -> None:
        self._harmless = _HARMLESS_XIDS.union(ignored)
        self._events = optional(pynvml.nvmlEventSetCreate)

    def listen_to(self, handle: Any) -> None:
        wanted = pynvml.nvmlEventTypeXidCriticalError | pynvml.nvmlEventTypeDoubleBitEccError
        supported = optional(pynvml.nvmlDeviceGetSupportedEventTypes, handle) or 0
        if self._events and wanted & supported:
            optional(pynvml.nvmlDeviceRegisterEvents, handle, wanted & supported, self._events)

    def incidents(self, handles: Mapping[str, Any]) -> dict[str, str]:
        """Returns the faults since the last call, by the keys of those handles."""
        keys = {_identity(handle): key for key, handle in handles.items()}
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


def _identity(handle: Any) -> int | None:
    return ctypes.cast(handle, ctypes.c_void_p).value


def problem_of(handle: Any) -> str:
    uncorrected = pynvml.NVML_MEMORY_ERROR_TYPE_UNCORRECTED, pynvml.NVML_VOLATILE_ECC
    if optional(pynvml.nvmlDeviceGetTotalEccErrors, handle, *uncorrected):
        return "uncorrectable ECC errors; reset the GPU"
    fields = optional(pynvml.nvmlDeviceGetFieldValues, handle, [_RECOVERY_ACTION])
    if fields and fields[0].nvmlReturn == pynvml.NVML_SUCCESS and fields[0].value.uiVal:
        return f"the driver asks for a {'reboot' if fields[0].value.uiVal in _REBOOTS else 'reset'}"
    *_, has_failed = optional(pynvml.nvmlDeviceGetRemappedRows, handle) or [False]
    if has_failed:
        return "its memory could not be remapped; replace the GPU"
    # Until a GPU has joined its fabric, CUDA does not start on it.
    fabric = pynvml.c_nvmlGpuFabricInfo_t()
    optional(pynvml.nvmlDeviceGetGpuFabricInfo, handle, ctypes.byref(fabric))
    has_joined = fabric.state == pynvml.NVML_GPU_FABRIC_STATE_COMPLETED and not fabric.status
    if fabric.state != pynvml.NVML_GPU_FABRIC_STATE_NOT_SUPPORTED and not has_joined:
        return "its NVLink fabric is not ready; see the fabric manager's log"
    return ""
