"""What why and fit both say of a gang."""

from collections.abc import Iterable, Sequence

import msgspec

from gpuslice.explain.explanation import Explanation
from gpuslice.gpus.request import RequestError
from gpuslice.kube import paths
from gpuslice.kube.client import Api, ignoring
from gpuslice.objects import names
from gpuslice.objects.pod import Metadata
from gpuslice.objects.pod_details import PodDetails
from gpuslice.objects.words import counted
from gpuslice.requests.gangs import (
    KUEUE_COUNT,
    POD_GROUP,
    GangName,
    PodGroup,
    checked_size,
    gang_of,
    stated_size,
)
from gpuslice.scheduling.state.gangs import Gang


class GangStatus(msgspec.Struct, rename="camel"):
    """None is unknown."""

    name: str
    size: int | None = None
    members: int | None = None
    bound: int = 0
    # Of those that are not bound, how many have room at the same time.
    members_that_fit: int | None = None

    @classmethod
    def of(cls, gang: Gang) -> "GangStatus":
        bound = len(gang.bound) + gang.succeeded
        return cls(gang.name.name, gang.size, bound + len(gang.pending), bound)


class UnknownSize(Exception):
    def __init__(self, text: str, remedy: str = "") -> None:
        """With no remedy, the gang may be in order, and only this user cannot tell."""
        super().__init__(text)
        self.remedy = remedy

    @property
    def cause(self) -> Explanation:
        return Explanation.of("gang", str(self), self.remedy)


def gang_holding(pod: PodDetails) -> GangName | None:
    """The extender is not asked about a pod that has only claims, so it cannot hold that back."""
    return None if pod.uses_claims and not pod.has_slot else gang_of(pod.metadata)


async def size_of(api: Api, members: Sequence[Metadata], written: Iterable[PodGroup] = ()) -> int:
    """written: PodGroups of the members' namespace that are about to be applied."""
    try:
        if sizes := list(filter(None, map(stated_size, members))):
            return max(sizes)
    except RequestError as cause:
        raise UnknownSize(f"its gang's size is unclear: {cause}", "correct the size") from None
    name = members[0].labels[POD_GROUP]
    group = next((each for each in written if each.metadata.name == name), None)
    if not (group := group or await _stored_group(api, members[0].namespace, name)):
        remedy = f"create the PodGroup {name}, or remove the label {POD_GROUP}"
        raise UnknownSize(f"its PodGroup {name} does not exist", remedy)
    try:
        return checked_size(max(group.spec.min_member, 1))
    except ValueError as cause:
        remedy = f"lower minMember of the PodGroup {name}"
        raise UnknownSize(f"its PodGroup {name} is too large: {cause}", remedy) from None


async def _stored_group(api: Api, namespace: str, name: str) -> PodGroup | None:
    with ignoring(403):
        return await api.find(
            paths.named(paths.within(namespace, paths.POD_GROUPS), name), PodGroup
        )
    raise UnknownSize(f"Its gang is not checked, since you may not read the PodGroup {name}")


def smaller_size(member: Metadata, size: int) -> str:
    """In the spelling that the member uses."""
    for key in (names.GANG_SIZE, KUEUE_COUNT):
        if key in member.annotations:
            return f'give every member {key}: "{size}"'
    return f"lower minMember of the PodGroup {member.labels[POD_GROUP]} to {size}"


def lack_of_members(status: GangStatus, member: Metadata, gated: int = 0) -> Explanation:
    lacking = (status.size or 0) - (status.members or 0)
    text = f"its gang {status.name} is incomplete: {status.members} of {status.size} members exist"
    if gated:
        text += f", not counting {counted(gated, 'pod')} with a scheduling gate"
    if gated >= lacking:
        remedies = ["wait for the scheduling gates to be removed, as Kueue does when it admits"]
    else:
        remedies = [
            f"create {counted(lacking - gated, 'more member')}, by raising the workload's "
            "parallelism or replicas; if they suffice, kubectl get events says why pods are missing"
        ]
    if status.members:
        remedies.append(smaller_size(member, status.members))
    return Explanation.of("gang", text, *remedies)


def lack_of_room(gang: GangStatus, member: Metadata, short: Explanation) -> Explanation:
    """short: what keeps out the first member that has no room."""
    needed, fitting = (gang.size or 0) - gang.bound, gang.members_that_fit or 0
    text = (
        f"its gang {gang.name} does not fit as a whole: "
        f"there is room for {fitting} of the {counted(needed, 'member')} that it needs"
        + f" beside the {gang.bound} bound"
        * bool(gang.bound)
    )
    more = counted(needed - fitting, "more member")
    if any(each.kind == "quota" for each in short.obstacles):
        remedies = [f"raise the quota, or end other pods of the namespace, to allow {more}"]
    else:
        remedies = [f"end other pods or add nodes, to make room for {more}"]
    if size := gang.bound + fitting:
        remedies.append(smaller_size(member, size))
    return Explanation.of("gang", text, *remedies)
