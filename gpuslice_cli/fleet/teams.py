"""Reads what gpuslice quota shows of each namespace."""

import asyncio
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence

from gpuslice.allocations.assignment import assignment_of
from gpuslice.allocations.overview import NodeView
from gpuslice.gpus.request import RequestError
from gpuslice.kube import paths
from gpuslice.kube.client import Api
from gpuslice.kube.watch import FROM_CACHE, list_all
from gpuslice.objects.pod import Pod
from gpuslice.requests.parsing import read_request
from gpuslice.teams.guarantees import Use, by_namespace, guarantee_in
from gpuslice.teams.quota import ResourceQuota, limits_of
from gpuslice.teams.standing import Amounts, Demand, Team
from gpuslice_cli.fleet.source import NotAllowed, Source, list_if_allowed, resource_aliases

_PENDING = {"fieldSelector": f"spec.nodeName=,{paths.UNFINISHED}", **FROM_CACHE}


async def read_team(api: Api, namespace: str) -> Team:
    """From that namespace's own objects."""
    unfinished = {"fieldSelector": paths.UNFINISHED, **FROM_CACHE}
    quotas, pods, aliases = await asyncio.gather(
        list_all(
            Source(api, namespace).api, paths.namespaced(namespace, "resourcequotas"), ResourceQuota
        ),
        list_all(api, paths.namespaced(namespace, "pods"), Pod, unfinished),
        resource_aliases(api),
    )
    bound = filter(None, (assignment_of(each) for each in pods if each.spec.node_name))
    use = Use.of(load for each in bound for load in each.loads.values())
    pending = (each for each in pods if not each.spec.node_name)
    return team_of(namespace, quotas, use, demand_of(pending), aliases)


async def read_teams(api: Api, current: str) -> list[Team]:
    """Of the namespaces that have a GPU quota, or have or want a share."""
    quotas, fleet, pending, aliases = await asyncio.gather(
        list_if_allowed(api, paths.QUOTAS, ResourceQuota),
        Source(api).nodes(),
        list_if_allowed(api, paths.PODS, Pod, _PENDING),
        resource_aliases(api),
    )
    if quotas is None:
        raise NotAllowed
    pods: dict[str, list[Pod]] = {}
    for pod in pending or ():
        pods.setdefault(pod.metadata.namespace, []).append(pod)
    if pending is None:
        own = await list_if_allowed(api, paths.namespaced(current, "pods"), Pod, _PENDING)
        pods = {} if own is None else {current: own}
    uses = uses_in(fleet)
    grouped, teams = by_namespace(quotas), []
    for name in sorted({*grouped, *uses, *pods}):
        demand = demand_of(pods.get(name, ())) if pending is not None or name in pods else None
        team = team_of(name, grouped.get(name, ()), uses.get(name, Use()), demand, aliases)
        is_bounded = team.guarantee != Amounts() or team.ceiling != Amounts() or team.other_limits
        if is_bounded or team.problem or name in uses or demand not in (None, Demand()):
            teams.append(team)
    return teams


def uses_in(fleet: Iterable[NodeView]) -> dict[str, Use]:
    """Returns by namespace the shares of its bound pods."""
    memory, cores = Counter[str](), Counter[str]()
    for pod in (occupant for view in fleet for gpu in view.cards for occupant in gpu.tenants):
        if not (pod.is_claim or pod.is_reserved or pod.is_held):
            memory[pod.namespace] += pod.memory_mib
            cores[pod.namespace] += pod.cores
    return {namespace: Use(memory[namespace], cores[namespace]) for namespace in memory}


def team_of(
    namespace: str,
    quotas: Sequence[ResourceQuota],
    use: Use,
    pending: Demand | None,
    aliases: Mapping[str, str] = {},
) -> Team:
    try:
        guarantee, problem = guarantee_in(quotas), ""
    except ValueError as cause:
        guarantee, problem = None, str(cause)
    limits = [limit for quota in quotas for limit in limits_of(quota, aliases)]
    return Team.of(namespace, guarantee, limits, use, pending, problem)


def demand_of(pending: Iterable[Pod]) -> Demand:
    demands = []
    for pod in (each for each in pending if not each.metadata.deletion_timestamp):
        try:
            if request := read_request(pod):
                demands.append(Demand.of(pod, request))
        except RequestError:
            demands.append(Demand(unclear_pods=1))
    return Demand.total(demands)
