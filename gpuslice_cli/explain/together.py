"""Judges pods that are yet to be created, and that must all run at the same time."""

from collections.abc import Iterable, Sequence
from typing import Any

from gpuslice.explain.answer import MOST_REPLICAS, Answer
from gpuslice.explain.explanation import Blocker, Explanation
from gpuslice.explain.forecast import Forecast, Subject
from gpuslice.explain.gangs import gang_holding
from gpuslice.explain.inquiry import Fleet
from gpuslice.explain.quotas import usage_of
from gpuslice.explain.wanted import wanted_by
from gpuslice.objects.pod_details import PodDetails
from gpuslice.scheduling.steps import result_of
from gpuslice_cli.explain.reading import read_forecast
from gpuslice_cli.fleet.source import Source

# Each try places everything anew, with the template that fell short first.
_MOST_ORDERS = 4
# Only to sort sizes among percentages.
_TYPICAL_GPU_MIB = 40_000


async def judge_together(
    source: Source,
    pods: Sequence[tuple[PodDetails, int]],
    unapplied: Sequence[dict[str, Any]],
    within: str = "",
) -> list[Answer]:
    """Takes one namespace's pods with their replicas. Each is counted beside all the others."""
    api = source.api
    subjects = [Subject(pod, await wanted_by(api, pod, unapplied)) for pod, _ in pods]
    answers = [Answer.about(pod, one.wanted) for (pod, _), one in zip(pods, subjects, strict=True)]
    judged = [index for index, each in enumerate(subjects) if each.needs_room]
    if not judged:
        return answers
    start = await read_forecast(
        api, [pods[index][0] for index in judged], Fleet(await source.nodes())
    )
    for index, (pod, replicas) in enumerate(pods):
        if index not in judged:
            start.created.append((pod, {key: n * replicas for key, n in usage_of(pod).items()}))
    judged.sort(key=lambda index: -_size_for_sorting(subjects[index]))
    groups = [(subjects[index], pods[index][1]) for index in judged]
    counted = _counted_within(within, start, groups) if within else _counted(start, groups)
    for index, (count, explanation) in zip(judged, counted, strict=True):
        answers[index].take(explanation)
        answers[index].replicas_that_fit = count
        answers[index].remarks += start.remarks
    return answers


def _size_for_sorting(subject: Subject) -> int:
    request = subject.wanted.request
    return sum(c.gpus * c.memory.on(_TYPICAL_GPU_MIB) for c in request.containers) if request else 0


def _counted_within(
    label: str, start: Forecast, groups: Sequence[tuple[Subject, int]]
) -> list[tuple[int, Explanation]]:
    """Counts in the domain that takes the most."""
    best, most = (
        [(0, Explanation.of("domain", f"no node has the label {label}")) for _ in groups],
        -1,
    )
    for (value,), nodes in start.cluster.facts.domains.by((label,)).items():
        inside = start.copy()
        inside.fleet = start.fleet.only(nodes)
        found = _counted(inside, groups)
        fitting = sum(
            min(count, wanted) for (count, _), (_, wanted) in zip(found, groups, strict=True)
        )
        if fitting == sum(wanted for _, wanted in groups):
            return found
        if fitting > most:
            best, most = found, fitting
            text = f"its members must share one {label}. The closest is {label}={value}"
            for _, explanation in found:
                explanation.obstacles.insert(0, Blocker("domain", text))
    return best


def _counted(
    start: Forecast, groups: Sequence[tuple[Subject, int]]
) -> list[tuple[int, Explanation]]:
    has_gang = any(gang_holding(subject.pod) for subject, _ in groups)
    if len(groups) == 1:
        end, counts = start, [0]
    else:
        end, counts = _best_plan(start, groups, sum(n for _, n in groups) * has_gang)
    found = []
    for (subject, replicas), count in zip(groups, counts, strict=True):
        most = max(replicas, 1 if subject.wanted.is_shared else MOST_REPLICAS)
        after = end.copy()
        count += after.add(subject, most - count)
        explanation = _explained(start, subject)
        if explanation.fits_on and count < replicas:
            # What stands in the way of the next replica.
            fits_on, explanation = explanation.fits_on, _explained(after, subject)
            explanation.fits_on = fits_on if count else []
            if not count:
                text = "it fits alone, but not beside the other pods of its object"
                if gang_holding(subject.pod):
                    text += " and its gang"
                explanation.obstacles.insert(0, Blocker("together", text))
            elif replicas - count > 1:
                # They were tried for one more replica only.
                explanation.changes = []
        found.append((count, explanation))
    return found


def _best_plan(
    start: Forecast, groups: Sequence[tuple[Subject, int]], enough: int
) -> tuple[Forecast, list[int]]:
    """This is bin packing, so it tries a few orders. Gives how many of each group are placed.

    enough: for a gang, how many pods will do. If no plan has that many, it gives the nearest.
    """

    def plan(order: Iterable[int], tightly: bool) -> tuple[Forecast, list[int]]:
        end, counts = start.copy(), [0] * len(groups)
        for index in order:
            counts[index] = end.add(*groups[index], tightly=tightly)
        return end, counts

    order, plans = list(range(len(groups))), []
    for _ in range(min(len(groups), _MOST_ORDERS)):
        for tightly in (True, False):
            end, counts = plan(order, tightly)
            short = [index for index in order if counts[index] < groups[index][1]]
            if not short or 0 < enough <= sum(counts):
                return end, counts
            plans.append((end, counts))
        if short[0] == order[0]:
            break
        order.sort(key=lambda index: index != short[0])
    if not enough:
        return plans[0]
    plans.append(plan(reversed(range(len(groups))), tightly=True))
    return max(plans, key=lambda each: sum(each[1]))


def _explained(forecast: Forecast, subject: Subject) -> Explanation:
    usage = usage_of(subject.pod) | dict(subject.wanted.claims_usage)
    room, cause = forecast.quotas.room_to_create(subject.pod, usage, forecast.created)
    return result_of(forecast.explain(subject)) if room else Explanation.of("quota", cause)
