"""What the extender knows of the cluster, and how the watch and its own writes change that.

Every Binding names the version of the pod that it was planned for. So once the pod is seen
unbound at another version, that write is dead and its share can be given away.
"""

from collections import deque
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from gpuslice.allocations.assignment import Assignment, assignment_of
from gpuslice.allocations.disruption import AllocatedPod, allocated_pod_of
from gpuslice.gpus.allocation import Allocation
from gpuslice.gpus.inventory import Gpu
from gpuslice.gpus.request import Request
from gpuslice.objects import names
from gpuslice.objects.pod import Metadata, Pod
from gpuslice.requests.parsing import read_request
from gpuslice.scheduling.state.allocated_pods import AllocatedPods
from gpuslice.scheduling.state.evictions import EvictionBudget
from gpuslice.scheduling.state.gangs import Gangs
from gpuslice.scheduling.state.holds import Hold, HoldKind, Holds
from gpuslice.scheduling.state.ledger import Ledger
from gpuslice.scheduling.state.moves import ActiveMoves
from gpuslice.scheduling.state.node_facts import NodeFacts
from gpuslice.scheduling.state.pending import Changes, PendingPod, PendingQueue
from gpuslice.scheduling.state.presences import Presences
from gpuslice.scheduling.state.queue_scan import QueueScan
from gpuslice.scheduling.state.records import Records, Stage, Write
from gpuslice.scheduling.state.resizes import Resizes
from gpuslice.scheduling.state.vacancies import Vacancies
from gpuslice.teams.accounts import Use
from gpuslice.teams.fair_shares import FairShares

# What the scheduler may need to try one pending pod again.
_SECONDS_A_RETRY = 0.02
_MOST_ENDED = 64
# A terminating pod that may take longer than this is waited for only if nothing is quicker.
PROMPT_SECONDS = 60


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
    # Or else all pods of a priority are served by age.
    is_fair: bool = True
    # 0: the past does not count.
    half_life_seconds: float = 7 * 24 * 3600
    min_run_seconds: float = 1800
    # 0: never.
    reclaim_past_budgets_after_seconds: float = 600
    topology: tuple[str, ...] = names.TOPOLOGY
    # On a smaller fleet, writing a nomination costs more than it saves. 0: never.
    nominates_from_nodes: int = 1000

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
        self.facts = NodeFacts(rules.topology, self.ledger.set_domain)
        self.queue = PendingQueue(is_fair=rules.is_fair)
        self.holds = holds = Holds(self.ledger, Presences(self.facts.labels, self.facts.namespaces))
        self.gangs = Gangs(self.request_of, self.queue)
        self.vacancies = Vacancies(holds)
        self.moves = ActiveMoves(self.ledger, holds)
        self.resizes = Resizes(self.ledger, holds, self.queue)
        self.records = Records(self.ledger, holds, self.allocated_pods, self.queue)
        self.evictions = EvictionBudget()
        # Each of these is by the pod's uid.
        self.waiting, self.writes = self.queue.by_uid, self.records.writes
        self.choices, self.grants = holds.of_kind[HoldKind.CHOICE], holds.of_kind[HoldKind.GRANT]
        self.nominations = holds.of_kind[HoldKind.NOMINATION]
        self.clearings = holds.of_kind[HoldKind.CLEARING]
        self.reservations = holds.of_kind[HoldKind.RESERVATION]
        # When the GPU pods started that have lately ended while others were pending.
        self.ended = deque[str](maxlen=_MOST_ENDED)
        # The pods that the scheduler did not take to a node that we had judged by ourselves.
        self.misjudged: set[str] = set()
        # By node, until when the scheduler may not know of a pod that we have bound there unasked.
        self.directly_bound_nodes: dict[str, float] = {}

    @property
    def seconds_to_retry(self) -> float:
        """Returns how long the scheduler may take to ask about a pod that was requeued."""
        return self.rules.hold_seconds + len(self.queue) * _SECONDS_A_RETRY

    @property
    def leaving(self) -> set[str]:
        """Returns the uids of the pods with a share that are terminating, or chosen as victims."""
        return self.allocated_pods.leaving.union(self.evictions.victims)

    def scan(self, changes: Changes | None = None) -> QueueScan:
        """Begins a pass over the pods that want a share. Changes narrow it to whom they help."""
        return QueueScan(self.queue, changes or Changes(is_everywhere=True), self.fair_shares)

    def spare_scan(self, changes: Changes | None = None) -> QueueScan:
        """Begins a pass over the spare pods, which divide another kind of room."""

        def shares() -> FairShares:
            teams = self.ledger.teams.of_spare_pods()
            pending = self.queue.demand(teams.mean_gpu_mib, is_spare=True)
            return FairShares(teams, pending, self.ledger.spare_mib())

        changes = changes or Changes(is_everywhere=True)
        return QueueScan(self.queue, changes, shares, of_spare_pods=True)

    def fair_shares(
        self, ledger: Ledger | None = None, leaving: Iterable[AllocatedPod] | None = None
    ) -> FairShares:
        """Leaves out those leaving pods, or else the ones that are about to be gone."""
        ledger, uses = ledger or self.ledger, dict[str, Use]()
        if leaving is None:
            pods = map(self.allocated_pods.by_uid.__getitem__, self.allocated_pods.leaving)
            leaving = (pod for pod in pods if pod.grace_seconds <= PROMPT_SECONDS)
        for pod in leaving:
            uses[pod.namespace] = ledger.use_by(pod.uid).plus(uses.get(pod.namespace, Use()))
        pending = self.queue.demand(ledger.teams.mean_gpu_mib, without=self.clearings)
        return FairShares(ledger.teams, pending, ledger.idle_mib(), uses)

    def request_of(self, pod: Pod) -> Request | None:
        return read_request(pod, manage_whole_gpus=self.rules.manage_whole_gpus)

    def gpus_on(self, node: str) -> Sequence[Gpu]:
        return self.ledger.gpus_on(node)

    def open_gpus_on(self, node: str) -> Sequence[Gpu]:
        """Returns none while the node takes no pods."""
        state = self.ledger.states().get(node)
        return state.gpus if state and not state.closed else ()

    def name_of(self, uid: str) -> AllocatedPod | Metadata | None:
        """Returns what names any entry in the ledger."""
        if pod := self.allocated_pods.by_uid.get(uid):
            return pod
        if record := self.records.by_uid.get(uid):
            return record.pod
        return self.entries_without_a_pod().get(uid)

    def entries_without_a_pod(self) -> dict[str, Metadata]:
        """Returns by key the names under which the room for moves, growths and gangs is shown."""
        return {
            hold.key: Metadata(f"{kind.value} of {hold.owner.name}", hold.owner.namespace)
            for kind in (HoldKind.REPLACEMENT, HoldKind.GROWTH, HoldKind.VACANCY)
            for hold in self.holds.of_kind[kind].values()
        }

    def is_fixed(self, uid: str) -> bool:
        """Tells whether the pod is bound, or a Binding may yet land."""
        stage = self.records.stage_of(uid)
        return stage is Stage.BINDING or (not stage and uid in self.ledger.uids)

    def choose(
        self, pod: Pod, assignment: Assignment | None, allocation: Allocation | None, now: float
    ) -> None:
        """Holds the room to which the scheduler is about to bind the pod."""
        gpus = self.open_gpus_on(assignment.node) if assignment and allocation else ()
        expires = now + self.rules.hold_seconds
        kind = HoldKind.CHOICE
        self.records.hold(Hold(kind, pod.metadata, assignment, expires, pod, allocation, gpus))

    def grant(
        self, pod: PendingPod, assignment: Assignment, allocation: Allocation | None, now: float
    ) -> None:
        """Holds free room for a pending pod until the scheduler asks about it again."""
        gpus, expires = self.open_gpus_on(assignment.node), now + self.seconds_to_retry
        hold = Hold(
            HoldKind.GRANT, pod.pod.metadata, assignment, expires, pod.pod, allocation, gpus
        )
        hold.clearing = self.clearings.get(hold.owner.uid)
        hold.is_guessed = assignment.node in pod.crowded
        self.records.hold(hold, pod)

    def moves_left(self, unix_time: float) -> int:
        return self.rules.moves_per_minute - self.moves.in_the_last_minute(unix_time)

    def stop_clearing(self, uid: str) -> None:
        """Frees the room that victims were to leave for the pod, and for the rest of its gang."""
        self.resizes.stop_clearing(uid)
        if uid in self.clearings:
            gang = self.gangs.waiting_gang_of(uid)
            for member in self.clearings.keys() & (gang.pending if gang else [uid]):
                self.records.withdraw(member)

    # What became of a write.

    def assume_binding_in_flight(self, pod: Metadata, now: float) -> None:
        """An earlier process may have sent a Binding for this version of the pod."""
        self.records.send(Write(pod, now), self.ledger.assignment(pod.uid))

    def step_down(self) -> None:
        """Another replica places pods from now on. Writes stay until they are settled."""
        for uid in self.records.by_uid.keys() - self.writes.keys():
            self.forget(uid)
        self.gangs.step_down()
        self.vacancies.step_down()
        self.evictions.victims.clear()
        for move in list(self.moves.by_uid.values()):
            self.moves.end(move)

    def refused(self, uid: str) -> None:
        if uid in self.writes:
            self.forget(uid)

    def keep_for_another_try(self, pod: Pod, room: Assignment, now: float) -> None:
        """The pod changed under its Binding. Call this with no pause after `settle`."""
        is_over = pod.spec.node_name or pod.finished or pod.metadata.deletion_timestamp
        if not (is_over or self.is_fixed(pod.metadata.uid)):
            self.choose(pod, room, None, now)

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
            self.records.send(write._replace(checked=now), assignment_of(current))
        elif current.metadata.resource_version != write.about.resource_version:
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
            before, assignment = self.ledger.assignment(uid), assignment_of(pod)
            self.ledger.allocate(uid, assignment)
            if not (assignment and (assignment.loads or assignment.is_spare)):
                self.allocated_pods.remove(uid)
            elif (
                allocated_pod := allocated_pod_of(pod, is_spare=assignment.is_spare)
            ) != self.allocated_pods.by_uid.get(uid):
                self.allocated_pods.put(allocated_pod)
                self._note_victim(pod)
            elif assignment != before:
                self._note_victim(pod)
            self.facts.put_pod(pod)
            if names.RESIZE in pod.metadata.annotations or uid in self.resizes.by_uid:
                self.resizes.observe(pod)
        elif pod.metadata.deletion_timestamp and (uid in self.waiting or uid in self.clearings):
            self.forget(uid)

    def remove(self, pod: Metadata, now: float) -> None:
        """The pod has finished, or has been deleted."""
        room = self.ledger.assignment(pod.uid)
        self.forget(pod.uid)
        if gang := self.gangs.take_loss(pod):
            self.vacancies.keep(gang, pod, room, now)

    def _note_victim(self, pod: Pod) -> None:
        """A pod that has come or changed may be a victim now, or make borrowers of others."""
        if self.queue:
            self.queue.for_preemption.nodes.add(pod.spec.node_name)
            self.ledger.teams.note_shift(pod.metadata.namespace)

    def _is_ram_holder(self, pod: Metadata) -> bool:
        is_own = pod.namespace == self.own_namespace
        return is_own and pod.labels.get(names.PLACEHOLDER) == names.RAM_HOLDER

    def forget(self, uid: str) -> None:
        pod = self.allocated_pods.by_uid.get(uid)
        if pod and not pod.is_spare and self.queue and uid not in self.records.by_uid:
            self.ended.append(pod.started or pod.created)
        self.records.end(uid)
        self.ledger.release(uid)
        self.allocated_pods.remove(uid)
        self.facts.remove_pod(uid)
        self.resizes.forget(uid)
        if self.moves.by_uid:
            self.moves.note_gone(uid)

    def keep_only(self, uids: set[str]) -> None:
        """Follows a full list. What is not bound yet may be newer than the list, so it stays."""
        for uid in (self.ledger.uids - uids).difference(self.records.by_uid, self.holds.by_key):
            self.forget(uid)
        self.facts.keep_only_pods(uids)
        self.gangs.keep_only(uids)

    def expire_holds(self, now: float) -> int:
        """Ends the holds that have run out. Returns how many of them filter had made."""
        expired = [hold for hold in self.holds.by_key.values() if hold.expires <= now]
        for hold in expired:
            is_free = not any(pod.uid in self.ledger.uids for pod in hold.awaited)
            if is_free and (hold.clearing or hold).is_guessed:
                self.misjudged.add(hold.owner.uid)
            if hold.kind is HoldKind.VACANCY:
                self.vacancies.release(hold.key)
            elif hold.kind in (HoldKind.CLEARING, HoldKind.GROWTH):
                self.stop_clearing(hold.owner.uid)
                for pod in hold.awaited:
                    self.evictions.give_up_on(pod.uid)
            else:
                # The scheduler has not come, so the nodes that it offered no longer suit the pod.
                self.forget(hold.owner.uid)
        for uid, until in list(self.evictions.spared.items()):
            if until <= now or uid not in self.facts.pods.by_uid:
                del self.evictions.spared[uid]
                if assignment := self.ledger.assignment(uid):
                    self.queue.for_preemption.nodes.add(assignment.node)
        return sum(hold.kind is HoldKind.CHOICE for hold in expired)
