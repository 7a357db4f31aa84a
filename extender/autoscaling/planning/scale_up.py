"""Decides which nodes to ask for, which to keep, and what to tell each pending pod."""

import contextlib
import functools
import itertools
import math
from collections import Counter
from collections.abc import Container, Generator, Iterable, Mapping, Sequence
from dataclasses import dataclass, field

from extender.autoscaling.planning.demand import Demand
from extender.autoscaling.planning.gang_domains import pack_gang
from extender.autoscaling.planning.new_nodes import Neighbours
from extender.autoscaling.planning.packing import Choice, Packing, PlannedNode, Refusal
from extender.autoscaling.planning.pool_nodes import STARTUP_SECONDS, PoolNodes
from extender.autoscaling.planning.setbacks import Setbacks
from gpuslice.autoscaling.pools import Pools
from gpuslice.gpus.request import RequestError
from gpuslice.objects import names
from gpuslice.objects.node_rules import PodWithRules
from gpuslice.scheduling.placer import Placer
from gpuslice.scheduling.state.gangs import Gang

# That of a placeholder, and the lowest for which the cluster autoscaler adds a node.
LEAST_PRIORITY = -10
# Preemption and moves go first, and a burst of pods is packed together.
PATIENCE_SECONDS = 2

_EXPENDABLE = Refusal("LowPriority", f"its priority is below {LEAST_PRIORITY}")
_NO_VOLUME = Refusal("Volume", "it waits for a PersistentVolumeClaim")
_INCOMPLETE = Refusal("GangIncomplete", "its gang is not complete")
_DENIED = Refusal("BindingDenied", "the API server refused to bind it")
_NO_HELP = Refusal(
    "NodeDidNotHelp", "a new node came for it, and it did not run there. It will ask again later"
)


@dataclass
class ScalePlan:
    wanted: list[PlannedNode] = field(default_factory=list)
    # The nodes that an autoscaler must not remove.
    kept: set[str] = field(default_factory=set)
    # By uid, the pool of the node that will take the pod, or why there is none.
    pools: dict[str, str] = field(default_factory=dict)
    refusals: dict[str, Refusal] = field(default_factory=dict)
    unanswered: set[str] = field(default_factory=set)
    # By uid, a new node that is ready for the pod.
    ready: dict[str, str] = field(default_factory=dict)
    # The uids of the pods that have only just begun to ask, so that more of a burst may follow.
    fresh: set[str] = field(default_factory=set)


class ScaleUp:
    def __init__(self, placer: Placer) -> None:
        self._placer = placer
        self.nodes = PoolNodes(placer)
        self._setbacks = Setbacks()
        # By uid, since when each pod has been unschedulable, and what it asks for.
        self._known: dict[str, tuple[float, Demand]] = {}
        # The pods that a new leader finds have waited already, and must keep their placeholders.
        self._has_planned = False

    def plan(
        self,
        pools: Pools,
        unbound: Iterable[PodWithRules],
        landed: Container[str],
        now: float,
        unix_time: float,
    ) -> Generator[None, None, ScalePlan]:
        """`landed` has the nodes to which a placeholder has been bound since the last plan."""
        known, neighbours = {}, Neighbours(self._placer)
        for pod in unbound:
            if found := self._demand_of(pod, pools, neighbours, now):
                known[pod.metadata.uid] = found
            yield
        self._known, self._has_planned = known, True
        self._setbacks.keep_only({demand.owner for _, demand in known.values()})
        yield from self.nodes.review(pools, landed, now, unix_time)
        self._note_useless_nodes(now)

        # With no pause, so that a pod that is placed meanwhile is not counted twice.
        demands = [each for since, each in known.values() if self._is_due(each, since, now)]
        new = [
            name for name, node in self.nodes.by_name.items() if demands and node.is_arriving(now)
        ]
        arriving = list(filter(None, (self.nodes.planned(name, pools) for name in new)))
        allowance_of = functools.cache(self._placer.ledger.teams.allowance)
        packing = Packing(pools, arriving, self._nodes_left(pools, now), allowance_of)

        fresh = {uid for uid, (since, _) in known.items() if now < since + 2 * PATIENCE_SECONDS}
        plan = ScalePlan(fresh=fresh)
        yield from self._pack(demands, packing, plan, pools, now)
        yield from packing.tighten()
        packing.follow_the_arrived()
        self._conclude(packing, plan, now)
        return plan

    def _demand_of(
        self, pod: PodWithRules, pools: Pools, neighbours: Neighbours, now: float
    ) -> tuple[float, Demand] | None:
        since, before = self._known.get(
            pod.metadata.uid, (now if self._has_planned else -math.inf, None)
        )
        # A gated pod has another reason. A change of leader shows as the scheduler's error.
        reason = pod.condition("PodScheduled").reason
        has_asked = (
            reason == "SchedulerError" and pod.condition(names.NODE_REQUESTED).status == "True"
        )
        if not ((reason == "Unschedulable" or has_asked) and pod.has_slot):
            return None
        facts, namespace = self._placer.facts, pod.metadata.namespace
        places = facts.volumes.selectors_for(namespace, pod.volume_claims, with_unbound=True)
        places += neighbours.selectors_for(pod)
        if before and before.pod is pod and before.pools is pools and before.places == places:
            return since, before
        with contextlib.suppress(RequestError):
            if not pod.metadata.deletion_timestamp and (request := self._placer.request_of(pod)):
                position = before.position if before else self._placer.queue.position_of(pod)
                return since, Demand(pod, request, position, pools, places, facts.namespaces)
        return None

    def _is_due(self, demand: Demand, since: float, now: float) -> bool:
        placer = self._placer
        return (
            now >= since + PATIENCE_SECONDS
            and demand.uid not in placer.ledger.uids
            and not demand.pod.status.nominated_node_name
            and not placer.moves.awaits(demand.uid)
        )

    def _note_useless_nodes(self, now: float) -> None:
        for node in self.nodes.by_name.values():
            if node.owners and not node.is_arriving(now):
                for owner in () if node.has_shares else node.owners:
                    self._setbacks.note_useless_node(owner, node.pool, now)
                node.owners, node.counted_on_at = set(), 0

    def _nodes_left(self, pools: Pools, now: float) -> dict[str, int]:
        """A node that is starting is counted through the placeholder that still stands for it."""
        counted = Counter(
            node.pool
            for node in self.nodes.by_name.values()
            if node.has_shares
            or node.is_usable
            or node.is_arriving(now)
            or now >= node.arrived_at + STARTUP_SECONDS
        )
        return {name: pool.max_nodes - counted[name] for name, pool in pools.by_name.items()}

    def _pack(
        self, demands: list[Demand], packing: Packing, plan: ScalePlan, pools: Pools, now: float
    ) -> Generator[None, None, None]:
        setbacks, gangs = self._setbacks, self._placer.gangs
        demands.sort(key=lambda each: (setbacks.is_unanswered(each.owner), each.position))
        choices: dict[Demand, Choice] = {}
        members: dict[Gang, list[Demand]] = {}
        for demand in demands:
            found = self._choice_for(demand, now)
            if isinstance(found, Refusal):
                plan.refusals[demand.uid] = found
            else:
                choices[demand] = found
                if gang := gangs.waiting_gang_of(demand.uid):
                    members.setdefault(gang, []).append(demand)
            yield
        if members:
            arriving = {node.name for node in packing.arriving}
            for name in sorted(self._placer.ledger.inventories.keys() - arriving):
                node = self.nodes.planned(name, pools)
                if node and any(min(room[0], room[2]) > 0 for room in node.free):
                    packing.existing.append(node)
                yield
        gang_of = {demand: gang for gang, own in members.items() for demand in own}
        for demand in list(choices):
            if (gang := gang_of.get(demand)) and gang in members:
                own = members.pop(gang)
                together = [(each, choices.pop(each)) for each in own[: self._needed(gang)]]
                if refusal := (yield from self._pack_gang(gang, together, packing, plan)):
                    plan.refusals |= {each.uid: refusal for each in own}
                    choices = {each: choice for each, choice in choices.items() if each not in own}
            if demand in choices and (refusal := packing.add(demand, choices[demand])):
                plan.refusals[demand.uid] = refusal
            yield

    def _needed(self, gang: Gang) -> int:
        """Returns how many of its members with a GPU are needed."""
        return max(gang.needed - sum(not each.request for each in gang.pending.values()), 1)

    def _pack_gang(
        self,
        gang: Gang,
        members: Sequence[tuple[Demand, Choice]],
        packing: Packing,
        plan: ScalePlan,
    ) -> Generator[None, None, Refusal | None]:
        if not gang.is_complete or len(members) < self._needed(gang):
            return next(filter(None, map(plan.refusals.get, gang.pending)), _INCOMPLETE)
        is_trusted = not any(self._setbacks.had_useless_node(each.owner) for each, _ in members)
        facts = self._placer.facts
        return (yield from pack_gang(gang, members, packing, facts, may_use_existing=is_trusted))

    def _choice_for(self, demand: Demand, now: float) -> Choice | Refusal:
        if demand.pod.spec.priority < LEAST_PRIORITY:
            return _EXPENDABLE
        if "persistentvolumeclaim" in demand.pod.refusal.lower():
            return _NO_VOLUME
        if demand.uid in self._placer.records.denied_until:
            return _DENIED
        if not demand.by_pool:
            return Refusal("NoPool", demand.why_no_pool)
        if not (pools := self._setbacks.pools_to_try(demand.owner, demand.by_pool, now)):
            return _NO_HELP
        return Choice(pools, demand.owner * self._setbacks.is_unanswered(demand.owner))

    def _conclude(self, packing: Packing, plan: ScalePlan, now: float) -> None:
        nodes, gangs = self.nodes.by_name, self._placer.gangs
        plan.wanted = packing.wanted
        starting = [each for each in packing.arriving if not nodes[each.name].is_usable]
        waiting = {
            gang
            for planned in packing.wanted + starting
            for demand in planned.pods
            if (gang := gangs.waiting_gang_of(demand.uid))
        }
        for planned in packing.arriving + packing.wanted:
            plan.pools |= {demand.uid: planned.pool for demand in planned.pods}
        owners: dict[str, set[str]] = {}
        for planned in packing.arriving:
            node = nodes[planned.name]
            owners[planned.name] = {demand.owner for demand in planned.pods}
            waits = any(gangs.waiting_gang_of(each.uid) in waiting for each in planned.pods)
            if planned.pods and (
                not node.owners or (waits and now < node.arrived_at + STARTUP_SECONDS)
            ):
                node.counted_on_at = now
            if node.is_usable and not waits:
                plan.ready |= {demand.uid: planned.name for demand in planned.pods}
        for name, node in nodes.items():
            node.owners = owners.get(name, set())
        plan.kept = {name for name, node in nodes.items() if node.has_shares or node.owners}
        plan.kept |= {each.name for each in packing.existing if each.pods and each.name in nodes}
        self._note_answers(packing, plan, now)

    def _note_answers(self, packing: Packing, plan: ScalePlan, now: float) -> None:
        last_node: Mapping[str, float] = dict(
            sorted((node.pool, node.arrived_at) for node in self.nodes.by_name.values())
        )
        asked = {(each.owner, node.pool) for node in packing.wanted for each in node.pods}
        answered = {each.owner for node in packing.arriving for each in node.pods}
        self._setbacks.note_requests(asked, answered, last_node, now)
        pods = itertools.chain.from_iterable(node.pods for node in packing.wanted)
        plan.unanswered = {each.uid for each in pods if self._setbacks.is_unanswered(each.owner)}
