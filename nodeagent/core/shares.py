"""What each container has allocated on each GPU."""

from collections.abc import Sequence
from typing import NamedTuple, assert_never

from gpuslice.allocations.records import OwnAllocation, Unreadable, record_of
from gpuslice.gpus.allocation import Allocation, Grant, pod_loads
from gpuslice.gpus.inventory import Gpu
from gpuslice.hami.allocation import HamiAllocation
from gpuslice.objects.pod import Metadata
from gpuslice.objects.units import MIB
from nodeagent.core.node_pod import NodePod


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

    @property
    def key(self) -> tuple[str, str, str]:
        return self.pod.uid, self.container, self.gpu


def limit_mib(grant: Grant) -> int:
    return max(grant.limit_mib, grant.memory_mib)


def shares_of(pod: NodePod, gpus: Sequence[Gpu] = ()) -> list[Share]:
    """GPUs: the node's, to which HAMi's ids are matched."""
    match record := record_of(pod):
        case None:
            return []
        case OwnAllocation():
            allocation = record.allocation
        case HamiAllocation():
            allocation = _on_gpus(record, gpus) if gpus else record.allocation
        case Unreadable():
            # With no share to keep it to, all that it uses counts as unmanaged, and so as taken.
            return []
        case _:
            assert_never(record)
    peaks, running = pod_loads(allocation, pod), pod.running_ids
    return [
        Share(
            pod=pod.metadata,
            container=container,
            gpu=grant.gpu,
            position=position,
            memory=grant.memory_mib * MIB,
            limit=limit_mib(grant) * MIB,
            cores=grant.cores,
            pod_memory=peaks[grant.gpu].memory_mib * MIB,
            container_id=running.get(container, ""),
            is_inherited=isinstance(record, HamiAllocation),
        )
        for container, grants in allocation.containers.items()
        for position, grant in enumerate(grants)
    ]


def _on_gpus(record: HamiAllocation, gpus: Sequence[Gpu]) -> Allocation:
    places = record.gpus_for(gpus)

    def matched(grants: list[Grant]) -> list[Grant]:
        by_gpu = {
            gpu.id: Grant(gpu.id, record.memory_on(gpu, each.gpu, each.memory_mib), each.cores)
            for each in grants
            for gpu in places[each.gpu]
        }
        return list(by_gpu.values())

    return Allocation(1, {name: matched(own) for name, own in record.allocation.containers.items()})
