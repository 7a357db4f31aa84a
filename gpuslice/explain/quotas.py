"""What a namespace's ResourceQuotas and LimitRanges leave for a pod, and the words for that."""

import sys
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import msgspec
from msgspec.structs import replace

from gpuslice.allocations.overview import GpuView, NodeView
from gpuslice.objects import names
from gpuslice.objects.pod import Container, Fields, Pod, Quantity, Resources
from gpuslice.objects.resources import CPU, MEMORY, PODS, Quantities, quantities_in, requests_of
from gpuslice.objects.selectors import Requirement
from gpuslice.objects.words import quantity
from gpuslice.requests.limit_ranges import NO_RANGES, LimitRange, Ranges
from gpuslice.teams.accounts import Charges, account_of
from gpuslice.teams.quota import MEMORY as GPU_MEMORY
from gpuslice.teams.quota import OUTSIDERS, UNLIMITED, Allowance, Limit, ResourceQuota

_CPU_KEYS = CPU, f"requests.{CPU}", f"limits.{CPU}"


class Admission(NamedTuple):
    """What the LimitRanges ask of an edited pod."""

    ranges: Ranges = NO_RANGES
    # The least that it may request of CPU, RAM and the like.
    least: Quantities = {}

    @classmethod
    def of(cls, ranges: Ranges, limit_ranges: Iterable[LimitRange]) -> "Admission":
        least: dict[str, int] = {}
        for item in (item for each in limit_ranges for item in each.spec.limits or ()):
            for name, amount in quantities_in(item.min).items():
                least[name] = max(amount, least.get(name, 0))
        return cls(ranges, least)


class Bounds(NamedTuple):
    """What one namespace allows."""

    allowance: Allowance = UNLIMITED
    ranges: Ranges = NO_RANGES

    def largest_on(self, node: NodeView, gpu: GpuView) -> tuple[int, int]:
        memory, cores = node.largest_on(gpu, self.allowance)
        if not self.ranges or node.mode != "shares":
            return memory, cores
        return self.ranges.largest(gpu.vendor, gpu.memory_mib, memory, cores)


NO_BOUNDS = Bounds()


class Excess(NamedTuple):
    limit: Limit
    left: int
    needed: int


def exceeded(allowance: Allowance, phases: Sequence[Charges]) -> list[Excess]:
    """Takes what would be charged in each phase of a pod's life."""
    needs = (
        Excess(limit, left, max(map(limit.part_of, phases))) for limit, left in allowance.limits
    )
    return [excess for excess in needs if excess.needed > max(excess.left, 0)]


def over_limit(limit: Limit, left: int, needed: int) -> tuple[str, str]:
    """Returns the cause and its remedy."""
    shown = quantity if limit.amount == GPU_MEMORY else str
    has, needs = shown(max(left, 0)), f"and the pod needs {shown(needed)}"
    if limit.holder == OUTSIDERS:
        remedy = f'annotate a ResourceQuota of its namespace with {names.WEIGHT}: "1", to borrow'
        return f"it {limit.objection}. Only {has} is guaranteed to nobody, {needs}", remedy
    if limit.holder:
        remedy = f"raise {limit.key} of its department by {shown(needed - left)}"
        return f"its department has {has} of {limit.key} left, {needs}", remedy
    return (
        f"the ResourceQuota {limit.quota} has {has} of its {shown(limit.most)} {limit.key} left, "
        + needs,
        f"raise {limit.key} of {limit.quota} to {shown(limit.most - left + needed)}",
    )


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
        """Returns how many such pods the API server would accept, and why no more.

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
    """Returns by a ResourceQuota's key what Kubernetes counts when the pod is created."""

    def by_limits(containers: Iterable[Container]) -> list[Container]:
        return [replace(c, resources=Resources(requests=c.resources.limits)) for c in containers]

    spec = pod.spec
    limited = replace(
        spec,
        containers=by_limits(spec.containers),
        init_containers=by_limits(spec.init_containers),
        resources=spec.resources and Resources(requests=spec.resources.limits),
    )
    requests, most = requests_of(pod), requests_of(Pod(limited))
    return {
        "count/pods": 1,
        **{name: amount for name, amount in requests.items() if "/" not in name},
        **{f"requests.{name}": amount for name, amount in requests.items() if name != PODS},
        **{f"limits.{name}": most.get(name, 0) for name in (CPU, MEMORY, "ephemeral-storage")},
    }
