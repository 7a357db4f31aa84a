"""Which gang a pod belongs to, by our annotations, Kueue's marks or a PodGroup's label."""

from typing import NamedTuple

import msgspec

from gpuslice.gpus.request import RequestError
from gpuslice.objects import names
from gpuslice.objects.pod import Fields, Metadata, Object
from gpuslice.objects.units import parse_count
from gpuslice.requests.statements import quote

MAX_GANG_SIZE = 1024
MAX_GANG_NAME = 320

KUEUE_GROUP = "kueue.x-k8s.io/pod-group-name"
KUEUE_COUNT = "kueue.x-k8s.io/pod-group-total-count"
# Kueue sets these on the pods of a StatefulSet or LeaderWorkerSet. Some are created only once
# others run, so they would wait for ever as a gang.
_ONE_BY_ONE = "kueue.x-k8s.io/pod-group-fast-admission", "kueue.x-k8s.io/pod-group-serving"
POD_GROUP = "scheduling.x-k8s.io/pod-group"
# The Job controller's label on its pods.
JOB_UID = "batch.kubernetes.io/controller-uid"


class GangName(NamedTuple):
    namespace: str
    name: str


class _PodGroupSpec(Fields):
    min_member: int = 0


class PodGroup(Object):
    """The coscheduling plugin's."""

    spec: _PodGroupSpec = msgspec.field(default_factory=_PodGroupSpec)


def gang_of(pod: Metadata) -> GangName | None:
    """Admission writes the annotation for a pod that states a size and names no gang."""
    annotations, labels = pod.annotations, pod.labels
    of_kueue = labels.get(KUEUE_GROUP) or annotations.get(KUEUE_GROUP)
    if of_kueue and any(annotations.get(key) == "true" for key in _ONE_BY_ONE):
        of_kueue = None
    name = annotations.get(names.GANG) or of_kueue or labels.get(POD_GROUP)
    if name and (
        names.GANG_SIZE in annotations or KUEUE_COUNT in annotations or POD_GROUP in labels
    ):
        return GangName(pod.namespace, name.strip()[:MAX_GANG_NAME])
    return None


def run_of(pod: Metadata) -> str:
    """A label selector for the pods whose success counts for this one's gang, or "".

    A gang's own name would not do, since the next run may have the same.
    """
    return next(
        (f"{key}={pod.labels[key]}" for key in (JOB_UID, KUEUE_GROUP) if key in pod.labels), ""
    )


def stated_size(pod: Metadata) -> int | None:
    """None if it is for the pod's PodGroup to say. Raises RequestError."""
    for key in (names.GANG_SIZE, KUEUE_COUNT):
        if (text := pod.annotations.get(key)) is not None:
            try:
                return checked_size(parse_count(text))
            except ValueError as why:
                raise RequestError(f'{quote(key, text)}: {why}. Write, for example, "6"') from None
    return None


def checked_size(size: int) -> int:
    if not 1 <= size <= MAX_GANG_SIZE:
        raise ValueError(f"a gang has from 1 to {MAX_GANG_SIZE} members")
    return size
