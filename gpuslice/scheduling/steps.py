"""Long work is a generator that pauses after each step, so that calls can be answered meanwhile."""

from collections.abc import Callable, Generator, Iterator
from typing import Generic, NamedTuple, TypeVar, cast

T = TypeVar("T")


class Clock(NamedTuple):
    """The engine reads no clock of its own."""

    monotonic: Callable[[], float]
    unix: Callable[[], float]


class SteppedSearch(Generic[T]):
    """Iterate over it to take the steps. Afterwards it has their number and the result."""

    def __init__(self, search: Generator[None, None, T | None]) -> None:
        self._search = search
        self.steps = 0
        self.result: T | None = None

    def __iter__(self) -> Iterator[None]:
        for _ in self._run():
            self.steps += 1
            yield

    def _run(self) -> Iterator[None]:
        self.result = yield from self._search


def result_of(work: Generator[None, None, T]) -> T:
    """Takes all the steps at once."""
    for _ in (search := SteppedSearch(work)):
        pass
    return cast(T, search.result)
