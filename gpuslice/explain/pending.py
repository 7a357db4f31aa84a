"""The one judgement of a pending pod, for gpuslice why and for the page."""

from collections.abc import Iterable, Mapping

from gpuslice.allocations.overview import NodeView
from gpuslice.explain.answer import Answer
from gpuslice.explain.evictions import blame_borrowers, blame_restrictions
from gpuslice.explain.explanation import Explanation, Steps
from gpuslice.explain.forecast import Forecast, Subject
from gpuslice.explain.inquiry import first_few
from gpuslice.explain.pending_gang import PendingGang, blame_gang
from gpuslice.explain.rollout import blame_rollout
from gpuslice.objects.pod_details import PodDetails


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
