"""What pending pods ask for in all."""

from collections.abc import Callable, Iterable

import msgspec

from gpuslice.gpus.request import ContainerRequest, Request
from gpuslice.objects.pod import Pod
from gpuslice.objects.units import ALL_CORES, MILLION, WHOLE_GPU


class Demand(msgspec.Struct, rename="camel"):
    pods: int = 0
    memory_mib: int = msgspec.field(name="memoryMiB", default=0)
    # Memory that is asked for in percent or in whole GPUs, whose MiB depend on the GPU.
    memory_gpus: float = 0
    cores: int = 0
    # Not among the pods above, since their requests cannot be read.
    unclear_pods: int = 0

    @classmethod
    def of(cls, pod: Pod, request: Request) -> "Demand":
        def peak(amount: Callable[[ContainerRequest], int]) -> int:
            return pod.peak({each.name: each.gpus * amount(each) for each in request.containers})

        parts = peak(lambda each: each.memory.millionths) / MILLION
        return cls(1, peak(lambda each: each.memory.mib), parts, peak(_cores_of))

    def on_gpus_of(self, mib: float) -> tuple[float, int]:
        """Returns its memory and its cores, if GPUs have that size."""
        return self.memory_mib + self.memory_gpus * mib, self.cores

    @classmethod
    def total(cls, demands: Iterable["Demand"]) -> "Demand":
        found = cls(*map(sum, zip(*map(msgspec.structs.astuple, demands), strict=True)))
        found.memory_gpus = round(found.memory_gpus * MILLION) / MILLION
        return found


def _cores_of(container: ContainerRequest) -> int:
    if container.cores is None:
        return ALL_CORES if container.memory == WHOLE_GPU else 0
    return container.cores
