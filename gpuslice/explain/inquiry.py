"""Ranks a fleet by its GPUs alone, so that only the nodes that matter need be tried."""

import functools
import itertools
import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from gpuslice.allocations.overview import NodeView
from gpuslice.explain.fleet import Fleet
from gpuslice.explain.gaps import MISSING, Gap, Gaps
from gpuslice.gpus.inventory import Mode
from gpuslice.gpus.request import ContainerRequest, Request
from gpuslice.objects.pod import Pod
from gpuslice.objects.resources import footprint_of
from gpuslice.scheduling.state.table import Floats

# Of each ranking. A command reads only these Nodes, unless none of them will do.
FIRST = 32


class Candidate(NamedTuple):
    distance: float
    # The container that is worst off, and the nearest GPUs that it would need.
    container: ContainerRequest
    gaps: list[Gap]
    view: NodeView


def first_few(ranking: Sequence[str], will_do: Callable[[str], bool]) -> list[str]:
    """Returns the best nodes that will do. It looks further only if none of the first does."""
    rest = filter(will_do, ranking[FIRST:])
    return list(filter(will_do, ranking[:FIRST])) or list(itertools.islice(rest, FIRST))


class Inquiry:
    def __init__(
        self, pod: Pod, request: Request, mode: Mode, fleet: Fleet, priority: int | None
    ) -> None:
        self.request, self.mode, self.fleet = request, mode, fleet
        self.gaps = Gaps(pod, request, mode, priority)
        self._of_samples: dict[str, list[Gap | None]] = {}
        distances = self._scores(lambda _, gap: gap.distance)
        # The nodes that have GPUs of the kinds that it asks for, the nearest first.
        self.nearest = fleet.ranked(distances)
        self.roomy = self.nearest[: np.count_nonzero(distances == 0)]

    @classmethod
    def of(
        cls, pod: Pod, request: Request, mode: Mode, fleet: Fleet, priority: int | None
    ) -> "Inquiry":
        """Returns the one that has been made before, if the same was asked of that fleet."""
        key = footprint_of(pod), request, mode, priority if fleet.has_reservations else None
        if key not in fleet.inquiries:
            fleet.inquiries[key] = cls(pod, request, mode, fleet, priority)
        return fleet.inquiries[key]

    def on(self, node: str) -> Candidate:
        view = self.fleet.views[node]
        found = self.gaps.distance(view)
        assert found
        return Candidate(*found, view)

    @functools.cached_property
    def for_less(self) -> list[list[str]]:
        """Ranks the nodes by how little it would give up of each GPU, and by how few GPUs."""
        # A claim does not follow the annotations that a smaller request would be written in.
        if self.mode != "shares":
            return []
        rankings = [self._scores(_part_given_up)]
        if any(container.gpus > 1 for container in self.request.containers):
            rankings.append(self._scores(lambda _, gap: MISSING if gap.distance else 0))
        return list(map(self.fleet.ranked, rankings))

    def _scores(self, score: Callable[[ContainerRequest, Gap], float]) -> Floats:
        """Returns by node the worst container's sum over the GPUs that it needs."""

        def of_container(container: ContainerRequest) -> Floats:
            def best(view: NodeView) -> list[float]:
                gaps = self.gaps.on(view, container)
                return sorted(score(container, gap) for gap in gaps)[: container.gpus]

            selector, count = container.selector, container.gpus
            if not (container.is_linked or selector.ids or selector.excluded_ids):
                gaps = self._gaps_of_samples(container)
                scores = [score(container, gap) if gap else math.inf for gap in gaps]
                return self.fleet.best_sums(scores, count, MISSING)
            by_node = (best(self.fleet.views[name]) for name in self.fleet.names)
            sums = (sum(own) + MISSING * (count - len(own)) if own else math.inf for own in by_node)
            return np.fromiter(sums, float)

        return functools.reduce(np.maximum, map(of_container, self.request.containers))

    def _gaps_of_samples(self, container: ContainerRequest) -> list[Gap | None]:
        if container.name not in self._of_samples:
            found = (self.gaps.on(view, container) for view in self.fleet.samples)
            self._of_samples[container.name] = [gaps[0] if gaps else None for gaps in found]
        return self._of_samples[container.name]


def is_usable(gap: Gap) -> bool:
    return not gap.is_closed and gap.room.memory_mib > 0 and gap.room.seats > 0


def _part_given_up(container: ContainerRequest, gap: Gap) -> float:
    if not gap.distance:
        return 0
    if not is_usable(gap):
        return MISSING
    (memory, cores, _), needs = gap.room, gap.needs
    lacking = max(needs.memory_mib - memory, 0) / max(needs.memory_mib, 1)
    if container.cores:
        lacking += max(container.cores - cores, 0) / container.cores
    return lacking or MISSING
