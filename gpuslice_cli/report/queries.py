"""The report's two kinds of query: a figure for each period, and one period's raw samples."""

import asyncio
import itertools
import math
import re
from collections.abc import Collection, Iterable, Mapping
from typing import NamedTuple

from gpuslice_cli.prometheus import Ask, Series, quoted, series_of

INFO = "gpuslice_gpu_info"
CAPACITY = "gpuslice_gpu_memory_capacity_bytes"
MEMORY = "gpuslice_container_memory_share_bytes"
LIMIT = "gpuslice_container_memory_limit_bytes"
CORES = "gpuslice_container_cores_share_ratio"
LOAD = "gpuslice_container_utilization_ratio"
WEIGHT = "gpuslice_team_weight"
HELD = "gpuslice_namespace_allocated_ratio"
BORROWED = "gpuslice_namespace_borrowed_ratio"

_HOUR = 3600
# The chart's files/report-rules.yaml records each figure for periods of this length.
_RECORDED_SECONDS = 6 * _HOUR
# What such a rule records, with no labels, to show that it has run.
_HAS_RUN = -1
_MOST_HOURLY, _MOST_PERIODS = 120, 1500
# These keep a query within Prometheus's limits, and its URL within a proxy's.
_PERIODS_PER_QUERY = 20
_GPUS_PER_QUERY = 40
_AT_ONCE = 4

Labels = frozenset[tuple[str, str]]
# A node's name, and the id of one of its GPUs.
Place = tuple[str, str]
ByPeriod = Mapping[Labels, Mapping[int, float]]


class Periods(NamedTuple):
    """The report's time, in parts. All but the first and the last are whole ones.

    A whole one ends at a multiple of its length, as those of the recording rules do. Thanos and
    its like would also move a query's times there.
    """

    edges: list[int]
    length: int

    @classmethod
    def between(cls, start: int, end: int) -> "Periods":
        length = _HOUR
        if end - start > _MOST_HOURLY * _HOUR:
            length = _RECORDED_SECONDS * math.ceil(
                (end - start) / _RECORDED_SECONDS / _MOST_PERIODS
            )
        # A part of less than an hour could have too few samples to tell their interval.
        first = math.ceil((start + _HOUR) / length) * length
        return cls([start, *range(first, end - _HOUR + 1, length), end], length)

    def start_of(self, period: int) -> int:
        return self.edges[period]

    def end_of(self, period: int) -> int:
        return self.edges[period + 1]

    def seconds_of(self, period: int) -> int:
        return self.end_of(period) - self.start_of(period)

    def range_of(self, period: int) -> str:
        """Prometheus 2 includes both ends of a range, and no sample may count twice."""
        return f"{self.seconds_of(period) * 1000 - 1}ms"

    def is_whole(self, period: int) -> bool:
        return self.seconds_of(period) == self.length and not self.end_of(period) % self.length


def labels_of(series: Series) -> Labels:
    return frozenset(item for item in series.metric.items() if item[0] != "__name__")


def place_of(labels: dict[str, str]) -> Place:
    return labels.get("node", ""), labels.get("gpu", "")


class Queries:
    def __init__(self, ask: Ask, periods: Periods) -> None:
        self._ask, self.periods = ask, periods
        self._turns = asyncio.Semaphore(_AT_ONCE)

    async def by_period(self, name: str, query: str) -> ByPeriod:
        """Reads what the rule of that name has recorded, and runs the query for the other periods.

        In the query, RANGE stands for one period.
        """
        periods, found = self.periods, dict[Labels, dict[int, float]]()
        missing = set(range(len(periods.edges) - 1))
        if periods.length == _RECORDED_SECONDS:
            # A period is recorded while the next one runs.
            recorded = f"last_over_time(gpuslice:report_{name}:6h[RANGE] offset 1ms)"
            await self._fill(found, recorded, filter(periods.is_whole, missing), periods.length)
            for labels in [labels for labels, own in found.items() if _HAS_RUN in own.values()]:
                missing -= found.pop(labels).keys()
        await self._fill(found, query, missing)
        return found

    async def _fill(
        self,
        found: dict[Labels, dict[int, float]],
        query: str,
        wanted: Iterable[int],
        later: int = 0,
    ) -> None:
        periods = self.periods

        async def read(first: int, last: int) -> None:
            start, end = periods.end_of(first) + later, periods.end_of(last) + later
            times = {"time": str(end)}
            if last > first:
                times = {"start": str(start), "end": str(end), "step": str(periods.length)}
            written = query.replace("RANGE", periods.range_of(first))
            for series in await self._series(written, **times):
                found.setdefault(labels_of(series), {}).update(
                    {
                        first + round((at - start) / periods.length): value
                        for at, value in series.values or [series.value]
                    }
                )

        runs: list[list[int]] = []
        for before, period in itertools.pairwise([-2, *sorted(wanted)]):
            follows = period == before + 1 and periods.is_whole(before) and periods.is_whole(period)
            if not follows or len(runs[-1]) == _PERIODS_PER_QUERY:
                runs.append([])
            runs[-1].append(period)
        await asyncio.gather(*(read(run[0], run[-1]) for run in runs))

    async def samples(self, metric: str, places: Collection[Place], period: int) -> list[Series]:
        query = f"{metric}GPUS[{self.periods.range_of(period)}]"
        return await self.of_places(query, places, self.periods.end_of(period))

    async def of_places(self, query: str, places: Collection[Place], at: int) -> list[Series]:
        """In the query, GPUS stands for a selector of those GPUs."""

        async def of_some(some: list[Place]) -> list[Series]:
            nodes, gpus = map(_any_of, zip(*some, strict=True))
            found = await self._series(
                query.replace("GPUS", f"{{node=~{nodes},gpu=~{gpus}}}"), time=str(at)
            )
            return [each for each in found if place_of(each.metric) in some]

        ordered = sorted(places)
        parts = (ordered[n : n + _GPUS_PER_QUERY] for n in range(0, len(ordered), _GPUS_PER_QUERY))
        return [each for part in await asyncio.gather(*map(of_some, parts)) for each in part]

    async def _series(self, query: str, **times: str) -> list[Series]:
        async with self._turns:
            return await series_of(self._ask, query, **times)


def _any_of(texts: Iterable[str]) -> str:
    return quoted("|".join(re.sub(r"[\\.+*?()|\[\]{}^$]", r"\\\g<0>", t) for t in set(texts)))
