"""Finds out why a workload has no plan, by asking the solver for less."""

import bisect
import dataclasses
import enum
import functools
import itertools
from collections.abc import Collection, Sequence
from typing import NamedTuple

from msgspec.structs import replace

from gpuslice.allocations.disruption import Budgets
from gpuslice.scheduling.placement.counting import RoomCount
from gpuslice.scheduling.plan import Cause, Placement, Plan, Workload
from gpuslice.scheduling.solver import Solver
from gpuslice.scheduling.steps import result_of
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


def why_blocked(cluster: Snapshot, workload: Workload) -> Blocked | None:
    """Returns None if the workload has a plan, or if no eviction could give it one."""
    plan_without = functools.cache(functools.partial(_plan_without, cluster, workload))
    ways = [
        (cause, lifted)
        for cause, liftable in _LIFTABLE.items()
        if plan_without(cause, tuple(liftable))
        for count in range(len(liftable) + 1)
        for lifted in itertools.combinations(liftable, count)
    ]
    for cause, lifted in sorted(ways, key=lambda way: len(way[1])):
        if plan := plan_without(cause, lifted):
            return Blocked(lifted, cause, plan) if lifted and plan.victims else None
    return None


def most_that_fit(cluster: Snapshot, workload: Workload) -> Sequence[Placement]:
    """Places as many of the members that are needed as the free room takes together."""

    @functools.cache
    def placed(count: int) -> Sequence[Placement]:
        search = Solver(cluster, workload._replace(needed=count)).on_free_room()
        plan = result_of(search) if count else None
        return plan.placements if plan else ()

    most = min(workload.needed, RoomCount(cluster.ledger, workload.members).on())
    return placed(most) or placed(
        bisect.bisect(range(1, most), False, key=lambda count: not placed(count))
    )


def _plan_without(
    cluster: Snapshot, workload: Workload, cause: Cause, lifted: Collection[Restriction]
) -> Plan | None:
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
    plans = (result_of(Solver(cluster, workload).with_victims(rule)) for rule in rules)
    return next(filter(None, plans), None)
