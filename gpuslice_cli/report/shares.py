"""What each container had allocated, and used, in each period.

A month has too many samples to fetch, so Prometheus counts and sums them. They are fetched only
where counts could be wrong: around a resize, and where series overlap.
"""

import asyncio
import math
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from typing import NamedTuple

from gpuslice_cli.advice.history import Key
from gpuslice_cli.prometheus import Series
from gpuslice_cli.report.queries import (
    CORES,
    LIMIT,
    LOAD,
    MEMORY,
    ByPeriod,
    Labels,
    Place,
    Queries,
    labels_of,
)
from gpuslice_cli.report.scrapes import Scrapes, target_of
from gpuslice_cli.report.spans import lengths_of

# Up to so many samples are fetched to tell idle from busy time. Above that Prometheus looks at
# them, and at no more than the second number, evenly spread.
MOST_FETCHED = 200_000
_MOST_LOOKED_AT = 5_000_000

_NONE: Mapping[int, float] = {}


class Tally(NamedTuple):
    """Of one series in one period. All but the first two are GPU-seconds."""

    labels: Labels
    # For how long its use was read.
    measured_seconds: float
    allocated: float
    measured: float
    used: float
    idle: float
    spare: float


Tallies = dict[tuple[Key, int], list[Tally]]


class Sums(NamedTuple):
    counts: ByPeriod
    memory: ByPeriod
    cores: ByPeriod
    memory_changes: ByPeriod
    cores_changes: ByPeriod
    readings: ByPeriod
    loads: ByPeriod
    # The limit of a container that had no share, which is one of a spare pod.
    spare: ByPeriod


async def read_sums(queries: Queries) -> Sums:
    asked = (
        f"count_over_time({MEMORY}[RANGE])",
        f"last_over_time({MEMORY}[RANGE])",
        f"last_over_time({CORES}[RANGE]) > 0",
        f"changes({MEMORY}[RANGE]) > 0",
        f"changes({CORES}[RANGE]) > 0",
        f"count_over_time({LOAD}[RANGE])",
        f"sum_over_time({LOAD}[RANGE]) > 0",
        f"max_over_time({LIMIT}[RANGE]) and min_over_time({MEMORY}[RANGE]) == 0",
    )
    return Sums(*await asyncio.gather(*map(queries.by_period, Sums._fields, asked)))


def key_of(labels: Mapping[str, str]) -> Key:
    """A scrape without honor_labels gives a label to the agent, and renames the container's."""
    own = (labels.get(f"exported_{name}") or labels.get(name, "") for name in Key._fields[:3])
    return Key._make((*own, labels.get("node", ""), labels.get("gpu", "")))


async def read_tallies(
    queries: Queries, sums: Sums, scrapes: Scrapes, sizes: Mapping[Place, float]
) -> Tallies:
    counted, to_fetch = _plan(sums, scrapes)
    busy = [each for each in counted if each[1] in sums.loads.get(each[2], _NONE)]
    busy_parts: ByPeriod = {}
    if sum(sums.readings[labels][period] for _, period, labels, _ in busy) <= MOST_FETCHED:
        to_fetch |= {(key, period) for key, period, _, _ in busy}
    else:
        busy_parts = await _busy_parts(queries, sums, scrapes)
    tallies: Tallies = defaultdict(list)
    for key, period, labels, interval in counted:
        if (key, period) in to_fetch:
            continue
        memory, cores = sums.memory[labels][period], sums.cores.get(labels, _NONE).get(period, 0)
        part = _part(memory, cores, sizes.get(key[3:]))
        seconds = sums.readings.get(labels, _NONE).get(period, 0) * interval
        used = sums.loads.get(labels, _NONE).get(period, 0) * interval
        idle = 1 - busy_parts.get(labels, _NONE).get(period, 1) if used else 1
        allocated, measured = part * sums.counts[labels][period] * interval, part * seconds
        limit = sums.spare.get(labels, _NONE).get(period, 0)
        spare = _part(limit, 0, sizes.get(key[3:])) * sums.counts[labels][period] * interval
        tally = Tally(labels, seconds, allocated, measured, used, measured * idle, spare)
        tallies[key, period].append(tally)
    keys: dict[int, set[Key]] = defaultdict(set)
    for key, period in to_fetch:
        keys[period].add(key)
    for period, own in keys.items():
        places = {key[3:] for key in own}
        raw = await asyncio.gather(
            *(queries.samples(metric, places, period) for metric in (MEMORY, CORES, LOAD))
        )
        timed = _timed(raw[0], own, scrapes, period)
        limits = {labels: own[period] for labels, own in sums.spare.items() if period in own}
        for key, found in _from_samples(timed, raw[1], raw[2], limits, sizes):
            tallies[key, period] = found
    return tallies


def _plan(
    sums: Sums, scrapes: Scrapes
) -> tuple[list[tuple[Key, int, Labels, float]], set[tuple[Key, int]]]:
    """Returns the series that can be counted, each with its interval, and what must be fetched."""
    counted, to_fetch, taken, left_out = [], set[tuple[Key, int]](), set(), set()
    by_node: dict[tuple[str, int], dict[tuple[str, ...], float]] = {}
    for labels, counts in sums.counts.items():
        key, target = key_of(dict(labels)), target_of(dict(labels))
        changes = (*sums.memory_changes.get(labels, ()), *sums.cores_changes.get(labels, ()))
        to_fetch.update((key, period) for period in changes)
        for period in counts:
            if (intervals := by_node.get((key.node, period))) is None:
                intervals = by_node[key.node, period] = scrapes.to_count(key.node, period)
            if target not in intervals:
                left_out.add((key, period))
            elif (key, period, target) in taken:
                to_fetch.add((key, period))
            else:
                taken.add((key, period, target))
                counted.append((key, period, labels, intervals[target]))
    if left_out:
        to_fetch |= left_out - {each[:2] for each in taken}
    return counted, to_fetch


async def _busy_parts(queries: Queries, sums: Sums, scrapes: Scrapes) -> ByPeriod:
    readings = sum(sum(each.values()) for each in sums.readings.values())
    stride = math.ceil(readings / _MOST_LOOKED_AT)
    # So as not to keep step with a job that runs by the clock.
    while math.gcd(stride, 30) > 1:
        stride += 1
    step = round(stride * scrapes.usual_interval * 1000)
    # A range of its own, since Prometheus would repeat an ended series for five minutes.
    recent = f"last_over_time({LOAD}[{round(max(scrapes.intervals) * 1000)}ms])"
    return await queries.by_period("busy", f"avg_over_time(ceil({recent})[RANGE:{step}ms]) < 1")


def _timed(
    memory: list[Series], keys: set[Key], scrapes: Scrapes, period: int
) -> Iterator[tuple[Key, Series, list[float]]]:
    """Yields each series that counts, with the time that each of its samples stands for."""
    by_key: dict[Key, list[Series]] = defaultdict(list)
    for series in memory:
        by_key[key_of(series.metric)].append(series)
    for key in keys:
        intervals = scrapes.to_count(key.node, period)
        chosen = [each for each in by_key[key] if target_of(each.metric) in intervals]
        for series in chosen:
            yield key, series, [intervals[target_of(series.metric)]] * len(series.values)
        for series in () if chosen else by_key[key]:
            yield key, series, lengths_of([at for at, _ in series.values], scrapes.usual_interval)


def _from_samples(
    memory: Iterable[tuple[Key, Series, list[float]]],
    cores: list[Series],
    loads: list[Series],
    spare_limits: Mapping[Labels, float],
    sizes: Mapping[Place, float],
) -> Iterator[tuple[Key, list[Tally]]]:
    cores_of, loads_of = ({labels_of(s): dict(s.values) for s in each} for each in (cores, loads))
    samples: dict[Key, list[tuple[float, float, float, float | None, Labels]]] = defaultdict(list)
    for key, series, lengths in memory:
        labels, size = labels_of(series), sizes.get(key[3:])
        own_cores, own_loads = cores_of.get(labels, {}), loads_of.get(labels, {})
        samples[key] += (
            (at, length, _part(amount, own_cores.get(at, 0), size), own_loads.get(at), labels)
            for (at, amount), length in zip(series.values, lengths, strict=True)
        )
    for key, own in samples.items():
        totals: dict[Labels, list[float]] = defaultdict(lambda: [0.0] * 6)
        reached = -math.inf
        for at, length, part, load, labels in sorted(own, key=lambda each: each[0]):
            # Time that another series has covered does not count again.
            if (seconds := at + length - max(at, reached)) <= 0:
                continue
            reached, total = at + length, totals[labels]
            total[1] += part * seconds
            if not part:
                total[5] += _part(spare_limits.get(labels, 0), 0, sizes.get(key[3:])) * seconds
            if load is not None:
                total[0] += seconds
                total[2] += part * seconds
                total[3] += load * seconds
                total[4] += part * seconds * (not load)
        yield key, [Tally(labels, *total) for labels, total in totals.items()]


def _part(memory: float, cores: float, size: float | None) -> float:
    return min(max(memory / size if size else 0, cores), 1)
