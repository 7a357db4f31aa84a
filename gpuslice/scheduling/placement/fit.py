"""The rule of gpuslice.gpus.fit, for one container and all GPUs at once."""

from collections.abc import Sequence

import numpy as np

from gpuslice.gpus.fit import Amounts
from gpuslice.gpus.request import ContainerRequest, Selector
from gpuslice.gpus.sizing import amounts_on_kind
from gpuslice.gpus.unified_memory import TOO_LITTLE_RAM
from gpuslice.objects.units import ALL_CORES
from gpuslice.requests.reasons import NO_LINKED_SET, NO_ROOM, RESERVED, Shortfalls
from gpuslice.scheduling.placement.topology import LEVELS
from gpuslice.scheduling.state.table import Bools, Floats, GpuArrays, Ints
from gpuslice.teams.kueue import NO_EXACT_INSTANCE

# One for all GPUs, which is faster, or one for each.
Amount = int | Ints

_ANY = Selector()


class Limits:
    """What keeps a pod off GPUs that have room. Its containers share the work."""

    def __init__(
        self,
        gpus: GpuArrays,
        unreserved: Bools | None = None,
        mixed: Bools | None = None,
        has_ram: Bools | None = None,
    ) -> None:
        """Each says of every GPU whether no pod ahead has reserved it, whether its node has several
        kinds, and whether that node has the RAM that the pod would take there."""
        self.has_ram = has_ram
        self.unreserved = unreserved
        self.mixed = mixed
        self._gpus = gpus
        self._matching: dict[Selector, Bools] = {}

    def matching(self, selector: Selector) -> Bools:
        if selector not in self._matching:
            self._matching[selector] = self._gpus.matching(selector)
        return self._matching[selector]


class Fit:
    """What one container would take of each GPU, and where that fits."""

    def __init__(
        self,
        gpus: GpuArrays,
        container: ContainerRequest,
        objections: Sequence[str] = (),
        limits: Limits | None = None,
    ) -> None:
        """`objections` has by kind of GPU the quota that rules it out, if one does."""
        self._limits = limits = limits or Limits(gpus)
        self._objections = objections
        self.container = container
        self._gpus = gpus
        by_kind = [amounts_on_kind(container, kind) for kind in gpus.table.kinds] or [(1, 0)]
        self.memory, self.cores = (_by_gpu(gpus, each) for each in zip(*by_kind, strict=True))
        # An exclusive container takes every slot: it needs an empty GPU and leaves a full one.
        self.slots: Amount = 1
        if any(cores == ALL_CORES for _, cores in by_kind):
            self.slots = np.where(self.cores == ALL_CORES, gpus.slots, np.int32(1))

        self.on_gpu: Bools = (
            (gpus.free_memory >= self.memory)
            & (gpus.free_cores >= self.cores)
            & (gpus.free_slots >= self.slots)
            & (gpus.healthy > 0)
        )
        if container.selector != _ANY:
            self.on_gpu &= limits.matching(container.selector)
        if any(objections):
            self.on_gpu &= self._unless([bool(each) for each in objections])
        self._with_room = self.on_gpu
        if limits.has_ram is not None:
            self.on_gpu = self.on_gpu & limits.has_ram
        if limits.unreserved is not None:
            self.on_gpu = self.on_gpu & limits.unreserved
        self.on_node: Bools = gpus.count_by_node(self.on_gpu) >= container.gpus
        if container.is_linked:
            self.on_node &= self.distance() == 0

    def when_empty(self) -> Bools:
        """Tells by node whether it would fit if all pods had ended."""
        gpus, limits = self._gpus, self._limits
        fits = (
            limits.matching(self.container.selector)
            & (gpus.size >= self.memory)
            & (gpus.healthy > 0)
        )
        if any(self._objections):
            fits &= self._unless([bool(objection) for objection in self._objections])
        if limits.unreserved is not None:
            fits &= limits.unreserved
        return (gpus.count_by_node(fits) >= self.container.gpus) & (gpus.is_open > 0)

    def rooms(self, span: slice) -> list[Amounts]:
        count, amounts = span.stop - span.start, (self.memory, self.cores, self.slots)
        lists = ([a] * count if isinstance(a, int) else a[span].tolist() for a in amounts)
        return list(zip(*lists, strict=True))

    def distance(self, fits: Bools | None = None) -> Floats:
        """Returns by node how many levels of topology lack a set with enough GPUs that fit."""
        gpus = self._gpus
        fitting = np.flatnonzero(self.on_gpu if fits is None else fits)
        firsts = gpus.starts.take(gpus.node.take(fitting))
        distance = np.full(len(gpus.starts), float(LEVELS))
        for level in reversed(range(LEVELS)):
            sizes = np.bincount(firsts + gpus.groups[level].take(fitting))
            distance[gpus.node.take(np.flatnonzero(sizes >= self.container.gpus))] = level
        return distance

    def shortfalls(self, words: Shortfalls, *, is_brief: bool = False) -> list[tuple[str, Bools]]:
        """Returns each reason with the nodes that fail by then, the most basic reason first.

        is_brief: one reason stands for every lack of room, so that it stays as pods come and go.
        """
        gpus, container, objections = self._gpus, self.container, self._objections
        checks = [
            (words.unmatched, self._limits.matching(container.selector)),
            (words.too_small, gpus.size >= container.memory.mib),
            (
                NO_EXACT_INSTANCE if container.is_exact else words.no_instance,
                gpus.size >= self.memory,
            ),
            *(
                (quota, self._unless([each == quota for each in objections]))
                for quota in sorted(set(objections) - {""})
            ),
            (words.unhealthy, gpus.healthy != 0),
            (words.cordoned, gpus.healthy > 0),
        ]
        if not is_brief:
            few_cores = words.not_idle if container.cores in (None, ALL_CORES) else words.cores
            checks += [
                (words.memory, gpus.free_memory >= self.memory),
                (few_cores, gpus.free_cores >= self.cores),
                (words.not_idle if container.cores == ALL_CORES else words.slots, self._with_room),
            ]
            if self._limits.has_ram is not None:
                checks.append((TOO_LITTLE_RAM, self._limits.has_ram))
        passing = np.ones_like(self.on_gpu)
        failures: list[tuple[str, Bools]] = []
        for reason, passes in checks:
            if not failures or not passes.all():
                passing &= passes
                failures.append((reason, gpus.count_by_node(passing) < container.gpus))
        if container.is_linked and not is_brief:
            failures.append((NO_LINKED_SET, self.distance(passing) > 0))
        return [*failures, (NO_ROOM if is_brief else RESERVED, ~self.on_node)]

    def _unless(self, by_kind: list[bool]) -> Bools:
        """A quota that rules a kind out may yet allow it beside another. A search decides that."""
        allowed: Bools = ~np.array(by_kind).take(self._gpus.kind)
        return allowed if self._limits.mixed is None else allowed | self._limits.mixed


def _by_gpu(gpus: GpuArrays, by_kind: tuple[int, ...]) -> Amount:
    return by_kind[0] if len(set(by_kind)) == 1 else np.array(by_kind, np.int32).take(gpus.kind)
