"""One request held against many nodes: which fit, in what order, on which GPUs, and why not."""

import functools
from collections.abc import Sequence

import numpy as np

from gpuslice.allocations.arrangement import Options, arrange, largest_first, step_cost
from gpuslice.gpus.allocation import Allocation
from gpuslice.gpus.request import Request
from gpuslice.gpus.unified_memory import ram_to_hold
from gpuslice.objects.resources import NOTHING, Footprint
from gpuslice.requests import reasons
from gpuslice.scheduling.placement.fit import Fit, Limits
from gpuslice.scheduling.placement.instances import SmallestInstance
from gpuslice.scheduling.placement.measured_use import AroundSparePods, RoomToBurst
from gpuslice.scheduling.placement.policies import Policy, Ranking, loads
from gpuslice.scheduling.placement.topology import in_connected_sets, loneliness
from gpuslice.scheduling.state.ledger import Ledger
from gpuslice.scheduling.state.table import UNTOUCHED, Bools, Floats, GpuArrays, Indexes
from gpuslice.teams.quota import UNLIMITED, Allowance

# A step takes some 10 microseconds. After this many, a node counts as having no room.
STEPS_PER_NODE = 1_000
_MOST_MISFITS = 100_000
_ODD = np.uint64(0x9E3779B97F4A7C15)
# For each GPU, and each level of topology that they lack. It outweighs any policy.
_LEVEL_COST = 10
# For this many of a pod's containers, the GPUs are ranked and a refusal is explained in full.
_IN_DETAIL = 8
# What it takes to prepare one container for a search.
_STEPS_TO_PREPARE = 2


class SearchBudget:
    """Keeps the search for several containers short, and lets a later one carry it on."""

    def __init__(self, steps: int = STEPS_PER_NODE, misfits: dict[int, str] | None = None) -> None:
        """`misfits` has by fingerprint why earlier searches failed. This one adds to them."""
        self.steps = steps
        self.misfits = {} if misfits is None else misfits

    def remember(self, fingerprint: int, reason: str) -> None:
        if len(self.misfits) >= _MOST_MISFITS:
            self.misfits.clear()
        self.misfits[fingerprint] = reason


class NodeRanking:
    """Valid until the ledger changes."""

    def __init__(
        self,
        ledger: Ledger,
        request: Request,
        nodes: Sequence[str],
        policy: Policy,
        footprint: Footprint = NOTHING,
        allowance: Allowance = UNLIMITED,
        ahead: Bools | None = None,
        budget: SearchBudget | None = None,
    ) -> None:
        """`ahead` tells by a reservation's number whether it closes its GPUs to this pod."""
        self._ledger = ledger
        self._request = request
        self._nodes = nodes
        self._footprint = footprint
        gpus, policy = _with_measured_use(ledger, request, nodes, policy)
        self._gpus = gpus
        has_instances = any(kind.is_instance for kind in gpus.table.kinds)
        self._policy = SmallestInstance(policy) if has_instances else policy
        self._allowance = allowance
        self._budget = budget or SearchBudget()
        kinds = gpus.table.kinds if allowance.limits else ()
        objections = [allowance.objection_on(request, kind) for kind in kinds]
        first = request.containers[0]
        can_mix = any(objections) and (len(request.containers) > 1 or first.gpus > 1)
        self._limits = limits = Limits(
            gpus,
            None if ahead is None else ~ahead.take(gpus.reserved_for),
            _on_mixed_nodes(gpus) if can_mix else None,
            _with_ram_for(request, footprint, gpus) if ledger.unified_nodes else None,
        )
        self._needs_search = len(request.containers) > 1 or first.needs_one_set or can_mix
        # Placements that are all free may yet overlap one another.
        self._needs_search |= first.gpus > 1 and gpus.table.has_placements
        fits = {each.name: Fit(gpus, each, objections, limits) for each in request.containers}
        self._fits = list(fits.values())
        self._largest_first = [fits[each.name] for each in largest_first(request)]
        self._arranged: dict[int, Allocation | str] = {}
        self._indexes: dict[str, int] = {}
        self._rankings: dict[Fit, Ranking] = {}
        # Whether best() ran out of steps, and left nodes on which the pod might fit.
        self.is_unfinished = False

    def best(
        self, most: int | None = None, *, checks_cpu_and_ram: bool = False
    ) -> dict[str, float]:
        """Returns the nodes that fit, with their costs, the best first.

        If all are wanted, those after the first may include some that there was no time to search.
        """
        gpus = self._gpus
        fits = functools.reduce(np.logical_and, (fit.on_node for fit in self._fits))
        if checks_cpu_and_ram:
            cpu, ram = self._footprint
            fits = fits & (gpus.free_cpu >= cpu) & (gpus.free_ram >= ram)
        if not fits.any():
            return {}
        costs = self._costs
        ranked = gpus.cheapest(fits, costs, most, self._footprint)
        if self._needs_search:
            found = self._searched(ranked, most)
            if most and len(found) < len(ranked) == most:
                found = self._searched(gpus.cheapest(fits, costs, None, self._footprint), most)
            ranked = np.array(found, np.intp)
        names = map(gpus.names.__getitem__, ranked.tolist())
        self._indexes = dict(zip(names, ranked.tolist(), strict=True))
        return dict(zip(self._indexes, costs[ranked].tolist(), strict=True))

    def large_enough(self) -> list[str]:
        """Returns the nodes on which each container alone would fit, were the GPUs empty."""
        gpus = self._gpus
        fits = functools.reduce(np.logical_and, (fit.when_empty() for fit in self._fits))
        return [gpus.names[row] for row in np.flatnonzero(fits & (gpus.positions >= 0)).tolist()]

    def allocation(self, node: str) -> Allocation:
        """Returns the GPUs to allocate on the best node, or on another that best() gave."""
        index = self._indexes[node]
        allocation = self._arranged.get(index) or self._search(index, STEPS_PER_NODE)
        assert isinstance(allocation, Allocation)
        return allocation

    def refusals(self, *, is_brief: bool = False) -> dict[str, str]:
        """Returns the reason for each node that best() found not to fit."""
        gpus, texts = self._gpus, ["", reasons.NO_ROOM if is_brief else reasons.NOT_TOGETHER]
        is_asked = gpus.positions >= 0
        # By node, the number of its reason.
        found = np.zeros(len(is_asked), np.intp)
        explained = 0
        for fit in self._fits:
            if not (failing := is_asked & ~fit.on_node & (found == 0)).any():
                continue
            found[failing] = 1
            if (explained := explained + 1) <= _IN_DETAIL:
                words = reasons.Shortfalls(self._request, fit.container)
                for reason, by_then in reversed(fit.shortfalls(words, is_brief=is_brief)):
                    found[failing & by_then] = len(texts)
                    texts.append(reason)
        for index, outcome in self._arranged.items():
            if isinstance(outcome, str):
                found[index] = 1 if outcome == reasons.NOT_TOGETHER else len(texts)
                texts.append(outcome)
        if self.is_unfinished and not self._indexes:
            found[found == 0] = 1
        by_position = np.full(len(self._nodes), None, object)
        by_position[gpus.positions[is_asked]] = np.array(texts, object).take(found[is_asked])
        states = self._ledger.states()
        return {
            node: reason or (states[node].closed if node in states else reasons.NO_INVENTORY)
            for node, reason in zip(self._nodes, by_position.tolist(), strict=True)
            if reason != ""
        }

    @functools.cached_property
    def _costs(self) -> Floats:
        """A pod is judged by its largest container."""
        largest = self._largest_first[0]
        costs, gpus = self._ranking(largest).nodes, largest.container.gpus
        if gpus > 1 and self._gpus.table.has_topology:
            return costs + _LEVEL_COST * gpus * largest.distance()
        return costs

    def _ranking(self, fit: Fit) -> Ranking:
        if fit not in self._rankings:
            self._rankings[fit] = self._policy.rank(self._gpus, fit, self._footprint)
        return self._rankings[fit]

    @functools.cached_property
    def _fingerprints(self) -> list[int]:
        lefts = tuple((limit.quota, limit.key, left) for limit, left in self._allowance.limits)
        usable = {fit.container.selector: None for fit in self._fits}
        masks = [self._limits.matching(selector) for selector in usable]
        for limit in (self._limits.unreserved, self._limits.has_ram):
            if limit is not None:
                masks = [mask & limit for mask in masks]
        return _fingerprints_of(self._gpus, masks, hash((self._request, lefts)))

    def _searched(self, ranked: Indexes, most: int | None) -> list[int]:
        """Returns those of the nodes on which the containers fit together."""
        found, budget = list[int](), self._budget
        for index in ranked.tolist():
            outcome = self._arranged.get(index)
            if not outcome and budget.misfits and (outcome := self._known_misfit(index)):
                self._arranged[index] = outcome
            if not outcome and budget.steps > 0:
                outcome = self._search(index, min(budget.steps, STEPS_PER_NODE))
            self.is_unfinished |= not outcome
            if isinstance(outcome, Allocation) or (not outcome and found and not most):
                found.append(index)
            if len(found) == most or (not outcome and most):
                break
        return found

    def _known_misfit(self, index: int) -> str | None:
        return self._budget.misfits.get(self._fingerprints[index])

    def _search(self, index: int, steps: int) -> Allocation | str | None:
        """Returns GPUs on that node, or why there are none, or None if it takes more steps."""
        gpus, span, request = self._gpus, self._gpus.of_node(index), self._request
        on_node = self._ledger.states()[gpus.names[index]].gpus
        options = {
            fit.container.name: self._options(fit, index, span, in_detail=place < _IN_DETAIL)
            for place, fit in enumerate(self._largest_first)
        }
        rooms = gpus.free_memory, gpus.free_cores, gpus.free_slots
        free = list(zip(*(each[span].tolist() for each in rooms), strict=True))
        together = self._policy.keeps_pod_together
        outcome, used, is_final = arrange(
            request, on_node, options, free, steps, self._allowance, together=together
        )
        preparing = _STEPS_TO_PREPARE * len(options) * step_cost(request, len(on_node))
        self._budget.steps -= used + preparing
        if not is_final and steps < STEPS_PER_NODE:
            return None
        if isinstance(outcome, str):
            self._budget.remember(self._fingerprints[index], outcome)
        self._arranged[index] = outcome
        return outcome

    def _options(self, fit: Fit, index: int, span: slice, *, in_detail: bool) -> Options:
        """Returns the GPUs of one node that suit the container, the best first."""
        arrays, together = self._gpus, self._policy.keeps_pod_together
        if fit is self._largest_first[0]:
            costs = self._ranking(fit).gpus(index)
        elif isinstance(self._policy, SmallestInstance):
            costs = self._policy.on_one_node(arrays, fit, span)
        else:
            costs = (loads(arrays, span) * (-1 if together else 1)).tolist()
        order: list[int] = np.flatnonzero(fit.on_gpu[span]).tolist()
        if arrays.table.has_topology and in_detail:
            groups = arrays.groups[:, span].T.tolist()
            lonely = loneliness(groups, (arrays.fragment[span] == UNTOUCHED).tolist())
            order.sort(key=lambda gpu: (costs[gpu], lonely[gpu]))
            if (gpus := fit.container.gpus) > 1:
                order = in_connected_sets(order, gpus, groups, _IN_DETAIL)
        else:
            order.sort(key=costs.__getitem__)
        takes = fit.rooms(span)
        return {gpu: takes[gpu] for gpu in order}


def _with_measured_use(
    ledger: Ledger, request: Request, nodes: Sequence[str], policy: Policy
) -> tuple[GpuArrays, Policy]:
    if request.is_spare:
        return ledger.spare_arrays(nodes), policy
    weighed = AroundSparePods(policy) if ledger.spare_uids else policy
    # A pod that names binpack wants the fullest GPU, and so does a gang that fits no other way.
    if request.policy != "binpack" and any(each.memory_limit for each in request.containers):
        weighed = RoomToBurst(weighed)
    arrays = ledger.gpu_arrays if weighed is policy else ledger.measured_arrays
    return arrays(nodes), weighed


def _with_ram_for(request: Request, footprint: Footprint, gpus: GpuArrays) -> Bools:
    """Where nothing is held, the scheduler has checked the pod's RAM already."""
    by_kind = [ram_to_hold(request, kind, footprint) for kind in gpus.table.kinds]
    held = np.array(by_kind, np.int64).take(gpus.kind)
    has_ram: Bools = (held == 0) | (held + footprint.ram_mib <= gpus.free_ram.take(gpus.node))
    return has_ram


def _on_mixed_nodes(gpus: GpuArrays) -> Bools:
    is_unlike_first = gpus.kind != gpus.kind.take(gpus.starts).take(gpus.node)
    mixed: Bools = (gpus.count_by_node(is_unlike_first) > 0).take(gpus.node)
    return mixed


def _fingerprints_of(gpus: GpuArrays, usable: Sequence[Bools], request: int) -> list[int]:
    """Returns by node a hash of all that a search for that request depends on."""
    mixed = np.full(len(gpus.kind), request % 2**64, np.uint64)
    room = gpus.free_memory, gpus.free_cores, gpus.free_slots, gpus.slots
    if gpus.table.has_placements:
        # It matters which placements are free, and not only how many of each kind.
        mixed += (np.arange(len(mixed)) - gpus.starts.take(gpus.node)).astype(np.uint64) * _ODD
    for column in (*room, gpus.kind, gpus.healthy, *gpus.groups[::2], *usable):
        mixed += column.astype(np.uint64)
        mixed *= _ODD
        mixed ^= mixed >> np.uint64(29)
    by_node: list[int] = np.add.reduceat(mixed, gpus.starts).tolist()
    return by_node
