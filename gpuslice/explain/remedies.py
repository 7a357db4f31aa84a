"""Proposes changes that might let a pod or a gang start, and keeps those that do."""

import contextlib
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

from gpuslice.allocations.assignment import Assignment
from gpuslice.explain import changes
from gpuslice.explain.causes import closest_nodes
from gpuslice.explain.changes import Spelling
from gpuslice.explain.explanation import NODES_A_STEP, SHOWN, Steps
from gpuslice.explain.inquiry import Inquiry, is_usable
from gpuslice.explain.obstacles import Obstacle, of_resource
from gpuslice.explain.quotas import Admission, Excess, exceeded, over_limit
from gpuslice.explain.trial import Trial
from gpuslice.gpus.request import Request, RequestError
from gpuslice.objects.pod import Pod
from gpuslice.objects.units import ALL_CORES, MAX_MEMORY_MIB
from gpuslice.scheduling.transaction import Snapshot
from gpuslice.teams.accounts import Charges, account_of, charges_of
from gpuslice.teams.quota import CORES, GPUS, MEMORY
from gpuslice.teams.registry import Teams

# No GPU program starts in less.
_LEAST_MIB = 200
# Of each ranking, the nodes for which a smaller request is worked out.
_NODES_FOR_LESS = 4
# How many things a node or a pod may have wrong that hide one another.
_ROUNDS = 4
_QUOTA = "quota"


class Proposal(NamedTuple):
    """All that would change, for the pod to go to one node."""

    node: str
    request: Request | None
    # What it says of the selectors that the request has lost.
    widened: Sequence[str] = ()
    obstacles: Sequence[Obstacle] = ()
    # Whether the scheduler would take the edited pod. If not, the node has to change.
    is_open: bool = True

    def edited(self, pod: Pod) -> Pod:
        for obstacle in self.obstacles:
            pod = obstacle.edit(pod) if obstacle.edit else pod
        return pod


class _Remedy(NamedTuple):
    # What it changes, whatever the amounts are.
    kinds: frozenset[str]
    # The part of the request that is given up.
    cost: float
    parts: list[str]

    @property
    def size(self) -> tuple[int, bool, float]:
        """What users can do themselves comes before what needs an administrator."""
        return len(self.parts), _QUOTA in self.kinds, self.cost


# Returns the room that all the pods would get in that cluster, with the proposal followed.
Placing = Callable[[Snapshot, Proposal], Steps[Sequence[Assignment]]]


def proposals(
    inquiry: Inquiry, widened: Sequence[str], trial: Trial, admission: Admission, parts: int = 1
) -> Steps[list[Proposal]]:
    """`parts` is the number of a gang's members that are to share what one node has free."""
    found = yield from on_nodes(inquiry.roomy, inquiry.request, trial, admission, parts)
    for ranking in inquiry.for_less:
        for node in (yield from closest_nodes(ranking, trial))[:_NODES_FOR_LESS]:
            if opened := _opening(node, inquiry.request, trial, admission, parts):
                found += [opened._replace(request=r) for r in _smaller(inquiry, node, parts)]
            yield
    return [proposal._replace(widened=widened) for proposal in found]


def on_nodes(
    nodes: Iterable[str],
    request: Request | None,
    trial: Trial,
    admission: Admission,
    parts: int = 1,
) -> Steps[list[Proposal]]:
    """Proposes one of those nodes for each set of obstacles: the one with the most free."""
    best: dict[tuple[str, ...], tuple[int, str]] = {}
    for count, node in enumerate(filter(trial.knows, nodes), start=1):
        obstacles = trial.obstacles(node)
        texts, free = tuple(o.text for o in obstacles), sum(o.free for o in obstacles)
        if texts not in best or free > best[texts][0]:
            best[texts] = free, node
        if not obstacles:
            break
        if not count % NODES_A_STEP:
            yield
    fewest = sorted(best, key=len)[: 2 * SHOWN]
    opened = (_opening(best[texts][1], request, trial, admission, parts) for texts in fewest)
    return list(filter(None, opened))


def _opening(
    node: str, request: Request | None, trial: Trial, admission: Admission, parts: int
) -> Proposal | None:
    """Takes the node's obstacles away. None if the pod would have to request too little."""
    proposal, edited = Proposal(node, request), trial
    for _ in range(_ROUNDS):
        known = {obstacle.text for obstacle in proposal.obstacles}
        new = [_for_one_of(parts, o, node) for o in edited.obstacles(node) if o.text not in known]
        if not new:
            break
        if any(o.resource and o.free < admission.least.get(o.resource, 1) for o in new):
            return None
        proposal = proposal._replace(obstacles=[*proposal.obstacles, *new])
        edited = Trial(trial.cluster, proposal.edited(trial.pod), trial.wanted)
    return proposal._replace(is_open=edited.is_open(node))


def _for_one_of(parts: int, obstacle: Obstacle, node: str) -> Obstacle:
    if not obstacle.resource:
        return obstacle
    return of_resource(obstacle.resource, obstacle.free // parts, obstacle.free, node)


def _smaller(inquiry: Inquiry, node: str, parts: int) -> Iterator[Request]:
    """Yields the request with less of each GPU, with its cores kept, and with fewer GPUs."""
    view, variants = inquiry.fleet.views[node], [inquiry.request] * 3
    for container in inquiry.request.containers:
        gaps = list(filter(is_usable, inquiry.gaps.on(view, container)))
        if not gaps:
            return
        gaps.sort(key=lambda gap: (bool(gap.distance), -gap.room.memory_mib))
        with_its_cores = sorted(gaps, key=lambda gap: gap.cores > 0)
        fitting = [gap for gap in gaps if not gap.distance] or with_its_cores[:1]
        for number, chosen in enumerate((gaps, with_its_cores, fitting)):
            smaller = changes.within(container, [g.gpu for g in chosen[: container.gpus]], parts)
            variants[number] = changes.with_container(variants[number], smaller)
    yield from dict.fromkeys(variants)


def placing_alone(trial: Trial) -> Placing:
    def place(cluster: Snapshot, proposal: Proposal) -> Steps[Sequence[Assignment]]:
        edited = Trial(cluster, proposal.edited(trial.pod), trial.wanted)
        yield
        if not proposal.is_open:
            room = proposal.request and edited.gpus_on(proposal.request, proposal.node)
        else:
            room = edited.assignment(proposal.request, [proposal.node], tightly=True)
        return [room] if room else []

    return place


class Remedies:
    """Tries proposals for one pod, or for the members of a gang that are like it."""

    def __init__(
        self, trial: Trial, request: Request | None, admission: Admission, place: Placing
    ) -> None:
        self._trial, self._request, self._admission, self._place = trial, request, admission, place
        self._spelling, self._found = Spelling(trial.pod), list[_Remedy]()
        self._tried: set[tuple[str, ...]] = set()
        is_spare, self._unlimited = bool(request and request.is_spare), trial.cluster
        teams, is_counted = trial.cluster.ledger.teams, trial.wanted.mode == "shares"
        self._allowance = teams.allowance(
            account_of(trial.pod) if is_counted else None, is_spare=is_spare
        )
        if self._allowance.limits:
            self._unlimited = trial.cluster.fork()
            self._unlimited.ledger.teams = Teams()

    def try_all(self, proposed: Iterable[Proposal], most: int) -> Steps[None]:
        """Tries at most that many, the smallest first."""
        described = ((self._described(proposal), proposal) for proposal in proposed)
        waiting = deque(sorted(described, key=lambda pair: pair[0].size))
        while waiting and most:
            remedy, proposal = waiting.popleft()
            if self._is_outdone(remedy) or not self._is_admitted(proposal):
                continue
            if (key := (proposal.node, *remedy.parts)) in self._tried:
                continue
            self._tried.add(key)
            most -= 1
            if not (rooms := (yield from self._place(self._unlimited, proposal))):
                continue
            over = exceeded(self._allowance, [self._charges_of(rooms)])
            if not over or (
                remedy.parts and (yield from self._place(self._trial.cluster, proposal))
            ):
                if remedy.parts:
                    self._found.append(remedy)
                continue
            raises = " and ".join(dict.fromkeys(over_limit(*excess)[1] for excess in over))
            parts = [*remedy.parts, raises.replace(" and raise ", " and ")]
            self._found.append(_Remedy(remedy.kinds | {_QUOTA}, remedy.cost, parts))
            if (cut := self._within(over, proposal, rooms)) and cut != proposal.request:
                smaller = proposal._replace(request=cut)
                waiting.appendleft((self._described(smaller), smaller))

    @property
    def texts(self) -> list[str]:
        """Returns the smallest. None asks for more than another does."""
        ordered, self._found = sorted(self._found, key=lambda r: r.size), []
        for remedy in ordered:
            self._found += [] if self._is_outdone(remedy) else [remedy]
        return [", and ".join(remedy.parts) for remedy in self._found[:SHOWN]]

    def _is_outdone(self, remedy: _Remedy) -> bool:
        return any(o.kinds <= remedy.kinds and o.cost <= remedy.cost for o in self._found)

    def _is_admitted(self, proposal: Proposal) -> bool:
        if not (request := proposal.request) or not self._request:
            return True
        for old, new in zip(self._request.containers, request.containers, strict=True):
            if new.gpus < 1 or (new.memory != old.memory and new.memory.mib < _LEAST_MIB):
                return False
        with contextlib.suppress(RequestError):
            if request != self._request:
                self._admission.ranges.check(self._trial.pod, request)
            return True
        return False

    def _described(self, proposal: Proposal) -> _Remedy:
        parts = [*dict.fromkeys(o.remedy for o in proposal.obstacles), *proposal.widened]
        kinds = {*(obstacle.text for obstacle in proposal.obstacles), *proposal.widened}
        cost, written = -1.0 if proposal.obstacles else 0, []
        if self._request and proposal.request:
            changed = changes.differences(self._request, proposal.request, self._gpu_mib(proposal))
            for container, amount, number, part in changed:
                kinds.add(f"{container} {amount}")
                written.append(self._spelling.of_amount(container, amount, number))
                cost += part
        return _Remedy(
            frozenset(kinds), cost, parts + (["set " + " and ".join(written)] if written else [])
        )

    def _gpu_mib(self, proposal: Proposal) -> int:
        return max(
            (g.memory_mib for g in self._trial.cluster.ledger.gpus_on(proposal.node)), default=1
        )

    def _charges_of(self, rooms: Iterable[Assignment]) -> Charges:
        gpus_on = self._trial.cluster.ledger.gpus_on
        loads = ((room.loads or room.beyond_share, gpus_on(room.node)) for room in rooms)
        return [charge for pair in loads for charge in charges_of(*pair)]

    def _within(
        self, over: Sequence[Excess], proposal: Proposal, rooms: Sequence[Assignment]
    ) -> Request | None:
        """Cuts a request for one container down to what the quotas leave for each pod."""
        if not proposal.request or len(proposal.request.containers) > 1:
            return None
        (container,), pods = (
            proposal.request.containers,
            sum(bool(r.loads or r.beyond_share) for r in rooms),
        )
        left: Mapping[int, int] = {
            excess.limit.amount: max(excess.left, 0) // pods
            for excess in sorted(over, key=lambda excess: -excess.left)
        }
        if not (gpus := min(container.gpus, left.get(GPUS, container.gpus))):
            return None
        memory, cores = (
            left.get(MEMORY, MAX_MEMORY_MIB) // gpus,
            left.get(CORES, ALL_CORES * gpus) // gpus,
        )
        cut = changes.at_most(container, self._gpu_mib(proposal), gpus, memory, cores)
        return changes.with_container(proposal.request, cut)
