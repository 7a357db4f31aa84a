"""Reads as much of the cluster as a forecast needs, and as the user may."""

import asyncio
import time
from collections.abc import Collection, Sequence
from typing import TypeVar

from gpuslice.allocations.disruption import Budget
from gpuslice.explain.answer import NO_QUOTAS
from gpuslice.explain.forecast import Forecast
from gpuslice.explain.inquiry import Fleet
from gpuslice.explain.quotas import NamespaceQuotas
from gpuslice.explain.trial import priority_as_newcomer
from gpuslice.kube import paths
from gpuslice.kube.client import Api, Query, ignoring
from gpuslice.kube.watch import FROM_CACHE, list_all
from gpuslice.objects.node import Node
from gpuslice.objects.pod import Object, Pod
from gpuslice.objects.pod_terms import affinity_of, anti_affinity_of, spread_of
from gpuslice.objects.volumes import PersistentVolume, PersistentVolumeClaim
from gpuslice.scheduling.loading import state_of
from gpuslice.scheduling.state.node_facts import NodeFacts
from gpuslice.scheduling.transaction import Snapshot
from gpuslice_cli.fleet.quotas import BOUND, add_fleet_and_teams, read_admission, read_quotas
from gpuslice_cli.fleet.source import NotAllowed, list_if_allowed

T = TypeVar("T", bound=Object)

_NO_OTHER_PODS = "Other namespaces' pods count only with what they take of GPU nodes"
_NO_VOLUMES = "The places of its volumes are not checked, since you may not list them"


async def read_forecast(
    api: Api,
    judged: Sequence[Pod],
    fleet: Fleet,
    only: Collection[str] | None = None,
    *,
    known: Sequence[Pod] = (),
    with_victims: bool = False,
) -> Forecast:
    """Makes a forecast for pods of one namespace, on all nodes or only on the named ones."""
    namespace, views = judged[0].metadata.namespace, fleet.views
    has_rules = any(affinity_of(p) or anti_affinity_of(p) or spread_of(p) for p in judged)
    only = None if has_rules else only
    quotas, admission, nodes = await asyncio.gather(
        read_quotas(api, namespace), read_admission(api, namespace), _nodes(api, only)
    )
    remarks, quotas = ([], quotas) if quotas else ([NO_QUOTAS], NamespaceQuotas())
    budgets, has_all_budgets = list[Budget](), True
    if with_victims:
        budgets, has_all_budgets = await _widest(api, paths.DISRUPTION_BUDGETS, Budget, namespace)
    # The overview says nothing of labels and ports, or of nodes that have no agent.
    has_plain_nodes = any(node.metadata.name not in views for node in nodes)
    needs_pods = has_rules or any(
        p.host_ports or (has_plain_nodes and _is_plain(p)) for p in judged
    )
    pods = [*quotas.pods, *known]
    if needs_pods or budgets:
        on_nodes = ({"fieldSelector": f"spec.nodeName={n},{paths.UNFINISHED}"} for n in only or ())
        queries = [BOUND] if only is None else [query | FROM_CACHE for query in on_nodes]
        lists = await asyncio.gather(
            *(_widest(api, paths.PODS, Pod, namespace, q) for q in queries)
        )
        pods += [pod for listed, _ in lists for pod in listed]
        if needs_pods and not all(is_whole for _, is_whole in lists):
            remarks.append(_NO_OTHER_PODS)
    state = state_of(pods, nodes)
    if any(pod.volume_claims for pod in judged) and not await _add_volumes(
        api, namespace, state.facts
    ):
        remarks.append(_NO_VOLUMES)
    if has_rules:
        listed = await list_if_allowed(api, paths.NAMESPACES, Object, FROM_CACHE) or ()
        state.facts.namespaces.update({n.metadata.name: n.metadata.labels for n in listed})
    state.evictions.budgets = {budget.metadata.uid: budget for budget in budgets}
    priorities = (priority_as_newcomer(pod) for pod in judged)
    priority = min((p for p in priorities if p is not None), default=None)
    outsiders = await add_fleet_and_teams(
        api, state, list(views.values()), quotas, namespace, priority
    )
    cluster = Snapshot(state, time.time()).fork()
    return Forecast(
        state, cluster, fleet, quotas, admission, budgets, remarks, not has_all_budgets, outsiders
    )


def _is_plain(pod: Pod) -> bool:
    return not (pod.has_slot or pod.uses_claims)


async def _widest(
    api: Api, path: str, kind: type[T], namespace: str, query: Query = FROM_CACHE
) -> tuple[list[T], bool]:
    """Lists the objects of all namespaces, or else of that one. Tells whether they are all."""
    if (found := await list_if_allowed(api, path, kind, query)) is not None:
        return found, True
    return await list_if_allowed(api, paths.within(namespace, path), kind, query) or [], False


async def _nodes(api: Api, only: Collection[str] | None) -> list[Node]:
    with ignoring(403):
        if only is None:
            return await list_all(api, paths.NODES, Node, FROM_CACHE)
        found = await asyncio.gather(*(api.find(paths.named(paths.NODES, n), Node) for n in only))
        return list(filter(None, found))
    raise NotAllowed


async def _add_volumes(api: Api, namespace: str, facts: NodeFacts) -> bool:
    """Returns whether the user may list them."""
    path = paths.namespaced(namespace, "persistentvolumeclaims")
    claims = await list_if_allowed(api, path, PersistentVolumeClaim)
    volumes = await list_if_allowed(api, paths.VOLUMES, PersistentVolume, FROM_CACHE)
    for claim in claims or ():
        facts.volumes.claims.changed(claim)
    for volume in volumes or ():
        facts.volumes.volumes.changed(volume)
    return claims is not None and volumes is not None
