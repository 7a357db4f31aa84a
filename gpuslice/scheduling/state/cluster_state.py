"""What the extender knows of the cluster, and how the watch and its own writes change that.

Every Binding names the version of the pod that it was planned for. So once the pod is seen
unbound at another version, that write is dead and its share can be given away.
"""

from collections.abc import Sequence
from dataclasses import dataclass

from gpuslice.allocations.assignment import Assignment, assignment_of
from gpuslice.allocations.disruption import AllocatedPod, allocated_pod_of
from gpuslice.allocations.moves import StoredMove
from gpuslice.gpus.inventory import Gpu, Inventory
from gpuslice.gpus.request import Request
from gpuslice.objects import names
from gpuslice.objects.footprint import NOTHING
from gpuslice.objects.pod import Metadata, Pod
from gpuslice.requests.parsing import read_request
from gpuslice.scheduling.preemption import Plan
from gpuslice.scheduling.state.allocated_pods import AllocatedPods
from gpuslice.scheduling.state.gangs import Gangs
from gpuslice.scheduling.state.ledger import Ledger
from gpuslice.scheduling.state.moves import ActiveMoves
from gpuslice.scheduling.state.node_facts import NodeFacts
from gpuslice.scheduling.state.pending import PendingPod, PendingQueue
from gpuslice.scheduling.state.records import QUEUED, Records, Reservation, Stage, Write
from gpuslice.scheduling.state.resizes import Resizes

# What the scheduler may need to try one pending pod again.
_SECONDS_A_RETRY = 0.02


@dataclass(frozen=True)
class Rules:
    default_policy: str = "packed"
    manage_whole_gpus: bool = False
    hold_seconds: float = 30
    preempts: bool = True
    # 0: never.
    reserve_after_seconds: float = 600
    binds_directly: bool = True
    scheduler_name: str = names.SCHEDULER
    # 0: no pod is moved.
    moves_per_minute: int = 30

    def is_our_profile(self, pod: Pod) -> bool:
        return pod.spec.scheduler_name.removesuffix(names.TICKET_PROFILE) == self.scheduler_name


class ClusterState:
    def __init__(self, rules: Rules) -> None:
        self.rules = rules
        self.ledger = Ledger()
        # Where our RAM holders are. The ledger counts their RAM with the shares.
        self.own_namespace = ""
        # The pods that are bound or have victims.
        self.allocated_pods = AllocatedPods()
        self.facts = NodeFacts()
        self.queue = PendingQueue()
        self.gangs = Gangs(self.request_of)
        self.moves = ActiveMoves(self.ledger)
        self.resizes = Resizes(self.ledger, self.queue)
        self.records = records = Records(self.ledger, self.allocated_pods, self.queue)
        self.waiting = records.view(lambda record: record.pending_pod, *QUEUED)
        self.grants = records.view(lambda record: record.hold, Stage.GRANTED)
        self.holds = records.view(lambda record: record.hold, Stage.HELD)
        self.writes = records.view(lambda record: record.write, Stage.BINDING)
        self.reservations = records.view(lambda record: record.reservation, Stage.PREEMPTING)
        # By node, until when the scheduler may not know of a pod that we have bound there unasked.
        self.unannounced: dict[str, float] = {}

    @property
    def seconds_to_retry(self) -> float:
        """How long the scheduler may take to ask about a pod that was requeued."""
        return self.rules.hold_seconds + len(self.queue) * _SECONDS_A_RETRY

    def request_of(self, pod: Pod) -> Request | None:
        return read_request(pod, manage_whole_gpus=self.rules.manage_whole_gpus)

    def gpus_on(self, node: str) -> Sequence[Gpu]:
        inventory = self.ledger.inventories.get(node)
        return inventory.cards if isinstance(inventory, Inventory) else ()

    def open_gpus_on(self, node: str) -> Sequence[Gpu]:
        """Empty while the node takes no pods."""
        state = self.ledger.states().get(node)
        return state.cards if state and not state.closed else ()

    def name_of(self, uid: str) -> AllocatedPod | Metadata | None:
        """Of any entry in the ledger."""
        if pod := self.allocated_pods.by_uid.get(uid):
            return pod
        if record := self.records.by_uid.get(uid):
            return record.pod
        return self.entries_without_a_pod().get(uid)

    def entries_without_a_pod(self) -> dict[str, Metadata]:
        """By key, the names under which the room for moves and growths is shown."""
        kept: list[tuple[str, str, StoredMove | Metadata]] = [
            *((m.key, "replacement", m.stored) for m in self.moves.by_uid.values()),
            *((r.key, "growth", r.pod.metadata) for r in self.resizes.by_uid.values()),
        ]
        return {key: Metadata(f"{kind} of {pod.name}", pod.namespace) for key, kind, pod in kept}

    def is_fixed(self, uid: str) -> bool:
        """Whether the pod is bound, or a Binding may yet land."""
        stage = self.records.stage_of(uid)
        return stage is Stage.BINDING or (not stage and uid in self.ledger.uids)

    # Preemption.

    def reserve(self, pending_pod: PendingPod, plan: Plan, expires: float) -> None:
        reservation = Reservation(
            plan.node, pending_pod.request, plan.victims + plan.leaving, expires
        )
        # The RAM that is held for a share depends on its pod's request.
        footprint = pending_pod.footprint if plan.node in self.ledger.unified_nodes else NOTHING
        assignment = Assignment(
            plan.node, plan.loads, "", footprint, pending_pod.account, is_reserved=True
        )
        self.records.preempt(pending_pod, reservation, assignment)

    def unreserve(self, uid: str) -> None:
        if uid in self.reservations:
            self.records.withdraw(uid)

    # What became of a write.

    def suspect(self, pod: Metadata, now: float) -> None:
        """An earlier process may have sent a Binding for this version of the pod."""
        self.records.send(Write(pod, now), self.ledger.assignment(pod.uid))

    def step_down(self) -> None:
        """Another replica places pods from now on. Writes stay until they are settled."""
        for uid in self.records.by_uid.keys() - self.writes.keys():
            self.forget(uid)
        self.gangs.step_down()
        for move in list(self.moves.by_uid.values()):
            self.moves.end(move)

    def refused(self, uid: str) -> None:
        if uid in self.writes:
            self.forget(uid)

    def denied(self, uid: str, now: float) -> None:
        """Refused by a policy, which will likely refuse it again."""
        if uid in self.writes:
            self.records.deny(uid, now)

    def settle(self, uid: str, current: Pod | None, now: float) -> bool:
        """Takes the pod as read after the write. False if the write may yet land."""
        write = self.writes.get(uid)
        if not write:
            return True
        if not current or current.metadata.uid != uid or current.finished:
            self.forget(uid)
        elif current.spec.node_name:
            # It stays a write until the watch shows it: an older list must not free it.
            self.records.send(Write(write.pod, now), assignment_of(current))
        elif current.metadata.resource_version != write.pod.resource_version:
            self.forget(uid)
        else:
            return False
        return True

    # What the watch shows.

    def observe(self, pod: Pod) -> None:
        uid = pod.metadata.uid
        self.gangs.observe(pod)
        if pod.finished:
            self.forget(uid)
        elif pod.spec.node_name and self._is_ram_holder(pod.metadata):
            self.facts.put_pod(pod)
        elif pod.spec.node_name:
            self.records.end(uid)
            self.ledger.allocate(uid, assignment := assignment_of(pod))
            if not (assignment and assignment.loads):
                self.allocated_pods.remove(uid)
            elif (allocated_pod := allocated_pod_of(pod)) != self.allocated_pods.by_uid.get(uid):
                self.allocated_pods.put(allocated_pod)
                if self.queue:
                    self.queue.for_preemption.nodes.add(assignment.node)
                    if pod.metadata.namespace in self.ledger.guarantees:
                        # With this one, its other pods may only borrow.
                        self.queue.for_preemption.namespaces.update(self.ledger.guarantees)
            self.facts.put_pod(pod)
            if names.RESIZE in pod.metadata.annotations or uid in self.resizes.by_uid:
                self.resizes.observe(pod)
        elif pod.metadata.deletion_timestamp and uid in self.waiting:
            self.forget(uid)

    def _is_ram_holder(self, pod: Metadata) -> bool:
        is_own = pod.namespace == self.own_namespace
        return is_own and pod.labels.get(names.PLACEHOLDER) == names.RAM_HOLDER

    def forget(self, uid: str) -> None:
        self.records.end(uid)
        self.ledger.release(uid)
        self.allocated_pods.remove(uid)
        self.facts.remove_pod(uid)
        self.resizes.forget(uid)
        if self.moves.by_uid:
            self.moves.note_gone(uid)

    def keep_only(self, uids: set[str]) -> None:
        """After a full list. What is not bound yet may be newer than the list, so it stays."""
        for uid in (self.ledger.uids - uids).difference(
            self.records.by_uid, self.moves.keys, self.resizes.keys
        ):
            self.forget(uid)
        self.facts.keep_only_pods(uids)
        self.gangs.keep_only(uids)

    def expire_holds(self, now: float) -> int:
        expired = [uid for uid, hold in self.holds.items() if hold.expires <= now]
        for uid in expired:
            self.forget(uid)
        return len(expired)
