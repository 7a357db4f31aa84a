"""Made-up use for the pods of simulated nodes: each rises and falls at a pace of its own."""

import asyncio
import math
import time
import zlib
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path

import msgspec
from aiohttp import web
from msgspec.structs import replace
from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4, CollectorRegistry, Metric, generate_latest
from prometheus_client.registry import Collector

from gpuslice.access.gate import Gate
from gpuslice.allocations.claims import ResourceClaim
from gpuslice.gpus.inventory import Gpu, Inventory
from gpuslice.kube import paths
from gpuslice.kube.client import Api
from gpuslice.kube.watch import FROM_CACHE, list_all
from gpuslice.objects.pod import Metadata
from gpuslice.objects.pod_details import PodDetails
from gpuslice.objects.units import ALL_CORES, MIB
from gpuslice.runtime.metricchoice import ChosenMetrics
from nodeagent.core.claimed import Prepared, claim_shares
from nodeagent.core.device import Device, Gauges
from nodeagent.core.report import IdlenessOf, report
from nodeagent.core.shares import Share, shares_of
from nodeagent.core.usage import Usage, Use
from nodeagent.devices.simulated import device_of
from nodeagent.metrics import GpuMetrics
from nodeagent.simulation.idling import is_idle

# On a pod: it holds that many MiB on each GPU, and all the compute that it can get.
HOLDS = "simulation.gpuslice.io/holds-mib"


def held_by(pod: Metadata) -> int | None:
    """Returns bytes."""
    held = pod.annotations.get(HOLDS, "")
    return int(held) * MIB if held.isdecimal() and len(held) < 10 else None


def agent_routes(
    api: Api,
    gate: Gate,
    inventories: Mapping[str, Inventory],
    idleness_of: IdlenessOf,
    metrics_config: Path | None,
) -> list[web.RouteDef]:
    """Serves each node's use, and the metrics of all of them together."""
    chosen = ChosenMetrics(CollectorRegistry(), metrics_config)

    async def usage(request: web.Request) -> web.Response:
        await gate.check_usage(request)
        if (node := request.query.get("node", "")) not in inventories:
            raise web.HTTPNotFound
        pods = await _running_pods(api, f"spec.nodeName={node}")
        usages, claims = await _usages_of(api, pods, inventories[node].gpus)
        return web.Response(body=msgspec.json.encode(report(usages, claims, idleness_of)))

    async def metrics(request: web.Request) -> web.Response:
        await gate.check_metrics(request)
        pods, scrape = defaultdict[str, list[PodDetails]](list), _Scrape(chosen)
        for pod in await _running_pods(api):
            pods[pod.spec.node_name].append(pod)
        for node, inventory in list(inventories.items()):
            scrape.add(node, (await _usages_of(api, pods[node], inventory.gpus))[0])
            # The same loop runs every node's kubelet.
            await asyncio.sleep(0)
        body = await asyncio.to_thread(generate_latest, scrape)
        return web.Response(body=body, headers={"Content-Type": CONTENT_TYPE_PLAIN_0_0_4})

    return [web.get("/usage", usage), web.get("/metrics", metrics)]


class _Scrape(Collector):
    """Joins the metrics that the agents of several nodes would export."""

    def __init__(self, chosen: ChosenMetrics) -> None:
        self._chosen = chosen
        self._families: dict[str, Metric] = {}

    def add(self, node: str, usages: Sequence[Usage]) -> None:
        own = GpuMetrics(node, math.inf, self._chosen, as_hami=False)
        by_gpu = {usage.gpu.id: usage for usage in usages}
        devices = {gpu: _device_with(usage) for gpu, usage in by_gpu.items()}
        own.show([usage.gpu for usage in usages], devices, by_gpu)
        for family in own.collect():
            if (joined := self._families.setdefault(family.name, family)) is not family:
                joined.samples += family.samples

    def collect(self) -> Iterable[Metric]:
        return (f for name, f in self._families.items() if self._chosen.choice.exports(name))


def _device_with(usage: Usage) -> Device:
    memory, load = sum(u.memory or 0 for u in usage.uses), sum(u.load or 0 for u in usage.uses)
    return replace(device_of(usage.gpu), gauges=Gauges(memory, min(load, 1)))


async def _running_pods(api: Api, *fields: str) -> list[PodDetails]:
    selector = ",".join((*fields, "status.phase=Running"))
    return await list_all(api, paths.PODS, PodDetails, {"fieldSelector": selector, **FROM_CACHE})


async def _usages_of(
    api: Api, pods: Sequence[PodDetails], gpus: Sequence[Gpu]
) -> tuple[list[Usage], dict[str, Prepared]]:
    """Returns the use of one node's GPUs, and the claims on them."""
    claims = await _claims_of(api, pods, gpus)
    shares = [share for pod in pods for share in shares_of(pod, gpus)]
    shares += claim_shares(claims.values(), pods)
    lasting = {(pod.metadata.uid, name) for pod in pods for name in pod.lasting()}
    shares = [s._replace(container_id="simulated") for s in shares if s.key[:2] in lasting]
    return [usage_of(gpu, [s for s in shares if s.gpu == gpu.id]) for gpu in gpus], claims


async def _claims_of(
    api: Api, pods: Sequence[PodDetails], gpus: Sequence[Gpu]
) -> dict[str, Prepared]:
    claims = {}
    for key in {
        (pod.metadata.namespace, name) for pod in pods for name in pod.claim_names.values()
    }:
        if claim := await api.find(paths.claim(*key), ResourceClaim):
            claimed = tuple(filter(None, (each.on(gpus) for each in claim.results)))
            claims[claim.metadata.uid] = Prepared(1, *key, claim.metadata.uid, claimed)
    return claims


def usage_of(gpu: Gpu, shares: Sequence[Share], *, at_peak: bool = False) -> Usage:
    uses = [_use(share, len(shares), at_peak) for share in shares]
    free = gpu.memory_mib * MIB - sum(use.memory or 0 for use in uses)
    return Usage(gpu, time.monotonic(), uses, 0, free)


def _use(share: Share, neighbours: int, at_peak: bool) -> Use:
    compute = 0 if is_idle(share.pod) else share.cores / ALL_CORES or 0.5 / neighbours
    if (held := held_by(share.pod)) is not None:
        return Use(share, held, compute)
    seed = zlib.crc32(share.pod.name.encode())
    wave = 1 if at_peak else (1 + math.sin(time.time() / (4 + seed % 7) + seed)) / 2
    peak = 0.35 + 0.6 * (seed % 101) / 100
    return Use(share, int(share.limit * peak * (0.6 + 0.4 * wave)), compute * (0.4 + 0.6 * wave))
