"""The nodes that the pools have, and which of them are still new to the pending pods."""

from collections import Counter
from collections.abc import Container, Iterator
from dataclasses import dataclass, field

from extender.autoscaling.planning.packing import PlannedNode
from gpuslice.autoscaling.pools import Pools
from gpuslice.gpus.fit import free_beside
from gpuslice.objects import names
from gpuslice.objects.resources import CPU, MEMORY
from gpuslice.objects.units import MIB
from gpuslice.scheduling.placer import Placer
from gpuslice.scheduling.state.pending import unix_time_of

# The scheduler has this long to use a node after its last change. Its back-off is at most 10 s.
SETTLE_SECONDS = 30
# How long a node may take to offer its GPUs. The cluster autoscaler allows the same.
STARTUP_SECONDS = 900


@dataclass
class PoolNode:
    pool: str
    changed_at: float
    # When it was created, or a placeholder last landed on it.
    arrived_at: float
    is_usable: bool = False
    has_shares: bool = False
    # Since when pending pods have been counting on it, and their owners.
    counted_on_at: float = 0
    owners: set[str] = field(default_factory=set)

    def is_arriving(self, now: float) -> bool:
        if self.is_usable or self.has_shares:
            return now < max(self.changed_at, self.counted_on_at) + SETTLE_SECONDS
        # Until a placeholder has landed, the autoscaler itself counts the node against it.
        return self.counted_on_at > 0 and now < self.arrived_at + STARTUP_SECONDS


class PoolNodes:
    def __init__(self, placer: Placer) -> None:
        self._placer = placer
        self.by_name: dict[str, PoolNode] = {}
        # By node, the labels by which its pool was last found.
        self._judged: dict[str, object] = {}
        self._pools: Pools | None = None

    def review(
        self, pools: Pools, landed: Container[str], now: float, unix_time: float
    ) -> Iterator[None]:
        """`landed` has the nodes to which a placeholder has just been bound."""
        facts, ledger = self._placer.facts, self._placer.ledger
        if pools is not self._pools:
            self._pools, self._judged = pools, {}
        for name in self._judged.keys() - facts.labels.keys():
            del self._judged[name]
        self.by_name = {name: own for name, own in self.by_name.items() if name in facts.labels}
        for name in list(facts.labels):
            if (labels := facts.labels.get(name)) is None:
                continue
            if self._judged.get(name) is not labels:
                self._judged[name] = labels
                self._note_change(name, pools.of_node(labels), now, unix_time)
            if node := self.by_name.get(name):
                state = ledger.states().get(name)
                has_slots = facts.limits[name].allocatable.get(names.SLOT, 0) > 0
                is_usable = bool(state and not state.closed and has_slots)
                has_shares = self.has_shares(name)
                if is_usable > node.is_usable or has_shares > node.has_shares or name in landed:
                    node.changed_at = now
                if name in landed:
                    node.arrived_at = node.counted_on_at = now
                node.is_usable, node.has_shares = is_usable, has_shares
                yield

    def has_shares(self, name: str) -> bool:
        """It counts reserved and held shares too, and those that cannot be read."""
        ledger = self._placer.ledger
        return name in ledger.claims or any(
            each.loads or each.fault for each in ledger.assignments_on(name).values()
        )

    def counts(self) -> Counter[str]:
        return Counter(node.pool for node in self.by_name.values())

    def planned(self, name: str, pools: Pools) -> PlannedNode | None:
        """A node with no share counts for what its pool promises. If it has less, that shows."""
        facts, node = self._placer.facts, self.by_name.get(name)
        if name not in facts.limits:
            return None
        if node and not self.has_shares(name):
            planned = PlannedNode.empty(node.pool, pools.by_name[node.pool])
        else:
            state = self._placer.ledger.states().get(name)
            if not state or state.closed:
                return None
            reserved = self._placer.ledger.reserved_gpus.get(name, ())
            free = [
                (0, 0, 0) if gpu.id in reserved else free_beside(load, gpu)
                for gpu, load in zip(state.gpus, state.promised, strict=True)
            ]
            room = {**facts.free_on(name)}
            # The ledger also counts the pods that are on their way there.
            for resource, unit, has, asked in zip(
                (CPU, MEMORY), (1, MIB), state.allocatable, state.requested, strict=True
            ):
                if has:
                    room[resource] = (has - asked) * unit
            room = {resource: max(left, 0) for resource, left in room.items()}
            planned = PlannedNode(node.pool if node else "", state.gpus, free, room, is_in_use=True)
            planned.ports = tuple(
                port for pod in facts.pods.on(name).values() for port in pod.ports
            )
        planned.name, planned.labels, planned.limits = name, facts.labels[name], facts.limits[name]
        return planned

    def _note_change(self, name: str, pool: str, now: float, unix_time: float) -> None:
        known = self.by_name.pop(name, None)
        if known and known.pool == pool:
            known.changed_at, self.by_name[name] = now, known
        elif pool:
            age = max(unix_time - unix_time_of(self._placer.facts.created[name]), 0)
            self.by_name[name] = PoolNode(pool, now, now - age)
