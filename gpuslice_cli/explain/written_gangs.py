"""The gangs that a file's pods would form, and whether each would start."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

import msgspec

from gpuslice.explain.answer import Answer
from gpuslice.explain.explanation import Explanation
from gpuslice.explain.gangs import (
    GangStatus,
    UnknownSize,
    gang_holding,
    lack_of_room,
    smaller_size,
    terms_for,
)
from gpuslice.kube.client import Api
from gpuslice.objects import names
from gpuslice.objects.pod_details import PodDetails
from gpuslice.objects.words import counted
from gpuslice.requests.gangs import KUEUE_GROUP
from gpuslice.requests.pod_groups import COSCHEDULING_LABEL, PodGroup
from gpuslice.runtime.errors import Failure
from gpuslice_cli.explain.templates import Tree, merged_metadata, tree_at
from gpuslice_cli.explain.workloads import Workload, as_admitted, is_pod_group, label_of

# Admission names a gang after the pod's controller, which a dry run's pod does not have.
_BY_CONTROLLER = "gpuslice-fit"
_NOT_COUNTED = "Its gang is not checked, since the file does not say how many pods it will have"


class _GangKey(NamedTuple):
    namespace: str
    name: str
    # For a gang that is its controller's: which of the file's groups that is.
    group: int | None = None


class Admitted(NamedTuple):
    """A template, as the API server would store its pods."""

    workload: Workload
    pod: PodDetails
    # Why there was no dry run.
    note: str
    group: int
    gang: _GangKey | None

    @property
    def members(self) -> int:
        """Counts those of one gang. A template with several controllers makes several gangs."""
        is_by_controller = self.gang and self.gang.group is not None
        own = self.workload.per_controller if is_by_controller else None
        return self.workload.replicas if own is None else min(own, self.workload.replicas)


async def admit(api: Api, workload: Workload, group: int, namespace: str) -> Admitted:
    about = merged_metadata(tree_at(workload.template, "metadata"))
    marks = about["annotations"] | about["labels"]
    is_unnamed = names.GANG_SIZE in marks and not any(
        map(marks.get, (names.GANG, KUEUE_GROUP, COSCHEDULING_LABEL))
    )
    if is_by_controller := is_unnamed and workload.kind != "Pod":
        about["annotations"][names.GANG] = _BY_CONTROLLER
        workload = workload._replace(template=workload.template | {"metadata": about})
    pod, note = await as_admitted(api, workload, workload.namespace or namespace)
    if not (name := gang_holding(pod)):
        return Admitted(workload, pod, note, group, None)
    if not workload.is_counted:
        workload = workload._replace(remarks=(*workload.remarks, _NOT_COUNTED))
        return Admitted(workload, pod, note, group, None)
    if not is_by_controller:
        return Admitted(workload, pod, note, group, _GangKey(*name))
    part = workload.part * (workload.per_controller is not None)
    label = label_of(workload.kind, workload.name, part)
    return Admitted(workload, pod, note, group, _GangKey(name.namespace, label, group))


def required_label(templates: Sequence[Admitted]) -> str:
    """Returns the node label within which they must stay, if they are all one gang."""
    is_one = len({each.gang for each in templates}) == 1
    if not (
        is_one and all(each.gang and each.members == each.workload.replicas for each in templates)
    ):
        return ""
    return max(
        each.pod.metadata.annotations.get(names.GANG_WITHIN, "").strip() for each in templates
    )


def running_together(templates: Sequence[Admitted]) -> list[list[int]]:
    """Returns the indexes of those that one object or one gang ties to each other."""
    sets: list[tuple[set[object], list[int]]] = []
    for index, each in enumerate(templates):
        ties: set[object] = {each.group, each.gang or each.group}
        tied = [own for own in sets if own[0] & ties]
        sets = [own for own in sets if not own[0] & ties]
        sets.append(
            (ties.union(*(t for t, _ in tied)), [*(n for _, own in tied for n in own), index])
        )
    return [sorted(indexes) for _, indexes in sets]


async def judge_gangs(
    api: Api, judged: Iterable[tuple[Admitted, Answer]], objects: Sequence[Tree], namespace: str
) -> None:
    """Takes back the room of the members whose gang would not start."""
    gangs: dict[_GangKey, list[tuple[Admitted, Answer]]] = {}
    for each, answer in judged:
        if each.gang and each.members:
            gangs.setdefault(each.gang, []).append((each, answer))
    for key, members in gangs.items():
        status = GangStatus(key.name, members=sum(each.members for each, _ in members))
        written = (each for each in objects if is_pod_group(each))
        groups = [
            g for g in map(_read, written) if (g.metadata.namespace or namespace) == key.namespace
        ]
        try:
            terms = await terms_for(api, [each.pod.metadata for each, _ in members], groups)
            status.size = terms.size
            cause = _cause(status, terms.size or 1, members)
        except UnknownSize as unknown:
            if not unknown.remedy:
                raise Failure(f"cannot tell whether the gang {key.name} fits. {unknown}") from None
            cause = unknown.cause
        for each, answer in members:
            answer.gang = status
            if cause:
                answer.replicas_that_fit = 0
                answer.changes = []
                answer.blame(cause)
            elif (gang_count := each.workload.replicas // each.members) > 1:
                _keep_whole_gangs(answer, status.size or 1, gang_count)


def _read(manifest: Tree) -> PodGroup:
    try:
        return msgspec.convert(manifest, PodGroup)
    except msgspec.ValidationError as error:
        raise Failure(f"cannot read a PodGroup: {error}") from None


def _cause(
    status: GangStatus, size: int, members: Sequence[tuple[Admitted, Answer]]
) -> Explanation | None:
    first, count = members[0][0].pod.metadata, status.members or 0
    room = [min(answer.replicas_that_fit or 0, each.members) for each, answer in members]
    status.members_that_fit = sum(room)
    if count < size:
        return Explanation.of(
            "gang",
            f"its gang {status.name} would be incomplete: the file has {count} of {size} members",
            f"add {counted(size - count, 'member')}, or raise parallelism or replicas by that many",
            smaller_size(first, count),
        )
    if sum(room) >= size:
        return None
    short = next(
        answer for (each, answer), n in zip(members, room, strict=True) if n < each.members
    )
    cause = lack_of_room(status, first)
    awaited = "room in the quota" if any(o.kind == "quota" for o in short.obstacles) else "room"
    cause.waits_for = f"{awaited} for {counted(size - sum(room), 'more member')}"
    return cause


def _keep_whole_gangs(answer: Answer, size: int, gangs: int) -> None:
    if (room := answer.replicas_that_fit or 0) < size * gangs:
        answer.replicas_that_fit = room - room % size
        answer.remarks.append(f"It makes {gangs} gangs, and there is room for {room // size}")
