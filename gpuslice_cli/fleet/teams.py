"""Reads the teams and the queue from the extender, or else works them out as it would."""

import time

from gpuslice.kube import paths
from gpuslice.kube.client import ApiError, ignoring
from gpuslice.kube.watch import FROM_CACHE, list_all
from gpuslice.objects import names
from gpuslice.objects.pod import Pod
from gpuslice.scheduling.loading import add_quotas, enqueue, state_of
from gpuslice.scheduling.placer import Placer
from gpuslice.scheduling.standings import demand_of, for_namespace, order_of_service, standings_of
from gpuslice.scheduling.steps import result_of
from gpuslice.teams.history import HistoryConfigMap
from gpuslice.teams.quota import ResourceQuota
from gpuslice.teams.standing import Queue, Standings
from gpuslice_cli.fleet.source import NotAllowed, Source, conventions_of, list_if_allowed


async def read_standings(source: Source) -> Standings:
    """Reads those of the source's namespace, or all if it has none."""
    namespace = source.namespace
    try:
        return await source.ask("/teams", Standings, {"namespace": namespace})
    except ApiError as error:
        try:
            state, unbound = await _whole_state(source, error)
        except NotAllowed:
            if not (own := namespace and await _own_state(source, namespace)):
                raise
            state, unbound = own
    demands = ((pod.metadata.namespace, demand_of(state, pod)) for pod in unbound.values())
    standings = standings_of(state, demands)
    return for_namespace(standings, state.ledger.teams, namespace) if namespace else standings


async def read_queue(source: Source) -> Queue:
    """Reads the part of the source's namespace, or all if it has none."""
    try:
        return await source.ask("/queue", Queue, {"namespace": source.namespace})
    except ApiError as error:
        queue = result_of(order_of_service(*await _whole_state(source, error)))
    return queue.within(source.namespace) if source.namespace else queue


async def _whole_state(source: Source, cause: ApiError) -> tuple[Placer, dict[str, Pod]]:
    """It goes by the default options, since the extender's own are unknown."""
    api, (state, pods) = source.api, await source.recounted(cause)
    if (quotas := await list_if_allowed(api, paths.QUOTAS, ResourceQuota, FROM_CACHE)) is None:
        raise NotAllowed(cause)
    add_quotas(state, quotas, (await conventions_of(api)).aliases)
    with ignoring(403, 404):
        path = paths.config_map(source.home, names.HISTORY_CONFIG_MAP)
        history = (await api.get(path, HistoryConfigMap)).history
        half_life = state.rules.half_life_seconds
        state.ledger.teams.past = history.advanced(time.time(), half_life, history.use).past
    unbound = {pod.metadata.uid: pod for pod in pods if not pod.spec.node_name}
    enqueue(state, unbound.values())
    return state, unbound


async def _own_state(source: Source, namespace: str) -> tuple[Placer, dict[str, Pod]] | None:
    api, unfinished = source.api, {"fieldSelector": paths.UNFINISHED, **FROM_CACHE}
    path = paths.namespaced(namespace, "resourcequotas")
    if (quotas := await list_if_allowed(api, path, ResourceQuota)) is None:
        return None
    pods = await list_all(api, paths.namespaced(namespace, "pods"), Pod, unfinished)
    add_quotas(state := state_of(pods), quotas, (await conventions_of(api)).aliases)
    return state, {pod.metadata.uid: pod for pod in pods if not pod.spec.node_name}
