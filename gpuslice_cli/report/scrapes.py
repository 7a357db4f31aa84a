"""When, and how often, Prometheus has scraped each agent."""

import statistics
from collections import defaultdict
from collections.abc import Mapping
from typing import NamedTuple

from gpuslice_cli.report.queries import INFO, ByPeriod, Place, Queries, labels_of, place_of
from gpuslice_cli.report.spans import Span, joined, length_of, lengths_of

# The chart's, for a history that is too short to tell.
DEFAULT_INTERVAL = 30
# The node comes first. The last three tell the replicas of Prometheus apart.
_TARGET_LABELS = "node", "job", "instance", "prometheus", "prometheus_replica", "replica"

Target = tuple[str, ...]


class Scraped(NamedTuple):
    """One target in one period."""

    # None if it has changed within the period, or if the counts cannot be trusted.
    interval: float | None
    spans: list[Span]
    is_complete: bool = False


class Scrapes(NamedTuple):
    # By node and period.
    targets: dict[tuple[str, int], dict[Target, Scraped]]
    intervals: list[float]

    @property
    def usual_interval(self) -> float:
        return statistics.median_low(self.intervals or [DEFAULT_INTERVAL])

    def to_count(self, node: str, period: int) -> dict[Target, float]:
        """Returns the targets whose samples can be counted, each with a sample's time.

        It is empty if there are none, as when two of them overlap in part.
        """
        found = self.targets.get((node, period), {})
        for target, scraped in sorted(found.items()):
            if scraped.is_complete and scraped.interval:
                return {target: scraped.interval}
        spans = [span for each in found.values() for span in each.spans]
        intervals = {target: each.interval for target, each in found.items() if each.interval}
        overlap = length_of(spans) - length_of(joined(spans))
        is_plain = intervals and len(intervals) == len(found) and overlap < min(intervals.values())
        return intervals if is_plain else {}


def target_of(labels: Mapping[str, str]) -> Target:
    return tuple(labels.get(name, "") for name in _TARGET_LABELS)


async def read_scrapes(queries: Queries, counts: ByPeriod) -> Scrapes:
    """`counts` are those of the samples of gpuslice_gpu_info, which is in every scrape.

    Raw samples are read only for a target's first period, and where its count is not as expected.
    """
    periods = queries.periods
    seen: dict[int, dict[Target, list[tuple[float, Place]]]] = defaultdict(dict)
    for labels, by_period in counts.items():
        target, place = target_of(dict(labels)), place_of(dict(labels))
        for period, count in by_period.items():
            seen[period].setdefault(target, []).append((count, place))
    scrapes, known = Scrapes(defaultdict(dict), []), dict[Target, float]()
    for period in sorted(seen):
        whole: list[Span] = [(periods.start_of(period), periods.end_of(period))]
        seconds, odd, places = periods.seconds_of(period), set(), set()
        for target, series in seen[period].items():
            most, place = max(series)
            if (interval := known.get(target)) and abs(most - seconds / interval) < 0.99:
                scrapes.targets[target[0], period][target] = Scraped(interval, whole, True)
            else:
                odd.add(target)
                places |= {place} if most == min(series)[0] else {each for _, each in series}
        times: dict[Target, set[float]] = defaultdict(set)
        miscounted = set[Target]()
        for raw in await queries.samples(INFO, places, period):
            # A rule's count can come from a replica that has missed some scrapes.
            if abs(counts.get(labels_of(raw), {}).get(period, 0) - len(raw.values)) > 1:
                miscounted.add(target_of(raw.metric))
            times[target_of(raw.metric)].update(at for at, _ in raw.values)
        # The longest first, so that a target with one sample can take the interval of others.
        for target in sorted(odd & times.keys(), key=lambda each: -len(times[each])):
            ordered = sorted(times[target])
            lengths = lengths_of(ordered, known.get(target) or scrapes.usual_interval)
            usual, known[target] = statistics.median_low(lengths), lengths[-1]
            scrapes.intervals.append(usual)
            spans = joined((at, at + length) for at, length in zip(ordered, lengths, strict=True))
            is_even = abs(sum(lengths) / len(lengths) - usual) < usual / 200
            is_complete = abs(len(ordered) - seconds / usual) < 0.99
            scraped = Scraped(
                usual if is_even and target not in miscounted else None, spans, is_complete
            )
            scrapes.targets[target[0], period][target] = scraped
    return scrapes
