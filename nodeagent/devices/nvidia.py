"""NVIDIA cards, through NVML."""

import msgspec
import pynvml

from gpuslice.model.inventory import Card
from gpuslice.model.units import MIB
from nodeagent.devices.protocol import Reading


class NvidiaBackend:
    def __init__(self) -> None:
        self._started = False
        self._known: dict[int, Card] = {}

    def read(self) -> Reading:
        try:
            if not self._started:
                pynvml.nvmlInit()
                self._started = True
            count = pynvml.nvmlDeviceGetCount()
        except pynvml.NVMLError as error:
            return Reading(problem=f"NVIDIA: {error}")
        return Reading(tuple(filter(None, map(self._card, range(count)))))

    def close(self) -> None:
        if self._started:
            self._started = False
            pynvml.nvmlShutdown()

    def _card(self, index: int) -> Card | None:
        try:
            handle = pynvml.nvmlDeviceGetHandleByIndex(index)
            memory = pynvml.nvmlDeviceGetMemoryInfo(handle, version=pynvml.nvmlMemory_v2)
            self._known[index] = Card(
                id=pynvml.nvmlDeviceGetUUID(handle),
                vendor="nvidia",
                model=pynvml.nvmlDeviceGetName(handle),
                memory_mib=(memory.total - memory.reserved) // MIB,
            )
        except pynvml.NVMLError as error:
            known = self._known.get(index)
            return known and msgspec.structs.replace(known, healthy=False, problem=str(error))
        return self._known[index]
