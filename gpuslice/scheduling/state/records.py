"""One record for each pod that is not yet bound, and the only ways in which it changes.

Each transition also brings the ledger and the queue up to date. A bound pod has no record: its
own allocation is in the ledger.
"""

import enum
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Generic, NamedTuple, TypeVar

from gpuslice.allocations.assignment import Assignment
from gpuslice.allocations.disruption import AllocatedPod, allocated_pod_of
from gpuslice.gpus.allocation import Allocation
from gpuslice.gpus.inventory import Gpu
from gpuslice.gpus.request import Request
from gpuslice.objects.pod import Metadata, Pod
from gpuslice.scheduling.state.allocated_pods import AllocatedPods
from gpuslice.scheduling.state.ledger import Ledger
from gpuslice.scheduling.state.pending import Changes, PendingPod, PendingQueue

T = TypeVar("T")

# After a refused Binding nothing is done for the pod for this long, and twice as long each time.
DENIED_SECONDS = 60


class Stage(enum.Enum):
    NEW = "the scheduler has just asked"
    PENDING = "nothing fitted"
    PREEMPTING = "pending, and the room of its victims is kept for it"
    GRANTED = "pending, and free room is kept for it until the scheduler asks again"
    HELD = "filter chose its GPUs"
    BINDING = "a Binding was sent; the share stays until that has landed or never can"
    DENIED = "the API server refused its Binding"


QUEUED = Stage.PENDING, Stage.PREEMPTING, Stage.GRANTED
_UNSENT = Stage.NEW, *QUEUED, Stage.HELD, Stage.DENIED


class Hold(NamedTuple):
    pod: Pod
    expires: float
    allocation: Allocation | None = None
    # The node's GPUs when it was planned.
    cards: Sequence[Gpu] = ()


class Write(NamedTuple):
    pod: Metadata
    checked: float


class Reservation(NamedTuple):
    """Of the room that victims are to leave."""

    node: str
    request: Request
    awaited: Sequence[AllocatedPod]
    expires: float


# By node, the GPUs that are closed to later pods for one that has waited long, or for its gang.
ReservedGpus = Mapping[str, tuple[str, ...]]


@dataclass(slots=True)
class Record:
    pod: Metadata
    stage: Stage = Stage.NEW
    # Each is set in some stages only.
    pending_pod: PendingPod | None = None
    hold: Hold | None = None
    write: Write | None = None
    reservation: Reservation | None = None
    reserved_gpus: ReservedGpus | None = None
    # How often its Binding was refused, and how often its reserved GPUs lapsed.
    denials: int = 0
    lapses: int = 0


class Records:
    def __init__(self, ledger: Ledger, allocated_pods: AllocatedPods, queue: PendingQueue) -> None:
        self._ledger = ledger
        self._allocated_pods = allocated_pods
        self._queue = queue
        self.by_uid: dict[str, Record] = {}
        self.by_stage: dict[Stage, dict[str, Record]] = {stage: {} for stage in Stage}
        self.with_reserved_gpus: dict[str, Record] = {}
        self.denied_until: dict[str, float] = {}

    def stage_of(self, uid: str) -> Stage | None:
        return record.stage if (record := self.by_uid.get(uid)) else None

    def view(self, part: Callable[[Record], T | None], *stages: Stage) -> Mapping[str, T]:
        return _View([self.by_stage[stage] for stage in stages], part)

    def refuse(self, pending_pod: PendingPod) -> None:
        """Nothing fits. Whatever was held or kept for the pod is free again."""
        record = self._move(pending_pod.pod.metadata, _UNSENT, Stage.PENDING, pending_pod)
        self._allocate(record, None)

    def keep_preempting(self, pending_pod: PendingPod) -> None:
        """The scheduler has asked again, and the victims have not gone yet."""
        reservation = self.by_uid[pending_pod.pod.metadata.uid].reservation
        record = self._move(
            pending_pod.pod.metadata, [Stage.PREEMPTING], Stage.PREEMPTING, pending_pod
        )
        record.reservation = reservation

    def preempt(
        self, pending_pod: PendingPod, reservation: Reservation, assignment: Assignment
    ) -> None:
        record = self._move(
            pending_pod.pod.metadata, [Stage.NEW, *QUEUED], Stage.PREEMPTING, pending_pod
        )
        record.reservation = reservation
        self._allocate(record, assignment)
        # A more important pod can take the room in its turn.
        self._allocated_pods.put(allocated_pod_of(pending_pod.pod))
        # There may be nobody left to wait for.
        self._ledger.note_room(assignment.node)

    def grant(self, pending_pod: PendingPod, hold: Hold, assignment: Assignment) -> None:
        earlier = Stage.PENDING, Stage.PREEMPTING
        record = self._move(pending_pod.pod.metadata, earlier, Stage.GRANTED, pending_pod)
        record.hold = hold
        self._allocate(record, assignment)

    def withdraw(self, uid: str) -> None:
        """The room that was kept for it goes to whoever is next, which may be this pod again."""
        record = self.by_uid[uid]
        self._move(record.pod, [Stage.GRANTED, Stage.PREEMPTING], Stage.PENDING, record.pending_pod)
        self._allocate(record, None)
        self._queue.note(Changes(uids={uid}))

    def hold(self, hold: Hold, assignment: Assignment | None) -> None:
        record = self._move(hold.pod.metadata, _UNSENT, Stage.HELD)
        record.hold = hold
        self._allocate(record, assignment)

    def send(self, write: Write, assignment: Assignment | None) -> None:
        record = self._move(write.pod, list(Stage), Stage.BINDING)
        record.write = write
        self._allocate(record, assignment)

    def deny(self, uid: str, now: float) -> None:
        """Its Binding, or a dry run of it, was refused. A pod in the queue keeps its turn."""
        record = self.by_uid[uid]
        self.denied_until[uid] = now + DENIED_SECONDS * 2 ** min(record.denials, 10)
        record.denials += 1
        self.reopen_gpus(uid)
        stage = Stage.PENDING if record.pending_pod else Stage.DENIED
        self._move(record.pod, [Stage.BINDING, *QUEUED], stage, record.pending_pod)
        self._allocate(record, None)

    def end_denial(self, uid: str) -> None:
        del self.denied_until[uid]
        if (record := self.by_uid[uid]).stage is Stage.PENDING:
            self._move(record.pod, [Stage.PENDING], Stage.PENDING, record.pending_pod)
            self._queue.note(Changes(uids={uid}))

    def reserve_gpus(self, uid: str, reserved: ReservedGpus) -> None:
        record = self.with_reserved_gpus[uid] = self.by_uid[uid]
        assert record.stage is Stage.PENDING
        assert not record.reserved_gpus
        record.reserved_gpus = reserved
        for node, gpus in reserved.items():
            self._ledger.reserve_gpus(node, gpus, self._queue.numbers[uid])

    def reopen_gpus(self, uid: str) -> None:
        if (record := self.with_reserved_gpus.pop(uid, None)) and record.reserved_gpus:
            for node, gpus in record.reserved_gpus.items():
                self._ledger.reopen_gpus(node, gpus)
            record.reserved_gpus = None

    def end(self, uid: str) -> None:
        """The pod is bound, gone, or the scheduler's alone again. The caller frees its room."""
        if record := self.by_uid.pop(uid, None):
            del self.by_stage[record.stage][uid]
            self.denied_until.pop(uid, None)
            self._dequeue(uid)

    def _move(
        self,
        pod: Metadata,
        sources: Sequence[Stage],
        stage: Stage,
        pending_pod: PendingPod | None = None,
    ) -> Record:
        uid = pod.uid
        record = self.by_uid.get(uid) or Record(pod)
        assert record.stage in sources, f"{pod.name} cannot go from {record.stage} to {stage}"
        if record.stage is not stage:
            self.by_stage[record.stage].pop(uid, None)
            self.by_uid[uid] = self.by_stage[stage][uid] = record
        record.pod, record.stage, record.pending_pod = pod, stage, pending_pod
        record.hold = record.write = record.reservation = None
        if pending_pod:
            is_served = stage is not Stage.GRANTED and uid not in self.denied_until
            self._queue.put(pending_pod, is_served=is_served)
        else:
            self._dequeue(uid)
        return record

    def _dequeue(self, uid: str) -> None:
        self.reopen_gpus(uid)
        self._queue.remove(uid)

    def _allocate(self, record: Record, assignment: Assignment | None) -> None:
        self._ledger.allocate(record.pod.uid, assignment)
        self._allocated_pods.remove(record.pod.uid)


class _View(Mapping[str, T], Generic[T]):
    """One part of the records in some stages."""

    def __init__(self, stages: list[dict[str, Record]], part: Callable[[Record], T | None]) -> None:
        self._stages = stages
        self._part = part

    def __getitem__(self, uid: str) -> T:
        for records in self._stages:
            if uid in records and (part := self._part(records[uid])):
                return part
        raise KeyError(uid)

    def __iter__(self) -> Iterator[str]:
        for records in self._stages:
            yield from records

    def __len__(self) -> int:
        return sum(map(len, self._stages))
