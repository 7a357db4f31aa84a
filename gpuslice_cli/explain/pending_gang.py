"""A pending pod's gang: which members exist, and whether those that it needs fit together."""

import re
from dataclasses import dataclass, field

from gpuslice.explain.answer import Answer
from gpuslice.explain.explanation import Blocker, Explanation
from gpuslice.explain.gangs import (
    GangStatus,
    UnknownSize,
    gang_holding,
    lack_of_a_domain,
    lack_of_members,
    lack_of_room,
    terms_for,
)
from gpuslice.explain.wanted import wanted_or_cause
from gpuslice.kube import paths
from gpuslice.kube.client import Api
from gpuslice.kube.gangs import successes_in_run_of
from gpuslice.kube.watch import FROM_CACHE
from gpuslice.objects.pod_details import PodDetails
from gpuslice.requests import reasons
from gpuslice.requests.gangs import GangName, Terms, gang_of, run_of
from gpuslice.scheduling.blocked import most_that_fit
from gpuslice.scheduling.state.gangs import Gang
from gpuslice.scheduling.workloads import workload_of
from gpuslice_cli.explain.evictions import blame_restrictions
from gpuslice_cli.explain.forecast import Forecast, Subject
from gpuslice_cli.fleet.source import list_if_allowed

_NOT_FAILED = {"fieldSelector": "status.phase!=Failed", **FROM_CACHE}
_OF_THE_GANG = re.compile("the pod's (gang|PodGroup)")


@dataclass
class PendingGang:
    status: GangStatus
    # The members that have no node.
    pending: list[PodDetails] = field(default_factory=list)
    bound: list[PodDetails] = field(default_factory=list)
    gated: int = 0
    terms: Terms = field(default_factory=Terms)
    unknown: UnknownSize | None = None

    @property
    def needed(self) -> int:
        """How many more must be bound at once."""
        size = self.status.size or 0
        return max(size - self.status.bound, 0) * (size > 1)

    @property
    def is_formed(self) -> bool:
        """Its further members are then placed one by one."""
        return not (self.unknown or self.needed)

    @property
    def is_complete(self) -> bool:
        return not self.unknown and len(self.pending) >= self.needed


async def read_gang(api: Api, pod: PodDetails) -> PendingGang | None:
    if not (name := gang_holding(pod)):
        return None
    gang = PendingGang(GangStatus(name.name), [pod])
    path = paths.namespaced(name.namespace, "pods")
    if (listed := await list_if_allowed(api, path, PodDetails, _NOT_FAILED)) is None:
        gang.unknown = UnknownSize("Its gang is not checked, since you may not list pods")
        return gang
    others = (each for each in listed if each.metadata.uid != pod.metadata.uid)
    named = [pod, *(each for each in others if gang_of(each.metadata) == name)]
    living = [each for each in named if not (each.finished or each.metadata.deletion_timestamp)]
    members = [each for each in living if not each.spec.scheduling_gates]
    gang.pending = [each for each in members if not each.spec.node_name]
    gang.bound = [member for member in members if member.spec.node_name]
    runs = {run_of(member.metadata): member.metadata for member in living}
    done = sum([await successes_in_run_of(api, about) for run, about in runs.items() if run])
    if gang.bound:
        ended = (m.metadata for m in named if m.finished and not m.metadata.deletion_timestamp)
        done += sum(not run_of(about) for about in ended)
    gang.gated = len(living) - len(members)
    gang.status.members = len(members) + done
    gang.status.bound = gang.status.members - len(gang.pending)
    try:
        gang.terms = await terms_for(api, [each.metadata for each in members or [pod]])
        gang.status.size = gang.terms.size
    except UnknownSize as unknown:
        gang.unknown = unknown
    return gang


async def blame_gang(
    api: Api, pod: PodDetails, gang: PendingGang, forecast: Forecast | None, answer: Answer
) -> None:
    """With no forecast, it can only repeat what the scheduler has said of the members."""
    if gang.is_complete and reasons.gang_is_incomplete(gang.status.size or 0) in pod.refusal:
        answer.remarks.append("The scheduler's message is from before the last member was created")
    if gang.unknown and not gang.unknown.remedy:
        answer.fits_on = []
        answer.remarks.append(str(gang.unknown))
    elif not gang.is_complete:
        # No change to this pod alone would let it start.
        answer.changes = []
        cause = gang.unknown.cause if gang.unknown else None
        answer.blame(cause or lack_of_members(gang.status, pod.metadata, gang.gated))
    elif forecast and await _blame_room(api, pod, gang, forecast, answer):
        return
    elif (answer.fits_on or not forecast) and (cause := _refused(gang)):
        answer.blame(cause)


async def _blame_room(
    api: Api, pod: PodDetails, gang: PendingGang, forecast: Forecast, answer: Answer
) -> bool:
    """Returns whether the members that the gang needs lack room."""
    name = GangName(pod.metadata.namespace, gang.status.name)
    forecast.state.gangs.set_group(name, gang.terms)
    known = forecast.state.gangs.by_name.get(name) or Gang(name)
    workload = workload_of(forecast.state, known)._replace(needed=gang.needed)
    placements = most_that_fit(forecast.cluster, workload)
    gang.status.members_that_fit = len(placements)
    if len(placements) >= gang.needed:
        return False
    end = forecast.copy()
    for member, assignment, _ in placements:
        end.place(member, assignment)
    left_out = next(m for m in gang.pending if m.metadata.uid not in end.cluster.unbound)
    subject = Subject(left_out, await wanted_or_cause(api, left_out))
    short, like = end.explain(subject), f"a member like {subject.pod.metadata.name}"
    cause = lack_of_room(gang.status, pod.metadata, short)
    if not short.obstacles:
        asks = "; ".join(Answer.about(*subject).asks)
        short.obstacles = [Blocker("cards", f"the GPUs that are left have no room for {asks}")]
    cause.obstacles += [Blocker(each.kind, f"for {like}, {each.text}") for each in short.obstacles]
    cause.nearest = short.nearest
    # They were tried for one more member only.
    if gang.needed - len(placements) == 1:
        cause.changes += [
            f"for one member like {subject.pod.metadata.name}, {each}" for each in short.changes
        ]
    answer.take(cause)
    if domain := lack_of_a_domain(forecast.cluster, workload):
        answer.blame(domain)
    if len(workload.members) >= workload.needed:
        blame_restrictions(forecast, workload, answer)
    return True


def _refused(gang: PendingGang) -> Explanation | None:
    """The scheduler also knows of rules that the user may not read, or that we do not judge."""
    refused = [each for each in gang.pending if each.refusal]
    if len(gang.pending) - len(refused) >= gang.needed:
        return None
    text = f"its gang {gang.status.name} does not fit as a whole"
    # The other reasons that name the gang are out of date, since it is complete.
    if other := next((each for each in refused if not _OF_THE_GANG.search(each.refusal)), None):
        name = other.metadata.name
        text += f": of the member {name}, the scheduler says {other.refusal}"
        return Explanation.of("gang", text, f"remove what keeps {name} pending")
    if any(reasons.GANG_HAS_NO_ROOM in each.refusal for each in refused):
        remedy = "make room for all of its members at once, or loosen their affinity"
        return Explanation.of("gang", f"the scheduler finds that {text}", remedy)
    return None
