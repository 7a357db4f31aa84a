"""A namespace's LimitRanges and ResourceQuotas, and what its pods have used of the quotas."""

import contextlib
import sys
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import msgspec
from msgspec.structs import replace

from gpuslice.allocations.overview import NodeView
from gpuslice.explain.bounds import Bounds
from gpuslice.kube import paths
from gpuslice.kube.client import Api, ApiError
from gpuslice.kube.watch import FROM_CACHE
from gpuslice.objects.pod import Container, Fields, Pod, Quantity, Resources
from gpuslice.objects.resources import CPU, MEMORY, PODS, Quantities, quantities_in, requests_of
from gpuslice.objects.selectors import Requirement
from gpuslice.requests.limit_ranges import NO_RANGES, LimitRange, Ranges
from gpuslice.scheduling.loading import add_overview, add_quotas, state_of
from gpuslice.scheduling.placer import Placer
from gpuslice.teams.accounts import account_of, plain_account
from gpuslice.teams.quota import UNLIMITED, Limit, ResourceQuota, limits_of
from gpuslice.teams.standing import Standings
from gpuslice_cli.fleet.source import Source, list_if_allowed, resource_aliases

BOUND = {"fieldSelector": f"spec.nodeName!=,{paths.UNFINISHED}"}
_CPU_KEYS = CPU, f"requests.{CPU}", f"limits.{CPU}"


class _Status(Fields):
    hard: dict[str, Quantity] = {}
    used: dict[str, Quantity] = {}


class CountedQuota(ResourceQuota):
    """With what Kubernetes itself has counted."""

    status: _Status = msgspec.field(default_factory=_Status)

    def covers(self, pod: Pod) -> bool:
        scopes = [Requirement("Exists", scope_name=name) for name in self.spec.scopes]
        scopes += self.spec.scope_selector.match_expressions
        return Limit("", "", "", 0, 0, scopes).covers(account_of(pod))


class NamespaceQuotas(NamedTuple):
    quotas: Sequence[CountedQuota] = ()
    # Our own limits in them, and the bound pods if there is any such limit.
    limits: Sequence[Limit] = ()
    pods: Sequence[Pod] = ()

    def room_to_create(
        self, pod: Pod, usage: Quantities, created: Sequence[tuple[Pod, Quantities]] = ()
    ) -> tuple[int, str]:
        """How many such pods the API server would accept, and why no more.

        created: other pods that are taken to have come, each with the usage of all its replicas.
        """
        found = [(sys.maxsize, "")]
        for quota in (each for each in self.quotas if each.covers(pod)):
            used = quantities_in(quota.status.used, _CPU_KEYS)
            for key, hard in quantities_in(quota.status.hard, _CPU_KEYS).items():
                if needed := usage.get(key):
                    more = sum(its.get(key, 0) for other, its in created if quota.covers(other))
                    cause = (
                        f"the ResourceQuota {quota.metadata.name} has too little of its "
                        f"{quota.status.hard[key]} {key} left"
                    )
                    found.append((max(hard - used.get(key, 0) - more, 0) // needed, cause))
        return min(found)


def usage_of(pod: Pod) -> dict[str, int]:
    """By a ResourceQuota's key, what Kubernetes counts when the pod is created."""

    def by_limits(containers: Iterable[Container]) -> list[Container]:
        return [replace(c, resources=Resources(requests=c.resources.limits)) for c in containers]

    spec = pod.spec
    limited = replace(
        spec,
        containers=by_limits(spec.containers),
        init_containers=by_limits(spec.init_containers),
        resources=spec.resources and Resources(requests=spec.resources.limits),
    )
    requests, limits = requests_of(pod), requests_of(Pod(limited))
    return {
        "count/pods": 1,
        **{name: amount for name, amount in requests.items() if "/" not in name},
        **{f"requests.{name}": amount for name, amount in requests.items() if name != PODS},
        **{f"limits.{name}": limits.get(name, 0) for name in (CPU, MEMORY, "ephemeral-storage")},
    }


async def read_quotas(api: Api, namespace: str) -> NamespaceQuotas | None:
    """None if the user may not."""
    quotas = await list_if_allowed(api, paths.namespaced(namespace, "resourcequotas"), CountedQuota)
    if quotas is None:
        return None
    aliases = await resource_aliases(api) if quotas else {}
    if not (limits := [limit for quota in quotas for limit in limits_of(quota, aliases)]):
        return NamespaceQuotas(quotas)
    pods = await list_if_allowed(api, paths.namespaced(namespace, "pods"), Pod, BOUND)
    return None if pods is None else NamespaceQuotas(quotas, limits, pods)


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
        occupant.is_sum for view in fleet for gpu in view.cards for occupant in gpu.tenants
    )
    add_quotas(
        state,
        every if every and sees_all else own.quotas,
        await resource_aliases(api) if every else {},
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
    ranges = await list_if_allowed(api, paths.namespaced(namespace, "limitranges"), LimitRange)
    return Bounds(
        allowance, Ranges.of(ranges, await resource_aliases(api)) if ranges else NO_RANGES
    )
