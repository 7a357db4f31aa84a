"""Who has what of which GPU, by share or by claim."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

from gpuslice.allocations.claims import ResourceClaim, portions
from gpuslice.allocations.records import counted_record
from gpuslice.gpus.allocation import IDLE, Load, UnreadableAllocation, loads_beyond_share, pod_loads
from gpuslice.gpus.inventory import Gpu
from gpuslice.hami.allocation import HamiAllocation
from gpuslice.objects.pod_details import PodDetails
from gpuslice.objects.units import ALL_CORES


class Holding(NamedTuple):
    node: str
    gpu: str
    namespace: str
    # Empty for the part of a claim that no pod has.
    pod: str
    load: Load
    claim: str = ""
    # The pod's allocation cannot be read, so it might hold all of this GPU. With the node's GPUs
    # unknown, gpu is empty.
    is_unreadable: bool = False
    # The name, MiB and cores of each of the pod's containers that have a part of it.
    containers: Sequence[tuple[str, int, int]] = ()
    # The limit of a spare pod, whose load is nothing.
    spare_mib: int = 0


def holdings(
    pods: Iterable[PodDetails], claims: Iterable[ResourceClaim], gpus: Mapping[str, Sequence[Gpu]]
) -> Iterator[Holding]:
    users: dict[tuple[str, str], list[PodDetails]] = defaultdict(list)
    for pod in pods:
        about, node = pod.metadata, pod.spec.node_name
        if pod.finished or not node:
            continue
        for claim_name in set(pod.claim_names.values()):
            users[about.namespace, claim_name].append(pod)
        yield from _of_record(pod, gpus.get(node, ()))
    for claim in claims:
        yield from _of_claim(claim, users[claim.metadata.namespace, claim.metadata.name], gpus)


def _of_record(pod: PodDetails, gpus: Sequence[Gpu]) -> Iterator[Holding]:
    about, node = pod.metadata, pod.spec.node_name
    try:
        record = counted_record(pod)
    except UnreadableAllocation:
        for gpu, size in {device.id: device.memory_mib for device in gpus}.items() or [("", 0)]:
            load = Load(size, ALL_CORES, 1, exclusive=True)
            yield Holding(node, gpu, about.namespace, about.name, load, is_unreadable=True)
        return
    if not record:
        return
    allocation, loads = record.allocation, pod_loads(record.allocation, pod)
    # To someone who may not see the node, HAMi's ids are better than none.
    if isinstance(record, HamiAllocation) and (matched := record.loads_on(loads, gpus)):
        allocation, loads = record.allocation_on(gpus), matched
    grants = [(name, grant) for name, own in allocation.containers.items() for grant in own]
    spare = loads_beyond_share(allocation, pod) if allocation.is_spare else {}
    for gpu, load in (loads | dict.fromkeys(spare, IDLE)).items():
        parts = [
            (name, grant.memory_mib, grant.cores) for name, grant in grants if grant.gpu == gpu
        ]
        yield Holding(
            node,
            gpu,
            about.namespace,
            about.name,
            load,
            containers=parts,
            spare_mib=spare.get(gpu, IDLE).memory_mib,
        )


def _of_claim(
    claim: ResourceClaim, pods: list[PodDetails], gpus: Mapping[str, Sequence[Gpu]]
) -> Iterator[Holding]:
    namespace, name = claim.metadata.namespace, claim.metadata.name
    lasting = {pod.metadata.name: pod.lasting() for pod in pods}
    for result in claim.results:
        claimed = result.on(gpus.get(result.pool, ()))
        if not claimed or claimed.is_admin:
            continue
        by_pod = dict.fromkeys((pod.metadata.name for pod in pods), 0)
        parts = defaultdict(list)
        for each in portions(name, claimed, pods):
            parts[each.pod.metadata.name].append((each.container, each.memory_mib, each.cores))
            if each.container in lasting[each.pod.metadata.name]:
                by_pod[each.pod.metadata.name] += each.memory_mib
        if (rest := claimed.memory_mib - sum(by_pod.values())) >= len(by_pod):
            by_pod[""] = rest
        cores, odd = divmod(claimed.cores, max(len(pods), 1))
        for index, (pod, memory) in enumerate(by_pod.items()):
            load = Load(memory, (cores + (index < odd)) * bool(pod or not pods), int(bool(pod)))
            yield Holding(
                result.pool, claimed.gpu, namespace, pod, load, name, containers=parts[pod]
            )
