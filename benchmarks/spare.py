"""Replays a trace of GPU memory in use, with as many spare pods as the nodes will take.

Each pod of the trace books its own peak, and the engine packs those shares. What they leave
unallocated is closed to spare pods, so that the figure counts only memory that is lent.
"""

import csv
import io
import itertools
import tarfile
from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from datetime import UTC, datetime
from pathlib import Path
from typing import Annotated

import typer
from msgspec.structs import replace

from gpuslice.gpus.inventory import Gpu, Inventory
from gpuslice.objects import names
from gpuslice.objects.pod import Container, Metadata, Pod, PodSpec
from gpuslice.objects.units import MIB
from gpuslice.runtime.errors import Failure
from gpuslice.runtime.options import SPARE_WINDOW_SECONDS
from gpuslice.runtime.program import command
from gpuslice.scheduling.placer import Placer
from gpuslice.scheduling.state.cluster_state import Rules
from nodeagent.core.expected_use import ExpectedUse
from nodeagent.core.settings import NodeSettings
from nodeagent.core.shares import Share, shares_running
from nodeagent.core.spare import room_for_spare_pods, spare_victims
from nodeagent.core.usage import Usage, Use
from nodeagent.core.watchdog import Watchdog

_GPUS_A_NODE = 8
_STALE_SECONDS = 300

# By time and then by pod, the bytes in use.
Trace = Mapping[float, Mapping[str, int]]


@dataclass
class Outcome:
    # The first three are in byte-seconds.
    allocated: float = 0
    used_by_owners: float = 0
    used_by_spare_pods: float = 0
    spare_pod_hours: float = 0
    spare_evictions: int = 0
    owner_evictions: int = 0
    # Readings after which a GPU's pods held more than it has, although the victims had gone.
    shortages: int = 0
    writes: int = 0
    node_minutes: float = 0


def read_trace(path: Path) -> Trace:
    """Takes pod_gpu_memory_used_bytes_anon.tar.gz, or the folder that has it."""
    file = path / "pod_gpu_memory_used_bytes_anon.tar.gz" if path.is_dir() else path
    trace = defaultdict[float, dict[str, int]](dict)
    with tarfile.open(file) as archive:
        member = archive.extractfile(next(m for m in archive if m.name.endswith(".csv")))
        assert member
        for row in csv.DictReader(io.TextIOWrapper(member, "utf-8-sig")):
            trace[float(row["timestamp_anon"])][row["container_ip"]] = int(float(row["value"]))
    return dict(sorted(trace.items()))


class _Node:
    def __init__(self, gpus: tuple[Gpu, ...], window_seconds: float) -> None:
        self.gpus, self.expected = gpus, ExpectedUse(window_seconds)
        self.watchdogs = {gpu.id: Watchdog(NodeSettings(), _STALE_SECONDS) for gpu in gpus}
        self.shares: dict[str, Share] = {}


class Replay:
    def __init__(self, trace: Trace, gpu_mib: int, spare_mib: int, window_seconds: float) -> None:
        self._trace, self._spare_mib = trace, spare_mib
        self._placer, self._numbers, self.outcome = Placer(Rules()), itertools.count(), Outcome()
        peaks, self._ends = defaultdict[str, int](int), dict[str, float]()
        for at, held in trace.items():
            self._ends |= dict.fromkeys(held, at)
            peaks.update({name: max(peaks[name], -(-held[name] // MIB)) for name in held})
        gpus = tuple(
            Gpu(id=f"gpu-{n}", vendor="nvidia", model="GPU", memory_mib=gpu_mib)
            for n in range(_GPUS_A_NODE)
        )
        count = -(-len(peaks) // _GPUS_A_NODE)
        self._nodes = {f"node-{n}": _Node(gpus, window_seconds) for n in range(count)}
        for name in self._nodes:
            self._placer.ledger.set_inventory(name, Inventory(gpus=gpus))
        # They are all placed now, and each is taken away until its first sample.
        self._owners: dict[str, Pod] = {}
        for name, peak in peaks.items():
            list(self._placer.refresh_policy())
            if not (pod := self._place(name, {names.GPUMEM: str(max(peak, 1))}, 0)):
                raise Failure(f"a pod of {peak} MiB fits on no GPU")
            self._owners[name] = pod
        for pod in self._owners.values():
            self._placer.remove(pod.metadata, 0)
        # A pod that has no sample at some time holds what it last held.
        self._held: dict[str, int] = {}

    def run(self) -> Outcome:
        for at, later in itertools.pairwise(self._trace):
            self._follow_owners(at)
            for name, node in self._nodes.items():
                self._read(name, node, at)
            # A spare pod that is placed now counts as running from the next sample on.
            self._count(later - at)
            asks = {names.GPUMEM: str(self._spare_mib), names.SPARE: "true"}
            while pod := self._place(f"spare-{next(self._numbers):09}", asks, at):
                self._start(pod)
                self._held[pod.metadata.uid] = self._spare_mib * MIB
        return self.outcome

    def _place(self, name: str, annotations: dict[str, str], at: float) -> Pod | None:
        created = f"{datetime.fromtimestamp(at, UTC):%FT%TZ}"
        about = Metadata(name, "trace", name, "1", annotations, creation_timestamp=created)
        pod = Pod(PodSpec([Container("app")], scheduler_name=names.SCHEDULER), metadata=about)
        if not (best := self._placer.filter(pod, list(self._nodes), at).nodes):
            self._placer.forget(name)
            return None
        allocation = self._placer.commit(pod, best[0], at)
        assert allocation
        about = replace(about, annotations=annotations | {names.ALLOCATION: allocation.encode()})
        return Pod(replace(pod.spec, node_name=best[0]), metadata=about)

    def _start(self, pod: Pod) -> None:
        node, uid = self._nodes[pod.spec.node_name], pod.metadata.uid
        self._placer.observe(pod)
        (node.shares[uid],) = shares_running(pod, {"app": uid}, node.gpus)

    def _end(self, node: _Node, pods: Iterable[Metadata], at: float) -> None:
        for pod in pods:
            self._placer.remove(pod, at)
            del node.shares[pod.uid], self._held[pod.uid]

    def _follow_owners(self, at: float) -> None:
        for name, pod in self._owners.items():
            if name in self._held and at > self._ends[name]:
                self._end(self._nodes[pod.spec.node_name], [pod.metadata], at)
            elif name in self._trace[at] and name not in self._held:
                self._start(pod)
        self._held |= self._trace[at]

    def _read(self, name: str, node: _Node, at: float) -> None:
        """Does what an agent does with one reading of each GPU."""
        gpus, usages, before = [], [], node.expected.mib
        for gpu in node.gpus:
            usage, shares = self._usage_of(node, gpu, at)
            room = room_for_spare_pods(usage.gpu, usage, shares)
            self._end(node, victims := spare_victims(shares, room, ()), at)
            self.outcome.spare_evictions += len(victims)
            usage, shares = self._usage_of(node, gpu, at)
            self.outcome.shortages += (usage.free or 0) < 0
            verdict = node.watchdogs[gpu.id].judge(usage, at, is_starved=(usage.free or 0) < 0)
            self.outcome.owner_evictions += bool(verdict.victim)
            gpus.append(usage.gpu)
            usages.append((usage, shares))
        expected = node.expected.update(usages, at)
        self.outcome.writes += expected != before
        self._placer.ledger.set_inventory(name, Inventory(gpus=(*gpus,), expected_mib=expected))

    def _usage_of(self, node: _Node, gpu: Gpu, at: float) -> tuple[Usage, list[Share]]:
        shares = [share for share in node.shares.values() if share.gpu == gpu.id]
        held = {share.container_id: self._held[share.container_id] for share in shares}
        allocated = sum(share.memory for share in shares)
        gpu = replace(gpu, outside_mib=gpu.memory_mib - allocated // MIB)
        uses = [Use(share, held[share.container_id], None) for share in shares]
        return Usage(gpu, at, uses, 0, allocated - sum(held.values()), counted=held), shares

    def _count(self, seconds: float) -> None:
        outcome = self.outcome
        for node in self._nodes.values():
            outcome.node_minutes += bool(node.shares) * seconds / 60
            for uid, share in node.shares.items():
                outcome.allocated += share.memory * seconds
                if share.is_spare:
                    outcome.used_by_spare_pods += self._held[uid] * seconds
                    outcome.spare_pod_hours += seconds / 3600
                else:
                    outcome.used_by_owners += self._held[uid] * seconds


def main(
    trace: Annotated[Path, typer.Argument(exists=True, help="cluster-trace-v2026-GenAI")],
    gpu_mib: int = 81_079,
    spare_mib: int = 4096,
    window_seconds: float = SPARE_WINDOW_SECONDS,
) -> None:
    found = Replay(read_trace(trace), gpu_mib, spare_mib, window_seconds).run()
    alone, hours = found.used_by_owners / found.allocated, found.spare_pod_hours
    print(f"used by the owners: {alone:.1%} of what is allocated")
    print(f"with spare pods: {alone + found.used_by_spare_pods / found.allocated:.1%}")
    print(f"evictions for each spare pod-hour: {found.spare_evictions / (hours or 1):.3f}")
    print(f"owners evicted: {found.owner_evictions}; left short of memory: {found.shortages}")
    print(f"writes for each node and minute: {found.writes / found.node_minutes:.2f}")


if __name__ == "__main__":
    command(main)()
