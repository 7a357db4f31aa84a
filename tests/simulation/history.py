"""What has happened in a cluster, as far as the API server has seen it."""

import enum
import logging
from typing import NamedTuple

from tests.simulation.api_server import EXTENDER
from tests.simulation.store import annotations_of, has_ended, name_of, node_of, uid_of

log = logging.getLogger(__name__)

ALLOCATION = "gpuslice.io/allocation"


class Happening(NamedTuple):
    at: float
    pod: dict
    # Who removed the pod, or the Event's message.
    detail: str = ""


class Cause(enum.Enum):
    """A fault or a change from outside, which a plan could not foresee."""

    NEW_LEADER = "the leader changes"
    NODE = "a node changes"
    CALL = "a call or a watch fails"
    EVICTION = "an eviction fails"
    BINDING = "a Binding fails"
    RESIZE = "a pod is resized"
    OWNER = "an owner deletes a workload"
    STRAY_CALL = "a stray call comes"


class Upset(NamedTuple):
    at: float
    cause: Cause
    # The name of a pod, a node or a host.
    subject: str


class History:
    def __init__(self, loop, store, server):
        self._loop = loop
        # By uid, the last version of every pod that there has been.
        self.pods = {}
        # By uid.
        self.created, self.bindings, self.removals, self.ended = {}, {}, {}, {}
        self.evictions, self.upsets = [], []
        self._events, self._resizes = {}, []
        self.placements = 0
        self.last_change = loop.now
        store.observers["pods"].append(self._see_pod)
        store.observers["events"].append(self._see_event)
        server.removal_observers.append(self._see_removal)

    def events(self, *reasons):
        found = [event for reason in reasons for event in self._events.get(reason, ())]
        return sorted(found, key=lambda event: event.at)

    def growth_after(self, uid, start):
        """Returns the next change of a running pod's allocation, if there is one."""
        return next((h for h in self._resizes if uid_of(h.pod) == uid and h.at >= start), None)

    def was_upset(self, causes, start, end, subjects=None):
        return any(
            start <= at <= end and cause in causes and (subjects is None or subject in subjects)
            for at, cause, subject in self.upsets
        )

    def note_upset(self, cause, subject, detail):
        log.info("%s: %s %s", cause.value, subject, detail)
        self.upsets.append(Upset(self._loop.now, cause, subject))
        self.last_change = self._loop.now

    def note_failed_call(self, request, fault):
        method, target, _, query = request
        self.note_upset(Cause.CALL, target.name, f"{method} {target.kind} {fault}")
        if target.subresource == "eviction" and "dryRun" not in query:
            self.note_upset(Cause.EVICTION, target.name, fault)
        elif target.subresource == "binding":
            self.note_upset(Cause.BINDING, target.name, fault)

    def note_refused_call(self, request, error):
        method, target, _, query = request
        log.debug("%s %s: %s", method, "/".join(target), error)
        if target.subresource == "eviction" and "dryRun" not in query and error.status == 429:
            self.note_upset(Cause.EVICTION, target.name, error)

    def _see_pod(self, old, new):
        now, uid = self._loop.now, uid_of(old or new)
        self.pods[uid] = pod = new or old
        if not old:
            self.created[uid] = Happening(now, pod)
            log.info("%s is created: %s", name_of(pod), _Summary(pod))
        if node_of(new) and not node_of(old):
            self.bindings[uid], self.last_change = Happening(now, pod), now
            allocation = annotations_of(pod).get(ALLOCATION)
            self.placements += bool(allocation)
            log.info("%s is bound to %s %s", name_of(pod), node_of(pod), allocation or "")
        elif has_ended(new) and uid not in self.ended:
            self.ended[uid], self.last_change = Happening(now, pod), now
            log.info("%s has ended", name_of(pod))
        elif old and new:
            if annotations_of(old).get(ALLOCATION) != annotations_of(new).get(ALLOCATION):
                self._resizes.append(Happening(now, pod))
            log.debug("%s is now %s %s", name_of(pod), annotations_of(pod), pod["status"])

    def _see_removal(self, pod, by):
        log.info("%s is removed by %s", name_of(pod), by)
        self.removals[uid_of(pod)] = removal = Happening(self._loop.now, pod, by)
        self.last_change = self._loop.now
        if by == EXTENDER:
            self.evictions.append(removal)

    def _see_event(self, _, event):
        about, reason = event["involvedObject"], event["reason"]
        log.info("%s has the Event %s: %s", about["name"], reason, event["message"])
        assert reason != "GPUObjectFault", event["message"]
        if pod := self.pods.get(about["uid"]):
            happening = Happening(self._loop.now, pod, event["message"])
            self._events.setdefault(reason, []).append(happening)


class _Summary(NamedTuple):
    """It is put into words only if the log is shown."""

    pod: dict

    def __str__(self):
        about, spec = self.pod["metadata"], self.pod["spec"]
        asks = {key: value for key, value in about["annotations"].items() if "record" not in key}
        plain = "containers", "schedulerName"
        rules = {key: value for key, value in spec.items() if value and key not in plain}
        requests = spec["containers"][0]["resources"].get("requests")
        return f"{about['namespace']} {about['uid'][:8]} {asks} {requests} {rules}"
