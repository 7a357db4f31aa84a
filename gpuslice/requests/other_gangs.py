"""Restates other tools' marks about gangs in our own annotations."""

from collections.abc import Mapping

from gpuslice.gpus.request import RequestError
from gpuslice.objects import names
from gpuslice.objects.pod import Metadata, Pod
from gpuslice.requests import pod_groups
from gpuslice.requests.gangs import gang_of, label_key_in, size_in
from gpuslice.requests.statements import Warn, quote

NEEDS_A_GANG = f'the pod is in no gang. Add, for example, {names.GANG_SIZE}: "6"'
_KUEUE, _KAI, _VOLCANO = "kueue.x-k8s.io/", "kai.scheduler/", "scheduling.volcano.sh/"
# These mean nothing unless the pod names their scheduler.
GROUP_NAMES = {
    "scheduling.k8s.io/group-name": pod_groups.VOLCANO,
    f"{_VOLCANO}group-name": pod_groups.VOLCANO,
    "pod-group-name": pod_groups.KAI,
}
SIZES = f"{_VOLCANO}group-min-member", f"{_KAI}batch-min-member"
TOPOLOGIES = {
    f"{_KUEUE}podset-required-topology": names.GANG_WITHIN,
    f"{_KUEUE}podset-preferred-topology": names.GANG_NEAR,
    f"{_KAI}topology-required-placement": names.GANG_WITHIN,
    f"{_KAI}topology-preferred-placement": names.GANG_NEAR,
}
_FOR_PARTS = (
    f"{_KUEUE}podset-slice-required-topology",
    f"{_KUEUE}podset-slice-required-topology-constraints",
    f"{_KAI}segment-topology-required-placement",
)
_PREFERRED_FOR_PARTS = f"{_KAI}segment-topology-preferred-placement"
_VOLCANO_TOPOLOGY = "volcano.sh/network-topology-mode"
# Kueue keeps such a pod's topology itself, through a node selector.
_IN_A_QUEUE = tuple(_KUEUE + key for key in ("queue-name", "managed", "podset"))


def restated(pod: Pod, *, is_taken_over: bool) -> dict[str, str]:
    """Returns the annotations that make the pod a member of another tool's group."""
    annotations, found = pod.metadata.annotations, dict[str, str]()
    if name := (pod.spec.scheduling_group or {}).get("podGroupName"):
        found[names.POD_GROUP] = f"{pod_groups.KUBERNETES}/{name}"
    for key in GROUP_NAMES if is_taken_over else ():
        if name := annotations.get(key, "").strip():
            found.setdefault(names.POD_GROUP, f"{GROUP_NAMES[key]}/{name}")
    for key in SIZES if is_taken_over else ():
        is_read = key in annotations and names.GANG_SIZE not in annotations
        if is_read and (size := size_in(key, annotations[key])) > 1:
            found[names.GANG_SIZE] = str(size)
    return found


def restated_topology(pod: Pod, about: Metadata, warn: Warn) -> dict[str, str]:
    """Takes the metadata as it will be stored. Raises RequestError for what cannot be honoured."""
    annotations, found = _not_for_kueue(about), dict[str, str]()
    if pod.spec.workload_ref and not gang_of(about):
        raise RequestError(
            "gpuslice cannot follow spec.workloadRef, which only Kubernetes 1.35 has. "
            f'State the size of the gang too, as {names.GANG_SIZE}: "6"'
        )
    is_hard = annotations.get(_VOLCANO_TOPOLOGY, "").strip().lower() == "hard"
    for key in (*_FOR_PARTS, *([_VOLCANO_TOPOLOGY] if is_hard else [])):
        if key in annotations:
            raise RequestError(
                f"{quote(key, annotations[key])}: gpuslice keeps only a whole gang within one "
                f"value of a node label. Remove it, and give each gang {names.GANG_WITHIN}"
            )
    if _PREFERRED_FOR_PARTS in annotations:
        warn(f"{_PREFERRED_FOR_PARTS} has no effect: gpuslice keeps the whole gang close")
    for key, ours in TOPOLOGIES.items():
        if not (label := label_key_in(key, annotations.get(key, ""))):
            continue
        if gang_of(about):
            stated = found.setdefault(ours, annotations.get(ours, "").strip() or label)
            if stated != label:
                raise RequestError(
                    f"{quote(key, label)} and {quote(ours, stated)} disagree. Keep one"
                )
        elif ours == names.GANG_WITHIN:
            raise RequestError(f"{quote(key, label)}: {NEEDS_A_GANG}")
        else:
            warn(f"{key} has no effect: {NEEDS_A_GANG}")
    return found


def _not_for_kueue(about: Metadata) -> Mapping[str, str]:
    if about.labels.keys().isdisjoint(_IN_A_QUEUE):
        return about.annotations
    return {key: text for key, text in about.annotations.items() if not key.startswith(_KUEUE)}
