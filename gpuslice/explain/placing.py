"""A request held against one node's GPUs, by the extender's own rules."""

from collections.abc import Iterator
from typing import NamedTuple

from msgspec.structs import replace

from gpuslice.allocations.arrangement import Options, arrange, largest_first
from gpuslice.allocations.overview import GpuView, NodeView
from gpuslice.gpus.allocation import Load, peak_loads
from gpuslice.gpus.fit import Room, excess, need_by_claim, need_of, taken_by
from gpuslice.gpus.inventory import Mode
from gpuslice.gpus.mig import has_placements, losses, with_overlaps
from gpuslice.gpus.request import ContainerRequest, Request
from gpuslice.gpus.sizing import GpuKind
from gpuslice.gpus.unified_memory import ram_held_by, ram_to_hold
from gpuslice.objects.footprint import NOTHING, Footprint
from gpuslice.objects.units import ALL_CORES
from gpuslice.teams.accounts import Charges, charges_of
from gpuslice.teams.quota import UNLIMITED, Allowance

_STEPS = 1000


class Gap(NamedTuple):
    """How far one GPU is from taking one container."""

    # 0 if it fits. Parts of the GPU, and more where waiting will not help.
    distance: float
    card: GpuView
    memory_mib: int
    cores: int
    # Anything else that is in the way.
    other: str
    # Whether its memory is the node's RAM, and too little of that is free.
    lacks_ram: bool = False


class Placing:
    def __init__(
        self,
        request: Request,
        mode: Mode,
        priority: int | None = None,
        footprint: Footprint = NOTHING,
    ) -> None:
        """priority: that of a pod which is last in the queue, and so heeds reservations."""
        self._priority = priority
        self._footprint = footprint
        self.request = request
        self._mode = mode
        self._containers = largest_first(request)
        self._needs: dict[tuple[str, GpuKind, int], Room | None] = {}

    def gaps(self, node: NodeView, container: ContainerRequest) -> list[Gap]:
        """Of the GPUs that its selector allows, the nearest first."""
        found = []
        for gpu in node.cards if node.mode == self._mode else ():
            if not (needs := self._needs_on(container, gpu)):
                continue
            (memory, cores, slots), size = excess(needs, gpu.room), max(gpu.memory_mib, 1)
            other, distance = self._state_of(node, gpu), memory / size + cores / ALL_CORES
            if other:
                distance += 1
            elif needs[0] > size >= container.memory.mib:
                other, memory, distance = "a MIG instance that does not suit it", 0, 2
                if container.is_exact:
                    other = f"in a queue, it must ask for exactly {size}Mi and {ALL_CORES} cores"
            elif needs[0] > size:
                other, distance = "too small even when empty", distance + 2
            elif slots and not distance:
                other, distance = "it takes no further container", 0.5
            gap = Gap(distance, gpu, memory, cores, other)
            if (lack := self._lack_of_ram(gpu, node.free_ram_mib)) > memory and not other:
                # It is shown with only the memory that the pod could have.
                unusable = gpu.room.memory_mib - max(needs[0] - lack, 0)
                shown = replace(gpu, outside_mib=gpu.outside_mib + unusable)
                gap = Gap(distance + (lack - memory) / size, shown, lack, cores, "", lacks_ram=True)
            found.append(gap)
        return sorted(found, key=lambda each: each.distance)

    def distance(self, node: NodeView) -> tuple[float, ContainerRequest, list[Gap]] | None:
        """With the container that is worst off, and the nearest GPUs that it would need."""
        worst = None
        for container in self._containers:
            if not (gaps := self.gaps(node, container)[: container.gpus]):
                return None
            distance = sum(each.distance for each in gaps) + 3 * (container.gpus - len(gaps))
            if not worst or distance > worst[0]:
                worst = distance, container, gaps
        return worst

    def replicas(self, node: NodeView, allowance: Allowance = UNLIMITED) -> Iterator[Charges]:
        return (charges_of(loads, node.cards) for loads in self.placements(node, allowance))

    def placements(
        self, node: NodeView, allowance: Allowance = UNLIMITED, *, tightly: bool = False
    ) -> Iterator[dict[str, Load]]:
        """One replica after another, until no more fits or is allowed.

        The emptiest GPUs take the most replicas; the fullest leave room for other pods.
        """
        if node.mode != self._mode:
            return
        free, free_ram = [gpu.room for gpu in node.cards], node.free_ram_mib
        while loads := self._arrange(node, free, free_ram, allowance, tightly):
            if free_ram is not None:
                free_ram -= self._footprint.ram_mib + ram_held_by(
                    loads, node.cards, self._footprint
                )
            taken = with_overlaps(loads, node.cards)
            for index, gpu in enumerate(node.cards):
                if load := taken.get(gpu.id):
                    free[index] = excess(free[index], taken_by(load, gpu))
            allowance = allowance.after(charges_of(loads, node.cards))
            yield loads

    def _state_of(self, node: NodeView, gpu: GpuView) -> str:
        is_reserved = self._priority is not None and gpu.is_reserved_against(self._priority)
        return node.state_of(gpu) or "reserved for a pod that is ahead in the queue" * is_reserved

    def _lack_of_ram(self, gpu: GpuView, free_ram: int | None) -> int:
        if not gpu.unified or self._mode != "shares" or free_ram is None:
            return 0
        held = ram_to_hold(self.request, GpuKind.of(gpu), self._footprint)
        return held and max(held + self._footprint.ram_mib - free_ram, 0)

    def _arrange(
        self,
        node: NodeView,
        free: list[Room],
        free_ram: int | None,
        allowance: Allowance,
        tightly: bool,
    ) -> dict[str, Load]:
        order = sorted(range(len(free)), key=free.__getitem__, reverse=not tightly)
        if has_placements(gpus := node.cards):
            # As the extender does: the smallest, where it leaves the most for others.
            lost = losses(gpus, [room.memory_mib > 0 for room in free])
            costs = {
                n: (g.memory_mib, g.compute_percent, lost[n])
                for n, g in enumerate(gpus)
                if g.parent
            }
            order.sort(key=lambda index: costs.get(index, ()))
        usable = [
            index
            for index in order
            if not (self._state_of(node, gpus[index]) or self._lack_of_ram(gpus[index], free_ram))
        ]
        options: dict[str, Options] = {
            each.name: {n: need for n in usable if (need := self._needs_on(each, node.cards[n]))}
            for each in self._containers
        }
        found = arrange(
            self.request, node.cards, options, free, _STEPS, allowance, together=tightly
        ).outcome
        return {} if isinstance(found, str) else peak_loads(found, self.request.phases)

    def _needs_on(self, container: ContainerRequest, gpu: GpuView) -> Room | None:
        if self._mode == "dra":
            return need_by_claim(container, gpu)
        if container.selector.ids or container.selector.excluded_ids:
            return need_of(container, gpu)
        key = container.name, GpuKind.of(gpu), gpu.max_containers
        if key not in self._needs:
            self._needs[key] = need_of(container, gpu)
        return self._needs[key]
