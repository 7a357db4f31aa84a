"""Reads what the explanation of a pending pod needs."""

import contextlib
import re
from collections.abc import Mapping
from dataclasses import dataclass, field

from gpuslice.explain.answer import Answer
from gpuslice.explain.explanation import Explanation
from gpuslice.explain.forecast import Forecast, Subject, without_holds
from gpuslice.explain.gangs import GangStatus, UnknownSize, gang_holding, terms_for
from gpuslice.explain.inquiry import FIRST, Fleet
from gpuslice.explain.pending import PendingGang, blame_gang, judge
from gpuslice.explain.rollout import blame_rollout, old_pods_of
from gpuslice.explain.wanted import wanted_by
from gpuslice.kube import paths
from gpuslice.kube.client import Api
from gpuslice.kube.gangs import successes_in_run_of
from gpuslice.kube.watch import FROM_CACHE
from gpuslice.objects.pod_details import PodDetails
from gpuslice.requests import reasons
from gpuslice.requests.gangs import GangName, Terms, gang_of, run_of
from gpuslice.scheduling.steps import result_of
from gpuslice_cli.explain.reading import read_forecast
from gpuslice_cli.fleet.source import NotAllowed, Source, list_if_allowed
from gpuslice_cli.fleet.teams import read_queue

_NOT_FAILED = {"fieldSelector": "status.phase!=Failed", **FROM_CACHE}
_OF_THE_GANG = re.compile("the pod's (gang|PodGroup)")


@dataclass
class _ReadGang(PendingGang):
    unbound: list[PodDetails] = field(default_factory=list)
    bound: list[PodDetails] = field(default_factory=list)
    terms: Terms = field(default_factory=Terms)


async def inquire(source: Source, pod: PodDetails) -> Answer:
    api = source.api
    subject = Subject(pod, await wanted_by(api, pod, ()))
    answer = Answer.about(pod, subject.wanted)
    if gang := await _read_gang(api, pod):
        answer.gang = gang.status
        gang = None if gang.is_formed else gang
    old = await old_pods_of(api, pod) if subject.needs_room and not gang else {}
    is_judged = False
    try:
        if subject.needs_room:
            await _judge(source, subject, gang, old, answer)
            is_judged = True
    except NotAllowed as refusal:
        answer.remarks.append(f"GPUs are left out: {refusal}")
        if pod.refusal:
            result_of(blame_rollout(subject, old, None, answer))
    if gang and not is_judged:
        result_of(blame_gang(pod.metadata, gang, None, answer))
    if gang and gang.is_complete:
        if reasons.gang_is_incomplete(gang.status.size or 0) in pod.refusal:
            answer.remarks.append(
                "The scheduler's message is from before the last member was created"
            )
        if (answer.fits_on or not is_judged) and (cause := _scheduler_refusal(gang)):
            answer.blame(cause)
    if subject.needs_gpu or gang:
        with contextlib.suppress(NotAllowed):
            queue = await read_queue(source)
            places = (turn.place for turn in queue.items if pod.metadata.name in turn.pods)
            answer.place_in_line, answer.line_length = next(places, None), queue.length
    return answer


async def _judge(
    source: Source,
    subject: Subject,
    gang: _ReadGang | None,
    old: Mapping[str, list[PodDetails]],
    answer: Answer,
) -> None:
    about, seen = subject.pod.metadata, await source.nodes()
    pending = gang.pending if gang else {about.name}
    fleet = Fleet(without_holds(view, about.namespace, pending) for view in seen)
    if gang and gang.is_complete:
        known = [*gang.unbound, *gang.bound]
        forecast = await read_forecast(
            source.api, gang.unbound, fleet, known=known, with_victims=True
        )
        forecast.state.gangs.set_group(GangName(about.namespace, gang.status.name), gang.terms)
    else:
        forecast = await _for_one_pod(source.api, subject, fleet, old)
    result_of(judge(subject, gang, old, forecast, seen, answer))


async def _for_one_pod(
    api: Api, subject: Subject, fleet: Fleet, old: Mapping[str, list[PodDetails]]
) -> Forecast:
    """Reads as few Nodes as settle the answer, since reading thousands takes seconds."""
    judged, known = [subject.pod], [pod for pods in old.values() for pod in pods]
    if subject.needs_gpu:
        inquiries = subject.inquiries(fleet)
        inquiries += [other for first in inquiries for _, other in subject.alternatives(first)]
        rankings = [order for one in inquiries for order in (one.nearest, *one.for_less)]
        only = {subject.wanted.node, *old, *(n for order in rankings for n in order[:FIRST])} - {""}
        forecast = await read_forecast(api, judged, fleet, only, known=known, with_victims=True)
        is_open = forecast.trial(subject).is_open
        if all(not order[FIRST:] or any(map(is_open, order[:FIRST])) for order in rankings):
            return forecast
    return await read_forecast(api, judged, fleet, known=known, with_victims=True)


async def _read_gang(api: Api, pod: PodDetails) -> _ReadGang | None:
    if not (name := gang_holding(pod)):
        return None
    gang = _ReadGang(GangStatus(name.name), {pod.metadata.name}, unbound=[pod])
    path = paths.namespaced(name.namespace, "pods")
    if (listed := await list_if_allowed(api, path, PodDetails, _NOT_FAILED)) is None:
        gang.unknown = UnknownSize("Its gang is not checked, since you may not list pods")
        return gang
    others = (each for each in listed if each.metadata.uid != pod.metadata.uid)
    named = [pod, *(each for each in others if gang_of(each.metadata) == name)]
    living = [each for each in named if not (each.finished or each.metadata.deletion_timestamp)]
    members = [each for each in living if not each.spec.scheduling_gates]
    gang.unbound = [each for each in members if not each.spec.node_name]
    gang.pending = {member.metadata.name for member in gang.unbound}
    gang.bound = [member for member in members if member.spec.node_name]
    runs = {run_of(member.metadata): member.metadata for member in living}
    done = sum([await successes_in_run_of(api, about) for run, about in runs.items() if run])
    if gang.bound:
        ended = (m.metadata for m in named if m.finished and not m.metadata.deletion_timestamp)
        done += sum(not run_of(about) for about in ended)
    gang.gated = len(living) - len(members)
    gang.status.members = len(members) + done
    gang.status.bound = gang.status.members - len(gang.unbound)
    try:
        gang.terms = await terms_for(api, [each.metadata for each in members or [pod]])
        gang.status.size = gang.terms.size
    except UnknownSize as unknown:
        gang.unknown = unknown
    return gang


def _scheduler_refusal(gang: _ReadGang) -> Explanation | None:
    """The scheduler also knows of rules that the user may not read, or that we do not judge."""
    refused = [each for each in gang.unbound if each.refusal]
    if len(gang.unbound) - len(refused) >= gang.needed:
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
