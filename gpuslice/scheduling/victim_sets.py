"""The least harmful set of victims on one node."""

import itertools
from collections.abc import Callable, Container, Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

from gpuslice.allocations.arrangement import Options, arrange, largest_first, options_of
from gpuslice.allocations.disruption import AllocatedPod
from gpuslice.gpus.allocation import Load, peak_loads
from gpuslice.gpus.fit import Amounts, fits, plus, taken_by
from gpuslice.gpus.inventory import Gpu
from gpuslice.gpus.request import ContainerRequest, Request
from gpuslice.scheduling.victim_rules import VictimRule
from gpuslice.teams.quota import Allowance

# Sets of victims tried on one GPU and on one node before the greedy ones are taken.
_SETS = 200
_SETS_A_NODE = 1600
# Steps of search for each weight that is tried, and how many are before all are allowed.
_STEPS = 100
_CEILINGS = 4
# For this many of a pod's containers it is worked out which GPUs are cheapest to clear.
_IN_DETAIL = 2


class Candidate(NamedTuple):
    pod: AllocatedPod
    # By the GPU's index.
    rooms: dict[int, Amounts]


def rooms_of(loads: Mapping[str, Load], gpus: Sequence[Gpu]) -> dict[int, Amounts]:
    return {n: taken_by(loads[gpu.id], gpu) for n, gpu in enumerate(gpus) if gpu.id in loads}


def add_rooms(free: list[Amounts], rooms: dict[int, Amounts], times: int = 1) -> None:
    for gpu, room in rooms.items():
        free[gpu] = plus(free[gpu], [room], times)


class NodeTrial:
    """Tries sets of victims on one node's GPUs, for one request."""

    def __init__(
        self,
        request: Request,
        gpus: Sequence[Gpu],
        *,
        closed: Container[str],
        free: list[Amounts],
        allowance: Allowance,
        rule: VictimRule,
    ) -> None:
        self._request, self._gpus, self._allowance, self._rule = request, gpus, allowance, rule
        self._free = free
        self._sets_left = _SETS_A_NODE
        self._options = [
            (
                each,
                {n: need for n, need in options_of(each, gpus).items() if gpus[n].id not in closed},
            )
            for each in largest_first(request)
        ]

    def _widened(self, victims: Iterable[Candidate]) -> list[AllocatedPod]:
        return self._rule.with_gang_members(victim.pod for victim in victims)

    def pools(self, candidates: list[Candidate]) -> Iterator[list[Candidate]]:
        """Yields the candidates up to each weight, from where the largest container would fit."""
        (largest, needs), emptied = self._options[0], list(self._free)
        taken, tried = 0, 0
        by_weight = itertools.groupby(
            candidates, lambda candidate: self._rule.weight(candidate.pod)
        )
        levels = [list(level) for _, level in by_weight]
        for level in levels or [[]]:
            for each in level:
                add_rooms(emptied, each.rooms)
            taken += len(level)
            has_room = sum(fits(need, emptied[gpu]) for gpu, need in needs.items()) >= largest.gpus
            if has_room and (tried < _CEILINGS or taken == len(candidates)):
                tried += 1
                yield candidates[:taken]

    def cleared_with(self, pool: list[Candidate]) -> tuple[dict[str, Load], list[Candidate]] | None:
        """Returns what the pod would allocate, and which of the pool must go for that."""
        if not (loads := self._arranged(pool)):
            return None
        needs = rooms_of(loads, self._gpus)
        victims: list[Candidate] = []
        for gpu, need in needs.items():
            if (more := self._fewest(gpu, need, pool, victims, is_final=True)) is None:
                return None
            victims += more
        # A victim of a later GPU may have made room on an earlier one too.
        rooms, spared = self._without(victims), set()
        for victim in sorted(victims, key=lambda victim: -self._rule.weight(victim.pod)):
            add_rooms(rooms, victim.rooms, -1)
            if all(fits(needs[gpu], rooms[gpu]) for gpu in victim.rooms.keys() & needs.keys()):
                spared.add(victim.pod.uid)
            else:
                add_rooms(rooms, victim.rooms)
        return loads, [each for each in victims if each.pod.uid not in spared]

    def _without(self, victims: list[Candidate]) -> list[Amounts]:
        rooms = list(self._free)
        for each in victims:
            add_rooms(rooms, each.rooms)
        return rooms

    def _arranged(self, pool: list[Candidate]) -> dict[str, Load] | None:
        request, order = self._request, list[int]()
        options = {}
        for place, (container, needs) in enumerate(self._options):
            if place < _IN_DETAIL:
                options[container.name] = self._cheapest_first(container, needs, pool)
                order = list(options[container.name])
            else:
                options[container.name] = {n: needs[n] for n in (*order, *needs) if n in needs}
        found = arrange(
            request, self._gpus, options, self._without(pool), _STEPS, self._allowance
        ).outcome
        return None if isinstance(found, str) else peak_loads(found, request.phases)

    def _cheapest_first(
        self, container: ContainerRequest, needs: Options, pool: list[Candidate]
    ) -> Options:
        costs, places = {}, {each.pod.uid: place for place, each in enumerate(pool)}
        for gpu, need in needs.items():
            if (victims := self._fewest(gpu, need, pool, [])) is not None:
                # One eviction can clear several of the GPUs that the container needs.
                count = sum(1 / min(len(each.rooms), container.gpus) for each in victims)
                widened = self._widened(victims)
                oldest = max((places[each.pod.uid] for each in victims), default=0)
                costs[gpu] = (
                    count + len(widened) - len(victims),
                    self._rule.harm(widened),
                    oldest,
                )
        return {gpu: needs[gpu] for gpu in sorted(costs, key=costs.__getitem__)}

    def _fewest(
        self,
        gpu: int,
        need: Amounts,
        pool: list[Candidate],
        chosen: list[Candidate],
        *,
        is_final: bool = False,
    ) -> list[Candidate] | None:
        """Who must go besides those already chosen."""
        room = plus(self._free[gpu], (each.rooms[gpu] for each in chosen if gpu in each.rooms))

        def makes_room(victims: Iterable[Candidate]) -> bool:
            return fits(need, plus(room, [each.rooms[gpu] for each in victims]))

        def is_allowed(victims: Iterable[Candidate]) -> bool:
            return not self._rule.objection(self._widened(itertools.chain(chosen, victims)))

        if makes_room([]):
            return []
        uids = {each.pod.uid for each in chosen}
        here = [each for each in pool if gpu in each.rooms and each.pod.uid not in uids]
        if not makes_room(here):
            return None
        greedy = _greedily(plus(need, [room], -1), gpu, here, is_allowed)
        # The first GPU that is really taken has its own allowance, so that it is cleared as well
        # as it was when it was chosen.
        most = _SETS if is_final and not chosen else min(_SETS, self._sets_left)
        for size in range(
            _fewest_possible(plus(need, [room], -1), gpu, here), len(greedy or here) + 1
        ):
            sets = list(itertools.islice(itertools.combinations(here, size), max(most, 0)))
            most, self._sets_left = most - len(sets), self._sets_left - len(sets)
            if enough := [each for each in sets if makes_room(each) and is_allowed(each)]:
                return list(
                    min(enough, key=lambda victims: self._rule.harm(self._widened(victims)))
                )
        return greedy


def _fewest_possible(lack: Amounts, gpu: int, here: list[Candidate]) -> int:
    """Returns how many victims it takes to cover each amount on its own."""
    freed = zip(*(each.rooms[gpu] for each in here), strict=True)
    sums = (itertools.accumulate(sorted(amounts, reverse=True)) for amounts in freed)
    return max(
        1 + sum(so_far < lacking for so_far in each)
        for lacking, each in zip(lack, sums, strict=True)
    )


def _greedily(
    lack: Amounts, gpu: int, here: list[Candidate], is_allowed: Callable[[list[Candidate]], bool]
) -> list[Candidate] | None:
    def relief(candidate: Candidate) -> float:
        pairs = zip(candidate.rooms[gpu], lack, strict=True)
        return sum(min(freed / lacking, 1) for freed, lacking in pairs if lacking > 0)

    taken: list[Candidate] = []
    freed: Amounts = 0, 0, 0
    for candidate in sorted(here, key=relief, reverse=True):
        if is_allowed([*taken, candidate]):
            taken.append(candidate)
            if fits(lack, freed := plus(freed, [candidate.rooms[gpu]])):
                return taken
    return None
