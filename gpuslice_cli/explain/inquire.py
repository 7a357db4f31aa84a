"""Reads what the explanation of a pending pod needs."""

import contextlib
import itertools
from collections.abc import Sequence

from gpuslice.allocations.overview import NodeView
from gpuslice.explain.answer import Answer
from gpuslice.explain.explanation import Explanation, Inquiry
from gpuslice.explain.wanted import wanted_by
from gpuslice.kube.client import Api
from gpuslice.objects.pod_details import PodDetails
from gpuslice.requests import reasons
from gpuslice_cli.explain.evictions import blame_borrowers, blame_restrictions
from gpuslice_cli.explain.forecast import Forecast, Subject, without_holds
from gpuslice_cli.explain.pending_gang import blame_gang, read_gang
from gpuslice_cli.explain.reading import read_forecast
from gpuslice_cli.explain.rollout import blame_rollout, old_pods_of
from gpuslice_cli.fleet.source import NotAllowed, Source
from gpuslice_cli.fleet.teams import read_queue

# On which evictions are tried.
_MOST_NODES = 32


async def inquire(source: Source, pod: PodDetails) -> Answer:
    api, namespace = source.api, pod.metadata.namespace
    subject = Subject(pod, await wanted_by(api, pod, ()))
    answer = Answer.about(*subject)
    if gang := await read_gang(api, pod):
        answer.gang = gang.status
        gang = None if gang.is_formed else gang
    pending = {member.metadata.name for member in (gang.pending if gang else [pod])}
    forecast, seen = None, list[NodeView]()
    if subject.needs_room:
        old = {} if gang else await old_pods_of(api, pod)
        try:
            seen = await source.nodes()
            # Room that is held for the pod itself, or for its gang, is not in its way.
            fleet = [without_holds(view, namespace, pending) for view in seen]
            inquiries = subject.inquiries(fleet)
            if gang and gang.is_complete:
                judged, known = gang.pending, [*gang.pending, *gang.bound]
                forecast = await read_forecast(api, judged, fleet, known=known, with_victims=True)
            else:
                forecast = await _for_one_pod(api, subject, fleet, inquiries, old)
            answer.remarks += forecast.remarks
            answer.take(forecast.explain(subject, inquiries))
            if not _blame_queue_or_quota(subject, forecast, answer) and not (
                gang or answer.fits_on
            ):
                _blame_evictions(subject, forecast, inquiries, answer)
                blame_rollout(subject, old, forecast, answer)
        except NotAllowed as refusal:
            answer.remarks.append(f"GPUs are left out: {refusal}")
            if pod.refusal:
                blame_rollout(subject, old, None, answer)
    if gang:
        await blame_gang(api, pod, gang, forecast, answer)
    if not answer.fits_on:
        blame_borrowers(seen, namespace, pending, answer)
    if subject.needs_gpu or gang:
        with contextlib.suppress(NotAllowed):
            queue = await read_queue(source, namespace)
            places = (turn.place for turn in queue.items if pod.metadata.name in turn.pods)
            answer.place_in_line, answer.line_length = next(places, None), queue.length
    return answer


async def _for_one_pod(
    api: Api,
    subject: Subject,
    fleet: Sequence[NodeView],
    inquiries: Sequence[Inquiry],
    old: dict[str, list[PodDetails]],
) -> Forecast:
    """Reads as few Nodes as settle the answer."""
    judged, known = [subject.pod], [pod for pods in old.values() for pod in pods]
    if subject.needs_gpu:
        likeliest = (node for inquiry in inquiries for node in inquiry.likeliest())
        only = {subject.wanted.node, *likeliest, *old} - {""}
        forecast = await read_forecast(api, judged, fleet, only, known=known, with_victims=True)
        if all(inquiry.is_settled_by(forecast.trial(subject)) for inquiry in inquiries):
            return forecast
    return await read_forecast(api, judged, fleet, known=known, with_victims=True)


def _blame_queue_or_quota(subject: Subject, forecast: Forecast, answer: Answer) -> bool:
    room, cause = forecast.quotas.room_to_create(subject.pod, subject.wanted.claims_usage)
    if not room:
        answer.blame(Explanation.of("quota", cause))
    elif answer.fits_on and reasons.RESERVED in subject.pod.refusal:
        # Only the extender knows which pods are ahead, and it has told the scheduler.
        answer.blame(Explanation.of("reservation", reasons.RESERVED))
    else:
        return False
    return True


def _blame_evictions(
    subject: Subject, forecast: Forecast, inquiries: Sequence[Inquiry], answer: Answer
) -> None:
    trial = forecast.trial(subject)
    for inquiry in inquiries if subject.wanted.mode == "shares" else ():
        nearest = filter(trial.could_open, (near.view.name for near in inquiry.candidates))
        nodes = itertools.islice(nearest, _MOST_NODES)
        blame_restrictions(forecast, trial.workload(inquiry.request, nodes), answer)
