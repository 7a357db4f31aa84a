"""The stretches of time that samples stand for."""

import itertools
import statistics
from collections.abc import Iterable, Sequence

# Its start and its end, in seconds.
Span = tuple[float, float]

# A step that is this much longer than those around it has lost a scrape.
_LATE = 1.5
_AROUND = 5


def lengths_of(times: Sequence[float], interval: float) -> list[float]:
    """Returns how long each sample stands for: until the next one, or one scrape interval at a gap.

    interval: what to assume for a single sample.
    """
    steps = [later - earlier for earlier, later in itertools.pairwise(times)]
    if not steps or (len(steps) == 1 and steps[0] > _LATE * interval):
        return [interval] * len(times)
    lengths, surely_on_time = list(steps), _LATE * statistics.median_low(steps)
    for at, step in enumerate(steps):
        if step > surely_on_time:
            # The scrape interval itself can change.
            sides = steps[max(at - _AROUND, 0) : at], steps[at + 1 : at + 1 + _AROUND]
            usual = [statistics.median_low(side) for side in sides if side]
            if step > _LATE * max(usual):
                lengths[at] = usual[0]
    return [*lengths, statistics.median_low(lengths[-_AROUND:])]


def joined(spans: Iterable[Span]) -> list[Span]:
    """Sorts them. Those that are no further apart than a millisecond become one."""
    found: list[Span] = []
    for start, end in sorted(spans):
        if found and start <= found[-1][1] + 0.001:
            found[-1] = found[-1][0], max(end, found[-1][1])
        else:
            found.append((start, end))
    return found


def holes_in(spans: Iterable[Span], within: Span, shortest: float) -> list[Span]:
    edges = [within[0], *itertools.chain(*joined(spans)), within[1]]
    holes = zip(edges[::2], edges[1::2], strict=True)
    return [(start, end) for start, end in holes if end - start >= shortest]


def length_of(spans: Iterable[Span]) -> float:
    return sum(end - start for start, end in spans)
