"""The moves that are under way, and the room that is reserved for their replacements."""

from collections.abc import Container
from dataclasses import dataclass, field

from gpuslice.allocations.arrangement import tightest
from gpuslice.allocations.assignment import Assignment
from gpuslice.allocations.moves import Progress, StoredMove
from gpuslice.gpus.allocation import Allocation
from gpuslice.gpus.fit import free_beside
from gpuslice.gpus.request import Request
from gpuslice.objects.pod import Metadata
from gpuslice.objects.resources import NOTHING
from gpuslice.scheduling.state.holds import Hold, HoldKind, Holds, key_of
from gpuslice.scheduling.state.ledger import Ledger


@dataclass(eq=False)
class Move:
    stored: StoredMove
    began_at: float
    # From just before its eviction is sent.
    is_evicted: bool = False
    # Since when the pod has been gone, and since when a replacement has waited in spite of that.
    gone_at: float | None = None
    stalled_at: float | None = None
    # An earlier leader began it.
    is_inherited: bool = False
    # The uid of the pod that holds the room, or has been bound to it.
    replacement: str = ""
    # By uid, the replacements that have been told to wait.
    refused: dict[str, Metadata] = field(default_factory=dict)

    @property
    def key(self) -> str:
        return key_of(HoldKind.REPLACEMENT, self.stored.uid)

    @property
    def about(self) -> Metadata:
        return Metadata(self.stored.name, self.stored.namespace, self.stored.uid)

    def is_replaced_by(self, pod: Metadata) -> bool:
        stored, controller = self.stored, pod.controller
        return (
            self.is_evicted
            and not self.replacement
            and bool(controller and controller.uid == stored.controller)
            and pod.namespace == stored.namespace
            and (pod.name == stored.name or not stored.keeps_name)
        )


class ActiveMoves:
    def __init__(self, ledger: Ledger, holds: Holds) -> None:
        self._ledger, self._holds = ledger, holds
        # By the uid of the pod that is moved.
        self.by_uid: dict[str, Move] = {}
        self.progress = Progress()
        self.movable_namespaces: set[str] = set()

    def in_the_last_minute(self, unix_time: float) -> int:
        """Counts the moves for the rate limit, with those whose eviction is yet to be sent."""
        beginning = sum(not move.is_evicted for move in self.by_uid.values())
        return beginning + sum(at > unix_time - 60 for at in self.progress.started)

    def begin(self, stored: StoredMove, now: float) -> Move:
        move = self.by_uid[stored.uid] = Move(stored, now)
        self.reserve(move)
        return move

    def end(self, move: Move) -> None:
        if self.by_uid.get(move.stored.uid) is move:
            del self.by_uid[move.stored.uid]
            self._holds.release(move.key)

    def awaits(self, uid: str) -> bool:
        """Tells whether that pod is a replacement that has been told to wait."""
        return any(uid in move.refused for move in self.by_uid.values())

    def replaced_by(self, pod: Metadata) -> list[Move]:
        """Those whose pod has gone come first, since nothing of it is in the way."""
        moves = (move for move in self.by_uid.values() if move.is_replaced_by(pod))
        return sorted(moves, key=lambda move: move.stored.uid in self._ledger.uids)

    def note_gone(self, uid: str) -> None:
        """That pod holds nothing any more."""
        for move in self.by_uid.values():
            if uid == move.replacement or (uid == move.stored.uid and not move.replacement):
                move.replacement = ""
                self.reserve(move)

    def hand_over(self, move: Move, uid: str) -> None:
        """Leaves the room to the replacement, which has just been given a hold on it."""
        move.replacement = uid
        self._holds.release(move.key)

    def reserve(self, move: Move) -> None:
        self._holds.keep(hold_for(move.stored, self._ledger))


def hold_for(move: StoredMove, ledger: Ledger) -> Hold:
    """It keeps the pod's quota too, once the pod itself is no longer charged."""
    old = ledger.assignment(move.uid)
    takes_its_place = old and old.node == move.node
    assignment = Assignment(
        move.node,
        move.loads,
        footprint=NOTHING if takes_its_place else move.footprint,
        account=None if old else move.account,
        is_reserved=True,
    )
    about, others = Metadata(move.name, move.namespace, move.uid), move.other_requests
    return Hold(
        HoldKind.REPLACEMENT, about, assignment, other_requests={} if takes_its_place else others
    )


def allocation_on(
    ledger: Ledger, request: Request, node: str, ids: Container[str]
) -> Allocation | None:
    """Allocates on the free room of those GPUs, whatever the pod's policy."""
    state = ledger.states().get(node)
    if not state or state.closed:
        return None
    free = [
        free_beside(load, gpu) if gpu.id in ids else (0, 0, 0)
        for gpu, load in zip(state.gpus, state.promised, strict=True)
    ]
    found = tightest(request, state.gpus, free)
    return None if isinstance(found, str) else found
