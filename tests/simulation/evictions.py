"""Finds the evictions that were in vain. Every change that excuses one is named here."""

import collections
import math
import re
from typing import NamedTuple

from tests.simulation.history import Cause
from tests.simulation.store import gang_of, name_of, node_of, uid_of
from tests.simulation.teams import allocated_mib, namespace_of

FOR_A_POD = "Preempting", "GPUReclaiming", "GPUMakingRoom"
_AGREED = "GPUSpareEvicted", "GPUIdleEvicted"
# After its victims have gone. That covers the scheduler's back-off and a gang's second attempt.
SECONDS_TO_BIND = 40
# A plan comes before its evictions, and rests on a watch that may have stalled.
_PLAN_SECONDS = 5
# A call may take this long to fail, and holds up the Events behind it.
_EVENT_SECONDS = 60


class _Round(NamedTuple):
    """The evictions of one plan."""

    pod: dict
    evictions: list

    @property
    def at(self):
        return min(eviction.at for eviction in self.evictions)

    @property
    def nodes(self):
        return {node_of(eviction.pod) for eviction in self.evictions}


class EvictionAudit:
    def __init__(self, history, teams):
        self._history, self._teams = history, teams
        self._evictions = {uid_of(eviction.pod): eviction for eviction in history.evictions}

    def faults(self):
        """Yields a sentence for each."""
        yield from self._unannounced()
        yield from self._moves_without_a_replacement()
        for rounds in self._rounds_by_claimant():
            for plan, following in zip(rounds, [*rounds[1:], None], strict=True):
                if outcome := self._failure_of(plan, following):
                    victims = ", ".join(name_of(eviction.pod) for eviction in plan.evictions)
                    purpose = f"at {plan.at:.1f} for {name_of(plan.pod)}"
                    yield f"evicted in vain: {victims} {purpose}, {outcome}"

    def _unannounced(self):
        told = {
            uid_of(event.pod)
            for event in self._history.events("Preempted", "GPUMoving", "GangTimedOut", *_AGREED)
        }
        for uid, (at, pod, _) in self._evictions.items():
            # Events wait in memory, and one is sent only for an eviction that was answered.
            start, end = at - _EVENT_SECONDS, at + _EVENT_SECONDS
            is_lost = self._history.was_upset([Cause.NEW_LEADER], start, end)
            is_unanswered = self._history.was_upset([Cause.EVICTION], start, at, {name_of(pod)})
            if not (uid in told or is_lost or is_unanswered):
                yield f"evicted for nobody: {name_of(pod)} at {at:.1f} has no Event"

    def _moves_without_a_replacement(self):
        history = self._history
        for event in history.events("GPUMoving"):
            if not (eviction := self._evictions.get(uid_of(event.pod))):
                continue
            owners = event.pod["metadata"]["ownerReferences"]
            start, end = eviction.at, self._deadline([eviction])
            siblings = [
                happening.at
                for happening in (*history.bindings.values(), *history.removals.values())
                if happening is not eviction
                and happening.pod["metadata"].get("ownerReferences") == owners
            ]
            causes = Cause.NODE, Cause.NEW_LEADER, Cause.CALL, Cause.STRAY_CALL
            if not (
                any(start <= at <= end for at in siblings)
                or history.was_upset(causes, start - _PLAN_SECONDS, end)
                or history.was_upset([Cause.OWNER], start - _PLAN_SECONDS, end, {owners[0]["name"]})
            ):
                yield f"moved in vain: {name_of(event.pod)} at {start:.1f} was not replaced"

    def _rounds_by_claimant(self):
        """A pod has one Event for each plan, and each victim goes with the nearest in time."""
        history, promises = self._history, collections.defaultdict(list)
        for event in history.events(*FOR_A_POD):
            promises[uid_of(event.pod)].append(event)
        claimed = {}
        for event in history.events("Preempted"):
            if "other members were evicted" in event.detail:
                continue
            pod = self._pod_named_in(event)
            times = [promise.at for promise in promises[uid_of(pod)]]
            nearest = min(times, key=lambda at, event=event: abs(at - event.at), default=None)
            claimed.setdefault(uid_of(event.pod), (uid_of(pod), nearest))
        for event in history.events("GPUMoving", *_AGREED):
            later = [told for told in history.events("GPUMakingRoom") if told.at >= event.at]
            is_for_a_pod = not re.search("defrag|ResourceQuota|other members", event.detail)
            if is_for_a_pod and later and later[0].at < event.at + 1:
                claimed.setdefault(uid_of(event.pod), (uid_of(later[0].pod), later[0].at))
        rounds = {}
        for victim, key in claimed.items():
            if eviction := self._evictions.get(victim):
                rounds.setdefault(key, _Round(history.pods[key[0]], [])).evictions.append(eviction)
        by_claimant = collections.defaultdict(list)
        for plan in sorted(rounds.values(), key=lambda plan: plan.at):
            by_claimant[gang_of(plan.pod) or uid_of(plan.pod)].append(plan)
        return by_claimant.values()

    def _pod_named_in(self, event):
        """A name may be used again, so it stands for the last such pod before the eviction."""
        words = set(re.findall(r"[\w-]+", event.detail)) - {name_of(event.pod)}
        before = self._evictions.get(uid_of(event.pod), event).at
        for uid, (at, pod, _) in reversed(self._history.created.items()):
            if uid in words or (name_of(pod) in words and at <= before):
                return pod
        raise AssertionError(f"this Event names no pod: {event.detail}")

    def _deadline(self, evictions):
        ends = [self._history.ended.get(uid_of(eviction.pod)) for eviction in evictions]
        return max(end.at if end else math.inf for end in ends) + SECONDS_TO_BIND

    def _failure_of(self, plan, following):
        """Returns what came of a plan instead of its placement, unless that has an excuse."""
        binding = self._history.bindings.get(uid_of(plan.pod))
        if binding and binding.at < plan.at - _PLAN_SECONDS:
            binding = self._history.growth_after(uid_of(plan.pod), plan.at)
        bound_at, end = binding.at if binding else math.inf, self._deadline(plan.evictions)
        if following and following.at < min(bound_at, end):
            outcome, end = f"which evicted again at {following.at:.1f}", following.at
        elif bound_at > end:
            outcome = "which was bound too late" if binding else "which was never bound"
            if self._history.was_upset([Cause.CALL], plan.at, end) and binding:
                return ""
        else:
            return ""
        start = plan.at - _PLAN_SECONDS
        is_excused = self._was_upset(plan, start, end) or self._had_a_rival(plan, start, end)
        return "" if is_excused else outcome

    def _was_upset(self, plan, start, end):
        history, own = self._history, self._own_pods(plan.pod)
        names = set(map(name_of, own.values()))
        return (
            # The next leader finishes a plan that was cut short, which looks like a second one.
            history.was_upset([Cause.NEW_LEADER], start, max(at for at, *_ in plan.evictions) + 1)
            or history.was_upset(
                [Cause.NODE], start, end, None if _spans_nodes(plan.pod) else plan.nodes
            )
            # The plan could not be carried out in full, or its Binding could not be sent.
            or history.was_upset([Cause.EVICTION], plan.at, end)
            or history.was_upset([Cause.BINDING, Cause.STRAY_CALL], start, end, names)
            or history.was_upset([Cause.RESIZE], plan.at - 1, end, names)
            # The pod, or a member of its gang, has gone.
            or any(
                start <= gone[uid].at <= end
                for gone in (history.removals, history.ended)
                for uid in own.keys() & gone.keys()
            )
        )

    def _own_pods(self, pod):
        if gang := gang_of(pod):
            return {
                uid: other for uid, other in self._history.pods.items() if gang_of(other) == gang
            }
        return {uid_of(pod): pod}

    def _had_a_rival(self, plan, start, end):
        """Tells whether a pod with a better right came, and may have taken the room."""
        history, pod = self._history, plan.pod
        own_line = self._teams.line_of(namespace_of(pod))
        is_owner = self._teams.guarantee_of(own_line[0]) and any(
            uid_of(event.pod) == uid_of(pod) and "within its guarantee" in event.detail
            for event in history.events("GPUReclaiming")
        )
        is_owner = is_owner and not self._came_to_borrow(own_line[0], plan.at, end)
        for uid, (created_at, rival, _) in history.created.items():
            binding = history.bindings.get(uid)
            if created_at > end or (binding.at if binding else created_at) < start:
                continue
            is_elsewhere = binding and node_of(binding.pod) not in plan.nodes
            # Such a pod shares the quota, wherever it goes.
            is_teammate = self._teams.line_of(namespace_of(rival))[-1] == own_line[-1]
            if is_elsewhere and not is_teammate and not _spans_nodes(pod):
                continue
            if rival["spec"].get("priority", 0) > pod["spec"]["priority"]:
                return True
            holders = set(self._teams.line_of(namespace_of(rival))).difference(own_line)
            may_reclaim = any(map(self._teams.guarantee_of, holders))
            if may_reclaim and self._teams.lends(own_line[0]) and not is_owner:
                return True
            # The extender is not asked about such a pod.
            if binding and rival["spec"].get("schedulerName") == "default-scheduler":
                return True
        return False

    def _came_to_borrow(self, namespace, start, end):
        """Tells whether later pods took the team past its guarantee, which then covers no hold."""
        history = self._history
        own = [bound for bound in history.bindings.values() if namespace_of(bound.pod) == namespace]
        gone = {uid: at for uid, (at, *_) in (history.ended | history.removals).items()}

        def mib_at(time):
            running = (pod for at, pod, _ in own if at <= time < gone.get(uid_of(pod), math.inf))
            return allocated_mib(running)

        guarantee = self._teams.guarantee_of(namespace)
        return any(mib_at(at) > guarantee for at, *_ in own if start <= at < end)


def _spans_nodes(pod):
    """Tells whether what happens on other nodes than the victims' can spoil the pod's plan."""
    return gang_of(pod) or {"affinity", "topologySpreadConstraints"} & pod["spec"].keys()
