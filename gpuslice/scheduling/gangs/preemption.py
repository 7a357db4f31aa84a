"""Who must leave so that all of a gang fits. If it would not, nobody does."""

from collections.abc import Callable, Generator, Iterator
from typing import NamedTuple

from gpuslice.allocations.assignment import Assignment
from gpuslice.allocations.disruption import AllocatedPod
from gpuslice.scheduling.gangs.planning import Trial, candidates_of, has_cpu_and_ram, pending_pod_of
from gpuslice.scheduling.placer import Placer
from gpuslice.scheduling.preemption import Plan
from gpuslice.scheduling.state.gangs import Gang
from gpuslice.scheduling.state.pending import PendingPod

# For each member, how many nodes are compared, and how many may turn out to lack CPU or RAM.
_PLANS = 4
_SHORT_NODES = 16

# Takes a member, its nodes and how many plans to compare.
Search = Callable[[PendingPod, list[str], int], Iterator[Plan | None]]


class GangPlan(NamedTuple):
    # Each plan names only the victims that no earlier one does.
    members: list[tuple[PendingPod, Plan]]

    @property
    def victims(self) -> list[AllocatedPod]:
        return [victim for _, plan in self.members for victim in plan.victims]

    @property
    def leaving(self) -> list[AllocatedPod]:
        leaving = {each.uid: each for _, plan in self.members for each in plan.leaving}
        for victim in self.victims:
            leaving.pop(victim.uid, None)
        return list(leaving.values())


def plan_for(
    placer: Placer,
    gang: Gang,
    search: Search,
    choose: Callable[[list[AllocatedPod]], None],
) -> Generator[None, None, GangPlan | None]:
    """choose: makes later searches count those victims as leaving."""
    candidates = candidates_of(placer, gang)
    if not (gang.needed and gang.is_complete) or gang.attempt or len(candidates) < gang.needed:
        return None
    members: list[tuple[PendingPod, Plan]] = []
    leaving = set(placer.allocated_pods.leaving)
    with Trial(placer, gang) as trial:
        # Of more members than are needed, the smallest.
        for member in candidates[-gang.needed :]:
            if not member.request:
                nodes, footprint = trial.nodes_for(member), member.footprint
                roomy = (
                    node for node in nodes if has_cpu_and_ram(placer, node, footprint, leaving)
                )
                if not (node := next(roomy, None)):
                    return None
                trial.put(member.uid, Assignment(node, {}, "", footprint))
                continue
            pending_pod = pending_pod_of(gang, member, member.request, trial.offer_to(member))
            if spot := trial.place(member):
                plan: Plan | None = Plan(spot.assignment.node, spot.assignment.loads, [], [])
            else:
                nodes = list(trial.nodes_for(member))
                plan = yield from _clear(placer, search, pending_pod, nodes, leaving)
            if not plan:
                return None
            account = pending_pod.account
            kept = Assignment(
                plan.node, plan.loads, "", member.footprint, account, is_reserved=True
            )
            trial.put(member.uid, kept)
            choose(plan.victims)
            leaving.update(each.uid for each in plan.victims)
            members.append((pending_pod, plan))
            yield
    return GangPlan(members)


def _clear(
    placer: Placer, search: Search, pending_pod: PendingPod, nodes: list[str], leaving: set[str]
) -> Generator[None, None, Plan | None]:
    for _ in range(_SHORT_NODES):
        plan = None
        for plan in search(pending_pod, nodes, _PLANS):  # noqa: B007
            yield
        if not plan:
            return None
        gone = leaving.union(each.uid for each in plan.victims)
        if has_cpu_and_ram(placer, plan.node, pending_pod.footprint, gone):
            return plan
        nodes.remove(plan.node)
    return None
