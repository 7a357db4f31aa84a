"""Ranks a fleet by its GPUs alone, so that only the nodes that matter need be tried.

Every GPU is scored at once. Most GPUs are like others, so few need a look.
"""

import functools
import itertools
import math
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import NamedTuple

import numpy as np
from msgspec.structs import replace

from gpuslice.allocations.arrangement import largest_first
from gpuslice.allocations.overview import NodeView
from gpuslice.explain.gaps import Gap, Gaps
from gpuslice.gpus.inventory import Mode
from gpuslice.gpus.request import ContainerRequest, Request
from gpuslice.gpus.sizing import GpuKind
from gpuslice.objects.pod import Pod
from gpuslice.objects.resources import footprint_of
from gpuslice.scheduling.state.table import Floats, Indexes

# Of each ranking. A command reads only these Nodes, unless none of them will do.
FIRST = 32
# What each GPU adds to a node's distance that the node does not have.
_MISSING = 3


class Likenesses:
    """Gives the same number to the GPUs that differ in nothing but their ids and connections."""

    def __init__(self) -> None:
        self._numbers: dict[Hashable, int] = {}
        # By number, a view that has only one such GPU.
        self.samples: list[NodeView] = []
        self._known: dict[str, tuple[NodeView, list[int]]] = {}

    def of(self, view: NodeView) -> list[int]:
        if (known := self._known.get(view.name)) and known[0] is view:
            return known[1]
        numbers = []
        for gpu in view.gpus:
            closed = bool(view.state_of(gpu)), gpu.reserved_at
            ram = view.free_ram_mib if gpu.unified else None
            key = (
                GpuKind.of(gpu),
                gpu.max_containers,
                gpu.room,
                gpu.spare_mib,
                ram,
                view.mode,
                closed,
            )
            numbers.append(self._numbers.setdefault((key, gpu.outside_mib), len(self.samples)))
            if numbers[-1] == len(self.samples):
                self.samples.append(replace(view, gpus=(gpu,)))
        self._known[view.name] = view, numbers
        return numbers


class Fleet:
    """The nodes that have GPUs, by name. It is never changed."""

    def __init__(self, views: Iterable[NodeView], likenesses: Likenesses | None = None) -> None:
        self.views = {view.name: view for view in views}
        self._likenesses = likenesses or Likenesses()
        self._inquiries: dict[Hashable, Inquiry] = {}

    def with_views(self, views: Iterable[NodeView]) -> "Fleet":
        """Returns a fleet in which those stand for the nodes of the same names."""
        return Fleet([*self.views.values(), *views], self._likenesses)

    def only(self, names: Iterable[str]) -> "Fleet":
        return Fleet(filter(None, map(self.views.get, names)), self._likenesses)

    def inquiry(self, pod: Pod, request: Request, mode: Mode, priority: int | None) -> "Inquiry":
        """Returns the one that has been made before, if the same was asked."""
        key = footprint_of(pod), request, mode, priority if self.has_reservations else None
        if key not in self._inquiries:
            self._inquiries[key] = Inquiry(pod, request, mode, self, priority)
        return self._inquiries[key]

    @functools.cached_property
    def names(self) -> list[str]:
        return sorted(self.views)

    @functools.cached_property
    def samples(self) -> list[NodeView]:
        return [self._likenesses.samples[number] for number in self._gpus[1].tolist()]

    @functools.cached_property
    def has_reservations(self) -> bool:
        return any(view.gpus[0].reserved_at is not None for view in self.samples)

    def best_sums(self, by_sample: Sequence[float], count: int, missing: float) -> Floats:
        """Returns by node the sum of its `count` lowest scores, with `missing` for any it lacks.

        An infinite score is none. The sum is infinite if no GPU has one.
        """
        nodes, _, sample_of = self._gpus
        scores = np.array(by_sample, float).take(sample_of)
        nodes, scores = nodes[scores < math.inf], scores[scores < math.inf]
        counts = np.bincount(nodes, minlength=len(self.names))
        scores = scores.take(np.lexsort((scores, nodes)))
        is_best = np.arange(len(nodes)) - (counts.cumsum() - counts).take(nodes) < count
        sums = np.bincount(nodes[is_best], scores[is_best], len(self.names))
        return np.where(counts, sums + missing * np.maximum(count - counts, 0), math.inf)

    def ranked(self, scores: Floats) -> list[str]:
        """Returns the nodes that have a score, the lowest first."""
        order = np.argsort(scores, kind="stable")[: np.count_nonzero(scores < math.inf)]
        return list(map(self.names.__getitem__, order.tolist()))

    @functools.cached_property
    def _gpus(self) -> tuple[Indexes, Indexes, Indexes]:
        """Returns each GPU's node, the numbers that occur, and each GPU's place among those."""
        rows = [self._likenesses.of(self.views[name]) for name in self.names]
        numbers = np.fromiter(itertools.chain.from_iterable(rows), np.intp)
        nodes = np.arange(len(rows)).repeat(np.fromiter(map(len, rows), np.intp))
        return nodes, *np.unique(numbers, return_inverse=True)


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

    def on(self, node: str) -> Candidate:
        """Returns how far one of the nearest nodes is from taking the pod."""
        view, candidates = self.fleet.views[node], []
        for container in largest_first(self.request):
            gaps = self.gaps.on(view, container)[: container.gpus]
            distance = sum(gap.distance for gap in gaps) + _MISSING * (container.gpus - len(gaps))
            candidates.append(Candidate(distance, container, gaps, view))
        return max(candidates, key=lambda candidate: candidate.distance)

    @functools.cached_property
    def for_less(self) -> list[list[str]]:
        """Ranks the nodes by how little it would give up of each GPU, and by how few GPUs."""
        # A claim does not follow the annotations that a smaller request would be written in.
        if self.mode != "shares":
            return []
        rankings = [self._scores(_part_given_up)]
        if any(container.gpus > 1 for container in self.request.containers):
            rankings.append(self._scores(lambda _, gap: _MISSING if gap.distance else 0))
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
                return self.fleet.best_sums(scores, count, _MISSING)
            by_node = (best(self.fleet.views[name]) for name in self.fleet.names)
            sums = (
                sum(own) + _MISSING * (count - len(own)) if own else math.inf for own in by_node
            )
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
        return _MISSING
    (memory, cores, _), needs = gap.room, gap.needs
    lacking = max(needs.memory_mib - memory, 0) / max(needs.memory_mib, 1)
    if container.cores:
        lacking += max(container.cores - cores, 0) / container.cores
    return lacking or _MISSING
