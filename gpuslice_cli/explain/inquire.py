"""Reads what the explanation of a pending pod needs."""

import asyncio
import contextlib
import itertools
import operator
from collections.abc import Sequence
from typing import Any

from gpuslice.allocations.overview import NodeView
from gpuslice.explain.answer import NO_QUOTAS, Answer
from gpuslice.explain.explanation import Blocker, Explanation, Inquiry
from gpuslice.explain.wanted import wanted_by
from gpuslice.kube import paths
from gpuslice.kube.client import Api, ApiError
from gpuslice.kube.watch import FROM_CACHE
from gpuslice.objects.node import Node
from gpuslice.objects.pod_details import PodDetails
from gpuslice.requests import reasons
from gpuslice_cli.explain.budgets import blame_budgets
from gpuslice_cli.explain.forecast import Forecast, Subject, without_holds
from gpuslice_cli.explain.pending_gang import blame_gang, read_gang, shapes_of
from gpuslice_cli.explain.plain_nodes import add_plain_nodes
from gpuslice_cli.explain.reclaiming import blame_borrowers, blame_guarantee
from gpuslice_cli.explain.rollout import blame_rollout
from gpuslice_cli.explain.together import judge_together
from gpuslice_cli.explain.victims import Clearing
from gpuslice_cli.fleet.guarantees import read_lending
from gpuslice_cli.fleet.quotas import NO_LIMITS, read_quotas
from gpuslice_cli.fleet.source import NotAllowed, Source, list_if_allowed

# On which evictions are tried.
_MOST_NODES = 32


async def inquire(
    source: Source, pod: PodDetails, replicas: int = 0, unapplied: Sequence[dict[str, Any]] = ()
) -> Answer:
    """With replicas, the pod is yet to be created, and it also counts how many would fit."""
    if replicas:
        return (await judge_together(source, [(pod, replicas)], unapplied))[0]
    api = source.api
    subject = Subject(pod, await wanted_by(api, pod, unapplied))
    answer = Answer.about(*subject)
    if gang := await read_gang(api, pod):
        answer.gang = gang.status
        gang = None if gang.is_formed else gang
    shapes = await shapes_of(api, gang) if gang and gang.is_complete else []
    pending = gang.pending if gang else [pod]
    forecast, is_held = None, None
    if subject.needs_room:
        try:
            seen = await source.nodes()
            # Room that is held for the pod itself, or for its gang, is not in its way.
            named = {each.metadata.name for each in pending}
            fleet = [without_holds(each, pod.metadata.namespace, named) for each in seen]
            is_held = any(map(operator.is_not, seen, fleet))
            forecast, inquiries = await _forecast(api, subject, shapes, fleet, answer)
            answer.take(forecast.explain(subject, inquiries))
            await _blame_others(api, subject, forecast, inquiries, answer, is_alone=not gang)
        except NotAllowed as refusal:
            answer.remarks.append(f"GPUs are left out: {refusal}")
            if pod.refusal and not gang:
                await blame_rollout(api, subject, None, answer)
    if gang:
        await blame_gang(api, pod, gang, shapes, forecast, answer)
    if subject.needs_room and not answer.fits_on and (not gang or gang.is_complete):
        await blame_borrowers(api, pending, is_held, answer)
    return answer


async def _forecast(
    api: Api,
    subject: Subject,
    members: Sequence[tuple[Subject, int]],
    fleet: Sequence[NodeView],
    answer: Answer,
) -> tuple[Forecast, list[Inquiry]]:
    """With as few Nodes as settle the answer for one pod, and with all for a gang."""
    quotas = await read_quotas(api, subject.pod.metadata.namespace, fleet)
    answer.remarks += [NO_QUOTAS] * (not quotas)
    forecast = Forecast({each.name: each for each in fleet}, {}, quotas or NO_LIMITS)
    inquiries = forecast.inquiries(subject)
    all_need_gpus = subject.needs_gpu and all(each.needs_gpu for each, _ in members)
    if all_need_gpus and not members:
        likeliest = [name for each in inquiries for name in each.likeliest()]
        likeliest = list(dict.fromkeys(filter(None, [subject.wanted.node, *likeliest])))
        forecast.nodes = await _some_nodes(api, likeliest)
        if all(each.is_settled_by(forecast.nodes) for each in inquiries):
            return forecast, inquiries
    if (listed := await list_if_allowed(api, paths.NODES, Node, FROM_CACHE)) is None:
        raise NotAllowed
    forecast.nodes = {each.metadata.name: each for each in listed}
    if not all_need_gpus:
        answer.remarks += await add_plain_nodes(api, forecast)
    return forecast, inquiries


async def _blame_others(
    api: Api,
    subject: Subject,
    forecast: Forecast,
    inquiries: Sequence[Inquiry],
    answer: Answer,
    *,
    is_alone: bool,
) -> None:
    """is_alone: no gang waits with it, so evictions need only make room for this pod."""
    pod = subject.pod
    room, cause = forecast.quotas.room_to_create(pod, subject.wanted.claims_usage)
    if not room:
        answer.blame(Explanation(obstacles=[Blocker("quota", cause)]))
    elif answer.fits_on and reasons.RESERVED in pod.refusal:
        # Only the extender knows which pods are ahead, and it has told the scheduler.
        answer.blame(Explanation(obstacles=[Blocker("reservation", reasons.RESERVED)]))
    elif is_alone and not answer.fits_on:
        if subject.wanted.mode == "shares":
            selected = (view for each in inquiries for view in each.selected(forecast.nodes))
            views = list(itertools.islice(selected, _MOST_NODES))
            lending = await read_lending(api, pod.metadata.namespace, forecast.views.values())
            clearing = Clearing(subject, forecast, lending)
            blame_guarantee(clearing, views, answer)
            await blame_budgets(api, clearing, views, answer)
        await blame_rollout(api, subject, forecast, answer)


async def _some_nodes(api: Api, named: Sequence[str]) -> dict[str, Node]:
    with contextlib.suppress(ApiError):
        found = await asyncio.gather(
            *(api.find(paths.named(paths.NODES, name), Node) for name in named)
        )
        return {each.metadata.name: each for each in found if each}
    raise NotAllowed
