"""All the room that is kept for someone who does not have it yet."""

import enum
import functools
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from gpuslice.allocations.assignment import Assignment
from gpuslice.allocations.disruption import AllocatedPod
from gpuslice.gpus.allocation import Allocation
from gpuslice.gpus.inventory import Gpu
from gpuslice.objects.pod import Metadata, Pod
from gpuslice.objects.resources import Quantities
from gpuslice.scheduling.state.ledger import Ledger
from gpuslice.scheduling.state.presences import Presence, Presences

# By node, the ids of GPUs.
ReservedGpus = Mapping[str, tuple[str, ...]]


class HoldKind(enum.Enum):
    # Filter has chosen the room, and the scheduler is about to bind the pod.
    CHOICE = "choice"
    # The room is chosen for a new pod, about which the scheduler is soon to ask.
    NOMINATION = "nomination"
    # The queue has given free room to a pending pod, about which the scheduler has yet to ask.
    GRANT = "grant"
    # Victims are to leave the room for a pending pod.
    CLEARING = "clearing"
    # GPUs are closed to later pods, for one that has waited long.
    RESERVATION = "reservation"
    # The owners of these two are running pods.
    REPLACEMENT = "replacement"
    GROWTH = "growth"
    # The owner was a member of a gang, and has gone.
    VACANCY = "vacancy"


# A pod has at most one of these, under its own uid, so that its share takes that hold's place.
_OWN_KINDS = HoldKind.CHOICE, HoldKind.NOMINATION, HoldKind.GRANT, HoldKind.CLEARING


@dataclass(eq=False)
class Hold:
    kind: HoldKind
    owner: Metadata
    assignment: Assignment | None = None
    expires: float = math.inf
    # The pod that is to have the room, if it exists.
    pod: Pod | None = None
    allocation: Allocation | None = None
    # The node's GPUs when the allocation was planned.
    gpus: Sequence[Gpu] = ()
    # The pods that are to leave the room, and the cause for which they were evicted.
    awaited: Sequence[AllocatedPod] = ()
    cause: str = ""
    # Until the evictions begin, the hold can end with no harm done.
    has_evicted: bool = False
    # The scheduler has not offered the node.
    is_guessed: bool = False
    # For a grant of room that victims have left, the hold that it took the place of.
    clearing: "Hold | None" = None
    # The GPUs of a reservation, and its owner's number in the queue.
    reserved: ReservedGpus | None = None
    number: int = 0
    # What a pod that does not exist yet will take of the node, besides its footprint.
    other_requests: Quantities | None = None

    @property
    def key(self) -> str:
        """Returns the name of its entry in the ledger."""
        return key_of(self.kind, self.owner.uid)

    @property
    def node(self) -> str:
        return self.assignment.node if self.assignment else ""

    @functools.cached_property
    def presence(self) -> Presence | None:
        if self.assignment and self.pod:
            return Presence.of(self.pod, self.node)
        if self.assignment and (any(self.assignment.footprint) or self.other_requests):
            return Presence.of_footprint(self.assignment.footprint, self.node, self.other_requests)
        return None


def key_of(kind: HoldKind, uid: str) -> str:
    return uid if kind in _OWN_KINDS else f"{kind.value} of {uid}"


class Holds:
    def __init__(self, ledger: Ledger, coming: Presences) -> None:
        self._ledger = ledger
        self.by_key: dict[str, Hold] = {}
        # Each by its owner's uid.
        self.of_kind: dict[HoldKind, dict[str, Hold]] = {kind: {} for kind in HoldKind}
        # The pods of the holds, and those whose Binding the watch has not shown yet.
        self.coming = coming
        # Whether one of those has gone since the queue was last told.
        self.has_eased = False

    def keep(self, hold: Hold) -> None:
        """Replaces the hold that has the same key."""
        self.drop(key := hold.key)
        self.by_key[key] = self.of_kind[hold.kind][hold.owner.uid] = hold
        self._ledger.allocate(key, hold.assignment)
        if hold.presence:
            self.coming.put(key, hold.presence)
        for node, gpus in (hold.reserved or {}).items():
            self._ledger.reserve_gpus(node, gpus, hold.number)

    def hand_over(self, uid: str, assignment: Assignment | None, pod: Pod | None) -> None:
        """Turns the pod's hold into the share of its Binding."""
        presence = self.coming.by_uid.get(uid)
        self.drop(uid)
        self._ledger.allocate(uid, assignment)
        if assignment and presence and presence.node == assignment.node:
            self.coming.put(uid, presence)
        elif assignment and pod:
            self.coming.put(uid, Presence.of(pod, assignment.node))

    @property
    def are_unknown_to_the_scheduler(self) -> bool:
        """Tells whether there is any hold but filter's latest choices and the nominations."""
        known = self.of_kind[HoldKind.CHOICE], self.of_kind[HoldKind.NOMINATION]
        return len(self.by_key) > sum(map(len, known))

    def release(self, key: str) -> None:
        self.drop(key)
        self._ledger.release(key)

    def drop(self, key: str) -> None:
        """Ends the hold, and leaves its entry in the ledger to whatever takes its place."""
        self.has_eased |= key in self.coming.by_uid
        self.coming.remove(key)
        if hold := self.by_key.pop(key, None):
            del self.of_kind[hold.kind][hold.owner.uid]
            for node, gpus in (hold.reserved or {}).items():
                self._ledger.reopen_gpus(node, gpus)
