"""The extender in a large, busy fleet: filter over HTTP, memory, and the time to restart."""

import asyncio
import itertools
import json
import random
import statistics
import time
from collections.abc import Iterable
from typing import Annotated, Any, NamedTuple

import aiohttp
import msgspec
import typer

from benchmarks import fleet
from benchmarks.decisions import PODS
from benchmarks.processes import settle
from benchmarks.recount import recount
from benchmarks.spread import TURNS, ratios, spread
from gpuslice.gpus.allocation import Allocation, Grant
from gpuslice.kube import paths
from gpuslice.objects import names
from gpuslice.objects.units import MIB
from gpuslice.runtime.program import command, for_each, run
from gpuslice_cli.localcluster.cluster import LocalCluster
from tests.cluster.environment import scrape

_PODS_PER_NODE = 10
_CALLS = 400
_FEW = 16
_GUARD = (
    "/apis/admissionregistration.k8s.io/v1/validatingadmissionpolicybindings/gpuslice-allocation"
)


def _prefilled_pods(node: str, chance: random.Random) -> list[dict[str, Any]]:
    """On GPUs chosen at random, which leaves the extender more to weigh than packing would."""
    pods: list[dict[str, Any]] = []
    room = [(fleet.GPU_MIB, 100)] * fleet.GPUS
    while len(pods) < _PODS_PER_NODE:
        gpu, (memory, cores) = chance.randrange(fleet.GPUS), fleet.share(chance)
        if memory <= room[gpu][0] and cores <= room[gpu][1]:
            room[gpu] = room[gpu][0] - memory, room[gpu][1] - cores
            pod = fleet.pod(f"{node}-{len(pods)}", chance, (memory, cores))
            record = Allocation(1, {"app": [Grant(f"gpu-{gpu}", memory, cores)]})
            pod["metadata"]["annotations"][names.ALLOCATION] = record.encode()
            pod["spec"]["nodeName"] = node
            pods.append(pod)
    return pods


async def fill(
    cluster: LocalCluster, nodes: list[str], chance: random.Random, *, ends_nodes: bool = True
) -> None:
    """Straight through the API, with its guards off: the scheduler would take half an hour."""
    for name in ("kube-scheduler", "kube-controller-manager", "extender", *["nodes"] * ends_nodes):
        cluster.processes[name].kill()
    await cluster.api.call("DELETE", _GUARD)
    await cluster.api.patch(
        fleet.WEBHOOK, [{"op": "add", "path": f"/webhooks/{n}/rules", "value": []} for n in (0, 1)]
    )
    await cluster.api.call("DELETE", paths.LAST_WEBHOOKS)
    await asyncio.sleep(3)
    pods = (pod for node in nodes for pod in _prefilled_pods(node, chance))
    await for_each(pods, lambda pod: cluster.api.call("POST", PODS, pod), 16)


def filter_requests(nodes: list[str], chance: random.Random, pods: Iterable[int]) -> list[bytes]:
    """Each pod takes a hold, and has the nodes in another order."""
    orders = [msgspec.Raw(msgspec.json.encode(chance.sample(nodes, len(nodes)))) for _ in range(50)]
    requests = []
    for number in pods:
        pod = fleet.pod("probe", chance, fleet.share(chance))
        pod["metadata"]["uid"] = f"probe-{number}"
        requests.append(msgspec.json.encode({"Pod": pod, "NodeNames": chance.choice(orders)}))
    return requests


async def _filters(url: str, requests: list[bytes]) -> list[float]:
    seconds = []
    async with aiohttp.ClientSession() as session:
        for body in requests:
            started = time.perf_counter()
            async with session.post(f"{url}/filter", data=body) as response:
                reply = await response.read()
            seconds.append(time.perf_counter() - started)
            assert msgspec.json.decode(reply)["NodeNames"]
    return seconds


def _parses(requests: list[bytes]) -> list[float]:
    seconds = []
    for body in requests:
        started = time.perf_counter()
        json.loads(body)
        seconds.append(time.perf_counter() - started)
    return seconds


class Outcome(NamedTuple):
    # For each turn, the median filter call over the median json.loads.
    ratios: list[float]
    # What the restarted extender counted as allocated, and what the fleet was filled with.
    counted_mib: float
    filled_mib: int


async def measure(count: int, turns: int = TURNS, calls: int = _CALLS) -> Outcome:
    nodes, chance = fleet.group(count).names(), random.Random(1)
    async with fleet.cluster_of(count) as cluster:
        await fill(cluster, nodes, chance)
        extender, restarts = cluster.processes["extender"], []
        for _ in range(3):
            extender.kill()
            started = time.monotonic()
            extender.start()
            await cluster.extender_ready()
            restarts.append(f"{time.monotonic() - started:.1f}")
        url = cluster.extender_url
        await settle(cluster)
        few = filter_requests(nodes[-_FEW:], chance, (number % _FEW for number in range(calls)))
        floor = statistics.median(await _filters(url, few))
        filters, parses = [], []
        for turn in range(turns):
            requests = filter_requests(nodes, chance, range(turn * calls, (turn + 1) * calls))
            filters.append(await _filters(url, requests))
            parses.append(_parses(requests))
        peak = fleet.megabytes(extender, "VmHWM")
        # A restart drops the probes' holds.
        extender.kill()
        extender.start()
        await cluster.extender_ready()
        counted = await scrape(cluster.metrics_url, "gpuslice_gpu_memory_allocated_bytes")
        filled_mib = (await recount(cluster.api)).memory.total()
    filter_ms, parse_ms = ([statistics.median(t) * 1e3 for t in each] for each in (filters, parses))
    p99 = statistics.quantiles(itertools.chain(*filters), n=100)[98]
    print(
        f"{count} nodes, {count * _PODS_PER_NODE} pods: at most {peak:.0f} MB; "
        f"ready after {', '.join(restarts)} s\n"
        f"  filter {spread(filter_ms)} ms, p99 {p99 * 1e3:.2f} ms; "
        f"{floor * 1e3:.2f} ms if offered {_FEW} nodes\n"
        f"  json.loads of its request {spread(parse_ms, 3)} ms\n"
        f"  filter over json.loads {spread(ratios(filter_ms, parse_ms), 1)}",
        flush=True,
    )
    return Outcome(ratios(filter_ms, parse_ms), counted / MIB, filled_mib)


def main(
    nodes: Annotated[list[int] | None, typer.Option(help="Default: 1000 and 5000.")] = None,
    turns: Annotated[int, typer.Option(min=1)] = TURNS,
    calls: Annotated[int, typer.Option(min=2, help="In each turn.")] = _CALLS,
) -> None:
    for count in nodes or (1000, 5000):
        run(measure(count, turns, calls), stopped_status=130)


if __name__ == "__main__":
    command(main)()
