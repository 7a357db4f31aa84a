"""What an NVIDIA GPU and its processes are doing."""

import time
from typing import Any

import pynvml
from msgspec.structs import replace

from nodeagent.core.device import Gauges, Process
from nodeagent.devices.nvidia.calls import optional

LOAD_SECONDS = 2


def gauges_of(handle: Any, memory: Any, window: float) -> Gauges:
    at = time.monotonic()
    rates = optional(pynvml.nvmlDeviceGetUtilizationRates, handle)
    milliwatts = optional(pynvml.nvmlDeviceGetPowerUsage, handle)
    engines = pynvml.nvmlDeviceGetEncoderUtilization, pynvml.nvmlDeviceGetDecoderUtilization
    return Gauges(
        memory_used=memory.used if memory and memory.total else None,
        load=rates and rates.gpu / 100,
        celsius=optional(pynvml.nvmlDeviceGetTemperature, handle, pynvml.NVML_TEMPERATURE_GPU),
        watts=milliwatts and milliwatts / 1000,
        processes=processes_on(handle, window),
        at=at,
        codes_video=any((optional(engine, handle) or [0])[0] for engine in engines),
    )


def processes_on(handle: Any, window: float = LOAD_SECONDS) -> dict[int, Process] | None:
    """A failure here is no fault of the GPU's."""
    try:
        listed = pynvml.nvmlDeviceGetComputeRunningProcesses(handle)
        listed += optional(pynvml.nvmlDeviceGetGraphicsRunningProcesses, handle) or []
    except pynvml.NVMLError:
        return None
    work = _work(handle, window) if listed else None
    return {
        process.pid: replace(
            Process() if work is None else work.get(process.pid, Process(load=0)),
            memory=process.usedGpuMemory,
        )
        for process in listed
    }


def _work(handle: Any, window: float) -> dict[int, Process] | None:
    """Returns each process's latest sample of work. An idle one has none."""
    since = int((time.time() - window) * 1e6)
    try:
        samples = pynvml.nvmlDeviceGetProcessUtilization(handle, since)
    except pynvml.NVMLError as error:
        return {} if error.value in (pynvml.NVML_SUCCESS, pynvml.NVML_ERROR_NOT_FOUND) else None
    coders = {sample.pid for sample in samples if sample.encUtil or sample.decUtil}
    return {
        sample.pid: Process(load=sample.smUtil / 100, codes_video=sample.pid in coders)
        for sample in sorted(samples, key=lambda sample: (sample.smUtil > 0, sample.timeStamp))
    }
