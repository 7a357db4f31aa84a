"""The report's two kinds of query: a figure for each period, and one period's raw samples."""

import asyncio
import re
from collections.abc import Collection, Iterable
from typing import NamedTuple

from gpuslice_cli.prometheus import Ask, Series, quoted, series_of

INFO = "gpuslice_gpu_info"
CAPACITY = "gpuslice_gpu_memory_capacity_bytes"
MEMORY = "gpuslice_container_memory_share_bytes"
CORES = "gpuslice_container_cores_share_ratio"
LOAD = "gpuslice_container_utilization_ratio"

_MOST_PERIODS = 120
_SHORTEST_PERIOD_SECONDS = 3600
# These keep a query within Prometheus's limits, and its URL within a proxy's.
_PERIODS_PER_QUERY = 20
_GPUS_PER_QUERY = 40
_AT_ONCE = 4

Labels = frozenset[tuple[str, str]]
# A node's name, and the id of one of its GPUs.
Place = tuple[str, str]


class Periods(NamedTuple):
    """The report's time, cut into equal parts."""

    start_ms: int
    length_ms: int
    total: int

    @classmethod
    def until(cls, end: int, seconds: int) -> "Periods":
        total = max(min(seconds // _SHORTEST_PERIOD_SECONDS, _MOST_PERIODS), 1)
        length = seconds * 1000 // total
        return cls(end * 1000 - length * total, length, total)

    @property
    def seconds(self) -> float:
        return self.length_ms / 1000

    @property
    def range(self) -> str:
        """Prometheus 2 includes both ends of a range, and no sample may count twice."""
        return f"{self.length_ms - 1}ms"

    def start_of(self, period: int) -> float:
        return (self.start_ms + period * self.length_ms) / 1000

    def end_of(self, period: int) -> float:
        return self.start_of(period + 1)


def labels_of(series: Series) -> Labels:
    return frozenset(item for item in series.metric.items() if item[0] != "__name__")


def place_of(labels: dict[str, str]) -> Place:
    return labels.get("node", ""), labels.get("gpu", "")


class Queries:
    def __init__(self, ask: Ask, periods: Periods) -> None:
        self._ask, self.periods = ask, periods
        self._turns = asyncio.Semaphore(_AT_ONCE)

    async def by_period(self, query: str) -> dict[Labels, dict[int, float]]:
        """In the query, RANGE stands for one period. A selector with no range must end in SHIFT."""
        periods = self.periods
        # Thanos and its like move a query's times back to multiples of its step. So it is asked at
        # those times, and looks ahead to the periods' ends.
        shift_ms = periods.start_ms % periods.length_ms
        query = re.sub(r"\[RANGE(.*?)\]", rf"[{periods.range}\1] SHIFT", query)
        query = query.replace("SHIFT", f"offset -{shift_ms}ms" if shift_ms else "")
        aligned = periods._replace(start_ms=periods.start_ms - shift_ms)
        parts = (
            self._series(
                query,
                start=f"{aligned.end_of(first):.3f}",
                end=f"{aligned.end_of(min(first + _PERIODS_PER_QUERY, periods.total) - 1):.3f}",
                step=f"{periods.length_ms}ms",
            )
            for first in range(0, periods.total, _PERIODS_PER_QUERY)
        )
        found: dict[Labels, dict[int, float]] = {}
        origin, length = aligned.end_of(0), periods.seconds
        for part in await asyncio.gather(*parts):
            for series in part:
                found.setdefault(labels_of(series), {}).update(
                    {round((at - origin) / length): value for at, value in series.values}
                )
        return found

    async def samples(self, metric: str, places: Collection[Place], period: int) -> list[Series]:
        return await self.of_places(f"{metric}GPUS[{self.periods.range}]", places, period)

    async def of_places(self, query: str, places: Collection[Place], period: int) -> list[Series]:
        """At the period's end. In the query, GPUS stands for a selector of those GPUs."""

        async def of_some(some: list[Place]) -> list[Series]:
            nodes, gpus = map(_any_of, zip(*some, strict=True))
            found = await self._series(
                query.replace("GPUS", f"{{node=~{nodes},gpu=~{gpus}}}"),
                time=f"{self.periods.end_of(period):.3f}",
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
