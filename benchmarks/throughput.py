"""Pods a second through the real kube-scheduler: with no extender, with ours, and with HAMi's."""

import asyncio
import json
import random
import time
from collections import Counter, defaultdict
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any, NamedTuple

import typer
from prometheus_client.parser import text_string_to_metric_families

from benchmarks import fleet, hami
from benchmarks.decisions import PODS, Decisions
from benchmarks.processes import paused, settle
from benchmarks.spread import TURNS, ratios, spread
from gpuslice.kube.watch import list_and_watch
from gpuslice.objects.pod_details import PodDetails
from gpuslice.runtime.errors import Failure
from gpuslice.runtime.program import command, for_each, run, running
from gpuslice_cli.localcluster.cluster import LocalCluster

Json = dict[str, Any]
_BURST = 40
_PATIENCE_SECONDS = 120


class Run(NamedTuple):
    pods: int
    rate: float
    writes: Counter[str]


class _Timed(Decisions):
    # When a pod was first seen to be nominated or bound.
    started = 0.0

    def changed(self, pod: PodDetails) -> None:
        if not self.started and (pod.spec.node_name or pod.status.nominated_node_name):
            self.started = time.monotonic()
        super().changed(pod)


class Setup:
    """Pods are created first, so that only the scheduler and what it calls are timed."""

    def __init__(self, cluster: LocalCluster) -> None:
        self._cluster = cluster
        self._file = cluster.folder / "scheduler-config.json"
        self.config = json.loads(self._file.read_bytes())
        self._runs = 0

    async def run(
        self, count: int, config: Json, make: Callable[[str, random.Random], Json]
    ) -> Run:
        api, scheduler = self._cluster.api, self._cluster.processes["kube-scheduler"]
        scheduler.kill()
        self._runs += 1
        chance = random.Random(1)
        pods = [make(f"run-{self._runs}-{number}", chance) for number in range(count)]
        await for_each(pods, lambda pod: api.call("POST", PODS, pod), 16)
        decisions, times = _Timed(api), list[float]()
        bound = [decisions.bound(pod["metadata"]["name"]) for pod in pods]
        for each in bound:
            each.add_done_callback(lambda _: times.append(time.monotonic()))
        before = await self._writes()
        self._file.write_text(json.dumps(config))
        async with running(list_and_watch(api, PODS, PodDetails, decisions)):
            await settle(self._cluster)
            if decisions.started:
                raise Failure("a pod was nominated before the scheduler had started")
            scheduler.start()
            await asyncio.wait(bound, timeout=_PATIENCE_SECONDS)
            if len(times) < 2:
                raise Failure(f"{len(times)} of {count} pods were bound")
            ended = times[-1] if len(times) == count else time.monotonic()
        # For the last Events.
        await asyncio.sleep(1)
        rate = (len(times) - 1) / (ended - decisions.started)
        run = Run(len(times), rate, await self._writes() - before)
        scheduler.kill()
        await asyncio.sleep(1)
        await api.call("DELETE", PODS, fleet.NOW)
        return run

    async def _writes(self) -> Counter[str]:
        text = (await self._cluster.api.call("GET", "/metrics")).decode()
        lines = (line for line in text.splitlines() if line.startswith("apiserver_request_total"))
        writes = Counter[str]()
        for family in text_string_to_metric_families("\n".join(lines)):
            for _, labels, value, *_ in family.samples:
                # Leases are the API server's own heartbeat.
                if (
                    labels["verb"] in ("POST", "PUT", "PATCH", "APPLY", "DELETE")
                    and labels["resource"] != "leases"
                ):
                    writes[f"{labels['resource']}/{labels['subresource']}".strip("/")] += int(value)
        return writes


def _on(node: str, pod: Json, scheduler: str) -> Json:
    pod["spec"] |= {
        "schedulerName": scheduler,
        "nodeSelector": {"kubernetes.io/hostname": node} if node else {},
    }
    return pod


def _without_a_gpu(name: str, chance: random.Random) -> Json:
    return _on("", fleet.pod(name, chance), "alone")


def _with_gpuslice(node: str = "") -> Callable[[str, random.Random], Json]:
    return lambda name, chance: _on(
        node, fleet.pod(name, chance, (4000, 0) if node else fleet.share(chance)), "gpuslice"
    )


def _with_hami(node: str = "") -> Callable[[str, random.Random], Json]:
    def make(name: str, chance: random.Random) -> Json:
        limits = hami.limits(*((4000, 0) if node else fleet.share(chance)))
        pod = fleet.pod(name, chance)
        # This keeps the pod from our webhook too.
        pod["metadata"]["labels"] = {"hami.io/webhook": "ignore"}
        pod["spec"]["containers"][0]["resources"]["limits"] = limits
        return _on(node, pod, "hami")

    return make


def _show(label: str, run: Run) -> None:
    writes = ", ".join(f"{count / run.pods:.2f} {what}" for what, count in run.writes.most_common())
    print(
        f"{label:22}{run.rate:7.1f} pods/s ({run.pods} bound); writes a pod: {writes}", flush=True
    )


async def _hami_runs(
    cluster: LocalCluster, setup: Setup, program: Path, nodes: int, counts: dict[str, int]
) -> dict[str, Run]:
    """It runs only for these, so that it costs the others nothing."""
    async with hami.hami(cluster, program, fleet.group(nodes).names()) as extender:
        theirs = setup.config | {"extenders": [extender], "profiles": [{"schedulerName": "hami"}]}
        return {
            _label("HAMi", node): await setup.run(count, theirs, _with_hami(node))
            for node, count in counts.items()
        }


def _label(who: str, node: str) -> str:
    return f"{who}, one node" if node else who


async def measure(
    nodes: int, count: int, turns: int, program: Path | None, one_node: bool = False
) -> dict[str, list[float]]:
    # By the node that the pods select.
    counts = {"": count} | ({"fleet-0": _BURST} if one_node else {})
    rates = defaultdict[str, list[float]](list)
    async with fleet.cluster_of(nodes) as cluster:
        setup = Setup(cluster)
        profile = setup.config["profiles"][1] | {"schedulerName": "alone"}
        alone = setup.config | {"extenders": [], "profiles": [profile]}
        baselines = {
            "no extender": alone,
            "default profile": alone | {"profiles": [{"schedulerName": "alone"}]},
        }
        for _ in range(turns):
            # Or its watch would take CPU from the others.
            with paused(cluster.processes["extender"]):
                runs = await _hami_runs(cluster, setup, program, nodes, counts) if program else {}
                for label, config in baselines.items():
                    runs[label] = await setup.run(count, config, _without_a_gpu)
            await settle(cluster)
            for node, pods in counts.items():
                runs[_label("gpuslice", node)] = await setup.run(
                    pods, setup.config, _with_gpuslice(node)
                )
            for label, result in runs.items():
                _show(label, result)
                rates[label].append(result.rate)
    _report(rates, nodes)
    return rates


def _report(rates: dict[str, list[float]], nodes: int) -> None:
    print(f"At {nodes} nodes:")
    for label, own in rates.items():
        print(f"{label:22}{spread(own, 1)} pods/s")
    for ours, other in (
        ("gpuslice", "no extender"),
        ("gpuslice", "default profile"),
        ("gpuslice", "HAMi"),
        ("gpuslice, one node", "HAMi, one node"),
    ):
        if other in rates:
            print(f"gpuslice over {other}: {spread(ratios(rates[ours], rates[other]))}")


def main(
    hami_scheduler: Annotated[
        Path | None, typer.Argument(exists=True, dir_okay=False, help="HAMi's scheduler program.")
    ] = None,
    nodes: Annotated[int, typer.Option(min=1, help="Of 8 GPUs each.")] = 1000,
    pods: Annotated[int, typer.Option(min=2)] = 500,
    turns: Annotated[int, typer.Option(min=1)] = TURNS,
    one_node: Annotated[
        bool, typer.Option(help=f"Also time {_BURST} pods that select the same node.")
    ] = False,
) -> None:
    program = hami_scheduler and hami_scheduler.absolute()
    run(measure(nodes, pods, turns, program, one_node), stopped_status=130)


if __name__ == "__main__":
    command(main)()
