"""The moves that are under way, and the room that is reserved for their replacements."""

from collections.abc import Container
from dataclasses import dataclass, field

from gpuslice.allocations.arrangement import tightest
from gpuslice.allocations.assignment import Assignment
from gpuslice.allocations.moves import StoredMove
from gpuslice.gpus.allocation import Allocation
from gpuslice.gpus.fit import free_beside
from gpuslice.gpus.request import Request
from gpuslice.objects.footprint import NOTHING
from gpuslice.objects.pod import Metadata
from gpuslice.scheduling.state.ledger import Ledger


@dataclass(eq=False)
class Move:
    stored: StoredMove
    began_at: float
    # From just before its eviction is sent.
    is_evicted: bool = False
    evicted_at: float = 0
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
        """Of its reservation in the ledger."""
        return f"move of {self.stored.uid}"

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
    def __init__(self, ledger: Ledger) -> None:
        self._ledger = ledger
        # By the uid of the pod that is moved.
        self.by_uid: dict[str, Move] = {}

    @property
    def keys(self) -> list[str]:
        return [move.key for move in self.by_uid.values()]

    def begin(self, stored: StoredMove, now: float) -> Move:
        move = self.by_uid[stored.uid] = Move(stored, now)
        self.reserve(move)
        return move

    def end(self, move: Move) -> None:
        if self.by_uid.get(move.stored.uid) is move:
            del self.by_uid[move.stored.uid]
            self._ledger.release(move.key)

    def awaits(self, uid: str) -> bool:
        """Whether that pod is a replacement that has been told to wait."""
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
        """To the replacement, which has just been given a hold on the same room."""
        move.replacement = uid
        self._ledger.release(move.key)

    def reserve(self, move: Move) -> None:
        """It keeps the pod's quota too, once the pod itself is no longer charged."""
        stored, old = move.stored, self._ledger.assignment(move.stored.uid)
        assignment = Assignment(
            stored.node,
            stored.loads,
            footprint=NOTHING if old and old.node == stored.node else stored.footprint,
            account=None if old else stored.account,
            is_reserved=True,
        )
        self._ledger.allocate(move.key, assignment)


def allocation_on(
    ledger: Ledger, request: Request, node: str, ids: Container[str]
) -> Allocation | None:
    """On the free room of those GPUs, whatever the pod's policy."""
    state = ledger.states().get(node)
    if not state or state.closed:
        return None
    free = [
        free_beside(load, gpu) if gpu.id in ids else (0, 0, 0)
        for gpu, load in zip(state.cards, state.promised, strict=True)
    ]
    found = tightest(request, state.cards, free)
    return None if isinstance(found, str) else found
