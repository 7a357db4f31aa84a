"""What each container has allocated on each GPU."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from gpuslice.allocations.records import OwnAllocation, record_of
from gpuslice.gpus.allocation import IDLE, Grant, loads_beyond_share, pod_loads
from gpuslice.gpus.inventory import Gpu
from gpuslice.hami.allocation import HamiAllocation
from gpuslice.objects.pod import Metadata, Pod
from gpuslice.objects.pod_details import PodDetails
from gpuslice.objects.units import MIB


class Share(NamedTuple):
    """Amounts are bytes."""

    pod: Metadata
    container: str
    gpu: str
    # Its place among the container's GPUs.
    position: int
    memory: int
    limit: int
    cores: int
    # What the whole pod has allocated on the GPU.
    pod_memory: int
    # Empty unless the container runs.
    container_id: str
    # HAMi placed it, and its limiter keeps it. We count it and leave it alone.
    is_inherited: bool = False
    # The uid of the claim that it comes from, and whether it states no amount of its own there.
    claim: str = ""
    is_pooled: bool = False
    # What the whole pod may take of the GPU beyond what it has allocated.
    pod_beyond: int = 0

    @property
    def key(self) -> tuple[str, str, str]:
        return self.pod.uid, self.container, self.gpu

    @property
    def is_spare(self) -> bool:
        return not (self.memory or self.claim)


def limit_mib(grant: Grant) -> int:
    return max(grant.limit_mib, grant.memory_mib)


def shares_of(pod: PodDetails, gpus: Sequence[Gpu] = ()) -> list[Share]:
    """GPUs: the node's, to which HAMi's ids are matched."""
    return shares_running(pod, pod.running_ids, gpus)


def shares_running(pod: Pod, running: Mapping[str, str], gpus: Sequence[Gpu]) -> list[Share]:
    """Takes the ids of the containers that run, by name."""
    record = record_of(pod)
    # With no share to keep an unreadable pod to, all that it uses counts as unmanaged and taken.
    if not isinstance(record, OwnAllocation | HamiAllocation):
        return []
    allocation = record.allocation
    if gpus and isinstance(record, HamiAllocation):
        allocation = record.allocation_on(gpus)
    peaks, beyond = pod_loads(allocation, pod), loads_beyond_share(allocation, pod)
    return [
        Share(
            pod=pod.metadata,
            container=container,
            gpu=grant.gpu,
            position=position,
            memory=grant.memory_mib * MIB,
            limit=limit_mib(grant) * MIB,
            cores=grant.cores,
            pod_memory=peaks.get(grant.gpu, IDLE).memory_mib * MIB,
            container_id=running.get(container, ""),
            is_inherited=isinstance(record, HamiAllocation),
            pod_beyond=beyond.get(grant.gpu, IDLE).memory_mib * MIB,
        )
        for container, grants in allocation.containers.items()
        for position, grant in enumerate(grants)
    ]
