"""GPU-hours, by group and GPU model."""

import asyncio
import functools
from collections import defaultdict
from collections.abc import Iterator, Mapping, Set
from datetime import datetime
from typing import NamedTuple

import msgspec

from gpuslice.runtime.errors import Failure
from gpuslice_cli.advice.history import Key
from gpuslice_cli.prometheus import Ask
from gpuslice_cli.report.gaps import Gap, gaps_in, moment
from gpuslice_cli.report.grouping import Grouping, grouping_for
from gpuslice_cli.report.queries import CAPACITY, INFO, Periods, Place, Queries, place_of
from gpuslice_cli.report.scrapes import read_scrapes
from gpuslice_cli.report.shares import Tallies, Tally, key_of, read_sums, read_tallies
from gpuslice_cli.report.spans import Span

_UNKNOWN_MODEL = "unknown"


class Hours(NamedTuple):
    allocated: float
    used: float
    idle: float
    unmeasured: float


class Report(msgspec.Struct):
    start: datetime
    end: datetime
    grouping: Grouping
    # By the group's columns, and then the model. The largest comes first.
    rows: dict[tuple[str, ...], Hours]
    gaps: list[Gap]
    # As NODE/GPU. Only the cores of their shares could be counted.
    gpus_of_unknown_size: list[str]


async def read_report(ask: Ask, periods: Periods, by: str, namespace: str = "") -> Report:
    queries = Queries(ask, periods)
    info, capacities, sums = await asyncio.gather(
        queries.by_period(f"count_over_time({INFO}[RANGE])"),
        queries.by_period(f"max by (node, gpu) ({CAPACITY} SHIFT)"),
        read_sums(queries),
    )
    if not info and not sums.counts:
        raise Failure("Prometheus knows of no GPU in that time; does it scrape the agents?")
    grouping = grouping_for(by, sums.counts)
    models = {place_of(dict(labels)): dict(labels).get("model", "") for labels in info}
    sizes = {place_of(dict(labels)): max(own.values()) for labels, own in capacities.items()}
    places = {key_of(dict(labels))[3:] for labels in sums.counts}
    sizes |= await _other_sizes(queries, places - sizes.keys(), sizes, models)
    scrapes = await read_scrapes(queries, info)
    tallies = await read_tallies(queries, sums, scrapes, sizes)
    known: dict[str, Span] = {
        dict(labels).get("node", ""): (periods.end_of(min(own)), periods.end_of(max(own)))
        for labels, own in capacities.items()
    }
    return Report(
        moment(periods.start_of(0)),
        moment(periods.start_of(periods.total)),
        grouping,
        _rows(tallies, grouping, models, namespace),
        gaps_in(scrapes, periods, known),
        sorted("/".join(place) for place in places if not sizes.get(place)),
    )


async def _other_sizes(
    queries: Queries, places: Set[Place], sizes: Mapping[Place, float], models: Mapping[Place, str]
) -> dict[Place, float]:
    """Of the GPUs that the extender did not list at the end of any period."""
    periods = queries.periods
    ever = f"max_over_time({CAPACITY}GPUS[{periods.length_ms * periods.total}ms])"
    found = await queries.of_places(f"max by (node, gpu) ({ever})", places, periods.total - 1)
    own = {place_of(each.metric): each.value[1] for each in found}
    of_models = {models[place]: size for place, size in {**sizes, **own}.items() if place in models}
    return {place: own.get(place) or of_models.get(models.get(place, ""), 0) for place in places}


def _rows(
    tallies: Tallies, grouping: Grouping, models: Mapping[Place, str], namespace: str
) -> dict[tuple[str, ...], Hours]:
    by_pod: dict[tuple[object, ...], list[tuple[Key, list[Tally]]]] = defaultdict(list)
    for (key, period), own in tallies.items():
        if namespace in ("", key.namespace):
            by_pod[key.namespace, key.pod, key.node, key.gpu, period].append((key, own))
    group_of = functools.cache(grouping.group_of)
    totals: dict[tuple[str, ...], list[float]] = defaultdict(lambda: [0.0] * 4)
    for containers in by_pod.values():
        for key, own, counted in _counted_parts(containers):
            for each in own:
                total = totals[*group_of(key, each.labels), models.get(key[3:]) or _UNKNOWN_MODEL]
                unmeasured = max(each.allocated - each.measured, 0) * counted
                total[0] += each.measured + unmeasured
                total[1] += each.used
                total[2] += each.idle
                total[3] += unmeasured
    rows = {row: Hours(*(each / 3600 for each in total)) for row, total in totals.items()}
    return dict(sorted(rows.items(), key=lambda item: (-round(item[1].allocated, 3), item[0])))


def _counted_parts(
    containers: list[tuple[Key, list[Tally]]],
) -> Iterator[tuple[Key, list[Tally], float]]:
    """For one pod's containers on a GPU, how much of the time with no readings counts.

    An init container's share stays in the metrics after it has ended, though the next container
    has taken its room. So a container with no readings beside one that has them adds only what
    the pod needs for its largest share.
    """
    if len(containers) == 1:
        yield *containers[0], 1
        return
    seconds = [sum(each.measured_seconds for each in own) for _, own in containers]
    allocated = [sum(each.allocated for each in own) for _, own in containers]
    measured = [sum(each.measured for each in own) for _, own in containers]
    running = [
        max(whole * own / max(seconds), part) if max(seconds) else whole
        for whole, part, own in zip(allocated, measured, seconds, strict=True)
    ]
    running[allocated.index(max(allocated))] += max(max(allocated) - sum(running), 0)
    for container, whole, part, counted in zip(
        containers, allocated, measured, running, strict=True
    ):
        yield *container, (counted - part) / (whole - part) if whole > part else 1
