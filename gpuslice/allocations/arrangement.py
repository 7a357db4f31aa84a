"""Fits several containers on one node's GPUs at once."""

import functools
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from typing import NamedTuple

from gpuslice.gpus.allocation import Allocation, Grant, peak_loads
from gpuslice.gpus.fit import Amounts, capacity, fits, need_of, plus
from gpuslice.gpus.inventory import Gpu
from gpuslice.gpus.mig import Extent, extent_of, has_placements
from gpuslice.gpus.request import ContainerRequest, Request
from gpuslice.requests import reasons
from gpuslice.teams.accounts import charges_of
from gpuslice.teams.quota import UNLIMITED, Allowance

# Only to sort sizes among percentages.
_TYPICAL_GPU_MIB = 40_000

# A step of the search takes about as long as judging this many GPUs in one phase.
_GPUS_A_STEP = 8
_STEPS_FOR_TIGHTEST = 100

# By the GPU's index, what one container would take of it. The best GPU comes first.
Options = dict[int, Amounts]
Choice = list[tuple[int, ...]]


class ContainerDemand(NamedTuple):
    """One container."""

    gpus: int
    # What it would take of each GPU that suits it alone, the best GPU first.
    options: Options
    # The phases of the pod in which it runs.
    phases: Sequence[int]
    # Whether it prefers the GPUs that the pod already uses, or avoids them.
    joins: bool
    # By GPU, if all of its GPUs must have the same: their NUMA node, their links, or both.
    sets: Sequence[Hashable] = ()


def largest_first(request: Request) -> list[ContainerRequest]:
    """Lasting containers first, so that init containers can reuse their GPUs; then by size."""
    return sorted(
        request.containers,
        key=lambda each: (
            each.name not in request.phases[-1],
            -each.gpus,
            -each.memory.on(_TYPICAL_GPU_MIB),
        ),
    )


def demand_of(
    request: Request,
    container: ContainerRequest,
    gpus: Sequence[Gpu],
    options: Options,
    *,
    together: bool,
) -> ContainerDemand:
    return ContainerDemand(
        gpus=container.gpus,
        options=options,
        phases=[n for n, phase in enumerate(request.phases) if container.name in phase],
        joins=together or container.name not in request.phases[-1],
        sets=[set_of(container, gpu) for gpu in gpus] if container.needs_one_set else (),
    )


def set_of(container: ContainerRequest, gpu: Gpu) -> Hashable:
    """Returns the same for all the GPUs that the container could have together."""
    links = (gpu.fabric or (gpu.id,)) if container.is_linked else ""
    return gpu.numa_node if container.one_numa_node else None, links


def options_of(container: ContainerRequest, gpus: Sequence[Gpu]) -> Options:
    """Returns the GPUs that take pods, and on which the container would fit if they were empty."""
    needs = ((index, gpu, need_of(container, gpu)) for index, gpu in enumerate(gpus) if gpu.is_open)
    return {index: need for index, gpu, need in needs if need and fits(need, capacity(gpu))}


def step_cost(request: Request, gpus: int) -> int:
    """Returns how many ordinary steps one step of a search on such a node counts for."""
    return -(-gpus * (len(request.phases) + 3) // (4 * _GPUS_A_STEP))


class Arrangement(NamedTuple):
    # The GPUs of each container, or the reason why none were found.
    outcome: Allocation | str
    steps_used: int
    # False if the steps ran out first.
    is_final: bool


def arrange(
    request: Request,
    gpus: Sequence[Gpu],
    options: Mapping[str, Options],
    free: Sequence[Amounts],
    steps: int,
    allowance: Allowance = UNLIMITED,
    *,
    together: bool = True,
) -> Arrangement:
    """`options` is by container. `steps` limits going back on choices, not the first try."""
    containers, cost = largest_first(request), step_cost(request, len(gpus))
    demands = [demand_of(request, c, gpus, options[c.name], together=together) for c in containers]
    in_all, objection = len(demands) + steps // cost, ""

    def allocation(chosen: Choice) -> Allocation:
        grants = {
            container.name: [grant_of(container, gpus[n], demand.options[n]) for n in sorted(taken)]
            for container, demand, taken in zip(containers, demands, chosen, strict=True)
        }
        return Allocation(1, {each.name: grants[each.name] for each in request.containers})

    def objection_to(chosen: Choice) -> str:
        loads = peak_loads(allocation(chosen), request.phases)
        return allowance.objection(charges_of(loads, gpus))

    extents = [extent_of(gpu.id) for gpu in gpus] if has_placements(gpus) else ()
    search = Search(demands, free, len(request.phases), in_all, extents=extents)
    chosen = search.run()
    if chosen and allowance.limits and (objection := objection_to(chosen)):
        # Smaller GPUs, or another vendor's, may be within the quota.
        demands = [
            demand._replace(options=dict(sorted(demand.options.items(), key=lambda each: each[1])))
            for demand in demands
        ]
        search = Search(
            demands,
            free,
            len(request.phases),
            len(demands) + search.steps_left,
            accepts=lambda chosen: not objection_to(chosen),
            vendors=[gpu.vendor for gpu in gpus],
            extents=extents,
        )
        chosen = search.run()
    used = (in_all - search.steps_left) * cost
    if chosen:
        found = allocation(chosen)
        return Arrangement(found.as_spare() if request.is_spare else found, used, True)
    misfit = reasons.NOT_TOGETHER
    if len(demands) == 1 and (not extents or containers[0].needs_one_set):
        misfit = reasons.NO_LINKED_SET if containers[0].is_linked else reasons.NO_NUMA_NODE
    return Arrangement(objection or misfit, used, search.steps_left > 0)


def tightest(
    request: Request,
    gpus: Sequence[Gpu],
    free: Sequence[Amounts],
    allowance: Allowance = UNLIMITED,
) -> Allocation | str:
    """Allocates on the fullest GPUs that have room, or returns why there are none."""
    options = {}
    for container in request.containers:
        needs = [
            each for each in options_of(container, gpus).items() if fits(each[1], free[each[0]])
        ]
        options[container.name] = dict(sorted(needs, key=lambda each: free[each[0]]))
    return arrange(request, gpus, options, free, _STEPS_FOR_TIGHTEST, allowance).outcome


def grant_of(container: ContainerRequest, gpu: Gpu, need: Amounts) -> Grant:
    memory, cores, _ = need
    limit = container.memory_limit.on(gpu.memory_mib) if container.memory_limit else 0
    limit = min(limit, gpu.memory_mib)
    return Grant(gpu.id, memory, cores, limit if limit > memory else 0)


class Search:
    """Depth-first, in the order of the demands. This is bin packing, so steps are limited."""

    def __init__(
        self,
        demands: Sequence[ContainerDemand],
        free: Sequence[Amounts],
        phases: int,
        steps: int,
        accepts: Callable[[Choice], bool] | None = None,
        vendors: Sequence[str] = (),
        extents: Sequence[Extent] = (),
    ):
        """`accepts` has the last word on a choice that fits. It may tell vendors apart.

        extents: by GPU, if some of them overlap.
        """
        self._extents = extents
        self.steps_left = steps
        self._demands = demands
        self._free = free
        self._room = [[room] * phases for room in free]
        self._lasting = phases - 1
        self._accepts = accepts
        self._vendors = vendors or [""] * len(free)
        self._chosen: Choice = []

    def run(self) -> Choice | None:
        """Returns the GPUs for each demand."""
        if len(self._chosen) == len(self._demands):
            if not self._accepts or self._accepts(self._chosen):
                return self._chosen
            self.steps_left -= len(self._demands)
            return None
        demand = self._demands[len(self._chosen)]
        for gpus in self._choices(demand):
            self._take(demand, gpus, 1)
            self._chosen.append(gpus)
            if self.run():
                return self._chosen
            self._chosen.pop()
            self._take(demand, gpus, -1)
            if self.steps_left <= 0 or self._is_hopeless:
                break
        return None

    @functools.cached_property
    def _is_hopeless(self) -> bool:
        """Tells whether counting shows that no search can succeed. Most near misses end here."""
        least: Options = {}
        wanted = memory = cores = 0
        for demand in self._demands:
            if self._lasting not in demand.phases or not demand.options:
                continue
            for gpu, need in demand.options.items():
                other = least.get(gpu, need)
                least[gpu] = min(need[0], other[0]), min(need[1], other[1]), min(need[2], other[2])
            wanted += demand.gpus
            memory += demand.gpus * min(need[0] for need in demand.options.values())
            cores += demand.gpus * min(need[1] for need in demand.options.values())
            places = sum(_times_within(need, self._free[gpu]) for gpu, need in least.items())
            if wanted > places:
                return True
        return not fits((memory, cores, 0), plus((0, 0, 0), (self._free[gpu] for gpu in least)))

    @functools.cached_property
    def _kinds(self) -> list[int]:
        """Returns by GPU a number that is the same for GPUs that every demand treats alike."""
        numbers: dict[object, int] = {}
        sets = [demand.sets for demand in self._demands if demand.sets]
        return [
            numbers.setdefault(
                (vendor, *(d.options.get(gpu) for d in self._demands), *(s[gpu] for s in sets)), gpu
            )
            for gpu, vendor in enumerate(self._vendors)
        ]

    def _choices(self, demand: ContainerDemand) -> Iterator[tuple[int, ...]]:
        open_gpus = [gpu for gpu in demand.options if self._fits(demand, gpu)]
        if self._chosen:
            used = set().union(*self._chosen)
            open_gpus.sort(key=lambda gpu: (gpu in used) != demand.joins)
        sets: dict[Hashable, list[int]] = {}
        for gpu in open_gpus:
            sets.setdefault(demand.sets[gpu] if demand.sets else None, []).append(gpu)
        for gpus in sets.values():
            for choice in self._choices_among(demand, gpus):
                if self.steps_left <= 0:
                    return
                self.steps_left -= 1
                yield choice

    def _choices_among(
        self, demand: ContainerDemand, open_gpus: list[int]
    ) -> Iterator[tuple[int, ...]]:
        if self._extents:
            yield from self._disjoint(open_gpus, demand.gpus, set().union(*self._chosen))
            return
        preferred = tuple(open_gpus[: demand.gpus])
        if len(preferred) < demand.gpus:
            return
        yield preferred
        # Of GPUs that are alike in every way, only how many are taken matters.
        alike: dict[object, list[int]] = {}
        for gpu in open_gpus:
            alike.setdefault((self._kinds[gpu], *self._room[gpu]), []).append(gpu)
        for gpus in _draws(list(alike.values()), demand.gpus):
            if {*gpus} != {*preferred}:
                yield gpus

    def _disjoint(self, gpus: list[int], count: int, beside: set[int]) -> Iterator[tuple[int, ...]]:
        """A MIG instance lasts as long as its pod, so even an init container's is in the way."""
        extents = self._extents
        for other in beside:
            gpus = [
                gpu for gpu in gpus if gpu == other or not extents[gpu].overlaps(extents[other])
            ]
        for place, first in enumerate(gpus[: max(len(gpus) - count + 1, 0)]):
            if count == 1:
                yield (first,)
                continue
            for others in self._disjoint(gpus[place + 1 :], count - 1, {first}):
                yield (first, *others)
            self.steps_left -= 1
            if self.steps_left <= 0:
                return

    def _fits(self, demand: ContainerDemand, gpu: int) -> bool:
        need, rooms = demand.options[gpu], self._room[gpu]
        if len(demand.phases) == 1:
            return fits(need, rooms[demand.phases[0]])
        return all(fits(need, rooms[phase]) for phase in demand.phases)

    def _take(self, demand: ContainerDemand, gpus: tuple[int, ...], times: int) -> None:
        for gpu in gpus:
            (memory, cores, slots), rooms = demand.options[gpu], self._room[gpu]
            for phase in demand.phases:
                room = rooms[phase]
                rooms[phase] = (
                    room[0] - times * memory,
                    room[1] - times * cores,
                    room[2] - times * slots,
                )


def _times_within(need: Amounts, free: Amounts) -> int:
    return max(min(has // takes for takes, has in zip(need, free, strict=True) if takes), 0)


def _draws(groups: list[list[int]], count: int) -> Iterator[tuple[int, ...]]:
    """Every way to take count GPUs from the fronts of the groups."""
    if count == 0:
        yield ()
        return
    first, *rest = groups
    fewest = max(count - sum(map(len, rest)), 0)
    for taken in range(min(count, len(first)), fewest - 1, -1):
        for others in _draws(rest, count - taken):
            yield (*first[:taken], *others)
