"""A node on which pending pods are packed in advance. It is either new, or yet to be asked for."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from extender.autoscaling.planning.demand import Demand
from gpuslice.allocations.arrangement import tightest
from gpuslice.autoscaling.pools import Pool
from gpuslice.gpus.allocation import peak_loads
from gpuslice.gpus.fit import Amounts, capacity, left_after
from gpuslice.gpus.inventory import Gpu
from gpuslice.objects.footprint import Footprint
from gpuslice.objects.node import NodeLimits
from gpuslice.objects.node_rules import NodeConstraints
from gpuslice.teams.accounts import Charges, charges_of
from gpuslice.teams.quota import Allowance

_PLENTY = 1 << 40


@dataclass(eq=False)
class PlannedNode:
    pool: str
    gpus: Sequence[Gpu]
    free: Sequence[Amounts]
    free_cpu_and_ram: Footprint
    # Of a node that exists.
    name: str = ""
    labels: Mapping[str, str] = field(default_factory=dict)
    limits: NodeLimits | None = None
    # Of one that does not: what its placeholder requires, and the one owner that may use it.
    constraints: NodeConstraints | None = None
    only_for: str = ""
    pods: tuple[Demand, ...] = ()

    @classmethod
    def empty(cls, name: str, pool: Pool) -> "PlannedNode":
        gpus = pool.node_gpus
        return cls(name, gpus, [*map(capacity, gpus)], room_in(pool.allocatable, Footprint()))

    @property
    def gpus_used(self) -> int:
        return sum(room != capacity(gpu) for gpu, room in zip(self.gpus, self.free, strict=True))

    @property
    def footprint(self) -> Footprint:
        """If no node came, their sum may be more than any has. Then one pod's has to do."""
        amounts = zip(*(each.footprint_on(self.gpus) for each in self.pods), strict=True)
        return Footprint(*map(max if self.only_for else sum, amounts))

    def take(self, demand: Demand, allowance: Allowance, only_for: str = "") -> Charges | None:
        """What the pod's quota is charged. None if it does not fit here."""
        amounts = zip(self.free_cpu_and_ram, demand.footprint_on(self.gpus), strict=True)
        cpu, ram = (has - asked for has, asked in amounts)
        if cpu < 0 or ram < 0 or not self._admits(demand, only_for):
            return None
        found = tightest(demand.request, self.gpus, self.free, allowance)
        if isinstance(found, str):
            return None
        loads = peak_loads(found, demand.request.phases)
        self.free = left_after(self.free, self.gpus, loads)
        self.free_cpu_and_ram, self.pods = Footprint(cpu, ram), (*self.pods, demand)
        return charges_of(loads, self.gpus)

    def _admits(self, demand: Demand, only_for: str) -> bool:
        namespace = demand.account.namespace
        if demand.keeps_apart and any(
            each.keeps_apart and each.account.namespace == namespace for each in self.pods
        ):
            return False
        if self.limits:
            return demand.constraints.admit(self.name, self.labels, self.limits)
        ours, its = self.constraints, demand.by_pool.get(self.pool)
        if not ours or not its or only_for != self.only_for:
            return False
        # Any node that suits the placeholder must suit it, and no other pod's wish hold it back.
        has_known_taints = demand.pools.by_name[self.pool].taints is not None
        return (its.selector, its.affinity) == (ours.selector, ours.affinity) and (
            has_known_taints or all(each in its.tolerations for each in ours.tolerations)
        )


def room_in(allocatable: Footprint, requested: Footprint) -> Footprint:
    amounts = zip(allocatable, requested, strict=True)
    return Footprint(*(max(has - asked, 0) if has else _PLENTY for has, asked in amounts))
