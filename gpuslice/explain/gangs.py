"""What why and fit both say of a gang."""

from collections.abc import Iterable, Sequence

import msgspec

from gpuslice.explain.explanation import Explanation
from gpuslice.gpus.request import RequestError
from gpuslice.kube import paths
from gpuslice.kube.client import Api, ignoring
from gpuslice.kube.gangs import path_of_pod_groups
from gpuslice.objects import names
from gpuslice.objects.pod import Metadata, Pod
from gpuslice.objects.words import counted
from gpuslice.requests.gangs import (
    KUEUE_COUNT,
    LEADER_WORKER_SET,
    GangName,
    Terms,
    checked_size,
    gang_of,
    stated_size,
)
from gpuslice.requests.pod_groups import COSCHEDULING_LABEL, GroupName, PodGroup, group_of
from gpuslice.scheduling.placement.counting import RoomCount
from gpuslice.scheduling.plan import Workload
from gpuslice.scheduling.scopes import Scopes
from gpuslice.scheduling.state.gangs import Gang
from gpuslice.scheduling.transaction import Snapshot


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


def gang_holding(pod: Pod) -> GangName | None:
    """The extender is not asked about a pod that has only claims, so it cannot hold that back."""
    return None if pod.uses_claims and not pod.has_slot else gang_of(pod.metadata)


async def terms_for(
    api: Api, members: Sequence[Metadata], written: Iterable[PodGroup] = ()
) -> Terms:
    """Returns the gang's size, and all that its PodGroup says. That may be yet to be applied."""
    try:
        if sizes := list(filter(None, map(stated_size, members))):
            return Terms(max(sizes))
    except RequestError as cause:
        raise UnknownSize(f"its gang's size is unclear: {cause}", "correct the size") from None
    named = group_of(members[0])
    assert named
    name = named.name
    group = next((each for each in written if each.metadata.name == name), None)
    if not (group := group or await _stored_group(api, members[0].namespace, named)):
        remedy = f"create the PodGroup {name}"
        if COSCHEDULING_LABEL in members[0].labels:
            remedy += f", or remove the label {COSCHEDULING_LABEL}"
        raise UnknownSize(f"its PodGroup {name} does not exist", remedy)
    if group.unsupported:
        text = f"its PodGroup {name} requires {group.unsupported}, which gpuslice does not support"
        raise UnknownSize(text, f"remove that, and give the pods {names.GANG_WITHIN}")
    try:
        checked_size(group.size)
    except ValueError as cause:
        remedy = f"lower {named.size_field} of the PodGroup {name}"
        raise UnknownSize(f"its PodGroup {name} is too large: {cause}", remedy) from None
    return Terms.of_group(group)


async def _stored_group(api: Api, namespace: str, group: GroupName) -> PodGroup | None:
    with ignoring(403):
        path = await path_of_pod_groups(api, group.api_group)
        return (
            await api.find(paths.named(paths.within(namespace, path), group.name), PodGroup)
            if path
            else None
        )
    raise UnknownSize(f"Its gang is not checked, since you may not read the PodGroup {group.name}")


def smaller_size(member: Metadata, size: int) -> str:
    """Writes it in the spelling that the member uses."""
    key = next((key for key in (names.GANG_SIZE, KUEUE_COUNT) if key in member.annotations), "")
    if not key and (group := group_of(member)):
        return f"lower {group.size_field} of the PodGroup {group.name} to {size}"
    return f'give every member {key}: "{size}"'


def lack_of_a_domain(cluster: Snapshot, workload: Workload) -> Explanation | None:
    """Names the domain that comes closest to holding a gang which requires one."""
    gang = workload.gang
    if not (gang and (keys := gang.within)):
        return None
    scopes = Scopes(cluster.without(workload), workload, workload.members)
    text, remedy = f"its members must share one {' and '.join(keys)}", f"remove {names.GANG_WITHIN}"
    if not (closest := scopes.closest()):
        text += ", and no node has that label"
        return Explanation.of("domain", text, f"label the nodes with {' and '.join(keys)}", remedy)
    node, fitting = closest
    name = ", ".join(f"{key}={cluster.facts.labels[node].get(key, '')}" for key in keys)
    which = f"The others are in {name}" if gang.staying else f"The closest is {name}"
    if fitting >= workload.needed:
        return Explanation.of("domain", f"{text}. {which}")
    lacking = counted(workload.needed - fitting, "member")
    text += f". {which}, which has room for {fitting} and lacks it for {lacking}"
    remedies = [f"make room for {lacking} in {name}"]
    if RoomCount(cluster.ledger, workload.members).on() >= workload.needed:
        remedies.append(remedy)
    return Explanation.of("domain", text, *remedies)


def lack_of_members(status: GangStatus, member: Metadata, gated: int = 0) -> Explanation:
    lacking = (status.size or 0) - (status.members or 0)
    text = f"its gang {status.name} is incomplete: {status.members} of {status.size} members exist"
    if gated:
        text += f", not counting {counted(gated, 'pod')} with a scheduling gate"
    if gated >= lacking:
        remedies = ["wait for the scheduling gates to be removed, as Kueue does when it admits"]
    elif _is_made_one_by_one(status, member):
        remedies = [
            "create the StatefulSet with podManagementPolicy: Parallel and enough replicas, since "
            "it otherwise makes each pod only once the last is ready"
        ]
    else:
        remedies = [
            f"create {counted(lacking - gated, 'more member')}, by raising the workload's "
            "parallelism or replicas; if they suffice, kubectl get events says why pods are missing"
        ]
    if status.members:
        remedies.append(smaller_size(member, status.members))
    return Explanation.of("gang", text, *remedies)


def _is_made_one_by_one(status: GangStatus, member: Metadata) -> bool:
    owner = member.controller
    is_alone = (status.members or 0) - status.bound == 1
    return bool(
        owner
        and owner.kind == "StatefulSet"
        and is_alone
        and f"{LEADER_WORKER_SET}name" not in member.labels
    )


def lack_of_room(gang: GangStatus, member: Metadata) -> Explanation:
    needed, fitting = (gang.size or 0) - gang.bound, gang.members_that_fit or 0
    text = (
        f"its gang {gang.name} does not fit as a whole: "
        f"there is room for {fitting} of the {counted(needed, 'member')} that it needs"
    )
    if gang.bound:
        text += f" beside the {gang.bound} bound"
    size = gang.bound + fitting
    return Explanation.of("gang", text, *([smaller_size(member, size)] if size else []))
