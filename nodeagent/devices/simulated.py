"""GPUs that exist only because a file lists them."""

from collections.abc import Sequence
from pathlib import Path

from gpuslice.gpus.inventory import Gpu
from gpuslice.objects.units import MIB
from gpuslice.simulation.fleet import GpuGroup, simulated_gpus
from nodeagent.core.device import Device
from nodeagent.devices.protocol import DriverError


def device_of(gpu: Gpu) -> Device:
    return Device(
        id=gpu.id,
        vendor=gpu.vendor,
        model=gpu.model,
        memory_bytes=gpu.memory_mib * MIB,
        architecture=gpu.architecture,
        driver_version=gpu.driver_version,
        isolation=gpu.isolation,
        compute_percent=gpu.compute_percent,
        parent=gpu.parent,
    )


class SimulatedBackend:
    slow_keys = ()

    def __init__(self, groups: Sequence[GpuGroup]) -> None:
        self._gpus = {gpu.id: gpu for gpu in simulated_gpus(groups)}

    def list_devices(self) -> dict[str, str]:
        return dict.fromkeys(self._gpus, "")

    def read(self, key: str) -> Device:
        return device_of(self._gpus[key])

    def limit(self, key: str, cgroup: Path, size: int) -> None:
        raise DriverError("a simulated GPU has no driver")
