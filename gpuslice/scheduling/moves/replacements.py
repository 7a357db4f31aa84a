"""Gives the room that a move has reserved to the moved pod's replacement."""

from collections.abc import Sequence

from gpuslice.gpus.allocation import Allocation, peak_loads
from gpuslice.gpus.request import Request
from gpuslice.scheduling.state.cluster_state import ClusterState
from gpuslice.scheduling.state.ledger import Ledger
from gpuslice.scheduling.state.moves import Move, allocation_on
from gpuslice.scheduling.state.pending import PendingPod, assignment_for
from gpuslice.teams.accounts import charges_of


def hold_as_replacement(
    state: ClusterState, asking: PendingPod, nodes: Sequence[str], now: float
) -> list[str] | None:
    """Returns the held node, no node if the pod must wait, or None if it is no replacement."""
    if not state.moves.by_uid:
        return None
    about, ledger, waits_for = asking.pod.metadata, state.ledger, []
    if any(move.replacement == about.uid for move in state.moves.by_uid.values()):
        # Its hold becomes the reservation again, in case the pod has been edited.
        state.forget(about.uid)
    for move in state.moves.replaced_by(about):
        node = move.stored.node
        with ledger.set_aside(move.key), ledger.set_aside(about.uid):
            if not (allocation := _takes_the_room_of(move, asking.request, ledger)):
                continue
            assignment = assignment_for(asking, node, allocation)
            charges = charges_of(assignment.loads, state.open_gpus_on(node))
            # The old pod may still have the quota, or a port or the CPU on that node.
            if node not in nodes or ledger.teams.allowance(asking.account).objection(charges):
                waits_for.append(move)
                continue
        state.choose(asking.pod, assignment, allocation, now)
        state.moves.hand_over(move, about.uid)
        return [node]
    if not waits_for:
        return None
    state.forget(about.uid)
    for move in waits_for:
        move.refused[about.uid] = about
    return []


def _takes_the_room_of(move: Move, request: Request, ledger: Ledger) -> Allocation | None:
    """Set the move's reservation aside first. A sibling of another size is no replacement."""
    loads = move.stored.loads
    found = allocation_on(ledger, request, move.stored.node, loads)
    if not found:
        return None
    taken = peak_loads(found, request.phases).values()
    is_same = sum(each.memory_mib for each in taken) == sum(e.memory_mib for e in loads.values())
    return found if is_same else None
