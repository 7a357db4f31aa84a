"""The mix of requests, learnt from the latest pods."""

from collections import Counter, OrderedDict
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from gpuslice.gpus.request import ContainerRequest, Request
from gpuslice.gpus.sizing import GpuKind, amounts_on, amounts_on_kind
from gpuslice.objects.resources import Footprint
from gpuslice.scheduling.state.table import Bools, Floats, Indexes

REMEMBERED = 8192
# More shapes than this are the rare ones, and would only make a refresh slow.
_MOST_SHAPES = 512


class Shape(NamedTuple):
    footprint: Footprint
    # None for a pod with no GPU.
    container: ContainerRequest | None


class History:
    def __init__(self) -> None:
        self.pods_seen = 0
        self._pods: OrderedDict[str, list[Shape]] = OrderedDict()
        self._counts = Counter[Shape]()

    def see(self, uid: str, request: Request | None, footprint: Footprint) -> None:
        """Each pod counts once, however often it is tried."""
        if uid in self._pods or (request and request.is_spare):
            return
        shapes = [Shape(footprint, None)]
        if request:
            lasting = [each for each in request.containers if each.name in request.phases[-1]]
            containers = lasting or request.containers[:1]
            part = Footprint(*(amount // len(containers) for amount in footprint))
            shapes = [
                Shape(part, ContainerRequest("", c.gpus, c.memory, None, c.cores, c.selector))
                for c in containers
            ]
        self.pods_seen += 1
        self._pods[uid] = shapes
        self._counts.update(shapes)
        if len(self._pods) > REMEMBERED:
            for shape in self._pods.popitem(last=False)[1]:
                self._counts[shape] -= 1
                if not self._counts[shape]:
                    del self._counts[shape]

    def shapes(self) -> list[tuple[Shape, float]]:
        return list(self._counts.most_common(_MOST_SHAPES))


@dataclass(frozen=True)
class Demand:
    """By shape, and some also by kind of GPU. Parts of a GPU are percents, rounded down."""

    pods: Floats
    cpu: Floats
    ram: Floats
    gpus: Indexes
    fits: Bools
    memory: Indexes
    cores: Indexes
    # The GPUs that one such pod takes, on average over those that it fits.
    taken: Floats

    @classmethod
    def of(
        cls, shapes: list[tuple[Shape, float]], kinds: list[GpuKind], supply: Floats
    ) -> "Demand":
        """`supply` tells how many GPUs there are of each kind."""
        containers = {shape.container: None for shape, _ in shapes}
        rows = {each: row for row, each in enumerate(containers)}
        needs = np.array([[_needs(each, kind) for kind in kinds] for each in containers], np.intp)
        fits, memory, cores = needs[[rows[shape.container] for shape, _ in shapes]].transpose(
            2, 0, 1
        )
        gpus = np.array([shape.container.gpus if shape.container else 0 for shape, _ in shapes])
        cpu, ram = np.array([shape.footprint for shape, _ in shapes], float).T
        reach = fits @ supply
        taken = gpus * (fits * np.maximum(memory, cores) @ supply) / np.maximum(reach, 1) / 100
        # What fits nowhere will never be placed.
        pods = np.array([count for _, count in shapes], float) * ((reach > 0) | (gpus == 0))
        return cls(pods, cpu, ram, gpus, fits > 0, memory, cores, taken)

    @property
    def weights(self) -> Floats:
        """Returns each shape's part of all the GPUs that are asked for."""
        asked: Floats = self.pods * self.taken
        return asked / float(asked.sum())


def _needs(container: ContainerRequest | None, kind: GpuKind) -> tuple[bool, int, int]:
    if not container or not kind.suits(container.selector):
        return False, 0, 0
    if (taken := amounts_on_kind(container, kind))[0] > kind.size:
        return False, 0, 0
    if taken[1] == 100:
        return True, 100, 100
    return True, *percents_taken(container, kind.size)


def percents_taken(container: ContainerRequest, size: int) -> tuple[int, int]:
    """Returns memory and cores, rounded down like fragments, so that what really fits does."""
    memory, cores = amounts_on(container, size)
    return 100 if cores == 100 else min(max(memory * 100 // size, 1), 100), cores
