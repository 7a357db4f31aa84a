"""Keeps the work for open pages within a fixed part of the extender's time."""

import asyncio
import time
from collections.abc import Awaitable, Callable, Generator, Hashable
from dataclasses import dataclass
from typing import Generic, TypeVar

from extender.execution.pacing import result_in_slices

K = TypeVar("K", bound=Hashable)
V = TypeVar("V")
T = TypeVar("T")

PART = 0.02
# What one call costs this process and the API server.
_CALL_SECONDS = 0.003
# A view that nobody has asked for in this time is no longer open.
OPEN_SECONDS = 10
_MOST_VIEWS = 100


class Effort:
    """What one view has cost."""

    def __init__(self, one_at_a_time: asyncio.Lock) -> None:
        self._one_at_a_time = one_at_a_time
        self.seconds = 0.0

    def count_calls(self, count: int) -> None:
        self.seconds += count * _CALL_SECONDS

    async def work_on(self, work: Generator[None, None, T]) -> T:
        """Works in slices, between which the scheduler's calls are answered."""
        async with self._one_at_a_time:
            return await result_in_slices(self._timed(work))

    def _timed(self, work: Generator[None, None, T]) -> Generator[None, None, T]:
        while True:
            started = time.perf_counter()
            try:
                next(work)
            except StopIteration as end:
                result: T = end.value
                return result
            finally:
                self.seconds += time.perf_counter() - started
            yield


@dataclass
class _Entry(Generic[V]):
    content: asyncio.Future[V]
    effort: Effort
    built_at: float
    asked_at: float
    # Whether it has been asked for twice, unlike the searches that someone has typed past.
    is_open: bool = False


class ViewCache(Generic[K, V]):
    """A new view is built at once. The more the open ones cost, the less often each is renewed."""

    def __init__(
        self,
        build: Callable[[K, Effort], Awaitable[V]],
        clock: Callable[[], float] = time.monotonic,
    ) -> None:
        self._build, self._clock = build, clock
        self._one_at_a_time = asyncio.Lock()
        self._entries: dict[K, _Entry[V]] = {}

    async def get(self, key: K) -> tuple[V, float]:
        """Returns the view, and the time at which it was built."""
        now = self._clock()
        recent = [(k, e) for k, e in self._entries.items() if e.asked_at > now - OPEN_SECONDS]
        self._entries = dict(recent[-_MOST_VIEWS:])
        if entry := self._entries.get(key):
            entry.asked_at, entry.is_open = now, True
        if not entry or self._is_due(entry, now):
            effort = Effort(self._one_at_a_time)
            content = asyncio.ensure_future(self._build(key, effort))
            entry = self._entries[key] = _Entry(content, effort, now, now, is_open=bool(entry))
        # Another viewer may be waiting for it too.
        return await asyncio.shield(entry.content), entry.built_at

    def _is_due(self, entry: _Entry[V], now: float) -> bool:
        cost = sum(each.effort.seconds for each in self._entries.values() if each.is_open)
        return entry.content.done() and now - entry.built_at >= cost / PART
