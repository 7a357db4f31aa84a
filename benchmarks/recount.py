"""Counts what is allocated from the API alone. It shares no arithmetic with the product."""

import itertools
import json
import re
from collections import Counter
from typing import Any, NamedTuple

from gpuslice.kube import paths
from gpuslice.kube.client import Api

Json = dict[str, Any]
# Node and GPU id.
GpuKey = tuple[str, str]


class Count(NamedTuple):
    capacity: dict[GpuKey, int]
    memory: Counter[GpuKey]
    cores: Counter[GpuKey]
    # The sizes of the MIG instances that could be created.
    placements: dict[GpuKey, int]

    def overbooked(self) -> list[GpuKey]:
        instances = [gpu for gpu in self.memory if "@" in gpu[1]]
        return [
            gpu
            for gpu, capacity in (self.capacity | self.placements).items()
            if self.memory[gpu] > capacity or self.cores[gpu] > 100
        ] + [
            one
            for one, other in itertools.permutations(instances, 2)
            if one[0] == other[0] and overlap(one[1], other[1])
        ]

    def free_placements(self) -> dict[GpuKey, int]:
        return {
            (node, gpu): size
            for (node, gpu), size in self.placements.items()
            if not any(where == node and overlap(gpu, other) for where, other in self.memory)
        }


def overlap(one: str, other: str) -> bool:
    """Whether two ids of one node, such as gpu-0/3g.40gb@4-7, name a memory slice in common."""
    return not _slices(one).isdisjoint(_slices(other))


def _slices(gpu: str) -> set[tuple[str, int]]:
    return {
        (parent, number)
        for parent, first, last in re.findall(r"(.*)/.*@(\d+)-(\d+)", gpu)
        for number in range(int(first), int(last) + 1)
    }


async def recount(api: Api) -> Count:
    gpu_nodes, pods = [
        json.loads(await api.call("GET", path))["items"] for path in (paths.GPU_NODES, paths.PODS)
    ]
    return count(gpu_nodes, pods)


def count(gpu_nodes: list[Json], pods: list[Json]) -> Count:
    def sizes(field: str) -> dict[GpuKey, int]:
        return {
            (gpu_node["metadata"]["name"], gpu["id"]): gpu["memoryMiB"]
            for gpu_node in gpu_nodes
            for gpu in gpu_node["spec"].get(field, ())
        }

    result = Count(sizes("cards"), Counter(), Counter(), sizes("migPlacements"))
    for pod in pods:
        ended = pod.get("status", {}).get("phase") in ("Succeeded", "Failed")
        if pod["spec"].get("nodeName") and not ended:
            result.memory.update(_peak(pod, "memoryMiB"))
            result.cores.update(_peak(pod, "cores"))
    return result


def _peak(pod: Json, amount: str) -> Counter[GpuKey]:
    record = pod["metadata"].get("annotations", {}).get("gpuslice.io/allocation")
    grants = json.loads(record)["containers"] if record else {}

    def held_by(container: Json) -> Counter[GpuKey]:
        node = pod["spec"]["nodeName"]
        return Counter({(node, g["gpu"]): g[amount] for g in grants.get(container["name"], ())})

    peak: Counter[GpuKey] = Counter()
    lasting: Counter[GpuKey] = Counter()
    for container in pod["spec"].get("initContainers", ()):
        if container.get("restartPolicy") == "Always":
            lasting += held_by(container)
        else:
            peak |= lasting + held_by(container)
    for container in pod["spec"]["containers"]:
        lasting += held_by(container)
    return peak | lasting
