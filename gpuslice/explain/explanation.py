"""Holds a pod against the whole fleet."""

import itertools
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

import msgspec

from gpuslice.allocations.overview import NodeView
from gpuslice.explain import changes
from gpuslice.explain.obstacles import NodeRules, Obstacle
from gpuslice.explain.placing import Gap, Placing
from gpuslice.explain.spelling import Spelling
from gpuslice.gpus.allocation import Load
from gpuslice.gpus.inventory import Mode
from gpuslice.gpus.request import ContainerRequest, Request
from gpuslice.gpus.unified_memory import TOO_LITTLE_RAM
from gpuslice.objects.node import Node
from gpuslice.objects.pod_details import PodDetails
from gpuslice.objects.words import counted, quantity
from gpuslice.teams.accounts import Charges, charges_of
from gpuslice.teams.quota import MEMORY, Allowance

_SHOWN = 3
_CAUSES_SHOWN = 6
# Nodes on which smaller requests are tried.
_TRIED = 32


class NearGpu(msgspec.Struct, rename="camel"):
    node: str
    gpu: str
    model: str
    free_mib: int = msgspec.field(name="freeMiB")
    short_mib: int = msgspec.field(name="shortMiB")
    short_cores: int
    other: str
    # The container, or the claim's request, that this is about.
    container: str = ""


class Blocker(msgspec.Struct):
    kind: str
    text: str


class Explanation(msgspec.Struct, rename="camel"):
    # Some of the nodes that would take it now.
    fits_on: list[str] = []
    obstacles: list[Blocker] = []
    nearest: list[NearGpu] = []
    # Any one of them would do. The smallest comes first.
    changes: list[str] = []


class Candidate(NamedTuple):
    distance: float
    container: ContainerRequest
    gaps: list[Gap]
    view: NodeView


class Inquiry:
    def __init__(
        self,
        pod: PodDetails,
        request: Request,
        mode: Mode,
        fleet: Sequence[NodeView],
        allowance: Allowance,
    ) -> None:
        self._pod, self._mode, self._fleet, self._allowance = pod, mode, fleet, allowance
        slots = pod.peak({each.name: 1 for each in request.containers}) if mode == "shares" else 0
        self.rules = NodeRules(pod, slots)
        # One that the scheduler has refused already may be ahead of a reservation, or own it.
        self._priority = None if pod.refusal else pod.spec.priority
        self._placing = self._placing_of(request)
        found = ((self._placing.distance(view), view) for view in fleet)
        self.candidates = sorted(
            (Candidate(*near, view) for near, view in found if near), key=lambda each: each.distance
        )
        self._wider = [
            (change, self._with_room(change.request))
            for change in (
                changes.wider(request, Spelling(self._pod)) if not self._has_room else ()
            )
        ]

    @property
    def _has_room(self) -> bool:
        return any(not each.distance for each in self.candidates[:1])

    def likeliest(self) -> list[str]:
        """The Nodes to read first. Reading thousands takes seconds."""
        views = [each.view for each in self.candidates[:_TRIED]]
        views += [view for _, roomy in self._wider for view in roomy[:_SHOWN]]
        return list(dict.fromkeys(view.name for view in views))

    def is_settled_by(self, nodes: Mapping[str, Node]) -> bool:
        """Whether the other Nodes could not change the answer."""
        rest = self.candidates[_TRIED:]
        if rest and not rest[0].distance:
            return any(self._fitting(nodes))
        return not rest or any(self._is_open(each.view, nodes) for each in self.candidates[:_TRIED])

    def selected(self, nodes: Mapping[str, Node]) -> Iterator[NodeView]:
        """Those that it could go to if their pods ended, the nearest first."""
        for view in (each.view for each in self.candidates if each.view.name in nodes):
            if not any(self.rules.lasting_obstacles(nodes[view.name])):
                yield view

    def explain(self, nodes: Mapping[str, Node]) -> Explanation:
        found = Explanation(list(itertools.islice(self._fitting(nodes), _SHOWN)))
        if found.fits_on:
            return found
        is_open = (each for each in self.candidates if self._is_open(each.view, nodes))
        open_to_it = list(itertools.islice(is_open, _TRIED))
        roomy = [(each.view, charges) for each in open_to_it if (charges := self._first(each))]
        if roomy:
            self._blame_quotas(roomy[0][1], found)
            return found
        found.nearest = list(
            itertools.islice(self._near_gpus(open_to_it), max(_SHOWN, self._most_gpus))
        )
        remedies = self._blame_nodes(nodes, found, is_hopeless=not open_to_it)
        self._blame_gpus(open_to_it, found)
        if any(gap.lacks_ram for each in open_to_it for gap in each.gaps):
            found.obstacles.append(Blocker("memory", TOO_LITTLE_RAM))
        if not any(each.distance for each in open_to_it[:1]) and open_to_it:
            text = "the containers fit one by one, but not together, or not on one NUMA node"
            found.obstacles.append(Blocker("cards", text))
        # Those would name annotations, which a claim does not follow.
        smaller = self._changes(open_to_it, nodes) if self._mode == "shares" else []
        found.changes = [*remedies, *smaller][:_SHOWN]
        return found

    def count_replicas(self, nodes: Mapping[str, Node], most: int) -> int:
        return sum(1 for _ in itertools.islice(self.placements(nodes), most))

    def placements(
        self, nodes: Mapping[str, Node], *, tightly: bool = False
    ) -> Iterator[tuple[NodeView, dict[str, Load]]]:
        """Of one replica after another."""
        allowance = self._allowance
        for view in self._roomy():
            room = self.rules.room_on(nodes[view.name], view) if view.name in nodes else 0
            on_node = self._placing.placements(view, allowance, tightly=tightly)
            for loads in itertools.islice(on_node, room):
                allowance = allowance.after(charges_of(loads, view.cards))
                yield view, loads

    def _placing_of(self, request: Request) -> Placing:
        return Placing(request, self._mode, self._priority, self.rules.footprint)

    def _roomy(self) -> Iterator[NodeView]:
        return (
            each.view for each in itertools.takewhile(lambda c: not c.distance, self.candidates)
        )

    def _fitting(self, nodes: Mapping[str, Node]) -> Iterator[str]:
        for view in self._roomy():
            if self._is_open(view, nodes) and self._is_allowed(self._placing, view):
                yield view.name

    @property
    def _most_gpus(self) -> int:
        return min(max(each.gpus for each in self._placing.request.containers), 8)

    def _first(self, candidate: Candidate) -> Charges | None:
        return None if candidate.distance else next(self._placing.replicas(candidate.view), None)

    def _is_allowed(self, placing: Placing, view: NodeView) -> bool:
        return any(placing.replicas(view, self._allowance))

    def _with_room(self, request: Request) -> list[NodeView]:
        placing = self._placing_of(request)
        roomy = (view for view in self._fleet if (near := placing.distance(view)) and not near[0])
        return list(itertools.islice(roomy, _TRIED))

    def _obstacles(self, view: NodeView, nodes: Mapping[str, Node]) -> list[Obstacle]:
        return list(self.rules.obstacles(nodes[view.name], view))

    def _is_open(self, view: NodeView, nodes: Mapping[str, Node]) -> bool:
        return view.name in nodes and not self._obstacles(view, nodes)

    def _near_gpus(self, candidates: Sequence[Candidate]) -> Iterator[NearGpu]:
        """For a pod with one GPU, the nearest of any node; else those of the nearest node."""
        gaps = [
            (gap, each.view, each.container.name)
            for each in candidates
            for gap in self._placing.gaps(each.view, each.container)
        ]
        if self._most_gpus == 1:
            gaps.sort(key=lambda each: each[0].distance)
        for gap, view, container in gaps:
            gpu = gap.card
            yield NearGpu(view.name, gpu.id, gpu.model, gpu.room.memory_mib, *gap[2:5], container)

    def _blame_quotas(self, charges: Charges, found: Explanation) -> None:
        raises, smaller = [], []
        for limit, left in self._allowance.limits:
            needed = sum(limit.part_of(*each) for each in charges)
            if needed > max(left, 0):
                shown = quantity if limit.amount == MEMORY else str
                text = (
                    f"the ResourceQuota {limit.quota} has {shown(max(left, 0))} of its "
                    f"{shown(limit.most)} {limit.key} left, and the pod needs {shown(needed)}"
                )
                found.obstacles.append(Blocker("quota", text))
                raises.append(
                    f"{limit.key} of {limit.quota} to {shown(limit.most - left + needed)}"
                )
                if left > 0 and limit.amount == MEMORY:
                    smaller.append(f"ask for at most {shown(left)} in all")
        found.changes = [*smaller[: len(raises) == 1], f"raise {' and '.join(raises)}"]

    def _blame_nodes(
        self, nodes: Mapping[str, Node], found: Explanation, is_hopeless: bool
    ) -> list[str]:
        """Of the nodes with room, or of all if none is open to the pod. Gives remedies."""
        counts = Counter[tuple[str, str]]()
        remedies: dict[tuple[str, ...], str] = {}
        has_room = self._has_room
        for each in self.candidates:
            if each.view.name in nodes and (not each.distance or (is_hopeless and not has_room)):
                obstacles = self._obstacles(each.view, nodes)
                # What else is wrong with a node that the pod does not select would hide the cause.
                unselected = [o for o in obstacles if o.kind in ("selector", "affinity")]
                counts.update(obstacle[:2] for obstacle in unselected or obstacles)
                if obstacles and not each.distance and self._is_allowed(self._placing, each.view):
                    kinds = tuple(obstacle.text for obstacle in obstacles)
                    remedies.setdefault(
                        kinds, ", and ".join(dict.fromkeys(o.remedy for o in obstacles))
                    )
        for (kind, text), count in counts.most_common(_CAUSES_SHOWN):
            where = counted(count, "node") + " with room" * has_room
            found.obstacles.append(Blocker(kind, f"{text} keeps it off {where}"))
        return [remedies[kinds] for kinds in sorted(remedies, key=len)]

    def _blame_gpus(self, open_to_it: Sequence[Candidate], found: Explanation) -> None:
        if not self.candidates:
            models = sorted({c.model for v in self._fleet if v.mode == self._mode for c in v.cards})
            how = "claims" if self._mode == "dra" else "shares"
            text = f"no GPU is of the kind asked for; there are {', '.join(models[:8])}"
            found.obstacles.append(Blocker("cards", text if models else f"no node offers {how}"))
        elif open_to_it and all(len(each.gaps) < each.container.gpus for each in open_to_it):
            most = max(len(each.gaps) for each in open_to_it)
            found.obstacles.append(
                Blocker("cards", f"no node has more than {counted(most, 'such GPU')}")
            )

    def _changes(self, open_to_it: Sequence[Candidate], nodes: Mapping[str, Node]) -> list[str]:
        """Only those that have been tried. Of each kind, the smallest."""
        request, spelling = self._placing.request, Spelling(self._pod)
        tried = [(change, view) for change, roomy in self._wider for view in roomy]
        for _, container, gaps, view in open_to_it:
            smaller = changes.smaller(request, container, gaps, spelling=spelling)
            tried += [(each, view) for each in smaller]
        best: dict[str, changes.Change] = {}
        for change, view in sorted(tried, key=lambda each: each[0].cost):
            if (
                change.kind not in best
                and self._is_open(view, nodes)
                and self._is_allowed(self._placing_of(change.request), view)
            ):
                best[change.kind] = change
        return [each.text for each in best.values()]


def nearest_explanation(inquiries: Iterable[Inquiry], nodes: Mapping[str, Node]) -> Explanation:
    """By the first alternative that fits, or else by the nearest."""
    found = []
    for inquiry in inquiries:
        if (explanation := inquiry.explain(nodes)).fits_on:
            return explanation
        found.append((min((c.distance for c in inquiry.candidates), default=1e9), explanation))
    return min(found, key=lambda each: each[0])[1]
