"""Which gang a pod belongs to, and what it states about that gang."""

from typing import NamedTuple

from gpuslice.gpus.request import RequestError
from gpuslice.objects import names
from gpuslice.objects.durations import parse_duration
from gpuslice.objects.labels import is_label_key
from gpuslice.objects.pod import Metadata
from gpuslice.objects.units import parse_count
from gpuslice.requests.pod_groups import PodGroup, group_of
from gpuslice.requests.statements import quote, unclear

MAX_GANG_SIZE = 1024
MAX_GANG_NAME = 320

KUEUE_GROUP = "kueue.x-k8s.io/pod-group-name"
KUEUE_COUNT = "kueue.x-k8s.io/pod-group-total-count"
# Kueue sets these on the pods of a StatefulSet or LeaderWorkerSet. Some are created only once
# others run, so they would wait for ever as a gang.
_ONE_BY_ONE = "kueue.x-k8s.io/pod-group-fast-admission", "kueue.x-k8s.io/pod-group-serving"
# The Job controller's label on its pods.
JOB_UID = "batch.kubernetes.io/controller-uid"
LEADER_WORKER_SET = "leaderworkerset.sigs.k8s.io/"
# How the name of a gang begins whose members a rollout replaces a few at a time.
ROLLED = "deployment-"
_TEMPLATE_HASHES = "pod-template-hash", "rollouts-pod-template-hash"


class GangName(NamedTuple):
    namespace: str
    name: str


class Terms(NamedTuple):
    """What a member or a PodGroup states about the gang."""

    size: int | None = None
    # The node labels of which the members must, or should, have one value.
    within: str = ""
    near: str = ""
    # For how many seconds the gang may lack members before the rest are evicted.
    timeout: int | None = None
    # What it requires that gpuslice cannot give.
    unsupported: str = ""

    @classmethod
    def of_group(cls, group: PodGroup) -> "Terms":
        return cls(group.size, group.within, group.near, unsupported=group.unsupported)


def gang_of(pod: Metadata) -> GangName | None:
    """Admission writes the annotation for a pod that states a size and names no gang."""
    annotations, labels, group = pod.annotations, pod.labels, group_of(pod)
    of_kueue = labels.get(KUEUE_GROUP) or annotations.get(KUEUE_GROUP)
    if of_kueue and any(annotations.get(key) == "true" for key in _ONE_BY_ONE):
        of_kueue = None
    name = annotations.get(names.GANG) or of_kueue or (group and group.name)
    if name and (names.GANG_SIZE in annotations or KUEUE_COUNT in annotations or group):
        return GangName(pod.namespace, widened(name.strip(), pod)[:MAX_GANG_NAME])
    return None


def widened(name: str, pod: Metadata) -> str:
    """Joins the gangs that are named after the controllers which one workload has made."""
    labels = pod.labels
    if name.startswith("replicaset-"):
        owner = name.removeprefix("replicaset-").rpartition("-")[0]
        for digest in filter(None, map(labels.get, _TEMPLATE_HASHES)):
            if owner.endswith(f"-{digest}"):
                return ROLLED + owner.removesuffix(f"-{digest}")
    elif name.startswith("statefulset-") and f"{LEADER_WORKER_SET}group-index" in labels:
        keys = "name", "group-index", "template-revision-hash"
        return "-".join(["lws", *(labels.get(LEADER_WORKER_SET + key, "") for key in keys)])
    return name


def run_of(pod: Metadata) -> str:
    """Returns a label selector for the pods whose success counts for this one's gang, or "".

    A gang's own name would not do, since the next run may have the same.
    """
    return next(
        (f"{key}={pod.labels[key]}" for key in (JOB_UID, KUEUE_GROUP) if key in pod.labels), ""
    )


def terms_of(pod: Metadata) -> Terms:
    """Raises RequestError."""
    annotations, timeout = pod.annotations, None
    if (text := annotations.get(names.GANG_TIMEOUT, "")).strip():
        try:
            timeout = parse_duration(text)
        except ValueError:
            why = "not a time with a unit"
            raise unclear(names.GANG_TIMEOUT, text, why, names.GANG_TIMEOUT) from None
    within, near = (
        label_key_in(key, annotations.get(key, "")) for key in (names.GANG_WITHIN, names.GANG_NEAR)
    )
    return Terms(stated_size(pod), within, near, timeout)


def label_key_in(key: str, text: str) -> str:
    """Returns the value of that annotation, which may be empty. Raises RequestError."""
    label = text.strip()
    if label and not is_label_key(label):
        raise unclear(key, text, "not the key of one label", names.GANG_WITHIN)
    return label


def stated_size(pod: Metadata) -> int | None:
    """Returns None if it is for the pod's PodGroup to say. Raises RequestError."""
    for key in (names.GANG_SIZE, KUEUE_COUNT):
        if (text := pod.annotations.get(key)) is not None:
            return size_in(key, text)
    return None


def size_in(key: str, text: str) -> int:
    try:
        return checked_size(parse_count(text))
    except ValueError as why:
        raise RequestError(f'{quote(key, text)}: {why}. Write, for example, "6"') from None


def checked_size(size: int) -> int:
    if not 1 <= size <= MAX_GANG_SIZE:
        raise ValueError(f"a gang has from 1 to {MAX_GANG_SIZE} members")
    return size
