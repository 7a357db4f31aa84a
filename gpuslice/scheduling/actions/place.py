"""Gives room that has come free to the pending pods, in the order of the queue.

That is done before the scheduler's next call is answered. So what filter then finds free is room
that no pending pod can use, whichever pod the scheduler happens to try first.
"""

import functools
from collections.abc import Callable, Iterator, Sequence

from gpuslice.scheduling.actions import attempts
from gpuslice.scheduling.placement.node_check import best_admitted
from gpuslice.scheduling.placement.node_ranking import SearchBudget
from gpuslice.scheduling.placer import Placer
from gpuslice.scheduling.state.gangs import Gang
from gpuslice.scheduling.state.pending import Changes, PendingPod, assignment_for
from gpuslice.scheduling.state.queue_scan import QueueScan
from gpuslice.scheduling.state.table import GpuArrays
from gpuslice.teams.quota import OUTSIDERS


def is_due(placer: Placer) -> bool:
    """Tells whether something has changed that may let a pending pod fit."""
    nodes = placer.ledger.pop_nodes_with_more_room()
    namespaces = _pop_namespaces_with_more_quota(placer, nodes)
    if placer.holds.has_eased:
        placer.queue.note(Changes(uids=placer.queue.held_back))
        placer.holds.has_eased, placer.queue.held_back = False, set()
    if remeasured := placer.ledger.remeasured:
        placer.ledger.remeasured = set()
        if placer.queue.has_spare_pods:
            placer.queue.for_free_room.nodes |= remeasured
    if nodes or namespaces:
        placer.queue.note(Changes(set(nodes), namespaces=namespaces))
        placer.gangs.changed |= placer.gangs.attempting
        if placer.resizes.by_uid:
            placer.resizes.note_room(nodes, namespaces)
    return bool(placer.queue.for_free_room or placer.gangs.changed or placer.resizes.due)


def _pop_namespaces_with_more_quota(placer: Placer, nodes: list[str]) -> set[str]:
    """Adds the nodes on which room is held for a pod that may have waited only for that quota."""
    teams = placer.ledger.teams
    if not teams.eased:
        return set()
    eased, teams.eased, tree = teams.eased, set(), teams.tree
    if OUTSIDERS in eased or not eased.isdisjoint(tree.departments):
        growing = (resize.pod.metadata.namespace for resize in placer.resizes.by_uid.values())
        eased |= {
            namespace
            for namespace in (*placer.queue.namespaces(), *growing)
            if not eased.isdisjoint(tree.line_of(namespace))
            or (OUTSIDERS in eased and namespace not in tree.lenders)
        }
    nodes += [hold.node for hold in placer.clearings.values() if hold.owner.namespace in eased]
    return eased


def dispatch(placer: Placer, now: float) -> Iterator[None]:
    """Pauses after each pod that it looks at. Run it to its end, and only one at a time."""
    budget = placer.search_budget()
    while is_due(placer):
        if placer.gangs.changed:
            yield from attempts.review(placer, now)
        if not (changes := placer.queue.for_free_room.take()):
            yield from _grow_the_rest(placer)
            continue
        for is_between_pods in _serve(placer, changes, budget, now):
            yield
            # A growth that is due waits for its turn in this pass, so it is no cause for another.
            if (
                is_between_pods
                and is_due(placer)
                and (placer.queue.for_free_room or placer.gangs.changed)
            ):
                # Pods that were passed over come first for the new room.
                placer.queue.for_free_room.add(changes)
                break


def _grow_the_rest(placer: Placer) -> Iterator[None]:
    """Gives growths the room that no pending pod ahead of them could use."""
    for _ in placer.resizes.grant():
        yield
        if is_due(placer) and placer.queue.for_free_room:
            return


def search_further(placer: Placer, now: float) -> None:
    """Gives one pod whose search ran out of steps some more. Such pods take turns."""
    queue = placer.queue
    uid = next(iter(queue.unfinished))
    del queue.unfinished[uid]
    if queue.columns["is_served"][queue.numbers[uid]] and not placer.gangs.waiting_gang_of(uid):
        pending_pod = placer.waiting[uid]
        barred = placer.facts.tainted_or_cordoned_since(pending_pod.since)
        nodes = [node for node in pending_pod.nodes if node not in barred]
        _try_to_grant(placer, pending_pod, nodes, placer.search_budget(), now)


def _serve(placer: Placer, changes: Changes, budget: SearchBudget, now: float) -> Iterator[bool]:
    ledger, scan = placer.ledger, placer.scan(changes)
    served: set[Gang] = set()
    # To anyone else, the room that their victims have left is taken.
    for node in changes.nodes if placer.clearings else ():
        for uid in [uid for uid in ledger.assignments_on(node) if uid in placer.clearings]:
            if gang := placer.gangs.waiting_gang_of(uid):
                yield from _serve_gang(placer, gang, scan, now) if gang not in served else ()
                served.add(gang)
            elif uid in placer.clearings and node in placer.waiting[uid].nodes:
                _try_to_grant(placer, placer.waiting[uid], [node], budget, now)
                yield True
    yield from _serve_in_turn(placer, scan, changes, ledger.gpu_arrays, budget, now)
    if placer.queue.has_spare_pods:
        scan = placer.spare_scan(changes)
        yield from _serve_in_turn(placer, scan, changes, ledger.spare_arrays, budget, now)


def _serve_in_turn(
    placer: Placer,
    scan: QueueScan,
    changes: Changes,
    room_on: Callable[[Sequence[str] | None], GpuArrays],
    budget: SearchBudget,
    now: float,
) -> Iterator[bool]:
    scope = None if scan.is_anywhere else list(changes.nodes)
    scan.keep_no_larger_than_the_room_on(room_on(scope))
    for pending_pod in scan:
        if placer.resizes.due:
            # With no pause, since the pod may not outlast one.
            list(placer.resizes.grant(pending_pod.position))
        if gang := placer.gangs.waiting_gang_of(uid := pending_pod.pod.metadata.uid):
            yield from _serve_gang(placer, gang, scan, now)
            continue
        barred = placer.facts.tainted_or_cordoned_since(pending_pod.since)
        nodes = [node for node in scan.nodes_for(pending_pod) if node not in barred]
        if nodes and _try_to_grant(placer, pending_pod, nodes, budget, now):
            scan.keep_no_larger_than_the_room_on(room_on(scope))
        elif not (uid in placer.queue.unfinished or uid in placer.clearings):
            placer.skip_equivalent_pods(scan, pending_pod)
        yield True


def _serve_gang(placer: Placer, gang: Gang, scan: QueueScan, now: float) -> Iterator[bool]:
    """It takes one turn for all of its members."""
    scan.leave_out(gang.pending)
    for _ in attempts.start(placer, gang, now):
        yield False
    yield True


def _try_to_grant(
    placer: Placer, pending_pod: PendingPod, nodes: Sequence[str], budget: SearchBudget, now: float
) -> bool:
    uid = pending_pod.pod.metadata.uid
    check = placer.check(pending_pod.pod, but_for=pending_pod.crowded)
    if check.has_rules_about_pods and (clearing := placer.clearings.get(uid)):
        # The scheduler might refuse another node, and the cleared room would be lost.
        nodes = [node for node in nodes if node == clearing.node]
    with placer.ledger.set_aside(uid):
        # The scheduler has judged these nodes, but pods may have come since.
        rank = functools.partial(placer.rank_nodes_for, pending_pod, budget=budget)
        node, ranking = best_admitted(rank, nodes, check)
        if not node:
            if ranking.is_unfinished:
                placer.queue.unfinished[uid] = None
            if check.has_rules_about_pods and placer.holds.coming.by_uid:
                placer.queue.held_back.add(uid)
            return False
        allocation = ranking.allocation(node)
    assignment = assignment_for(pending_pod, node, allocation, is_reserved=True)
    placer.grant(pending_pod, assignment, allocation, now)
    return True
