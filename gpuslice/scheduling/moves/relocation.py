"""Whether a pod may be moved now, and where its replacement can go."""

from collections.abc import Container, Generator, Sequence

from msgspec.structs import replace

from gpuslice.allocations.disruption import AllocatedPod
from gpuslice.allocations.moves import RESTING, StoredMove, request_as_allocated
from gpuslice.gpus.allocation import Allocation, peak_loads
from gpuslice.objects.footprint import NOTHING, footprint_of
from gpuslice.objects.node_rules import NodeConstraints, PodWithRules, node_requests_of
from gpuslice.objects.resources import PODS
from gpuslice.scheduling.placer import Placer
from gpuslice.scheduling.state.moves import allocation_on
from gpuslice.scheduling.state.pending import QueuePosition
from gpuslice.teams.accounts import account_of, charges_of

# Behind every pending pod, so that the GPUs that are reserved for any are left alone.
_LAST = QueuePosition(1 << 40, 0)
_NODES_TRIED = 8
_NODES_A_STEP = 100


class MoveRules:
    def __init__(self, placer: Placer) -> None:
        self._placer = placer
        self.movable_namespaces: set[str] = set()
        # The uids of pods that have replaced a moved one, and of those whose eviction was refused.
        self.resting: Container[str] = ()
        self.spared: Container[str] = ()

    @property
    def has_any_movable(self) -> bool:
        return bool(self.movable_namespaces or self._placer.allocated_pods.opted_in)

    def obstacle(self, pod: AllocatedPod) -> str:
        """Why it may not be moved now, or nothing."""
        placer, uid = self._placer, pod.uid
        is_movable = pod.is_movable
        if not (pod.namespace in self.movable_namespaces if is_movable is None else is_movable):
            return "it is not movable"
        if pod.is_leaving or uid in placer.moves.by_uid or uid in placer.records.by_uid:
            return "it is being moved, or is terminating"
        if uid in self.resting or any(m.replacement == uid for m in placer.moves.by_uid.values()):
            return RESTING
        return "its eviction was refused" if uid in self.spared else ""


class Relocation:
    """Of one bound pod."""

    def __init__(self, placer: Placer, pod: PodWithRules) -> None:
        self._placer, self.pod = placer, pod
        state = placer.ledger.states().get(pod.spec.node_name)
        self._request = request_as_allocated(pod, state.cards if state else ())
        self._constraints = NodeConstraints.of(pod)
        self._stays_on_its_node = pod.has_other_rules or placer.facts.is_repelled(pod)

    @property
    def kind(self) -> object:
        """The same for pods that are admitted by the same nodes."""
        return self._stays_on_its_node and self.pod.spec.node_name, self._constraints.key

    def admitting_nodes(self) -> Generator[None, None, list[str]]:
        own, nodes = self.pod.spec.node_name, []
        for count, node in enumerate(
            [own] if self._stays_on_its_node else [*self._placer.ledger.inventories]
        ):
            nodes += [node] * self._is_admitted_by(node)
            if not count % _NODES_A_STEP:
                yield
        return nodes

    def to_best_of(self, nodes: Sequence[str]) -> StoredMove | None:
        """The fullest GPU with room, so that the move leaves the fleet more compact."""
        if not self._request:
            return None
        request, own = (
            replace(self._request, policy="binpack", node_policy=""),
            self.pod.spec.node_name,
        )
        # On its own node, it leaves its CPU and RAM to its replacement.
        for some, footprint in ((nodes, footprint_of(self.pod)), ([own] * (own in nodes), NOTHING)):
            ranking = self._placer.rank_nodes(request, some, footprint, position=_LAST)
            for node in ranking.best(_NODES_TRIED, checks_cpu_and_ram=True):
                if move := self._checked(node, ranking.allocation(node)):
                    return move
        return None

    def to(self, node: str, gpus: Sequence[str]) -> StoredMove | None:
        ledger = self._placer.ledger
        if not self._request or (self._stays_on_its_node and node != self.pod.spec.node_name):
            return None
        ids = set(gpus).difference(ledger.reserved_gpus.get(node, ()))
        allocation = allocation_on(ledger, self._request, node, ids)
        return self._checked(node, allocation) if allocation else None

    def _is_admitted_by(self, node: str) -> bool:
        facts = self._placer.facts
        limits = facts.limits.get(node)
        return bool(limits and self._constraints.admit(node, facts.labels[node], limits))

    def _checked(self, node: str, allocation: Allocation) -> StoredMove | None:
        placer, pod, about = self._placer, self.pod, self.pod.metadata
        ledger, old, controller = (
            placer.ledger,
            placer.ledger.assignment(about.uid),
            about.controller,
        )
        if not (old and controller and self._request and self._is_admitted_by(node)):
            return None
        loads, states = peak_loads(allocation, self._request.phases), ledger.states()
        if node == old.node and loads == old.loads:
            return None
        if node != old.node and not self._has_resources(node):
            return None
        given_back = [
            (vendor, (-memory, -cores, -count))
            for vendor, (memory, cores, count) in charges_of(old.loads, states[old.node].cards)
        ]
        allowance = ledger.quotas.allowance(account_of(pod)).after(given_back)
        if allowance.objection(charges_of(loads, states[node].cards)):
            return None
        neighbours = map(placer.allocated_pods.by_uid.get, ledger.assignments_on(node))
        return StoredMove(
            uid=about.uid,
            namespace=about.namespace,
            name=about.name,
            controller=controller.uid,
            keeps_name=controller.kind == "StatefulSet",
            grace_seconds=pod.spec.termination_grace_period_seconds,
            node=node,
            loads=loads,
            footprint=footprint_of(pod),
            account=account_of(pod),
            siblings=[e.uid for e in neighbours if e and e.controller == controller.uid],
        )

    def _has_resources(self, node: str) -> bool:
        placer = self._placer
        free = dict(placer.facts.free_on(node))
        arriving = sum(
            uid not in placer.facts.requests.get(node, ())
            for uid in placer.ledger.assignments_on(node)
        )
        free[PODS] = free.get(PODS, 0) - arriving
        return placer.has_cpu_and_ram(node, footprint_of(self.pod)) and all(
            amount <= free.get(name, 0) for name, amount in node_requests_of(self.pod).items()
        )
