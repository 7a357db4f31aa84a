"""How far each GPU is from taking a request."""

from collections.abc import Hashable
from typing import NamedTuple

from msgspec.structs import replace

from gpuslice.allocations.arrangement import set_of
from gpuslice.allocations.overview import GpuView, NodeView
from gpuslice.gpus.fit import Room, excess, need_by_claim, need_of
from gpuslice.gpus.inventory import Mode
from gpuslice.gpus.request import ContainerRequest, Request
from gpuslice.gpus.sizing import GpuKind
from gpuslice.gpus.unified_memory import ram_to_hold
from gpuslice.objects.pod import Pod
from gpuslice.objects.resources import footprint_of
from gpuslice.objects.units import ALL_CORES

TOO_SMALL = "too small even when empty"
RESERVED = "reserved for a pod that is ahead in the queue"


class Gap(NamedTuple):
    """How far one GPU is from taking one container."""

    # 0 if it fits. Parts of the GPU, and more where waiting will not help.
    distance: float
    gpu: GpuView
    memory_mib: int
    cores: int
    # Anything else that is in the way.
    other: str
    # Whether its memory is the node's RAM, and too little of that is free.
    lacks_ram: bool = False
    # What the container would take of it.
    needs: Room = Room(0, 0, 0)
    # Whether it takes no pods, whatever they ask for.
    is_closed: bool = False
    # What is free of the GPU.
    room: Room = Room(0, 0, 0)


class Gaps:
    def __init__(self, pod: Pod, request: Request, mode: Mode, priority: int | None) -> None:
        """The GPUs that are reserved against a new pod of that priority count as closed."""
        self._request, self._mode = request, mode
        self._priority, self._footprint = priority, footprint_of(pod)
        self._needs: dict[tuple[str, GpuKind, int], Room | None] = {}

    def on(self, node: NodeView, container: ContainerRequest) -> list[Gap]:
        """Returns the gaps on the GPUs that its selector allows, the nearest first."""
        found, node = [], node.for_spare_pods() if self._request.is_spare else node
        for gpu in node.gpus if node.mode == self._mode else ():
            if not (needs := self._needs_on(container, gpu)):
                continue
            room = gpu.room
            (memory, cores, slots), size = excess(needs, room), max(gpu.memory_mib, 1)
            other, distance = self._state_of(node, gpu), memory / size + cores / ALL_CORES
            if is_closed := bool(other):
                distance += 1 + 2 * (needs[0] > size)
            elif needs[0] > size >= container.memory.mib:
                other, memory, distance = "a MIG instance that does not suit it", 0, 2
                if container.is_exact:
                    other = f"in a queue, it must ask for exactly {size}Mi and {ALL_CORES} cores"
            elif needs[0] > size:
                other, distance = TOO_SMALL, distance + 2
            elif slots and not distance:
                other, distance = "it takes no further container", 0.5
            gap = Gap(distance, gpu, memory, cores, other, False, needs, is_closed, room)
            if (lack := self._lack_of_ram(gpu, node.free_ram_mib)) > memory and not other:
                # It is shown with only the memory that the pod could have.
                unusable = room.memory_mib - max(needs[0] - lack, 0)
                shown = replace(gpu, outside_mib=gpu.outside_mib + unusable)
                distance += (lack - memory) / size
                gap = Gap(distance, shown, lack, cores, "", True, needs, is_closed, shown.room)
            found.append(gap)
        found.sort(key=lambda gap: gap.distance)
        return _in_the_nearest_set(container, found) if container.is_linked else found

    def _state_of(self, node: NodeView, gpu: GpuView) -> str:
        is_reserved = gpu.is_reserved_against(self._priority)
        return node.state_of(gpu) or (RESERVED if is_reserved else "")

    def _lack_of_ram(self, gpu: GpuView, free_ram: int | None) -> int:
        if not gpu.unified or self._mode != "shares" or free_ram is None:
            return 0
        held = ram_to_hold(self._request, GpuKind.of(gpu), self._footprint)
        return held and max(held + self._footprint.ram_mib - free_ram, 0)

    def _needs_on(self, container: ContainerRequest, gpu: GpuView) -> Room | None:
        if self._mode == "dra":
            return need_by_claim(container, gpu)
        if container.selector.ids or container.selector.excluded_ids:
            return need_of(container, gpu)
        key = container.name, GpuKind.of(gpu), gpu.max_containers
        if key not in self._needs:
            self._needs[key] = need_of(container, gpu)
        return self._needs[key]


def _in_the_nearest_set(container: ContainerRequest, gaps: list[Gap]) -> list[Gap]:
    sets: dict[Hashable, list[Gap]] = {}
    for gap in gaps:
        sets.setdefault(set_of(container, gap.gpu), []).append(gap)

    def distance(linked: list[Gap]) -> tuple[int, float]:
        return max(container.gpus - len(linked), 0), sum(
            g.distance for g in linked[: container.gpus]
        )

    return min(sets.values(), key=distance, default=[])
