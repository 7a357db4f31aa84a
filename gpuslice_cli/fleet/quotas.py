"""A namespace's LimitRanges and ResourceQuotas, and what its pods have used of the quotas."""

import sys
from collections.abc import Iterable, Iterator, Mapping, Sequence

import msgspec
from msgspec.structs import replace

from gpuslice.allocations.assignment import assignment_of
from gpuslice.allocations.overview import NodeView
from gpuslice.kube import paths
from gpuslice.kube.client import Api
from gpuslice.objects.pod import Container, Fields, Pod, Quantity, Resources
from gpuslice.objects.resources import CPU, MEMORY, PODS, Quantities, quantities_in, requests_of
from gpuslice.objects.selectors import Requirement
from gpuslice.requests.limit_ranges import LimitRange, Ranges, entries_of
from gpuslice.teams.accounts import Account, Accounts, Charges, account_of, charges_of
from gpuslice.teams.quota import Allowance, Limit, Quotas, ResourceQuota, limits_of
from gpuslice_cli.fleet.source import list_if_allowed, resource_aliases

Charged = tuple[Account, Charges]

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


class NamespaceQuotas:
    def __init__(
        self,
        quotas: Sequence[CountedQuota],
        charged: dict[str, Charged],
        aliases: Mapping[str, str] = {},
    ) -> None:
        """charged: by the pod's name."""
        self.quotas = quotas
        self._charged = charged
        self._aliases = aliases

    def allowance(
        self, account: Account, without: Iterable[str] = (), planned: Iterable[Charged] = ()
    ) -> Allowance:
        """without: the names of pods that are taken to have gone."""
        accounts, gone = Accounts(), set(without)
        for each in (*(c for name, c in self._charged.items() if name not in gone), *planned):
            accounts.add(*each, 1)
        quotas = Quotas(accounts)
        for quota in self.quotas:
            quotas.put(account.namespace, quota.metadata.uid, limits_of(quota, self._aliases))
        return quotas.allowance(account)

    def for_created_pods(self) -> "NamespaceQuotas":
        """Without Kubernetes' own limits, towards which such pods count already."""
        quotas = [replace(each, status=_Status()) for each in self.quotas]
        return NamespaceQuotas(quotas, self._charged, self._aliases)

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


NO_LIMITS = NamespaceQuotas([], {})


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


async def read_quotas(
    api: Api, namespace: str, fleet: Sequence[NodeView]
) -> NamespaceQuotas | None:
    """None if the user may not."""
    quotas = await list_if_allowed(api, paths.namespaced(namespace, "resourcequotas"), CountedQuota)
    if quotas is None:
        return None
    aliases = await resource_aliases(api) if quotas else {}
    if not any(limits_of(each, aliases) for each in quotas):
        return NamespaceQuotas(quotas, {})
    bound = {"fieldSelector": f"spec.nodeName!=,{paths.UNFINISHED}"}
    pods = await list_if_allowed(api, paths.namespaced(namespace, "pods"), Pod, bound)
    return None if pods is None else NamespaceQuotas(quotas, dict(_charged(pods, fleet)), aliases)


async def read_ranges(api: Api, namespace: str) -> Ranges:
    """Empty if the user may not."""
    found = await list_if_allowed(api, paths.namespaced(namespace, "limitranges"), LimitRange)
    aliases = await resource_aliases(api) if found else {}
    return Ranges(entry for each in found or () for entry in entries_of(each, aliases))


def _charged(pods: Iterable[Pod], fleet: Sequence[NodeView]) -> Iterator[tuple[str, Charged]]:
    gpus = {each.name: each.cards for each in fleet}
    for pod in pods:
        if (assignment := assignment_of(pod)) and assignment.account:
            charges = assignment.from_plugin or charges_of(
                assignment.loads, gpus.get(assignment.node, ())
            )
            yield pod.metadata.name, (assignment.account, charges)
