"""What a container takes of a GPU. The same for every vendor."""

from typing import NamedTuple

from gpuslice.gpus.inventory import Gpu
from gpuslice.gpus.request import ContainerRequest, Selector
from gpuslice.objects.units import ALL_CORES


class GpuKind(NamedTuple):
    vendor: str
    model: str
    size: int
    isolation: str = ""
    compute_percent: int = ALL_CORES
    is_placement: bool = False
    is_unified: bool = False

    @classmethod
    def of(cls, gpu: Gpu) -> "GpuKind":
        size = max(gpu.memory_mib, 1)
        return cls(
            gpu.vendor,
            gpu.model,
            size,
            gpu.isolation,
            gpu.compute_percent,
            bool(gpu.parent),
            gpu.unified,
        )

    @property
    def is_instance(self) -> bool:
        return self.isolation == "mig"

    def suits(self, selector: Selector) -> bool:
        return selector.allows_model(self.vendor, self.model, self.isolation)


def amounts_on(container: ContainerRequest, size: int) -> tuple[int, int]:
    """Returns the memory and cores that it allocates on a GPU of that size."""
    memory = container.memory.on(size)
    return memory, ALL_CORES * (memory == size) if container.cores is None else container.cores


def amounts_on_kind(container: ContainerRequest, kind: GpuKind) -> tuple[int, int]:
    """Returns what it allocates on that kind. Isolation is worth nothing beside another pod."""
    if not kind.is_instance and not container.selector.isolated:
        return amounts_on(container, kind.size)
    memory = max(container.memory.mib, kind.size)
    return memory + (not _would_have(container, kind)), ALL_CORES


def _would_have(container: ContainerRequest, kind: GpuKind) -> bool:
    """Unasked, an instance passes neither for a whole GPU nor for one of several."""
    cores = container.cores or 0
    if container.is_exact:
        is_asked = container.selector.isolated or container.selector.ids or container.gpus == 1
        return bool(is_asked) and (container.memory.mib, cores) == (kind.size, ALL_CORES)
    if not kind.is_instance:
        return True
    if container.selector.isolated or container.selector.ids:
        return cores <= kind.compute_percent or cores == ALL_CORES
    return bool(container.memory.mib) and container.gpus == 1 and cores <= kind.compute_percent
