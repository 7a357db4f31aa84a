"""The fleet as one namespace may see it, with the others only as sums."""

from collections.abc import Generator, Iterable, Iterator, Mapping

import msgspec
from msgspec.structs import replace

from gpuslice.allocations.disruption import AllocatedPod
from gpuslice.allocations.overview import BORROWERS, GpuView, NodeView, Occupant
from gpuslice.gpus.readings import GpuReading, Readings
from gpuslice.objects.pod import Metadata, Pod
from gpuslice.objects.resources import NOTHING
from gpuslice.scheduling.plan import Workload
from gpuslice.scheduling.state.gangs import Member
from gpuslice.scheduling.state.pending import QueuePosition
from gpuslice.scheduling.team_rules import FirmGuaranteeRule, GuaranteeRule
from gpuslice.scheduling.transaction import Snapshot


def overview_for(
    namespace: str, nodes: Iterable[NodeView], cluster: Snapshot
) -> Generator[None, None, list[msgspec.Raw]]:
    """Returns each node as JSON, since encoding a large fleet at once would hold up placement."""
    hers = Member(Pod(metadata=Metadata(namespace=namespace)), None, NOTHING)
    encoded, rule = (
        [],
        FirmGuaranteeRule(namespace, "", cluster, Workload([hers], 1, QueuePosition())),
    )
    for node in nodes:
        on_node = filter(None, map(cluster.pods.get, cluster.ledger.assignments_on(node.name)))
        pods = {(pod.namespace, pod.name): pod for pod in filter(rule.may_go, on_node)}
        gpus = tuple(
            replace(gpu, occupants=tuple(_occupants(namespace, gpu, rule, pods)))
            for gpu in node.gpus
        )
        encoded.append(msgspec.Raw(msgspec.json.encode(replace(node, gpus=gpus))))
        yield
    return encoded


def readings_for(namespace: str, readings: Readings) -> Readings:
    def own_part(gpu: GpuReading) -> GpuReading:
        return replace(gpu, containers=[c for c in gpu.containers if c.namespace == namespace])

    return {
        node: {gpu: own_part(reading) for gpu, reading in gpus.items()}
        for node, gpus in readings.items()
    }


def _occupants(
    namespace: str, gpu: GpuView, rule: GuaranteeRule, pods: Mapping[tuple[str, str], AllocatedPod]
) -> Iterator[Occupant]:
    """The borrowers are as many as the rule would let go together, the largest first."""
    yield from (each for each in gpu.occupants if each.namespace == namespace)
    others = [each for each in gpu.occupants if each.namespace != namespace]
    borrowers, staying, victims = list[Occupant](), list[Occupant](), list[AllocatedPod]()
    for occupant in sorted(others, key=lambda other: -other.memory_mib):
        pod = None if occupant.is_claim else pods.get((occupant.namespace, occupant.name))
        if (
            pod
            and not pod.is_spare
            and rule.keeps_guarantees(rule.with_gang_members([*victims, pod]))
        ):
            victims.append(pod)
            borrowers.append(occupant)
        else:
            staying.append(occupant)
    if staying:
        yield Occupant.sum_of(staying)
    if borrowers:
        # With a name of its own, gpuslice why can try each GPU without its borrowers.
        yield Occupant.sum_of(borrowers, BORROWERS, gpu.id)
