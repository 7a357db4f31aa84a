"""Plays kube-scheduler's part, which is CPU and RAM, and leaves the choice to the Placer."""

import functools
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from extender.simulation.baselines import BestFit, Fgd
from gpuslice.gpus.inventory import Gpu, Inventory
from gpuslice.gpus.request import ContainerRequest, Request, Selector
from gpuslice.objects.resources import Footprint
from gpuslice.objects.units import Memory
from gpuslice.runtime.errors import Failure
from gpuslice.scheduling.placer import Placer
from gpuslice.scheduling.state.cluster_state import Rules
from gpuslice.simulation.trace import TraceNode, TracePod

_APP = "app"


class Placement(NamedTuple):
    pod: TracePod
    # Empty if it failed.
    node: str = ""
    gpus: Sequence[int] = ()


class Cluster:
    def __init__(
        self, nodes: Sequence[TraceNode], policy: str, workload: Sequence[TracePod], seed: int
    ) -> None:
        if not any(node.gpu for node in nodes):
            raise Failure("no node has a GPU")
        # Ties go to the first node.
        nodes = [nodes[each] for each in np.random.default_rng(seed + 999).permutation(len(nodes))]
        self._names = np.array([node.sn for node in nodes], object)
        self._rows = {node.sn: row for row, node in enumerate(nodes)}
        self._cpu = np.array([node.cpu_milli for node in nodes])
        self._ram = np.array([node.memory_mib for node in nodes])
        self._placer = placer = Placer(Rules(policy))
        for node in filter(lambda node: node.gpu, nodes):
            gpus = tuple(
                Gpu(id=str(index), vendor="nvidia", model=node.model, memory_mib=node.gpu_mib)
                for index in range(node.gpu)
            )
            inventory = Inventory(gpus=gpus, cpu_milli=node.cpu_milli, ram_mib=node.memory_mib)
            placer.ledger.set_inventory(node.sn, inventory)
            placer.ledger.states()
        most_gpus = max(node.gpu for node in nodes)
        if policy == "best-fit":
            placer.policies[policy] = placer.steering = BestFit(
                int(self._cpu.max()) or 1, most_gpus
            )
        elif policy == "fgd":
            kinds = list(placer.ledger.kinds)
            placer.policies[policy] = placer.steering = Fgd(workload, kinds, most_gpus)

    def arrive(self, pod: TracePod) -> Placement:
        placer, footprint = self._placer, Footprint(pod.cpu_milli, pod.memory_mib)
        if placer.steering is placer.packed:
            for _ in placer.refresh_policy():
                pass
        nodes = self._names[(self._cpu >= pod.cpu_milli) & (self._ram >= pod.memory_mib)].tolist()
        gpus = []
        if pod.num_gpu:
            request = _request(pod.num_gpu, pod.gpu_memory, pod.cores, tuple(pod.models))
            best, ranking = placer.place(pod.name, request, footprint, nodes, 1)
            gpus = (
                [int(each.gpu) for each in ranking.allocation(best[0]).containers[_APP]]
                if best
                else []
            )
        else:
            best = placer.steer(pod.name, footprint, nodes, 1)
        if not best:
            return Placement(pod)
        self._take(pod, best[0], 1)
        return Placement(pod, best[0], gpus)

    def leave(self, pod: TracePod, node: str) -> None:
        if node:
            self._placer.forget(pod.name)
            self._take(pod, node, -1)

    def _take(self, pod: TracePod, node: str, times: int) -> None:
        self._cpu[self._rows[node]] -= times * pod.cpu_milli
        self._ram[self._rows[node]] -= times * pod.memory_mib


@functools.lru_cache(4096)
def _request(gpus: int, memory: Memory, cores: int, models: tuple[str, ...]) -> Request:
    selector = Selector(models=tuple(model.casefold() for model in models))
    container = ContainerRequest(_APP, gpus, memory, None, cores, selector)
    return Request((container,), (frozenset([_APP]),))
