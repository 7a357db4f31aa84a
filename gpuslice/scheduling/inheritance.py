"""Takes up the plans and moves that an earlier leader has recorded."""

import contextlib
from collections.abc import Iterator, Mapping

from gpuslice.allocations.assignment import Assignment
from gpuslice.allocations.disruption import AllocatedPod
from gpuslice.allocations.moves import MovesConfigMap, StoredPlan, StoredRoom
from gpuslice.gpus.request import RequestError
from gpuslice.objects.pod import Pod
from gpuslice.objects.resources import footprint_of
from gpuslice.scheduling.commit import Commitment, hold_room
from gpuslice.scheduling.placer import Placer
from gpuslice.scheduling.plan import Cause, Placement, Plan, Workload
from gpuslice.scheduling.state.gangs import Member
from gpuslice.scheduling.state.pending import QueuePosition
from gpuslice.scheduling.steps import Clock
from gpuslice.teams.accounts import account_of


def inherit(
    placer: Placer, recorded: MovesConfigMap, unbound: Mapping[str, Pod], clock: Clock
) -> list[Commitment]:
    """Holds their room again, and returns what is left to evict."""
    placer.moves.progress = recorded.progress
    now = clock.monotonic()
    # The room of a plan that is long over is not wanted, but a gang that it has broken still goes.
    plans = (
        _plan(placer, entry, unbound if clock.unix() < entry.expires else {}, now)
        for entry in recorded.plans
    )
    return [*_moves(placer, now), *plans]


def _moves(placer: Placer, now: float) -> Iterator[Commitment]:
    for stored in placer.moves.progress.active:
        move = placer.moves.begin(stored, now)
        # Its eviction may be on its way.
        move.is_evicted = move.is_inherited = True
        if (pod := _victim(placer, stored.uid)) and not pod.is_leaving:
            placer.evictions.victims[pod.uid] = pod
            yield Commitment(
                Cause.DEFRAG if stored.is_requested else Cause.MOVE, (), [pod], {}, [move]
            )


def _plan(placer: Placer, entry: StoredPlan, unbound: Mapping[str, Pod], now: float) -> Commitment:
    cause = next((known for known in Cause if known == entry.cause), Cause.PREEMPTION)
    placements = [found for room in entry.rooms if (found := _placement(placer, room, unbound))]
    is_wanted = len(placements) == len(entry.rooms) > 0
    victims, leaving, begun = [], [], []
    for uids in entry.victims:
        pods = [pod for uid in uids if (pod := _victim(placer, uid))]
        going = [pod for pod in pods if pod.is_leaving or pod.uid in placer.evictions.victims]
        staying = [pod for pod in pods if pod not in going]
        leaving += going
        gang = placer.gangs.of_pod.get(staying[0].uid) if staying else None
        if gang and len(staying) < len(uids):
            begun.append(gang)
        if is_wanted or gang in begun:
            victims += staying
    members = [placement.member for placement in placements] if is_wanted else []
    gang = placer.gangs.waiting_gang_of(members[0].uid) if members else None
    position = placer.queue.position_of(members[0].pod) if members else QueuePosition()
    workload = Workload(members, len(members), gang.position if gang else position, gang)
    plan = Plan(placements if is_wanted else (), victims, leaving)
    held = hold_room(placer, cause, workload, plan, now)
    return held._replace(entry=entry, begun=begun, overrides_budgets=entry.overrides_budgets)


def _victim(placer: Placer, uid: str) -> AllocatedPod | None:
    gang = placer.gangs.of_pod.get(uid)
    return placer.allocated_pods.by_uid.get(uid) or (gang.bound.get(uid) if gang else None)


def _placement(placer: Placer, room: StoredRoom, unbound: Mapping[str, Pod]) -> Placement | None:
    pod = unbound.get(room.uid)
    if pod and not (pod.metadata.deletion_timestamp or placer.is_fixed(room.uid)):
        with contextlib.suppress(RequestError):
            nodes, footprint = placer.queue.node_numbers.set_of([room.node]), footprint_of(pod)
            member = Member(pod, placer.request_of(pod), footprint, nodes=nodes)
            account = account_of(pod) if room.loads else None
            return Placement(
                member, Assignment(room.node, room.loads, "", footprint, account, True)
            )
    return None
