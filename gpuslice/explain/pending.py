"""The one judgement of a pending pod and its gang, for gpuslice why and for the page."""

import dataclasses
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field

from gpuslice.allocations.assignment import Assignment
from gpuslice.allocations.overview import NodeView
from gpuslice.explain.answer import Answer
from gpuslice.explain.evictions import blame_borrowers, blame_restrictions
from gpuslice.explain.explanation import Blocker, Explanation, Steps
from gpuslice.explain.forecast import Forecast, Subject
from gpuslice.explain.gangs import (
    GangStatus,
    UnknownSize,
    lack_of_a_domain,
    lack_of_members,
    lack_of_room,
)
from gpuslice.explain.inquiry import Inquiry, first_few
from gpuslice.explain.remedies import Proposal, Remedies
from gpuslice.explain.rollout import blame_rollout
from gpuslice.explain.wanted import Wanted
from gpuslice.objects.pod import Metadata
from gpuslice.objects.pod_details import PodDetails
from gpuslice.objects.resources import footprint_of
from gpuslice.objects.words import counted
from gpuslice.requests.gangs import GangName
from gpuslice.scheduling.blocked import most_that_fit
from gpuslice.scheduling.plan import Workload
from gpuslice.scheduling.solver import Solver
from gpuslice.scheduling.state.gangs import Gang, Member
from gpuslice.scheduling.transaction import Snapshot
from gpuslice.scheduling.workloads import on_every_node, workload_of

# How many members may have to share what one node has free.
_PARTS = 1, 2, 4, 8
# For each of those. A try places the whole gang.
_MOST_TRIES = 4


@dataclass
class PendingGang:
    status: GangStatus
    # The names of the members that have no node.
    pending: set[str] = field(default_factory=set)
    gated: int = 0
    unknown: UnknownSize | None = None

    @property
    def needed(self) -> int:
        """Returns how many more must be bound at once."""
        size = self.status.size or 0
        return max(size - self.status.bound, 0) * (size > 1)

    @property
    def is_formed(self) -> bool:
        """Its further members are then placed one by one."""
        return not (self.unknown or self.needed)

    @property
    def is_complete(self) -> bool:
        return not self.unknown and len(self.pending) >= self.needed


def judge(
    subject: Subject,
    gang: PendingGang | None,
    old_pods: Mapping[str, list[PodDetails]],
    forecast: Forecast,
    with_holds: Iterable[NodeView],
    answer: Answer,
) -> Steps[None]:
    """Fills in the answer.

    The forecast leaves out the room that is held for the pod or its gang, and the views have it.
    """
    about = subject.pod.metadata
    answer.remarks += forecast.remarks
    answer.take((yield from forecast.explain(subject)))
    room, cause = forecast.quotas.room_to_create(subject.pod, subject.wanted.claims_usage)
    if not room:
        answer.blame(Explanation.of("quota", cause))
    elif not (gang or answer.fits_on):
        trial = forecast.trial(subject)
        for inquiry in subject.inquiries(forecast.fleet) if subject.wanted.mode == "shares" else ():
            nodes = first_few(inquiry.nearest, trial.could_open)
            yield from blame_restrictions(forecast, trial.workload(inquiry.request, nodes), answer)
        yield from blame_rollout(subject, old_pods, forecast, answer)
    if gang:
        yield from blame_gang(about, gang, forecast, answer)
    if not answer.fits_on:
        blame_borrowers(with_holds, about.namespace, gang.pending if gang else {about.name}, answer)


def blame_gang(
    member: Metadata, gang: PendingGang, forecast: Forecast | None, answer: Answer
) -> Steps[None]:
    if gang.unknown and not gang.unknown.remedy:
        answer.fits_on = []
        answer.remarks.append(str(gang.unknown))
    elif not gang.is_complete:
        # No change to this pod alone would let it start.
        answer.changes, answer.waits_for = [], ""
        cause = gang.unknown.cause if gang.unknown else None
        answer.blame(cause or lack_of_members(gang.status, member, gang.gated))
    elif forecast:
        yield from _blame_room(member, gang, forecast, answer)


def _blame_room(
    member: Metadata, gang: PendingGang, forecast: Forecast, answer: Answer
) -> Steps[None]:
    state, name = forecast.state, GangName(member.namespace, gang.status.name)
    workload = workload_of(state, state.gangs.by_name.get(name) or Gang(name))
    workload = on_every_node(state, workload._replace(needed=gang.needed))
    placements = yield from most_that_fit(forecast.cluster, workload)
    gang.status.members_that_fit = len(placements)
    if len(placements) >= min(gang.needed, len(workload.members)):
        return
    (end := forecast.copy()).place((placed, room) for placed, room, _ in placements)
    left = (other for other in workload.members if other.uid not in end.cluster.unbound)
    left_out = min(left, key=lambda other: other.pod.metadata.name)
    subject = Subject(left_out.pod, Wanted(left_out.request, "shares", []))
    (short, inquiry), cause = (yield from end.causes(subject)), lack_of_room(gang.status, member)
    like = "like " + min(m.pod.metadata.name for m in workload.members if _is_like(m, left_out))
    cause.obstacles += [Blocker(o.kind, f"for a member {like}, {o.text}") for o in short.obstacles]
    cause.nearest = short.nearest
    if not short.fits_on:
        edits = yield from _remedies(forecast, end, workload, left_out, subject, inquiry)
        cause.changes = [f"for each member {like}, {edit}" for edit in edits] + cause.changes
    if short.waits_for or not cause.changes:
        cause.waits_for = f"room for {counted(gang.needed - len(placements), 'more member')}"
    answer.take(cause)
    if domain := lack_of_a_domain(forecast.cluster, workload):
        answer.blame(domain)
    if len(workload.members) >= workload.needed:
        yield from blame_restrictions(forecast, workload, answer)


def _is_like(member: Member, other: Member) -> bool:
    return (member.request, member.footprint) == (other.request, other.footprint)


def _remedies(
    start: Forecast,
    end: Forecast,
    workload: Workload,
    left_out: Member,
    subject: Subject,
    inquiry: Inquiry | None,
) -> Steps[list[str]]:
    """Takes what would let one more member in, and tries it on all that are like that one."""

    def edited(member: Member, proposal: Proposal) -> Member:
        if not _is_like(member, left_out):
            return member
        pod = proposal.edited(member.pod)
        return dataclasses.replace(
            member, pod=pod, request=proposal.request, footprint=footprint_of(pod)
        )

    def place(cluster: Snapshot, proposal: Proposal) -> Steps[Sequence[Assignment]]:
        members = [edited(member, proposal) for member in workload.members]
        plan = yield from Solver(cluster, workload._replace(members=members)).on_free_room()
        return [room for _, room, _ in plan.placements] if plan else []

    remedies = Remedies(start.trial(subject), left_out.request, start.admission, place)
    at_start = next(iter(subject.inquiries(start.fleet)), None)
    for parts in _PARTS:
        proposed = yield from end.proposals(subject, inquiry, parts)
        if parts > 1:
            proposed += yield from start.proposals(subject, at_start, parts)
        yield from remedies.try_all((p for p in proposed if p.is_open), _MOST_TRIES)
    return remedies.texts
