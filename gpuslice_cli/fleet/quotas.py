"""A namespace's LimitRanges and ResourceQuotas, and what its pods have used of the quotas."""

import contextlib
from collections.abc import Sequence

from gpuslice.allocations.overview import NodeView
from gpuslice.explain.quotas import Admission, Bounds, CountedQuota, NamespaceQuotas
from gpuslice.kube import paths
from gpuslice.kube.client import Api, ApiError
from gpuslice.kube.watch import FROM_CACHE
from gpuslice.objects.pod import Pod
from gpuslice.requests.limit_ranges import LimitRange, Ranges
from gpuslice.scheduling.loading import add_overview, add_quotas, state_of
from gpuslice.scheduling.placer import Placer
from gpuslice.teams.accounts import plain_account
from gpuslice.teams.quota import UNLIMITED, Limit, ResourceQuota, limits_of
from gpuslice.teams.standing import Standings
from gpuslice_cli.fleet.source import Source, conventions_of, list_if_allowed

BOUND = {"fieldSelector": f"spec.nodeName!=,{paths.UNFINISHED}"}


async def read_quotas(api: Api, namespace: str) -> NamespaceQuotas | None:
    """Returns None if the user may not read them."""
    quotas = await list_if_allowed(api, paths.namespaced(namespace, "resourcequotas"), CountedQuota)
    if quotas is None:
        return None
    aliases = (await conventions_of(api)).aliases if quotas else {}
    if not (limits := [limit for quota in quotas for limit in limits_of(quota, aliases)]):
        return NamespaceQuotas(quotas)
    pods = await list_if_allowed(api, paths.namespaced(namespace, "pods"), Pod, BOUND)
    return None if pods is None else NamespaceQuotas(quotas, limits, pods)


async def read_admission(api: Api, namespace: str) -> Admission:
    path = paths.namespaced(namespace, "limitranges")
    if not (listed := await list_if_allowed(api, path, LimitRange)):
        return Admission()
    return Admission.of(Ranges.of(listed, (await conventions_of(api)).aliases), listed)


async def add_fleet_and_teams(
    api: Api,
    state: Placer,
    fleet: Sequence[NodeView],
    own: NamespaceQuotas,
    namespace: str,
    priority: int | None = None,
) -> Sequence[tuple[Limit, int]]:
    """Adds the overview and all that limits the namespace. Returns what outsiders have left."""
    teams = state.ledger.teams
    every = await list_if_allowed(api, paths.QUOTAS, ResourceQuota, FROM_CACHE)
    sees_all = every is not None and not any(
        occupant.is_sum for view in fleet for gpu in view.gpus for occupant in gpu.occupants
    )
    add_quotas(
        state,
        every if every and sees_all else own.quotas,
        (await conventions_of(api)).aliases if every else {},
    )
    teams.set_limits(namespace, own.limits)
    add_overview(state, fleet, priority)
    if sees_all:
        return teams.left_to_outsiders()
    with contextlib.suppress(ApiError):
        told = await Source(api, namespace).ask("/teams", Standings, {"namespace": namespace})
        joint = (
            limit._replace(most=left + teams.used(namespace, limit))
            for limit, left in told.joint_limits
        )
        teams.set_limits(namespace, [*own.limits, *joint])
        return told.left_to_outsiders
    return ()


async def read_bounds(api: Api, namespace: str, fleet: Sequence[NodeView]) -> Bounds:
    """Returns what a namespace allows a plain GPU pod, as far as the user may read that."""
    allowance = UNLIMITED
    if found := await read_quotas(api, namespace):
        await add_fleet_and_teams(api, state := state_of(found.pods), fleet, found, namespace)
        allowance = state.ledger.teams.allowance(plain_account(namespace))
    return Bounds(allowance, (await read_admission(api, namespace)).ranges)
