"""Finds the evictions that were in vain, and names every change that excuses one."""

import collections
import math
import re

from tests.simulation.api_server import EXTENDER
from tests.simulation.history import ALLOCATION
from tests.simulation.store import annotations_of, name_of, uid_of

_FOR_A_POD = "Preempting", "GPUReclaiming", "GPUMakingRoom"
# An Event comes after its eviction, and a plan comes before it and rests on a watch that lags.
_PLAN_SECONDS = 1
# A leader that dies this soon after an eviction may take the Event with it.
_EVENT_SECONDS = 40


def gang_of(pod):
    name = annotations_of(pod).get("gpuslice.io/gang")
    return name and (pod["metadata"]["namespace"], name)


def evictions_in_vain(history, guaranteed):
    """Yields a sentence for each. The guaranteed are the namespaces that state a guarantee."""
    yield from _unexplained(history)
    rounds = collections.defaultdict(list)
    for event in history.events(*_FOR_A_POD):
        rounds[uid_of(event.pod)].append(event)
    for uid, events in rounds.items():
        binding = history.bindings.get(uid)
        for event, following in zip(events, [*events[1:], None], strict=True):
            if not following and binding:
                continue
            start = _planned_at(history, event.at)
            end = following.at if following else math.inf
            if not _excuse(history, event.pod, start, end, guaranteed):
                outcome = "needed more evictions" if following else "was never bound"
                yield f"evicted in vain: {name_of(event.pod)} at {event.at:.1f}, which {outcome}"


def _planned_at(history, told_at):
    """Returns the earliest time whose facts a plan may rest on, given when its Event came."""
    is_delayed = _upset(history, "an Event is delayed|watches", told_at - _EVENT_SECONDS, told_at)
    return told_at - (_EVENT_SECONDS if is_delayed else _PLAN_SECONDS)


def _unexplained(history):
    told = {uid_of(event.pod) for event in history.events("Preempted", "GPUMoving")}
    for eviction in history.evictions:
        at = eviction.at
        causes = "the leader changes|an eviction failed"
        if uid_of(eviction.pod) not in told and not _upset(
            history, causes, at - 10, at + _EVENT_SECONDS
        ):
            yield f"evicted for nobody: {name_of(eviction.pod)} at {at:.1f} has no Event"


def _upset(history, causes, start, end):
    return any(start <= at <= end and re.search(causes, what) for at, what in history.upsets)


def _excuse(history, pod, start, end, guaranteed):
    """Returns what changed between those times that could keep the pod from its room."""
    gang, namespace = gang_of(pod), pod["metadata"]["namespace"]

    def is_own(other):
        return uid_of(other) == uid_of(pod) or (gang and gang_of(other) == gang)

    def within(happenings):
        return [happening for happening in happenings if start <= happening.at <= end]

    for cause in (
        "the leader changes",
        "an eviction failed",
        "a budget refused an eviction",
        "a Binding failed",
        "a node has changed",
        "is resized",
    ):
        if _upset(history, cause, start, end):
            return cause
    if any(
        is_own(gone.pod) for gone in within([*history.removals.values(), *history.ended.values()])
    ):
        return "it or a member of its gang has gone"
    for rival in within([*history.bindings.values(), *history.events(*_FOR_A_POD)]):
        other, theirs = rival.pod, rival.pod["metadata"]["namespace"]
        if is_own(other):
            continue
        if other["spec"].get("priority", 0) > pod["spec"]["priority"]:
            return "a more important pod has come"
        if theirs != namespace and theirs in guaranteed and namespace in guaranteed:
            return "a pod with a guarantee has come"
        if ALLOCATION not in annotations_of(other) and other["spec"].get("nodeName"):
            return "a pod that needs no GPU has come"
    return ""


def split_gangs(history, running):
    """Yields a sentence for each gang that the extender has left with a part of its members."""
    members = collections.defaultdict(list)
    for pod in filter(gang_of, running):
        members[gang_of(pod)].append(pod)
    for gang, pods in members.items():
        oldest = min(history.bindings[uid_of(pod)].at for pod in pods)
        gone = [
            removal
            for removal in history.removals.values()
            if gang_of(removal.pod) == gang and removal.at > oldest
        ]
        if len(pods) >= int(annotations_of(pods[0])["gpuslice.io/gang-size"]):
            continue
        # The others keep running when a member ends, or when somebody else removes one.
        succeeded = any(
            gang_of(end.pod) == gang and end.at > oldest and uid not in history.removals
            for uid, end in history.ended.items()
        )
        if not succeeded and all(removal.detail == EXTENDER for removal in gone):
            yield f"split gang: {gang[1]} has {len(pods)} members, and {len(gone)} were evicted"
