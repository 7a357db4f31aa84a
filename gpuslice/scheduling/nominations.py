"""Chooses the GPUs of a burst of pods before the scheduler asks about them.

The scheduler tries a pod's nominated node first, and looks at no other if that one passes its
filters and ours. That saves it a pass over the whole fleet. The pods are chosen for in the
scheduler's order, and none overtakes another, so each gets what filter would have given it.
"""

import functools
import itertools
from collections.abc import Sequence

from gpuslice.gpus.request import RequestError
from gpuslice.objects import names
from gpuslice.objects.node_rules import NodeConstraints
from gpuslice.objects.pod import Pod
from gpuslice.scheduling.placement.node_check import best_admitted
from gpuslice.scheduling.placer import FilterResult, Placer, asks_the_same
from gpuslice.scheduling.state.arrivals import Arrivals
from gpuslice.scheduling.state.holds import Hold, HoldKind
from gpuslice.scheduling.state.pending import assignment_for
from gpuslice.scheduling.state.records import Stage

# Fewer pods than this are no burst.
_FEWEST = 8
# Nominations come in batches, so that one reading of the Lease covers many Bindings.
_LEAST_AHEAD, _MOST_AHEAD = 32, 64
# After the room has run out, the scheduler takes this many pods by itself.
_PAUSE = 16
# A pod that needs a longer search is left to filter.
_STEPS = 100
_KEPT_SECONDS = 1


class Nominations:
    def __init__(self, placer: Placer) -> None:
        self._placer = placer
        self.arrivals = Arrivals()
        # By uid, the unbound pods that bear a nomination of ours, as the watch last showed them.
        self.marked: dict[str, Pod] = {}
        # The pods whose nominated node has just been refused.
        self._sent_back: set[str] = set()
        self._pause = 0
        # The pods for which the scheduler may yet choose another node than the one that is held.
        self._undecided: set[str] = set()
        # By what a pod requires of labels and taints, when it was judged and the nodes that suit.
        self._suitable: dict[tuple[bytes, bool], tuple[float, list[str]]] = {}

    def observe(self, pod: Pod) -> None:
        about, spec = pod.metadata, pod.spec
        if spec.node_name or pod.finished or about.deletion_timestamp:
            self.remove(pod)
            return
        if names.NOMINATED in about.annotations:
            self.marked[about.uid] = pod
        else:
            self.marked.pop(about.uid, None)
        is_ours = pod.has_slot and self._placer.rules.is_our_profile(pod)
        # The scheduler may hold a pod with claims back, and never says so.
        if not is_ours or pod.is_unschedulable or spec.scheduling_gates or pod.uses_claims:
            self.give_up(pod)
        elif pod in self.arrivals or not self._placer.records.stage_of(about.uid):
            self.arrivals.put(pod)

    def remove(self, pod: Pod) -> None:
        self.give_up(pod)
        self.marked.pop(pod.metadata.uid, None)
        self._sent_back.discard(pod.metadata.uid)

    def give_up(self, pod: Pod) -> None:
        """Leaves the pod to the scheduler."""
        self.arrivals.remove(pod)
        if pod.metadata.uid in self._placer.nominations:
            self._placer.forget(pod.metadata.uid)

    def release_all(self) -> None:
        for uid in list(self._placer.nominations):
            self._placer.forget(uid)
        self._pause = _PAUSE

    def answer(self, pod: Pod, nodes: Sequence[str], now: float) -> FilterResult | None:
        """Answers filter for a nominated pod. None leaves the pod to the ordinary filter."""
        placer, uid = self._placer, pod.metadata.uid
        self._pause -= self._pause > 0
        for passed in self.arrivals.take(pod):
            self.give_up(passed)
        hold = placer.nominations.get(uid)
        if hold and hold.node in nodes and self._still_stands(hold, pod, now):
            placer.choose(pod, hold.assignment, hold.allocation, now)
            return FilterResult([hold.node], {})
        self.give_up(pod)
        node = pod.metadata.annotations.get(names.NOMINATED)
        is_first_try = len(nodes) == 1 and nodes[0] == node == pod.status.nominated_node_name
        if is_first_try and uid not in self._sent_back and not placer.is_fixed(uid):
            # The scheduler then asks again, with all the nodes that suit the pod.
            self._sent_back.add(uid)
            return FilterResult([], {})
        self._sent_back.discard(uid)
        return None

    def note_undecided(self, uid: str) -> None:
        self._undecided = {uid, *(self._undecided & self._placer.choices.keys())}

    def next_batch(self) -> list[Pod]:
        """Returns the pods to nominate now, in order."""
        placer, least = self._placer, self._placer.rules.nominates_from_nodes
        if self._pause or not least or len(placer.facts.limits) < least:
            return []
        next_ones = itertools.islice(self.arrivals, _LEAST_AHEAD)
        if all(pod.metadata.uid in placer.nominations for pod in next_ones):
            return []
        ahead = list(itertools.islice(self.arrivals, _MOST_AHEAD))
        unheld = [pod for pod in ahead if pod.metadata.uid not in placer.nominations]
        return unheld if len(ahead) >= _FEWEST else []

    def hold(self, pod: Pod, now: float) -> Hold | None:
        """Holds room for the pod. If it cannot, the pods behind it must wait for its turn."""
        placer, about = self._placer, pod.metadata
        if self._pause or placer.records.stage_of(about.uid):
            return None
        is_behind = any(uid in placer.choices for uid in self._undecided)
        if is_behind or pod.has_soft_preferences or about.uid in placer.gangs.of_pod:
            return None
        is_schedulers = pod.status.nominated_node_name and about.uid not in self.marked
        if is_schedulers or placer.is_fixed(about.uid) or placer.moves.replaced_by(about):
            return None
        try:
            asking = placer.asking(pod, now)
        except RequestError:
            return None
        check = placer.check(pod, is_offered=False)
        if not asking or asking.request.is_spare or check.has_rules_about_pods:
            return None
        placer.packed.history.see(about.uid, asking.request, asking.footprint)
        rank = functools.partial(placer.rank_nodes_for, asking, budget=placer.search_budget(_STEPS))
        node, ranking = best_admitted(rank, self._nodes_for(pod, now), check)
        if not node or ranking.is_unfinished or placer.facts.could_outvote(pod, node):
            self._pause = _PAUSE
            return None
        allocation, expires = ranking.allocation(node), now + placer.rules.hold_seconds
        room, gpus = assignment_for(asking, node, allocation), placer.open_gpus_on(node)
        hold = Hold(HoldKind.NOMINATION, about, room, expires, pod, allocation, gpus)
        placer.records.hold(hold)
        return hold

    def is_written(self, hold: Hold) -> bool:
        """Tells whether the watch has shown that nomination."""
        pod = self.marked.get(hold.owner.uid)
        return bool(pod and pod.status.nominated_node_name == hold.node)

    def outlived(self) -> list[Pod]:
        """Returns the pods whose nomination has no hold any more. Autoscalers pass over those."""
        stage_of = self._placer.records.stage_of
        return [p for u, p in self.marked.items() if stage_of(u) not in (Stage.HELD, Stage.BINDING)]

    def _still_stands(self, hold: Hold, pod: Pod, now: float) -> bool:
        placer, room = self._placer, hold.assignment
        assert room
        assert hold.pod
        if not asks_the_same(hold.pod, pod) or placer.facts.could_outvote(pod, hold.node):
            return False
        if not placer.ledger.is_valid(room) or placer.open_gpus_on(hold.node) is not hold.gpus:
            return False
        if not placer.ledger.teams.allowance(room.account).limits:
            return True
        # A quota may have been lowered since.
        with placer.ledger.set_aside(pod.metadata.uid):
            allowance = placer.ledger.teams.allowance(room.account)
        return not allowance.objection(placer.ledger.charges_of(room))

    def _nodes_for(self, pod: Pod, now: float) -> list[str]:
        facts, constraints = self._placer.facts, NodeConstraints.of(pod)
        self._suitable = {k: v for k, v in self._suitable.items() if now < v[0] + _KEPT_SECONDS}
        if (key := (constraints.key, bool(pod.ticket))) not in self._suitable:
            barred = self._placer.ledger.nodes_without_tickets if pod.ticket else ()
            nodes = [
                node
                for node, limits in facts.limits.items()
                if node not in barred and constraints.admit(node, facts.labels[node], limits)
            ]
            self._suitable[key] = now, nodes
        return self._suitable[key][1]
