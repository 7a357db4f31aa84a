"""A namespace's LimitRanges and ResourceQuotas, and what its pods have used of the quotas."""

import sys
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import msgspec
from msgspec.structs import replace

from gpuslice.allocations.overview import NodeView
from gpuslice.explain.bounds import Bounds, plain_account
from gpuslice.kube import paths
from gpuslice.kube.client import Api
from gpuslice.objects.pod import Container, Fields, Pod, Quantity, Resources
from gpuslice.objects.resources import CPU, MEMORY, PODS, Quantities, quantities_in, requests_of
from gpuslice.objects.selectors import Requirement
from gpuslice.requests.limit_ranges import NO_RANGES, LimitRange, Ranges
from gpuslice.scheduling.loading import add_overview, state_of
from gpuslice.teams.accounts import account_of
from gpuslice.teams.quota import UNLIMITED, Limit, ResourceQuota, limits_of
from gpuslice_cli.fleet.source import list_if_allowed, resource_aliases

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


async def read_bounds(api: Api, namespace: str, fleet: Sequence[NodeView]) -> Bounds:
    """Returns what a namespace allows a plain GPU pod, as far as the user may read that."""
    allowance = UNLIMITED
    if (found := await read_quotas(api, namespace)) and found.limits:
        state = state_of(found.pods)
        add_overview(state, fleet)
        state.ledger.set_limits(namespace, "", list(found.limits))
        allowance = state.ledger.quotas.allowance(plain_account(namespace))
    ranges = await list_if_allowed(api, paths.namespaced(namespace, "limitranges"), LimitRange)
    return Bounds(
        allowance, Ranges.of(ranges, await resource_aliases(api)) if ranges else NO_RANGES
    )
