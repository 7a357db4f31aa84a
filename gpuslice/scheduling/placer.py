"""Answers what the scheduler asks about a pod."""

import contextlib
import heapq
from collections.abc import Sequence, Set
from typing import NamedTuple

import msgspec

from gpuslice.allocations.assignment import Assignment
from gpuslice.gpus.allocation import Allocation
from gpuslice.gpus.request import RequestError
from gpuslice.objects import names
from gpuslice.objects.pod import Pod
from gpuslice.objects.pod_terms import spread_of
from gpuslice.objects.resources import footprint_of
from gpuslice.requests import reasons
from gpuslice.scheduling.moves.replacements import hold_as_replacement
from gpuslice.scheduling.placement.node_ranking import STEPS_PER_NODE, NodeRanking
from gpuslice.scheduling.ranker import Ranker
from gpuslice.scheduling.state.holds import Hold, HoldKind
from gpuslice.scheduling.state.pending import PendingPod, assignment_for
from gpuslice.scheduling.state.records import Stage, Write
from gpuslice.teams.accounts import account_of

# Every node that filter returns costs the scheduler time to score.
SHORTLIST = 16
TOP_SCORE = 10
# The scheduler asks about a pending pod again whenever anything changes, and others wait meanwhile.
_STEPS_FOR_A_RETRY = 100
# How many grants to later pods a newcomer tries to do without.
_MOST_OVERTAKEN = 16
_OWN_MARKS = {names.NOMINATED: "", names.WOKEN: ""}


class FilterResult(NamedTuple):
    nodes: list[str]
    refusals: dict[str, str]


class CannotPlace(Exception):
    pass


class Placer(Ranker):
    def filter(self, pod: Pod, nodes: Sequence[str], now: float) -> FilterResult:
        """Holds the best GPUs for the pod and returns the best nodes."""
        uid = pod.metadata.uid
        if self.is_fixed(uid):
            assignment = self.ledger.assignment(uid)
            if assignment and assignment.node in nodes:
                return FilterResult([assignment.node], {})
            return FilterResult([], dict.fromkeys(nodes, reasons.BIND_UNSETTLED))
        try:
            asking = self.asking(pod, now)
        except RequestError as cause:
            self.forget(uid)
            return FilterResult([], dict.fromkeys(nodes, reasons.unclear_request(str(cause))))
        inside = self.in_its_domain(pod, nodes)
        outside = dict.fromkeys(
            () if inside is nodes else {*nodes} - {*inside}, reasons.OUTSIDE_THE_DOMAIN
        )
        if not asking:
            return FilterResult(self._filter_without_gpu(pod, inside, now), outside)
        if (reserved := hold_as_replacement(self, asking, nodes, now)) is not None:
            refused = () if reserved else nodes
            return FilterResult(reserved, dict.fromkeys(refused, reasons.REPLACES_A_MOVED_POD))
        self.packed.history.see(uid, asking.request, asking.footprint)
        before = self.waiting.get(uid)
        is_retry = before and before.request is asking.request and uid not in self.grants
        budget = self.search_budget(_STEPS_FOR_A_RETRY if is_retry else STEPS_PER_NODE)
        with self.ledger.set_aside(uid):
            ranking = self.rank_nodes_for(asking, inside, budget)
            verdict = self._verdict(asking, ranking, now)
            if promised := self._promised_to_others(pod, verdict.nodes, inside):
                ranking = self.rank_nodes_for(
                    asking, [n for n in inside if n not in promised], budget
                )
                verdict = self._verdict(asking, ranking, now)
                verdict.refusals.update(dict.fromkeys(promised, reasons.PROMISED))
            allocation = ranking.allocation(verdict.nodes[0]) if verdict.nodes else None
        if not allocation and (granted := self._granted(asking, inside)):
            verdict, allocation = FilterResult([granted[0]], {}), granted[1]
        if allocation:
            self.choose(pod, assignment_for(asking, verdict.nodes[0], allocation), allocation, now)
            return verdict
        asking = self._offered(asking, nodes)
        if not (is_retry and before and before.nodes == asking.nodes) and self._overtakes(asking):
            return self.filter(pod, nodes, now)
        self.refuse(asking)
        if ranking.is_unfinished:
            self.queue.unfinished[uid] = None
        if promised:
            self.queue.held_back.add(uid)
        verdict.refusals.update(outside)
        return verdict

    def refuse(self, asking: PendingPod) -> None:
        """Queues a pod that fits on none of the nodes that the scheduler has just offered."""
        if clearing := self._room_that_is_yet_to_be_offered(asking):
            self.records.hold(clearing, asking)
        else:
            self.records.refuse(asking)

    def note_no_offer(self, pod: Pod, now: float) -> None:
        """Queues the pod if some node may lack only CPU or RAM. Raises RequestError."""
        if asking := self.asking(pod, now):
            asking = self._offered(asking, ())
            if any(map(self.check(pod, is_offered=False).suits, asking.nodes)):
                self.refuse(asking)

    def note_full_nodes(self, pod: Pod, nodes: Set[str]) -> None:
        """The scheduler would have to evict on those, so an earlier offer of them is void."""
        if self.records.stage_of(uid := pod.metadata.uid) is Stage.PENDING:
            known = self.waiting[uid]
            if not (offered := known.nodes - known.crowded).isdisjoint(nodes):
                self.refuse(self._offered(known._replace(pod=pod), list(offered - nodes)))

    def prioritize(self, pod: Pod, nodes: Sequence[str], now: float) -> dict[str, int]:
        """Scores from 0 to 10. At weight 1 they beat a tie, and lose to a soft preference."""
        uid = pod.metadata.uid
        assignment = self.ledger.assignment(uid)
        if not assignment or assignment.node not in nodes:
            self.filter(pod, nodes, now)
            assignment = self.ledger.assignment(uid)
        scores = dict.fromkeys(nodes, 0)
        if not assignment or assignment.node not in scores:
            return scores
        if pod.has_soft_preferences and uid in self.choices:
            # The preference may rule out the held node, so the others need an order too.
            scores |= self._grades(self.choices[uid].pod or pod, nodes)
        return scores | {assignment.node: TOP_SCORE}

    def commit(self, pod: Pod, node: str, now: float) -> Allocation | None:
        """Allocates on the scheduler's choice of node, as it is now. None: it needs no GPU."""
        uid, write = pod.metadata.uid, Write(pod.metadata, now)
        if self.is_fixed(uid):
            raise CannotPlace(reasons.BIND_UNSETTLED)
        if not self.in_its_domain(pod, [node]):
            self.forget(uid)
            raise CannotPlace(reasons.OUTSIDE_THE_DOMAIN)
        if allocation := self._still_held(pod, node):
            self.records.send(write, self.ledger.assignment(uid))
            return allocation
        try:
            asking = self.asking(pod, now)
        except RequestError as cause:
            self.forget(uid)
            raise CannotPlace(reasons.unclear_request(str(cause))) from None
        if not asking:
            self.forget(uid)
            if any(footprint := footprint_of(pod)):
                self.records.send(write, Assignment(node, {}, "", footprint), pod)
            return None
        if (reserved := hold_as_replacement(self, asking, [node], now)) is not None:
            if not reserved:
                raise CannotPlace(reasons.REPLACES_A_MOVED_POD)
            allocation = self.choices[uid].allocation
            self.records.send(write, self.ledger.assignment(uid))
            return allocation
        self.holds.release(uid)
        ranking = self.rank_nodes_for(asking, [node])
        if not ranking.best():
            self.forget(uid)
            raise CannotPlace(ranking.refusals()[node])
        allocation = ranking.allocation(node)
        self.records.send(write, assignment_for(asking, node, allocation), pod)
        return allocation

    def take_grant(self, pod: Pod, now: float) -> bool:
        """Holds what was granted, as filter would. False if the pod asks for something else now."""
        uid = pod.metadata.uid
        pending_pod, assignment = self.waiting.get(uid), self.ledger.assignment(uid)
        is_granted = uid in self.grants
        if not (is_granted and pending_pod and assignment and asks_the_same(pending_pod.pod, pod)):
            return False
        grant, firm = self.grants[uid], msgspec.structs.replace(assignment, is_reserved=False)
        self.choose(pod, firm, grant.allocation, now)
        # Binding plans again if the GPUs have changed since the grant.
        self.choices[uid].gpus = grant.gpus
        return True

    def asking(self, pod: Pod, now: float) -> PendingPod | None:
        """Raises RequestError. None if the pod needs no GPU."""
        known = self.waiting.get(pod.metadata.uid)
        if known and asks_the_same(known.pod, pod):
            return known._replace(pod=pod, since=now)
        if not (request := self.request_of(pod)):
            return None
        if known and known.request == request:
            request = known.request
        footprint, position = footprint_of(pod), self.queue.position_of(pod)
        return PendingPod(pod, request, account_of(pod), now, frozenset(), footprint, position)

    def _offered(self, asking: PendingPod, nodes: Sequence[str]) -> PendingPod:
        offer = self.queue.node_numbers.set_of(nodes)
        crowded = self.crowded_nodes(asking.pod, asking.footprint, offer)
        return asking._replace(nodes=offer | crowded, crowded=crowded)

    def _verdict(self, asking: PendingPod, ranking: NodeRanking, now: float) -> FilterResult:
        """One node spares the scheduler its scoring and a call. But a list of any length could
        hide the very node that the pod prefers."""
        pod = asking.pod
        most = None if pod.has_soft_preferences else SHORTLIST
        is_ours = most and self.rules.is_our_profile(pod)
        best = list(ranking.best(1 if is_ours else most))
        if (
            is_ours
            and best
            and (self.directly_bound_nodes or self.facts.could_outvote(pod, best[0]))
        ):
            best = list(ranking.best(most))
        full = {
            node: reasons.NO_ROOM
            for node in (best if self.directly_bound_nodes else ())
            if self.directly_bound_nodes.get(node, 0) > now
            and not self.has_cpu_and_ram(node, asking.footprint)
        }
        best = [node for node in best if node not in full]
        if best and (is_ours or len(best) >= SHORTLIST):
            return FilterResult(best, {})
        return FilterResult(best, ranking.refusals(is_brief=self.queue.is_long) | full)

    def _filter_without_gpu(self, pod: Pod, nodes: Sequence[str], now: float) -> list[str]:
        self.forget(uid := pod.metadata.uid)
        most, footprint = None if pod.has_soft_preferences else SHORTLIST, footprint_of(pod)
        # Such a pod has no place in the queue, so it is never left with no node.
        promised = self._promised_to_others(pod, nodes, nodes)
        if promised and len(promised) < len(nodes):
            nodes = [node for node in nodes if node not in promised]
        if best := self.steer(uid, footprint, nodes, most) if any(footprint) else list(nodes):
            self.choose(pod, self.ledger.assignment(uid), None, now)
        return best

    def _granted(self, asking: PendingPod, nodes: Sequence[str]) -> tuple[str, Allocation] | None:
        """A long search may have found what a short one cannot find again."""
        uid = asking.pod.metadata.uid
        grant, assignment = self.grants.get(uid), self.ledger.assignment(uid)
        if (
            (grant and grant.allocation and assignment and len(asking.request.containers) > 1)
            and self.waiting[uid].request is asking.request
            and assignment.node in nodes
            and self.open_gpus_on(assignment.node) is grant.gpus
        ):
            return assignment.node, grant.allocation
        return None

    def _overtakes(self, asking: PendingPod) -> bool:
        """Takes back what was granted to later pods, if that makes room for this one."""
        if asking.pod.metadata.uid in self.clearings:
            return False
        grants = (uid for uid in self.grants if self._may_be_overtaken(uid, asking))
        last = heapq.nlargest(
            _MOST_OVERTAKEN, ((self.waiting[uid].position, uid) for uid in grants)
        )
        later = [uid for position, uid in last if asking.position.outranks(position)]
        if not (later and self._has_room_without(later, asking)):
            return False
        # Room that victims have left is taken back only if needed, or its pod might evict again.
        for cleared in [uid for uid in reversed(later) if self.grants[uid].clearing]:
            others = [uid for uid in later if uid != cleared]
            if others and self._has_room_without(others, asking):
                later = others
        for uid in later:
            self.records.withdraw(uid)
        return True

    def _has_room_without(self, uids: Sequence[str], asking: PendingPod) -> bool:
        with contextlib.ExitStack() as stack:
            for uid in uids:
                stack.enter_context(self.ledger.set_aside(uid))
            return self.has_room_for(asking, list(asking.nodes - asking.crowded))

    def _may_be_overtaken(self, uid: str, asking: PendingPod) -> bool:
        """A gang's grant stays, and so does that of a pod that would only evict for it again."""
        is_as_important = self.waiting[uid].pod.spec.priority >= asking.pod.spec.priority
        if self.grants[uid].clearing and is_as_important:
            return False
        is_guaranteed = self.ledger.teams.is_within_a_guarantee(self.waiting[uid].account.namespace)
        return not is_guaranteed and not self.gangs.waiting_gang_of(uid)

    def _room_that_is_yet_to_be_offered(self, asking: PendingPod) -> Hold | None:
        """The scheduler still counts the victims, and does not count the pods of other holds."""
        pod, own = asking.pod, self.holds.by_key.get(asking.pod.metadata.uid)
        hold = own if own and own.kind is HoldKind.CLEARING else own and own.clearing
        before = self.waiting.get(pod.metadata.uid)
        if not (own and hold and hold.has_evicted and hold.node == own.node):
            return None
        is_offered = hold.node in asking.nodes and hold.node not in asking.crowded
        if is_offered or not before or before.request != asking.request:
            return None
        if not self.check(pod, self.leaving, is_offered=False).admits(hold.node):
            return None
        hold.assignment = own.assignment
        for other in (*self.clearings.values(), *self.grants.values()) if spread_of(pod) else ():
            if other is not own and other.owner.namespace == pod.metadata.namespace:
                hold.expires = max(hold.expires, other.expires)
        return hold

    def _promised_to_others(self, pod: Pod, best: Sequence[str], nodes: Sequence[str]) -> set[str]:
        """Returns the nodes on which the pod would spoil a hold, if any of the best is one."""
        coming = self.holds.coming
        own = self.holds.by_key.get(pod.metadata.uid)
        if not (best and self.holds.are_unknown_to_the_scheduler) or (own and best == [own.node]):
            return set()
        check = self.check(pod, self.leaving)

        def is_promised(node: str) -> bool:
            return bool(check.has_rules_about_pods or coming.on(node)) and not check.admits(node)

        return set(filter(is_promised, nodes)) if any(map(is_promised, best)) else set()

    def _still_held(self, pod: Pod, node: str) -> Allocation | None:
        """Filter's plan, if it can be written as it is, which saves making another."""
        hold, assignment = (
            self.choices.get(pod.metadata.uid),
            self.ledger.assignment(pod.metadata.uid),
        )
        if not hold or hold.pod is not pod or not assignment or assignment.node != node:
            return None
        stands = self.ledger.is_valid(assignment) and self.open_gpus_on(node) is hold.gpus
        return hold.allocation if stands else None

    def _grades(self, pod: Pod, nodes: Sequence[str]) -> dict[str, int]:
        if not (request := self.request_of(pod)):
            return {}
        held = self.ledger.assignment(pod.metadata.uid)
        others = [node for node in nodes if not held or node != held.node]
        costs = self.rank_nodes(request, others, footprint_of(pod)).best()
        levels = {cost: rank for rank, cost in enumerate(dict.fromkeys(costs.values()))}
        step = min(1, (TOP_SCORE - 1) / max(len(levels), 1))
        return {node: TOP_SCORE - 1 - int(levels[cost] * step) for node, cost in costs.items()}


def asks_the_same(old: Pod, new: Pod) -> bool:
    """Our own marks on a pod are no part of what it asks for."""
    was, now = (pod.metadata.annotations | _OWN_MARKS for pod in (old, new))
    return was == now and old.metadata.labels == new.metadata.labels and old.spec == new.spec
