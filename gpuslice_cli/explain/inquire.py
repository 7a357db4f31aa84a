"""Reads what the explanation of a pending pod needs."""

import contextlib
from collections.abc import Mapping

from gpuslice.explain.answer import Answer
from gpuslice.explain.forecast import Forecast, Subject, without_holds
from gpuslice.explain.inquiry import FIRST, Fleet
from gpuslice.explain.pending import judge
from gpuslice.explain.pending_gang import blame_gang
from gpuslice.explain.rollout import blame_rollout, old_pods_of
from gpuslice.explain.wanted import wanted_by
from gpuslice.kube.client import Api
from gpuslice.objects.pod_details import PodDetails
from gpuslice.requests import reasons
from gpuslice.requests.gangs import GangName
from gpuslice.scheduling.steps import result_of
from gpuslice_cli.explain.pending_gang import ReadGang, read_gang, scheduler_refusal
from gpuslice_cli.explain.reading import read_forecast
from gpuslice_cli.fleet.source import NotAllowed, Source
from gpuslice_cli.fleet.teams import read_queue


async def inquire(source: Source, pod: PodDetails) -> Answer:
    api, namespace = source.api, pod.metadata.namespace
    subject = Subject(pod, await wanted_by(api, pod, ()))
    answer = Answer.about(pod, subject.wanted)
    if gang := await read_gang(api, pod):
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
        if (answer.fits_on or not is_judged) and (cause := scheduler_refusal(gang)):
            answer.blame(cause)
    if subject.needs_gpu or gang:
        with contextlib.suppress(NotAllowed):
            queue = await read_queue(source, namespace)
            places = (turn.place for turn in queue.items if pod.metadata.name in turn.pods)
            answer.place_in_line, answer.line_length = next(places, None), queue.length
    return answer


async def _judge(
    source: Source,
    subject: Subject,
    gang: ReadGang | None,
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
