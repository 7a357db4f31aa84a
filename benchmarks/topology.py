"""How many gangs get a single rack among the trace's pods, which come and go. It runs offline."""

import itertools
import random
import statistics
from collections import Counter
from pathlib import Path
from typing import Annotated, Any, NamedTuple

import msgspec
import typer

from benchmarks.spread import TURNS, spread
from gpuslice.gpus.inventory import Inventory
from gpuslice.objects import names
from gpuslice.objects.node import Node
from gpuslice.objects.pod import Pod
from gpuslice.runtime.program import command
from gpuslice.scheduling.actions import attempts
from gpuslice.scheduling.actions.place import dispatch
from gpuslice.scheduling.placer import Placer
from gpuslice.scheduling.state.cluster_state import Rules
from gpuslice.simulation.fleet import GpuGroup, simulated_gpus
from gpuslice.simulation.trace import TracePod, read_rows

RACK, NODES_A_RACK = names.TOPOLOGY[-1], 18
# The trace's commonest node.
_GPUS, _CPU_MILLI, _RAM_MIB = 8, 96_000, 393_216
_LOAD = 0.85
# Each member takes a node's GPUs. By the number of members, how often a gang has that many.
_GANG_SIZES = {2: 16, 4: 8, 8: 4, 16: 2, 32: 1}
_MEMBER = TracePod("", 64_000, 262_144, _GPUS, 1000)
_PART_IN_GANGS = 0.3


class Outcome(NamedTuple):
    allocated_percent: float
    # By size, the gangs that came, those that started, and those in a single rack.
    came: Counter[int]
    started: Counter[int]
    in_one_rack: Counter[int]

    def percent(self, gangs: Counter[int], size: int | None = None) -> float:
        """Of the gangs that a rack could hold, or of one size."""
        sizes = [size] if size else [size for size in _GANG_SIZES if size <= NODES_A_RACK]
        return 100 * sum(gangs[n] for n in sizes) / max(sum(self.came[n] for n in sizes), 1)


class _Cluster:
    """Stands in for the scheduler. A pod or gang that does not fit at once is dropped."""

    def __init__(self, rules: Rules, racks: int, chance: random.Random) -> None:
        self.placer, self._numbers = Placer(rules), itertools.count()
        self.rack_of = {f"node-{n}": n // NODES_A_RACK for n in range(racks * NODES_A_RACK)}
        # Ties go to the first node, which must not favour a rack.
        self._nodes = chance.sample(list(self.rack_of), len(self.rack_of))
        gpus = simulated_gpus([GpuGroup("nvidia", "H100", 80_000, _GPUS)])
        inventory = Inventory(gpus=gpus, cpu_milli=_CPU_MILLI, ram_mib=_RAM_MIB)
        for name in self._nodes:
            self.placer.ledger.set_inventory(name, inventory)
            about = {"name": name, "labels": {RACK: f"rack-{self.rack_of[name]}"}}
            self.placer.facts.put_node(msgspec.convert({"metadata": about}, Node), 0)
            self.placer.ledger.states()

    def start(self, asks: TracePod, size: int) -> list[Pod]:
        """Returns the pods, if all of them have been bound."""
        placer, name = self.placer, f"job-{next(self._numbers)}"
        pods = [_pod(f"{name}-{n}", asks, name, size) for n in range(size)]
        list(placer.refresh_policy())
        nodes = self._with_cpu_and_ram(asks)
        for pod in pods:
            placer.observe(pod)
            attempts.note_offer(placer, pod, nodes, 1)
        list(dispatch(placer, 1))
        chosen = [attempts.answer(placer, pod, nodes, 1).nodes for pod in pods]
        if not all(chosen):
            self.end(pods)
            return []
        for pod, (node, *_) in zip(pods, chosen, strict=True):
            if allocation := placer.commit(pod, node, 1):
                pod.metadata.annotations[names.ALLOCATION] = allocation.encode()
            pod.spec.node_name = node
            placer.observe(pod)
        return pods

    def end(self, pods: list[Pod]) -> None:
        for pod in pods:
            self.placer.remove(pod.metadata, 1)

    def _with_cpu_and_ram(self, asks: TracePod) -> list[str]:
        gpus = self.placer.ledger.gpu_arrays()
        fits = (gpus.free_cpu >= asks.cpu_milli) & (gpus.free_ram >= asks.memory_mib)
        return list(itertools.compress(gpus.names, fits.tolist()))


def outcome(
    shares: list[TracePod], rules: Rules, racks: int, turnovers: float, seed: int
) -> Outcome:
    """Jobs leave at random, so that the load stays the same. The first turnover is not counted."""
    chance, capacity = random.Random(seed), racks * NODES_A_RACK * _GPUS * 1000
    cluster, result = _Cluster(rules, racks, chance), Outcome(0, Counter(), Counter(), Counter())
    mean_share = statistics.mean(pod.milli for pod in shares)
    mean_gang = _MEMBER.milli * statistics.mean(Counter(_GANG_SIZES).elements())
    odds = _PART_IN_GANGS / mean_gang, (1 - _PART_IN_GANGS) / mean_share
    present: list[tuple[int, list[Pod]]] = []
    asked = allocated = arrived = 0
    samples = []
    while arrived < (2 + turnovers) * _LOAD * capacity:
        asks, size = chance.choice(shares), 1
        if chance.random() < odds[0] / sum(odds):
            asks, (size,) = _MEMBER, chance.choices([*_GANG_SIZES], [*_GANG_SIZES.values()])
        pods = cluster.start(asks, size)
        present.append((milli := asks.milli * size, pods))
        asked, arrived, allocated = asked + milli, arrived + milli, allocated + milli * bool(pods)
        if arrived > 2 * _LOAD * capacity:
            samples.append(allocated)
            result.came[size] += 1
            result.started[size] += bool(pods)
            result.in_one_rack[size] += len({cluster.rack_of[p.spec.node_name] for p in pods}) == 1
        while asked > _LOAD * capacity:
            milli, pods = present.pop(chance.randrange(len(present)))
            asked, allocated = asked - milli, allocated - milli * bool(pods)
            cluster.end(pods)
    return result._replace(allocated_percent=100 * statistics.mean(samples) / capacity)


def _pod(name: str, asks: TracePod, gang: str, size: int) -> Pod:
    marks = {names.GPUS: str(asks.num_gpu), names.GPUMEM: f"{asks.gpu_milli / 10:g}%"}
    marks |= {names.GANG: gang, names.GANG_SIZE: str(size)} if size > 1 else {}
    requests = {"cpu": f"{asks.cpu_milli}m", "memory": f"{asks.memory_mib}Mi"}
    about: dict[str, Any] = {
        "name": name,
        "namespace": "default",
        "uid": name,
        "annotations": marks,
    }
    spec = {
        "schedulerName": names.SCHEDULER,
        "containers": [{"name": "app", "resources": {"requests": requests}}],
    }
    return msgspec.convert({"metadata": about, "spec": spec}, Pod)


def main(
    traces: Annotated[Path, typer.Argument(help="The folder with Alibaba's trace.")],
    racks: Annotated[int, typer.Option(min=1)] = 28,
    turnovers: Annotated[float, typer.Option(min=0.1)] = 5,
    seeds: Annotated[int, typer.Option(min=1)] = TURNS,
) -> None:
    pods = read_rows(traces / "openb_pod_list_default.csv", TracePod)
    shares = [pod for pod in pods if pod.num_gpu and pod.cpu_milli <= _CPU_MILLI]
    for label, rules in (("without", Rules(topology=())), ("with", Rules())):
        runs = [outcome(shares, rules, racks, turnovers, seed) for seed in range(seeds)]
        print(
            f"{label} --topology: {spread((run.allocated_percent for run in runs), 2)}% allocated;"
            f" of the gangs that fit a rack, {spread((r.percent(r.started) for r in runs), 1)}%"
            f" started, and {spread((r.percent(r.in_one_rack) for r in runs), 1)}% in one rack"
        )
        for size in (size for size in _GANG_SIZES if size <= NODES_A_RACK):
            percents = (run.percent(run.in_one_rack, size) for run in runs)
            count = sum(run.came[size] for run in runs)
            print(f"  {count} gangs of {size}: {spread(percents, 1)}% in one rack", flush=True)


if __name__ == "__main__":
    command(main)()
