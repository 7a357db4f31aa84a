"""Says in Events and metrics what was done for pending pods."""

from collections.abc import Mapping, Sequence

from extender.metrics.registry import Metrics
from gpuslice.allocations.disruption import AllocatedPod
from gpuslice.kube.events import Events
from gpuslice.objects import names
from gpuslice.objects.pod import Metadata
from gpuslice.objects.words import counted
from gpuslice.scheduling.actions.reserve import Notice, Outcome
from gpuslice.scheduling.commit import Commitment
from gpuslice.scheduling.plan import Cause
from gpuslice.scheduling.state.moves import Move

_MOST_GPUS_NAMED = 8
# Where the victim's team stands, and where the taker's does.
_RIGHTS = {
    Cause.RECLAIM: ("above its guarantee", "within its guarantee"),
    Cause.FAIR_SHARE: ("above its fair share", "below its fair share"),
}
# The Event for a pod that has agreed to be evicted for that cause.
_AGREED = {
    Cause.GANG_TIMEOUT: (
        "GangTimedOut",
        f"its gang has lacked members for its {names.GANG_TIMEOUT}",
    ),
    Cause.IDLE: ("GPUIdleEvicted", "it is past its idle timeout, and another pod needs its room"),
    Cause.SPARE: ("GPUSpareEvicted", "it is a spare pod, and a share needs its CPU or RAM"),
}
_FOR_NO_POD = {
    Cause.IDLE: "other members of its idle gang were evicted",
    Cause.SPARE: "it is a spare pod, and its team's shares need its part of a ResourceQuota",
}


class Announcer:
    def __init__(self, events: Events, metrics: Metrics) -> None:
        self._events, self._metrics = events, metrics

    def evicted(
        self, plan: Commitment, victims: Sequence[AllocatedPod], nodes: Mapping[str, str]
    ) -> None:
        """The nodes are those of the victims, by uid."""
        if not victims:
            return
        if plan.moves:
            self._moved(plan, {victim.uid for victim in victims})
            return
        if plan.cause in _AGREED:
            for victim in victims:
                reason, why = _AGREED[Cause.SPARE if victim.is_spare else plan.cause]
                why = why if plan.holds else _FOR_NO_POD.get(plan.cause, why)
                about = Metadata(victim.name, victim.namespace, victim.uid)
                self._events.record("Pod", about, reason, f"Evicted, as {why}")
                self._metrics.agreed_evictions.labels(reason).inc()
            for hold in plan.holds:
                count = counted(len(victims), "spare or idle pod")
                self._tell(hold.owner, "GPUMakingRoom", f"Waiting for {count} to end")
            return
        reclaims = plan.cause in _RIGHTS
        (self._metrics.reclaimed if reclaims else self._metrics.preemptions).inc(len(victims))
        for victim in victims:
            message = f"Its GPU share on node {nodes.get(victim.uid, '')} {_fate_of(victim, plan)}"
            if victim.uid in plan.gangs:
                message += ". A gang is evicted whole"
            about = Metadata(victim.name, victim.namespace, victim.uid)
            self._events.record("Pod", about, "Preempted", message)
        for hold in plan.holds:
            if reclaims:
                borrowers = counted(len(victims), "borrower")
                right = _RIGHTS[plan.cause][1]
                message = f"Waiting for {borrowers} to end, as this namespace is {right}"
                self._tell(hold.owner, "GPUReclaiming", message)
            else:
                named = ", ".join(_name_for(victim, hold.owner.namespace) for victim in victims)
                message = f"Waiting for the GPU shares on node {hold.node} of evicted {named}"
                self._tell(hold.owner, "Preempting", message[:1000])

    def move_ended(self, move: Move, failure: str) -> None:
        cause = "defrag" if move.stored.is_requested else "pending_pod"
        self._metrics.moves.labels(cause, "failed" if failure else "moved").inc()
        if failure:
            message = f"Room on node {move.stored.node} is no longer reserved, because {failure}"
            self._events.record("Pod", move.about, "GPUMoveFailed", message)

    def reservation(self, notice: Notice) -> None:
        about, ((node, gpus), *others) = notice.pending_pod.pod.metadata, notice.reserved.items()
        which = ", ".join(gpus[:_MOST_GPUS_NAMED])
        which += f" and more on node {node}" if gpus[_MOST_GPUS_NAMED:] else f" on node {node}"
        if others:
            which += f", and GPUs on {len(others)} more for the pod's gang"
        if notice.outcome is Outcome.LAPSED:
            message = f"No longer waiting for {which}, since no pod there has made room"
            self._tell(about, "GPUReservationLapsed", message)
        else:
            message = (
                f"Reserved {which}: later pods of no higher priority stay off until this one fits"
            )
            self._tell(about, "GPUReserved", message)

    def _moved(self, plan: Commitment, uids: set[str]) -> None:
        purpose = (
            "to make room for a pending pod" if plan.cause is Cause.MOVE else "by gpuslice defrag"
        )
        for move in plan.moves:
            if move.stored.uid in uids:
                message = f"Evicted {purpose}. Room for its replacement is on {move.stored.node}"
                self._tell(move.about, "GPUMoving", message)
        for hold in plan.holds if len(uids) == len(plan.moves) else ():
            count = counted(len(uids), "movable pod")
            message = f"Waiting for {count} to leave its GPUs on node {hold.node}"
            self._tell(hold.owner, "GPUMakingRoom", message)

    def _tell(self, about: Metadata, reason: str, message: str) -> None:
        self._events.record("Pod", about, reason, message, warning=False)


def _fate_of(victim: AllocatedPod, plan: Commitment) -> str:
    if not plan.holds:
        return "is given up, since other members were evicted"
    hold = plan.holds[0]
    name = _name_for(hold.owner, victim.namespace)
    if plan.cause not in _RIGHTS and hold.pod:
        return f"goes to pod {name}, which has the priority {hold.pod.spec.priority}"
    theirs, takers = _RIGHTS[plan.cause]
    late = ". Disruption budgets have delayed that for too long" if plan.overrides_budgets else ""
    return (
        f"was borrowed, as its namespace is {theirs}. Another namespace reclaims it for pod "
        f"{name}, which is {takers}{late}"
    )


def _name_for(pod: AllocatedPod | Metadata, reader: str) -> str:
    """Names stay within their namespace."""
    return pod.name if pod.namespace == reader else pod.uid
