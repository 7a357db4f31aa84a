"""The times for which Prometheus has no data."""

import math
from collections import defaultdict
from collections.abc import Mapping
from datetime import UTC, datetime

import msgspec

from gpuslice_cli.report.queries import Periods
from gpuslice_cli.report.scrapes import DEFAULT_INTERVAL, Scrapes
from gpuslice_cli.report.spans import Span, holes_in, joined, length_of

# For so long Prometheus repeats the last sample of a series that has ended.
_LOOKBACK_SECONDS = 300


class Gap(msgspec.Struct):
    start: datetime
    end: datetime
    # Empty if there is no data from any node.
    nodes: list[str]


def gaps_in(scrapes: Scrapes, periods: Periods, known: Mapping[str, Span]) -> list[Gap]:
    """`known` has by node when the extender first and last listed its GPUs."""
    by_node: dict[str, list[Span]] = defaultdict(list)
    for (node, _), targets in scrapes.targets.items():
        by_node[node] += (span for each in targets.values() for span in each.spans)
    by_node = {node: joined(spans) for node, spans in by_node.items()}
    interval = max(scrapes.intervals, default=DEFAULT_INTERVAL)
    everything = [span for spans in by_node.values() for span in spans]
    whole = periods.edges[0], periods.edges[-1]
    # Where a period begins, the first sample can be a whole interval away.
    shortest = 1.01 * interval
    of_fleet = holes_in(everything, whole, shortest)
    found: dict[Span, list[str]] = {hole: [] for hole in of_fleet}
    for node in sorted(by_node.keys() | known.keys()):
        # Before a node has joined and after it has left, nothing is missing.
        own, (first, last) = by_node.get(node, []), known.get(node, (math.inf, -math.inf))
        first, last = first + _LOOKBACK_SECONDS, last - _LOOKBACK_SECONDS
        life = (min(first, own[0][0]), max(last, own[-1][1])) if own else (first, last)
        for start, end in holes_in(own, life, shortest):
            shared = [(max(a, start), min(b, end)) for a, b in of_fleet if a < end and b > start]
            if end - start - length_of(shared) > 2 * interval * len(shared):
                # Nodes are scraped at different moments.
                near = (
                    span
                    for span, nodes in found.items()
                    if nodes and max(abs(span[0] - start), abs(span[1] - end)) <= interval
                )
                found.setdefault(next(near, (start, end)), []).append(node)
    return [Gap(moment(start), moment(end), nodes) for (start, end), nodes in sorted(found.items())]


def moment(seconds: float) -> datetime:
    return datetime.fromtimestamp(round(seconds), UTC)
