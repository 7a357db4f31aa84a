"""Finds out why a workload has no plan, by asking the solver for less."""

import dataclasses
import enum
import itertools
from collections.abc import Collection, Generator, Sequence
from typing import NamedTuple

from msgspec.structs import replace

from gpuslice.allocations.disruption import Budgets
from gpuslice.scheduling.placement.counting import RoomCount
from gpuslice.scheduling.plan import Cause, Placement, Plan, Workload
from gpuslice.scheduling.solver import Search, Solver
from gpuslice.scheduling.team_rules import FirmGuaranteeRule, GuaranteeRule, guarantee_rules
from gpuslice.scheduling.transaction import Snapshot
from gpuslice.scheduling.victim_rules import PriorityRule
from gpuslice.teams.guarantees import Guarantee

_BOUNDLESS = {"": Guarantee(memory_mib=1 << 50)}


class Restriction(enum.Enum):
    BUDGETS = "the victims' disruption budgets"
    PREEMPTION_POLICY = "preemptionPolicy: Never"
    GUARANTEE = "the size of the workload's own guarantee"


class Blocked(NamedTuple):
    """The fewest restrictions that keep a workload from evicting, and its plan without them."""

    restrictions: Collection[Restriction]
    cause: Cause
    plan: Plan


# A pod that may not preempt has chosen to wait for less important ones.
_LIFTABLE = {Cause.PREEMPTION: [Restriction.BUDGETS], Cause.RECLAIM: list(Restriction)}


def why_blocked(cluster: Snapshot, workload: Workload) -> Generator[None, None, Blocked | None]:
    """Returns None if the workload has a plan, or if no eviction could give it one."""
    ways = []
    for cause, liftable in _LIFTABLE.items():
        if (yield from _plan_without(cluster, workload, cause, liftable)):
            counts = range(len(liftable) + 1)
            ways += [(cause, some) for n in counts for some in itertools.combinations(liftable, n)]
    for cause, lifted in sorted(ways, key=lambda way: len(way[1])):
        if plan := (yield from _plan_without(cluster, workload, cause, lifted)):
            return Blocked(lifted, cause, plan) if lifted and plan.victims else None
    return None


def most_that_fit(
    cluster: Snapshot, workload: Workload
) -> Generator[None, None, Sequence[Placement]]:
    """Places as many of the members that are needed as the free room takes together."""
    best: Sequence[Placement] = ()
    count = most = min(workload.needed, RoomCount(cluster.ledger, workload.members).on())
    while count > len(best):
        if plan := (yield from Solver(cluster, workload._replace(needed=count)).on_free_room()):
            best = plan.placements
        else:
            most = count - 1
        count = (len(best) + most + 1) // 2
    return best


def _plan_without(
    cluster: Snapshot, workload: Workload, cause: Cause, lifted: Collection[Restriction]
) -> Search:
    cluster = cluster.fork()
    if Restriction.BUDGETS in lifted:
        cluster.budgets = Budgets()
    if Restriction.GUARANTEE in lifted:
        teams, namespace = cluster.ledger.teams, workload.namespace
        stated = teams.tree.of(namespace)
        boundless = stated._replace(guarantees={**stated.guarantees, **_BOUNDLESS}, slips=())
        teams.set_entitlement(namespace, boundless)
    if Restriction.PREEMPTION_POLICY in lifted:
        members = [
            dataclasses.replace(
                m, pod=replace(m.pod, spec=replace(m.pod.spec, preemption_policy=""))
            )
            for m in workload.members
        ]
        workload = workload._replace(members=members)
    reclaiming = guarantee_rules(cluster, workload, GuaranteeRule, FirmGuaranteeRule)
    rules = reclaiming if cause is Cause.RECLAIM else [PriorityRule]
    for rule in rules:
        if plan := (yield from Solver(cluster, workload).with_victims(rule)):
            return plan
    return None
