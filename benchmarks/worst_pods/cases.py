"""The costly pods, and the partly filled nodes that they fit or nearly fit."""

import itertools
import random
from collections.abc import Iterable
from typing import Any, NamedTuple

from benchmarks import fleet
from benchmarks.prefill import PrefilledPod
from gpuslice.gpus.request import MAX_GPU_CONTAINERS
from gpuslice.objects import names

PRIORITY = 100
LIST_CHARACTERS = 16_000
_MEAN_USED_MIB = 30_000
_FREE_MIB = (fleet.GPU_MIB - _MEAN_USED_MIB) * fleet.GPUS
# Of a node's free memory. No sum rules the second out, but it leaves no slack for packing.
_FITS, _NEARLY = 0.5, 0.998
# By annotation, the entries that do match.
_MATCHING = {names.MODEL: ["H100"], names.GPU_ID: [f"gpu-{n}" for n in range(fleet.GPUS)]}
_BOTH_LISTS = tuple(_MATCHING)


class Case(NamedTuple):
    label: str
    # What its containers ask for, as a part of a node's free memory. 0: one small container.
    part: float = 0
    is_alike: bool = False
    has_init: bool = False
    lists: tuple[str, ...] = ()
    preempts: bool = False

    def pod(self, name: str, chance: random.Random, characters: int) -> dict[str, Any]:
        """Each is a little different, so that no cache has its answer."""
        pod = fleet.pod(name, chance, None if self.part else (chance.randrange(2000, 4000), 0))
        annotations = pod["metadata"]["annotations"]
        annotations |= {key: _list(_MATCHING[key], characters, chance) for key in self.lists}
        if self.preempts:
            pod["spec"]["priorityClassName"] = f"priority-{PRIORITY}"
        if not self.part:
            return pod
        count = MAX_GPU_CONTAINERS
        containers = [{"name": f"c{n}", "image": "benchmark"} for n in range(count)]
        init = containers[: count // 2 * self.has_init]
        for sidecar in init[::2]:
            sidecar["restartPolicy"] = "Always"
        pod["spec"] |= {"initContainers": init, "containers": containers[len(init) :]}
        mean = int(_FREE_MIB * self.part / (count - len(init) // 2)) - chance.randrange(10)
        for number, container in enumerate(containers):
            size = mean + (0 if self.is_alike else 5 * (number - count // 2))
            annotations[f"{names.GPUMEM}.{container['name']}"] = str(size)
        return pod


_NEAR_MISSES = (
    Case("64 alike, nearly fit", _NEARLY, is_alike=True),
    Case("64 different, nearly fit", _NEARLY),
    Case("64 with init, nearly fit", _NEARLY, has_init=True),
    Case("64 and lists, nearly fit", _NEARLY, lists=_BOTH_LISTS),
)
ORDINARY = Case("an ordinary pod")
CASES = (
    ORDINARY,
    Case("model list", lists=(names.MODEL,)),
    Case("id list", lists=(names.GPU_ID,)),
    Case("64 alike, fit", _FITS, is_alike=True),
    Case("64 different, fit", _FITS),
    Case("64 with init, fit", _FITS, has_init=True),
    Case("64 and lists, fit", _FITS, lists=_BOTH_LISTS),
    *_NEAR_MISSES,
    *(each._replace(label=f"{each.label}, preempt", preempts=True) for each in _NEAR_MISSES),
)


def partly_filling(nodes: Iterable[str], chance: random.Random) -> list[PrefilledPod]:
    """Every node has the same memory free, but no two have it spread alike."""
    return [
        PrefilledPod(node, gpu + side, _MEAN_USED_MIB + (offset if side else -offset))
        for node in nodes
        for gpu in range(0, fleet.GPUS, 2)
        for offset in [chance.randrange(20_000)]
        for side in (0, 1)
    ]


def _list(matching: list[str], characters: int, chance: random.Random) -> str:
    """The entries that match come last."""
    end = ",".join(matching)
    others = (f"x{number:x}" for number in itertools.count(chance.randrange(1000)))
    start = ",".join(itertools.islice(others, characters))[: max(characters - len(end) - 1, 1)]
    return f"{start.rstrip(',')},{end}"
