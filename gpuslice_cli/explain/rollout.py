"""A rolling update whose new pod waits for the room of an old one, which waits for the new pod."""

import json
from typing import NamedTuple

from gpuslice.explain.answer import Answer
from gpuslice.explain.explanation import Blocker, Explanation
from gpuslice.kube import paths
from gpuslice.kube.client import Api
from gpuslice.kube.watch import FROM_CACHE
from gpuslice.objects.node import Node
from gpuslice.objects.pod import Metadata
from gpuslice.objects.pod_details import PodDetails
from gpuslice_cli.explain.forecast import Forecast, Subject
from gpuslice_cli.fleet.source import list_if_allowed

# A ReplicaSet's name is its workload's, and the value of such a label.
_HASHES = {"pod-template-hash": "deployment", "rollouts-pod-template-hash": "rollout"}
_NO_SURGE = {"maxSurge": 0, "maxUnavailable": 1}
_PATCHES = {
    "deployment": {"strategy": {"rollingUpdate": _NO_SURGE}},
    "daemonset": {"updateStrategy": {"rollingUpdate": _NO_SURGE}},
}
_MOST_TRIED = 32


class _Revision(NamedTuple):
    kind: str
    name: str
    label: str
    hash: str


def _revision_of(pod: Metadata) -> _Revision | None:
    if owner := pod.controller:
        if owner.kind == "DaemonSet" and (label := "controller-revision-hash") in pod.labels:
            return _Revision("daemonset", owner.name, label, pod.labels[label])
        for label, kind in _HASHES.items() if owner.kind == "ReplicaSet" else ():
            if own := pod.labels.get(label):
                return _Revision(kind, owner.name.removesuffix(f"-{own}"), label, own)
    return None


async def blame_rollout(
    api: Api, subject: Subject, forecast: Forecast | None, answer: Answer
) -> None:
    """With no forecast, it can only say that the old pods may be the cause."""
    about = subject.pod.metadata
    if not (new := _revision_of(about)):
        return
    query = {"labelSelector": f"{new.label},{new.label}!={new.hash}", **FROM_CACHE}
    others = await list_if_allowed(
        api, paths.namespaced(about.namespace, "pods"), PodDetails, query
    )
    old = [
        each
        for each in others or ()
        if (_revision_of(each.metadata) or ())[:2] == new[:2]
        and each.spec.node_name
        and not (each.finished or each.metadata.deletion_timestamp)
        and (each.has_slot or each.uses_claims)
    ]
    if forecast:
        old = await _in_the_way(api, subject, forecast, old)
    if not old:
        return
    text = (
        f"the rolling update of {new.kind}/{new.name} keeps the old pod {old[0].metadata.name} "
        f"until a new one is ready, and this one {'needs' if forecast else 'may need'} its share"
    )
    remedy = (
        f"set maxSurge: 0 and maxUnavailable: 1 on {new.kind}/{new.name}, to end old pods first"
    )
    if spec := _PATCHES.get(new.kind):
        patch = json.dumps({"spec": spec}, separators=(",", ":"))
        remedy += f": kubectl -n {about.namespace} patch {new.kind} {new.name} -p '{patch}'"
    answer.blame(Explanation(obstacles=[Blocker("rollout", text)], changes=[remedy]))


async def _in_the_way(
    api: Api, subject: Subject, forecast: Forecast, old: list[PodDetails]
) -> list[PodDetails]:
    """The old pods of a node, without which the new one would fit."""
    by_node: dict[str, list[PodDetails]] = {}
    for each in old:
        if each.spec.node_name in forecast.views:
            by_node.setdefault(each.spec.node_name, []).append(each)
    for name, pods in list(by_node.items())[:_MOST_TRIED]:
        if name not in forecast.nodes and (
            node := await api.find(paths.named(paths.NODES, name), Node)
        ):
            forecast.nodes = {**forecast.nodes, name: node}
        after = forecast.copy(only=[name, *(forecast.nodes.keys() & forecast.views.keys())])
        after.remove(pods, subject.pod.metadata.namespace)
        if after.has_room_for(subject):
            return pods
    return []
