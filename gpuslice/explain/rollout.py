"""A rolling update whose new pod waits for the room of an old one, which waits for the new pod."""

import json
from collections.abc import Mapping
from typing import NamedTuple

from gpuslice.explain.answer import Answer
from gpuslice.explain.causes import fitting_nodes
from gpuslice.explain.explanation import Explanation, Steps
from gpuslice.explain.forecast import Forecast, Subject
from gpuslice.kube import paths
from gpuslice.kube.client import Api, ignoring
from gpuslice.kube.watch import FROM_CACHE, list_all
from gpuslice.objects.pod import Metadata, Pod
from gpuslice.objects.pod_details import PodDetails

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


async def old_pods_of(api: Api, pod: Pod) -> dict[str, list[PodDetails]]:
    """Returns by node some GPU pods of the earlier revisions of the pod's workload."""
    about, by_node = pod.metadata, dict[str, list[PodDetails]]()
    if not (new := _revision_of(about)):
        return {}
    query = {"labelSelector": f"{new.label},{new.label}!={new.hash}", **FROM_CACHE}
    path = paths.namespaced(about.namespace, "pods")
    listed = []
    with ignoring(403):
        listed = await list_all(api, path, PodDetails, query)
    for other in listed:
        if (
            (_revision_of(other.metadata) or ())[:2] == new[:2]
            and other.spec.node_name
            and not (other.finished or other.metadata.deletion_timestamp)
            and (other.has_slot or other.uses_claims)
        ):
            by_node.setdefault(other.spec.node_name, []).append(other)
    return dict(list(by_node.items())[:_MOST_TRIED])


def blame_rollout(
    subject: Subject,
    by_node: Mapping[str, list[PodDetails]],
    forecast: Forecast | None,
    answer: Answer,
) -> Steps[None]:
    """With no forecast, it can only say that the old pods may be the cause."""
    about = subject.pod.metadata
    for old in by_node.values():
        if not forecast or (yield from _fits_without(old, subject, forecast)):
            break
    else:
        return
    new = _revision_of(about)
    assert new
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
    answer.blame(Explanation.of("rollout", text, remedy))


def _fits_without(pods: list[PodDetails], subject: Subject, forecast: Forecast) -> Steps[bool]:
    after = forecast.copy()
    after.remove(pods)
    # Their quota may be what it lacks, so any node may have the room.
    for inquiry in subject.inquiries(after.fleet):
        if (yield from fitting_nodes(inquiry, after.trial(subject))):
            return True
    return False
