"""Whether a pod may be moved now, and where its replacement can go."""

from collections.abc import Sequence

from msgspec.structs import replace

from gpuslice.allocations.disruption import AllocatedPod
from gpuslice.allocations.moves import NOT_MOVABLE, RESTING, StoredMove, request_as_allocated
from gpuslice.gpus.allocation import Allocation, peak_loads
from gpuslice.objects.node_rules import PodWithRules
from gpuslice.objects.resources import CPU, MEMORY, NOTHING, footprint_of, requests_of
from gpuslice.scheduling.placement.node_check import best_admitted
from gpuslice.scheduling.placer import Placer
from gpuslice.scheduling.state.gangs import Member
from gpuslice.scheduling.state.moves import allocation_on
from gpuslice.scheduling.state.pending import QueuePosition
from gpuslice.scheduling.transaction import Snapshot
from gpuslice.teams.accounts import account_of, charges_of

# Behind every pending pod, so that the GPUs that are reserved for any are left alone.
_LAST = QueuePosition(1 << 40, 0)
_NODES_TRIED = 8


def obstacle_to_moving(placer: Placer, pod: AllocatedPod, unix_time: float) -> str:
    """Returns why the pod may not be moved now, or nothing."""
    moves, uid = placer.moves, pod.uid
    if not (
        pod.namespace in moves.movable_namespaces if pod.is_movable is None else pod.is_movable
    ):
        return NOT_MOVABLE
    is_going = pod.is_leaving or uid in placer.evictions.victims or uid in moves.by_uid
    if is_going or uid in placer.records.by_uid:
        return "it is being moved, or is terminating"
    is_replacement = any(move.replacement == uid for move in moves.by_uid.values())
    if is_replacement or moves.progress.resting.get(uid, 0) > unix_time:
        return RESTING
    return "its eviction was refused" if uid in placer.evictions.spared else ""


class Relocation:
    """Finds room for the replacement of one bound pod."""

    def __init__(self, cluster: Snapshot, pod: PodWithRules) -> None:
        self._cluster, self._pod, self._own = cluster, pod, pod.spec.node_name
        state = cluster.ledger.states().get(self._own)
        self.request = request_as_allocated(pod, state.gpus if state else ())
        self.stays_on_its_node = pod.has_other_rules or cluster.facts.is_repelled(pod)
        member = Member(pod, self.request, footprint_of(pod), is_guessed=True)
        self._check = cluster.check(member, can_wait=False)
        # The quota or guarantee that last forbade a place with room.
        self.objection = ""

    def to_fullest(self) -> StoredMove | None:
        """Chooses the fullest GPU with room, so that the move leaves the fleet more compact."""
        cluster, own = self._cluster, [self._own]
        if not self.request:
            return None
        request = replace(self.request, policy="binpack", node_policy="")
        anywhere = own if self.stays_on_its_node else cluster.ledger.inventories
        # On its own node, it leaves its CPU and RAM to its replacement.
        for some, footprint in ((anywhere, footprint_of(self._pod)), (own, NOTHING)):
            rank = cluster.ranker(request, footprint, None, _LAST)
            nodes = [node for node in some if node in cluster.facts.limits]
            for _ in range(_NODES_TRIED):
                node, ranking = best_admitted(rank, nodes, self._check)
                if not node:
                    break
                if move := self._checked(node, ranking.allocation(node)):
                    return move
                nodes.remove(node)
        return None

    def to(self, node: str, gpus: Sequence[str]) -> StoredMove | None:
        ledger = self._cluster.ledger
        if not self.request or (self.stays_on_its_node and node != self._own):
            return None
        if node not in self._cluster.facts.limits or not self._check.admits(node):
            return None
        ids = set(gpus).difference(ledger.reserved_gpus.get(node, ()))
        allocation = allocation_on(ledger, self.request, node, ids)
        return self._checked(node, allocation) if allocation else None

    def _checked(self, node: str, allocation: Allocation) -> StoredMove | None:
        ledger, pod, about = self._cluster.ledger, self._pod, self._pod.metadata
        old, controller = ledger.assignment(about.uid), about.controller
        if not (old and controller and self.request):
            return None
        loads, states = peak_loads(allocation, self.request.phases), ledger.states()
        if node == old.node and loads == old.loads:
            return None
        given_back = [
            (gpu, (-memory, -cores, -count))
            for gpu, (memory, cores, count) in charges_of(old.loads, states[old.node].gpus)
        ]
        allowance = ledger.teams.allowance(account_of(pod)).after(given_back)
        self.objection = allowance.objection(charges_of(loads, states[node].gpus))
        if self.objection:
            return None
        neighbours = map(self._cluster.pods.get, ledger.assignments_on(node))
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
            other_requests={k: n for k, n in requests_of(pod).items() if k not in (CPU, MEMORY)},
            account=account_of(pod),
            siblings=[e.uid for e in neighbours if e and e.controller == controller.uid],
        )
