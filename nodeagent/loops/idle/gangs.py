"""Finds the rest of an idle pod's gang, how long that has been idle, and whether all may go."""

import math
from collections.abc import Sequence

from gpuslice.access import passes
from gpuslice.access.key import AccessKey
from gpuslice.allocations.disruption import Budget, Budgets, allocated_pod_of
from gpuslice.allocations.records import record_of
from gpuslice.gpus.readings import ContainerReading
from gpuslice.kube import paths, relay
from gpuslice.kube.client import Api
from gpuslice.kube.eviction import Eviction, Outcome, evict
from gpuslice.kube.watch import FROM_CACHE, list_all
from gpuslice.objects.pod import Fields, Metadata, Object, Pod
from gpuslice.objects.pod_details import PodDetails
from gpuslice.requests.gangs import gang_of

_AT_ONCE = 16


class _Spec(Fields):
    agent: str = ""


class _GpuNode(Object):
    spec: _Spec | None = None


async def other_members(api: Api, pod: Metadata, gang: str) -> list[PodDetails]:
    """Returns those that have a node and are not ending."""
    query = {"fieldSelector": f"spec.nodeName!=,{paths.UNFINISHED}", **FROM_CACHE}
    pods = await list_all(api, paths.namespaced(pod.namespace, "pods"), PodDetails, query)
    return [
        other
        for other in pods
        if other.metadata.uid != pod.uid
        and not other.metadata.deletion_timestamp
        and gang_of(other.metadata) == (pod.namespace, gang)
    ]


async def why_not_all(api: Api, members: Sequence[Pod]) -> Eviction | None:
    """Returns the refusal that the eviction of some member would meet, if any."""
    path = paths.within(members[0].metadata.namespace, paths.DISRUPTION_BUDGETS)
    pods = {member.metadata.uid: allocated_pod_of(member) for member in members}
    if not Budgets(await list_all(api, path, Budget)).allow(pods.values(), pods):
        return Eviction(Outcome.REFUSED, "a disruption budget does not allow all of its gang to go")
    for member in members:
        if not (trial := await evict(api, member.metadata, dry_run=True)).is_done:
            return trial._replace(cause=f"of {member.metadata.name} in its gang, {trial.cause}")
    return None


async def least_idle_seconds(
    api: Api, pod: Metadata, timeout: int, others: Sequence[PodDetails]
) -> float | None:
    """Infinite if no other member runs on a GPU, and None if the use of one is unknown.

    A member with a longer timeout counts for that much less, and one with none as busy.
    """
    members: dict[str, set[str]] = {}
    for other in others:
        if other.status.phase == "Running" and (record_of(other) or other.uses_claims):
            members.setdefault(other.spec.node_name, set()).add(other.metadata.name)
    least, nodes, key = math.inf, sorted(members), AccessKey(api)
    for first in range(0, len(nodes), _AT_ONCE):
        agents = {}
        for node in nodes[first : first + _AT_ONCE]:
            found = await api.find(paths.named(paths.GPU_NODES, node), _GpuNode)
            if found and found.spec:
                agents[node] = found.spec.agent
        readings = await relay.readings(api, agents, await key.issue(passes.USAGE))
        times = [
            _counted(each, timeout)
            for node, gpus in readings.items()
            for gpu in gpus.values()
            for each in gpu.containers
            if each.namespace == pod.namespace and each.pod in members[node]
        ]
        # One busy member settles it, so a large gang's other nodes need not be asked.
        if 0 in times:
            return 0
        # An agent that has just started lists no GPU yet.
        if None in times or not all(map(readings.get, agents)):
            return None
        least = min([least, *filter(None, times)])
    return least


def _counted(reading: ContainerReading, timeout: int) -> float | None:
    if not reading.idle_seconds:
        return reading.idle_seconds
    return max(
        reading.idle_seconds - max((reading.idle_timeout_seconds or math.inf) - timeout, 0), 0
    )
