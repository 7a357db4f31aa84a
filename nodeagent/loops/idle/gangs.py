"""Asks the agents of a gang's other members how long those have been idle."""

import math

from gpuslice.access import passes
from gpuslice.access.key import AccessKey
from gpuslice.allocations.records import record_of
from gpuslice.kube import paths, relay
from gpuslice.kube.client import Api
from gpuslice.kube.watch import FROM_CACHE, list_all
from gpuslice.objects.pod import Fields, Metadata, Object
from gpuslice.objects.pod_details import PodDetails
from gpuslice.requests.gangs import gang_of

_AT_ONCE = 16


class _Spec(Fields):
    agent: str = ""


class _GpuNode(Object):
    spec: _Spec | None = None


async def least_idle_seconds(api: Api, pod: Metadata, gang: str) -> float | None:
    """Infinite if no other member runs on a GPU, and None if the use of one is unknown."""
    query = {"fieldSelector": "status.phase=Running", **FROM_CACHE}
    members: dict[str, set[str]] = {}
    for other in await list_all(api, paths.namespaced(pod.namespace, "pods"), PodDetails, query):
        about = other.metadata
        is_member = about.uid != pod.uid and gang_of(about) == (pod.namespace, gang)
        if is_member and (record_of(other) or other.uses_claims):
            members.setdefault(other.spec.node_name, set()).add(about.name)
    least, nodes, key = math.inf, sorted(members), AccessKey(api)
    for first in range(0, len(nodes), _AT_ONCE):
        agents = {}
        for node in nodes[first : first + _AT_ONCE]:
            found = await api.find(paths.named(paths.GPU_NODES, node), _GpuNode)
            if found and found.spec:
                agents[node] = found.spec.agent
        readings = await relay.readings(api, agents, await key.issue(passes.USAGE))
        times = [
            each.idle_seconds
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
