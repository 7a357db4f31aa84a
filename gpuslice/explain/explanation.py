"""Holds a pod against the whole fleet."""

import itertools
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import msgspec

from gpuslice.allocations.overview import NodeView
from gpuslice.explain import changes
from gpuslice.explain.changes import Spelling
from gpuslice.explain.gaps import Gap, Gaps
from gpuslice.explain.obstacles import remedy_for
from gpuslice.explain.trial import Trial
from gpuslice.gpus.inventory import Mode
from gpuslice.gpus.request import ContainerRequest, Request
from gpuslice.gpus.unified_memory import TOO_LITTLE_RAM
from gpuslice.objects import names
from gpuslice.objects.pod_details import PodDetails
from gpuslice.objects.words import counted, quantity
from gpuslice.teams.accounts import account_of, charges_of
from gpuslice.teams.quota import MEMORY, OUTSIDERS, Limit
from gpuslice.teams.registry import Teams

_SHOWN = 3
_CAUSES_SHOWN = 6
# Nodes on which smaller requests are tried.
_TRIED = 32
_NOT_TOGETHER = "the containers fit one by one, but not together, or not on one NUMA node"
_NOTHING_TO_SPARE = (
    "it is a spare pod, so only memory that nobody uses counts as free. "
    "A share counts in full until it has been measured, and if it runs without the limiter"
)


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

    @staticmethod
    def of(kind: str, text: str, *remedies: str) -> "Explanation":
        return Explanation(obstacles=[Blocker(kind, text)], changes=list(remedies))


class Candidate(NamedTuple):
    distance: float
    container: ContainerRequest
    gaps: list[Gap]
    view: NodeView


class Inquiry:
    """Ranks a fleet by its GPUs alone, so that only the nodes that matter need be tried."""

    def __init__(
        self, pod: PodDetails, request: Request, mode: Mode, fleet: Sequence[NodeView]
    ) -> None:
        fleet = [view.for_spare_pods() for view in fleet] if request.is_spare else fleet
        self._pod, self.request, self._mode, self._fleet = pod, request, mode, fleet
        self._gaps = Gaps(pod, request, mode)
        found = ((self._gaps.distance(view), view) for view in fleet)
        self.candidates = sorted(
            (Candidate(*near, view) for near, view in found if near), key=lambda each: each.distance
        )
        self.roomy = [near.view.name for near in self.candidates if not near.distance]
        wider = () if self.roomy else changes.wider(request, Spelling(pod))
        self._wider = [(change, self._with_room(change.request)) for change in wider]

    def likeliest(self) -> list[str]:
        """The Nodes to read first. Reading thousands takes seconds."""
        nodes = [near.view.name for near in self.candidates[:_TRIED]]
        return nodes + [node for _, roomy in self._wider for node in roomy[:_SHOWN]]

    def is_settled_by(self, trial: Trial) -> bool:
        """Whether the other Nodes could not change the answer."""
        if self.roomy[_TRIED:]:
            return bool(self._fitting(trial))
        first, rest = self.candidates[:_TRIED], self.candidates[_TRIED:]
        return not rest or any(trial.is_open(near.view.name) for near in first)

    def explain(self, trial: Trial) -> Explanation:
        found = Explanation(self._fitting(trial))
        if found.fits_on:
            return found
        is_open = (near for near in self.candidates if trial.is_open(near.view.name))
        open_to_it = list(itertools.islice(is_open, _TRIED))
        if self._blame_quotas(trial, found):
            return found
        found.nearest = list(
            itertools.islice(self._near_gpus(open_to_it), max(_SHOWN, self._most_gpus))
        )
        remedies = self._blame_nodes(trial, found, is_hopeless=not open_to_it)
        self._blame_gpus(open_to_it, found)
        if self.request.is_spare and open_to_it and open_to_it[0].distance:
            found.obstacles.append(Blocker("spare", _NOTHING_TO_SPARE))
        if any(gap.lacks_ram for each in open_to_it for gap in each.gaps):
            found.obstacles.append(Blocker("memory", TOO_LITTLE_RAM))
        if open_to_it and not open_to_it[0].distance:
            # A view does not show that a node is closed while its agent is away.
            state = trial.cluster.ledger.states().get(open_to_it[0].view.name)
            text = (
                state.closed if state and state.closed and self._mode == "shares" else _NOT_TOGETHER
            )
            found.obstacles.append(Blocker("cards", text))
        # Those would name annotations, which a claim does not follow.
        smaller = self._changes(open_to_it, trial) if self._mode == "shares" else []
        found.changes = [*remedies, *smaller][:_SHOWN]
        return found

    def _fitting(self, trial: Trial) -> list[str]:
        nodes, fitting = list(filter(trial.is_open, self.roomy)), list[str]()
        while len(fitting) < _SHOWN and (assignment := trial.assignment(self.request, nodes)):
            fitting.append(assignment.node)
            nodes.remove(assignment.node)
        return sorted(fitting)

    @property
    def _most_gpus(self) -> int:
        return min(max(each.gpus for each in self.request.containers), 8)

    def _with_room(self, request: Request) -> list[str]:
        gaps = Gaps(self._pod, request, self._mode)
        roomy = (view.name for view in self._fleet if (near := gaps.distance(view)) and not near[0])
        return list(itertools.islice(roomy, _TRIED))

    def _near_gpus(self, candidates: Sequence[Candidate]) -> Iterator[NearGpu]:
        """For a pod with one GPU, the nearest of any node; else those of the nearest node."""
        gaps = [
            (gap, each.view, each.container.name)
            for each in candidates
            for gap in self._gaps.on(each.view, each.container)
        ]
        if self._most_gpus == 1:
            gaps.sort(key=lambda each: each[0].distance)
        for gap, view, container in gaps:
            gpu = gap.card
            yield NearGpu(view.name, gpu.id, gpu.model, gpu.room.memory_mib, *gap[2:5], container)

    def _blame_quotas(self, trial: Trial, found: Explanation) -> bool:
        """Returns whether the pod would fit if it had no quota."""
        teams, is_spare = trial.cluster.ledger.teams, self.request.is_spare
        limits = teams.allowance(account_of(self._pod), is_spare=is_spare).limits
        if not (limits and self.roomy and self._mode == "shares"):
            return False
        unlimited, nodes = trial.cluster.fork(), filter(trial.is_open, self.roomy)
        unlimited.ledger.teams = Teams()
        if not (
            placed := Trial(unlimited, self._pod, trial.wanted).assignment(self.request, nodes)
        ):
            return False
        charges = charges_of(
            placed.loads or placed.borrowable, unlimited.ledger.states()[placed.node].cards
        )
        remedies, smaller = [], []
        for limit, left in limits:
            if (needed := limit.part_of(charges)) > max(left, 0):
                text, remedy = _over_limit(limit, left, needed)
                found.obstacles.append(Blocker("quota", text))
                remedies.append(remedy)
                if left > 0 and limit.amount == MEMORY:
                    smaller.append(f"ask for at most {quantity(left)} in all")
        together = " and ".join(dict.fromkeys(remedies)).replace(" and raise ", " and ")
        found.changes = [*smaller[: len(remedies) == 1], together]
        return True

    def _blame_nodes(self, trial: Trial, found: Explanation, is_hopeless: bool) -> list[str]:
        """Of the nodes with room, or of all if none is open to the pod. Gives remedies."""
        counts = Counter[tuple[str, str]]()
        remedies: dict[tuple[str, ...], str] = {}
        has_room = bool(self.roomy)
        for each in self.candidates:
            node = each.view.name
            if trial.knows(node) and (not each.distance or (is_hopeless and not has_room)):
                obstacles = trial.obstacles(node)
                # What else is wrong with a node that the pod does not select would hide the cause.
                unselected = [o for o in obstacles if o.kind in ("selector", "affinity")]
                counts.update(obstacle[:2] for obstacle in unselected or obstacles)
                kinds = tuple(obstacle.text for obstacle in obstacles)
                is_new = kinds and kinds not in remedies and not each.distance
                if is_new and trial.has_gpus_for(self.request, node):
                    remedies[kinds] = remedy_for(obstacles)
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
            text = f"no node has more than {counted(most, 'such GPU')}"
            if open_to_it[0].container.is_linked:
                text += " joined by NVLink or XGMI"
            found.obstacles.append(Blocker("cards", text))

    def _changes(self, open_to_it: Sequence[Candidate], trial: Trial) -> list[str]:
        """Only those that have been tried. Of each kind, the smallest."""
        request, spelling = self.request, Spelling(self._pod)
        tried = [(change, node) for change, roomy in self._wider for node in roomy]
        for _, container, gaps, view in open_to_it:
            smaller = changes.smaller(request, container, gaps, spelling)
            tried += [(change, view.name) for change in smaller]
        best: dict[str, changes.Change] = {}
        for change, node in sorted(tried, key=lambda each: each[0].cost):
            if (
                change.kind not in best
                and trial.is_open(node)
                and trial.assignment(change.request, [node])
            ):
                best[change.kind] = change
        return [each.text for each in best.values()]


def _over_limit(limit: Limit, left: int, needed: int) -> tuple[str, str]:
    """Returns the cause and its remedy."""
    shown = quantity if limit.amount == MEMORY else str
    has, needs = shown(max(left, 0)), f"and the pod needs {shown(needed)}"
    if limit.holder == OUTSIDERS:
        remedy = f'annotate a ResourceQuota of its namespace with {names.WEIGHT}: "1", to borrow'
        return f"it {limit.objection}. Only {has} is guaranteed to nobody, {needs}", remedy
    if limit.holder:
        remedy = f"raise {limit.key} of its department by {shown(needed - left)}"
        return f"its department has {has} of {limit.key} left, {needs}", remedy
    return (
        f"the ResourceQuota {limit.quota} has {has} of its {shown(limit.most)} {limit.key} left, "
        + needs,
        f"raise {limit.key} of {limit.quota} to {shown(limit.most - left + needed)}",
    )


def nearest_explanation(inquiries: Iterable[Inquiry], trial: Trial) -> Explanation:
    """By the first alternative that fits, or else by the nearest."""
    found = []
    for inquiry in inquiries:
        if (explanation := inquiry.explain(trial)).fits_on:
            return explanation
        found.append((min((c.distance for c in inquiry.candidates), default=1e9), explanation))
    return min(found, key=lambda each: each[0])[1]
