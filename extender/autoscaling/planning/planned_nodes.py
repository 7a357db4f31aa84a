"""A node on which pending pods are packed in advance. It is either new, or yet to be asked for."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from extender.autoscaling.planning.demand import Demand
from gpuslice.allocations.arrangement import tightest
from gpuslice.autoscaling.pools import Pool
from gpuslice.gpus.allocation import peak_loads
from gpuslice.gpus.fit import Amounts, capacity, left_after
from gpuslice.gpus.inventory import Gpu
from gpuslice.objects.node import NodeLimits
from gpuslice.objects.node_rules import NodeConstraints
from gpuslice.objects.pod import HostPort
from gpuslice.objects.pod_terms import Term
from gpuslice.objects.resources import Quantities, total_of
from gpuslice.teams.accounts import Charges, charges_of
from gpuslice.teams.quota import Allowance


@dataclass(eq=False)
class PlannedNode:
    pool: str
    gpus: Sequence[Gpu]
    free: Sequence[Amounts]
    # What is left of the other resources. One that is not named is taken to be plentiful.
    room: Quantities
    # Of a node that exists.
    name: str = ""
    labels: Mapping[str, str] = field(default_factory=dict)
    limits: NodeLimits | None = None
    # Until it is, some of its device plugins may still be starting.
    is_in_use: bool = False
    # Of one that does not: what its placeholder requires, and the one owner that may use it.
    constraints: NodeConstraints | None = None
    only_for: str = ""
    pods: tuple[Demand, ...] = ()
    # Of the pods that are planned on it, and the ports also of those that it runs.
    anti_affinity: frozenset[Term] = frozenset()
    ports: tuple[HostPort, ...] = ()

    @classmethod
    def empty(cls, name: str, pool: Pool) -> "PlannedNode":
        gpus = pool.node_gpus
        return cls(name, gpus, [*map(capacity, gpus)], pool.allocatable)

    @property
    def gpus_used(self) -> int:
        return sum(room != capacity(gpu) for gpu, room in zip(self.gpus, self.free, strict=True))

    @property
    def requests(self) -> Quantities:
        """Returns what to ask for. If no node came, their sum may be more than any has."""
        asked = [demand.requests_on(self.gpus) for demand in self.pods]
        total = total_of(asked)
        if not self.only_for:
            return total
        return {name: max(requests.get(name, 0) for requests in asked) for name in total}

    def take(self, demand: Demand, allowance: Allowance, only_for: str = "") -> Charges | None:
        """Returns what the pod's quota is charged, or None if it does not fit here."""
        asked = demand.requests_on(self.gpus)
        room = {name: left - asked.get(name, 0) for name, left in self.room.items()}
        if min(room.values(), default=0) < 0 or not self._admits(demand, only_for):
            return None
        found = tightest(demand.request, self.gpus, self.free, allowance)
        if isinstance(found, str):
            return None
        loads = peak_loads(found, demand.request.phases)
        self.free = left_after(self.free, self.gpus, loads)
        self.room, self.pods = room, (*self.pods, demand)
        self.anti_affinity = self.anti_affinity.union(demand.anti_affinity)
        self.ports += demand.ports
        return charges_of(loads, self.gpus)

    def _clashes_with(self, demand: Demand) -> bool:
        return (
            any(own.clashes_with(port) for own in demand.ports for port in self.ports)
            or any(map(demand.is_selected_by, self.anti_affinity))
            or any(pod.is_selected_by(term) for term in demand.anti_affinity for pod in self.pods)
        )

    def _admits(self, demand: Demand, only_for: str) -> bool:
        if self._clashes_with(demand):
            return False
        if self.limits:
            lacks_device = self.is_in_use and demand.devices - self.room.keys()
            return not lacks_device and demand.constraints.admit(
                self.name, self.labels, self.limits
            )
        ours, its = self.constraints, demand.by_pool.get(self.pool)
        if not ours or not its or only_for != self.only_for:
            return False
        # Any node that suits the placeholder must suit it, and no other pod's wish hold it back.
        pool = demand.pools.by_name[self.pool]
        first = self.pods[0] if self.pods else demand
        unstated = (demand.devices ^ first.devices) - pool.resources.keys()
        if unstated or demand.mutual_terms != first.mutual_terms:
            return False
        has_known_taints = pool.taints is not None
        return (its.selector, its.affinity) == (ours.selector, ours.affinity) and (
            has_known_taints or all(each in its.tolerations for each in ours.tolerations)
        )
