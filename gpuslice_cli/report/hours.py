"""GPU-hours, by group and GPU model."""

import asyncio
import functools
from collections import defaultdict
from collections.abc import Iterator, Mapping, Set
from datetime import datetime
from itertools import product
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
from gpuslice_cli.report.teams import Teams, read_teams

_UNKNOWN_MODEL = "unknown"


class Hours(NamedTuple):
    allocated: float
    used: float
    idle: float
    unmeasured: float
    borrowed: float
    # The limits of spare pods, which are not part of what is allocated.
    spare: float


class Report(msgspec.Struct):
    start: datetime
    end: datetime
    grouping: Grouping
    # By the group's columns, and then the model. The largest comes first.
    rows: dict[tuple[str, ...], Hours]
    gaps: list[Gap]
    # As NODE/GPU. Only the cores of their shares could be counted.
    gpus_of_unknown_size: list[str]
    # Allocated at times for which neither departments nor borrowing are known.
    hours_without_teams: float


async def read_report(ask: Ask, periods: Periods, by: str, namespace: str = "") -> Report:
    queries = Queries(ask, periods)
    info, capacities, sums, teams = await asyncio.gather(
        queries.by_period("gpus", f"count_over_time({INFO}[RANGE])"),
        queries.by_period("capacity", f"max by (node, gpu) ({CAPACITY})"),
        read_sums(queries),
        read_teams(queries),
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
    rows, without_teams = _rows(tallies, teams, grouping, models, namespace)
    return Report(
        moment(periods.edges[0]),
        moment(periods.edges[-1]),
        grouping,
        rows,
        gaps_in(scrapes, periods, known),
        sorted("/".join(place) for place in places if not sizes.get(place)),
        without_teams,
    )


async def _other_sizes(
    queries: Queries, places: Set[Place], sizes: Mapping[Place, float], models: Mapping[Place, str]
) -> dict[Place, float]:
    """Reads the sizes of the GPUs that the extender did not list at the end of any period."""
    start, *_, end = queries.periods.edges
    ever = f"max by (node, gpu) (max_over_time({CAPACITY}GPUS[{end - start}s]))"
    found = await queries.of_places(ever, places, end)
    own = {place_of(each.metric): each.value[1] for each in found}
    of_models = {models[place]: size for place, size in {**sizes, **own}.items() if place in models}
    return {place: own.get(place) or of_models.get(models.get(place, ""), 0) for place in places}


def _rows(
    tallies: Tallies, teams: Teams, grouping: Grouping, models: Mapping[Place, str], namespace: str
) -> tuple[dict[tuple[str, ...], Hours], float]:
    """Returns the rows, and the allocated hours for which nothing is known of the teams."""
    by_pod: dict[tuple[int, str, str, Place], list[tuple[Key, list[Tally]]]] = defaultdict(list)
    for (key, period), own in tallies.items():
        if namespace in ("", key.namespace):
            by_pod[period, key.namespace, key.pod, key[3:]].append((key, own))
    group_of, parts_of = functools.cache(grouping.group_of), functools.cache(teams.parts_of)
    totals: dict[tuple[str, ...], list[float]] = defaultdict(lambda: [0.0] * len(Hours._fields))
    without_teams = 0.0
    for (period, team, _, place), containers in by_pod.items():
        model = models.get(place) or _UNKNOWN_MODEL
        for key, own, counted in _counted_parts(containers):
            for tally, (department, part, borrowed) in product(own, parts_of(team, model, period)):
                total = totals[*group_of(key, tally.labels, department), model]
                unmeasured = max(tally.allocated - tally.measured, 0) * counted
                allocated = tally.measured + unmeasured
                total[0] += allocated * part
                total[1] += tally.used * part
                total[2] += tally.idle * part
                total[3] += unmeasured * part
                total[4] += allocated * borrowed
                total[5] += tally.spare * part
                if not department:
                    without_teams += allocated
    rows = {row: Hours(*(each / 3600 for each in total)) for row, total in totals.items()}
    ordered = sorted(rows.items(), key=lambda item: (-round(item[1].allocated, 3), item[0]))
    return dict(ordered), without_teams / 3600


def _counted_parts(
    containers: list[tuple[Key, list[Tally]]],
) -> Iterator[tuple[Key, list[Tally], float]]:
    """Tells how much of the time with no readings counts, for one pod's containers on a GPU.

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
