"""Tells when a move has succeeded, or never will."""

from collections.abc import Container, Iterator
from typing import NamedTuple

from gpuslice.scheduling.placer import Placer
from gpuslice.scheduling.state.moves import Move

# A Job waits 10 s after an eviction before it makes a pod, and longer after earlier failures.
REPLACEMENT_SECONDS = 120
# The scheduler's back-off is at most 10 s.
_STALLED_SECONDS = 15


class Outcome(NamedTuple):
    move: Move
    # Empty if the replacement has been bound to its room.
    failure: str


def finished_moves(placer: Placer, credited: Container[str], now: float) -> Iterator[Outcome]:
    """Ends each that it gives. credited: the pods that have replaced others already."""
    for move in list(placer.moves.by_uid.values()):
        if move.is_inherited and not move.replacement:
            move.replacement = _arrived(placer, move, credited)
        if (failure := _failure_of(placer, move, now)) is not None:
            placer.moves.end(move)
            yield Outcome(move, failure)


def _failure_of(placer: Placer, move: Move, now: float) -> str | None:
    """Returns why the move has failed, nothing if it has succeeded, or None if it goes on."""
    stored, ledger = move.stored, placer.ledger
    if move.replacement and move.replacement not in ledger.uids:
        return "the API server refused to bind its replacement"
    if move.replacement:
        return None if move.replacement in placer.records.by_uid else ""
    state = ledger.states().get(stored.node)
    open_gpus = {gpu.id for gpu in state.gpus if gpu.is_open} if state and not state.closed else ()
    if not stored.loads.keys() <= {*open_gpus}:
        return "the GPU that was reserved for it takes no more pods"
    if stored.uid in ledger.uids:
        is_stuck = now > move.began_at + stored.grace_seconds + REPLACEMENT_SECONDS
        return "it does not end" if is_stuck else None
    if not move.is_evicted:
        return "it has ended by itself"
    if move.gone_at is None:
        move.gone_at = now
    if move.refused and move.stalled_at is None:
        move.stalled_at = now
    if move.stalled_at is not None and now > move.stalled_at + _STALLED_SECONDS:
        return f"its replacement could not be placed on node {stored.node}"
    return "no replacement came" if now > move.gone_at + REPLACEMENT_SECONDS else None


def _arrived(placer: Placer, move: Move, credited: Container[str]) -> str:
    """Returns the replacement, if the earlier leader has bound it."""
    stored = move.stored
    others = {each.replacement for each in placer.moves.by_uid.values()}
    for uid, assignment in placer.ledger.assignments_on(stored.node).items():
        pod = placer.allocated_pods.by_uid.get(uid)
        if (
            (pod and pod.controller == stored.controller and uid not in placer.records.by_uid)
            and assignment.loads.keys() == stored.loads.keys()
            and not (uid in stored.siblings or uid in credited or uid in others)
        ):
            return uid
    return ""
