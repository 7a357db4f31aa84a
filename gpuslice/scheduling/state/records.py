"""One record for each pod that is not yet bound, and the only ways in which it changes.

Each transition also brings the holds and the queue up to date. A bound pod has no record: its
own allocation is in the ledger.
"""

import enum
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from gpuslice.allocations.assignment import Assignment
from gpuslice.allocations.disruption import allocated_pod_of
from gpuslice.objects.pod import Metadata, Pod
from gpuslice.scheduling.state.allocated_pods import AllocatedPods
from gpuslice.scheduling.state.holds import Hold, HoldKind, Holds, ReservedGpus, key_of
from gpuslice.scheduling.state.ledger import Ledger
from gpuslice.scheduling.state.pending import Changes, PendingPod, PendingQueue

# After a refused Binding nothing is done for the pod for this long, and twice as long each time.
DENIED_SECONDS = 60


class Stage(enum.Enum):
    NEW = "the scheduler has just asked"
    PENDING = "nothing fitted"
    PREEMPTING = "pending, and the room of its victims is kept for it"
    GRANTED = "pending, and free room is kept for it until the scheduler asks again"
    HELD = "its GPUs are chosen, by filter or for a nomination"
    BINDING = "a Binding was sent; the share stays until that has landed or never can"
    DENIED = "the API server refused its Binding"


QUEUED = Stage.PENDING, Stage.PREEMPTING, Stage.GRANTED
_UNSENT = Stage.NEW, *QUEUED, Stage.HELD, Stage.DENIED
_STAGES = {
    HoldKind.CHOICE: Stage.HELD,
    HoldKind.NOMINATION: Stage.HELD,
    HoldKind.GRANT: Stage.GRANTED,
    HoldKind.CLEARING: Stage.PREEMPTING,
}


class Write(NamedTuple):
    about: Metadata
    checked: float


@dataclass(slots=True)
class Record:
    pod: Metadata
    stage: Stage = Stage.NEW
    # How often its Binding was refused, and how often its reserved GPUs lapsed.
    denials: int = 0
    lapses: int = 0


class Records:
    def __init__(
        self, ledger: Ledger, holds: Holds, allocated_pods: AllocatedPods, queue: PendingQueue
    ) -> None:
        self._ledger, self._holds = ledger, holds
        self._allocated_pods, self._queue = allocated_pods, queue
        self.by_uid: dict[str, Record] = {}
        self.writes: dict[str, Write] = {}
        self.denied_until: dict[str, float] = {}

    def stage_of(self, uid: str) -> Stage | None:
        return record.stage if (record := self.by_uid.get(uid)) else None

    def refuse(self, pending_pod: PendingPod) -> None:
        """Queues a pod for which nothing fits. It keeps only room that it can still wait for."""
        about = pending_pod.pod.metadata
        hold = self._holds.of_kind[HoldKind.CLEARING].get(about.uid)
        before = self._queue.by_uid.get(about.uid)
        if (
            hold
            and before
            and before.request == pending_pod.request
            and hold.node in pending_pod.nodes
        ):
            self._move(about, [Stage.PREEMPTING], Stage.PREEMPTING, pending_pod)
        else:
            self._move(about, _UNSENT, Stage.PENDING, pending_pod)
            self._release(about.uid)

    def hold(self, hold: Hold, pending_pod: PendingPod | None = None) -> None:
        """Keeps room for a pod, which stays in the queue if it is given as pending."""
        self._move(hold.owner, _UNSENT, _STAGES[hold.kind], pending_pod)
        self._holds.keep(hold)
        self._allocated_pods.remove(hold.owner.uid)
        if hold.kind is HoldKind.CLEARING and hold.pod and pending_pod:
            # A more important pod can take the room in its turn.
            self._allocated_pods.put(allocated_pod_of(hold.pod))
            if not (hold.awaited and all(pod.uid in self._ledger.uids for pod in hold.awaited)):
                self._ledger.note_room(hold.node)

    def withdraw(self, uid: str) -> None:
        """The room that was kept for it goes to whoever is next, which may be this pod again."""
        if pending_pod := self._queue.by_uid.get(uid):
            earlier = Stage.GRANTED, Stage.PREEMPTING
            self._move(pending_pod.pod.metadata, earlier, Stage.PENDING, pending_pod)
            self._queue.note(Changes(uids={uid}))
        else:
            self.end(uid)
        self._release(uid)

    def send(self, write: Write, assignment: Assignment | None, pod: Pod | None = None) -> None:
        uid = write.about.uid
        self._move(write.about, list(Stage), Stage.BINDING)
        self.writes[uid] = write
        self._holds.hand_over(uid, assignment, pod)
        self._allocated_pods.remove(uid)

    def deny(self, uid: str, now: float) -> None:
        """Its Binding, or a dry run of it, was refused. A pod in the queue keeps its turn."""
        record, pending_pod = self.by_uid[uid], self._queue.by_uid.get(uid)
        self.denied_until[uid] = now + DENIED_SECONDS * 2 ** min(record.denials, 10)
        record.denials += 1
        self.reopen_gpus(uid)
        stage = Stage.PENDING if pending_pod else Stage.DENIED
        self._move(record.pod, [Stage.BINDING, *QUEUED], stage, pending_pod)
        self._release(uid)

    def end_denial(self, uid: str) -> None:
        del self.denied_until[uid]
        if (record := self.by_uid[uid]).stage is Stage.PENDING:
            self._move(record.pod, [Stage.PENDING], Stage.PENDING, self._queue.by_uid[uid])
            self._queue.note(Changes(uids={uid}))

    def reserve_gpus(self, uid: str, reserved: ReservedGpus) -> None:
        record, number = self.by_uid[uid], self._queue.numbers[uid]
        assert record.stage is Stage.PENDING
        self._holds.keep(Hold(HoldKind.RESERVATION, record.pod, reserved=reserved, number=number))

    def reopen_gpus(self, uid: str) -> None:
        if uid in self._holds.of_kind[HoldKind.RESERVATION]:
            self._holds.release(key_of(HoldKind.RESERVATION, uid))

    def end(self, uid: str) -> None:
        """The pod is bound, gone, or the scheduler's alone again. The caller frees its room."""
        if self.by_uid.pop(uid, None):
            self.writes.pop(uid, None)
            self.denied_until.pop(uid, None)
            self._holds.drop(uid)
            self._dequeue(uid)

    def _move(
        self,
        pod: Metadata,
        sources: Sequence[Stage],
        stage: Stage,
        pending_pod: PendingPod | None = None,
    ) -> None:
        uid = pod.uid
        record = self.by_uid.get(uid) or Record(pod)
        assert record.stage in sources, f"{pod.name} cannot go from {record.stage} to {stage}"
        self.by_uid[uid] = record
        record.pod, record.stage = pod, stage
        self.writes.pop(uid, None)
        if pending_pod:
            is_served = stage is not Stage.GRANTED and uid not in self.denied_until
            self._queue.put(pending_pod, is_served=is_served)
        else:
            self._dequeue(uid)

    def _dequeue(self, uid: str) -> None:
        self.reopen_gpus(uid)
        self._queue.remove(uid)

    def _release(self, uid: str) -> None:
        self._holds.release(uid)
        self._allocated_pods.remove(uid)
