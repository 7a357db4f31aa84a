"""Made-up use for the pods of simulated nodes: each rises and falls at a pace of its own."""

import math
import time
import zlib
from collections.abc import Mapping, Sequence

import msgspec
from aiohttp import web

from gpuslice.access.gate import Gate
from gpuslice.allocations.claims import ResourceClaim
from gpuslice.gpus.inventory import Gpu, Inventory
from gpuslice.kube import paths
from gpuslice.kube.client import Api
from gpuslice.kube.watch import FROM_CACHE, list_all
from gpuslice.objects.pod import Metadata
from gpuslice.objects.pod_details import PodDetails
from gpuslice.objects.units import ALL_CORES, MIB
from nodeagent.core.claimed import Prepared, claim_shares
from nodeagent.core.report import IdlenessOf, report
from nodeagent.core.shares import Share, shares_of
from nodeagent.core.usage import Usage, Use
from nodeagent.simulation.idling import is_idle

# On a pod: it holds that many MiB on each GPU, and all the compute that it can get.
HOLDS = "simulation.gpuslice.io/holds-mib"


def held_by(pod: Metadata) -> int | None:
    """In bytes."""
    held = pod.annotations.get(HOLDS, "")
    return int(held) * MIB if held.isdecimal() and len(held) < 10 else None


def usage_route(
    api: Api, gate: Gate, inventories: Mapping[str, Inventory], idleness_of: IdlenessOf
) -> web.RouteDef:
    async def answer(request: web.Request) -> web.Response:
        await gate.check_usage(request)
        if (node := request.query.get("node", "")) not in inventories:
            raise web.HTTPNotFound
        gpus = inventories[node].cards
        query = {
            "fieldSelector": f"spec.nodeName={node},status.phase=Running",
            **FROM_CACHE,
        }
        pods = await list_all(api, paths.PODS, PodDetails, query)
        claims = await _claims_of(api, pods, gpus)
        shares = [share for pod in pods for share in shares_of(pod, gpus)]
        shares += claim_shares(claims.values(), pods)
        lasting = {(pod.metadata.uid, name) for pod in pods for name in pod.lasting()}
        shares = [
            each._replace(container_id="simulated") for each in shares if each.key[:2] in lasting
        ]
        usages = (usage_of(gpu, [each for each in shares if each.gpu == gpu.id]) for gpu in gpus)
        return web.Response(body=msgspec.json.encode(report(usages, claims, idleness_of)))

    return web.get("/usage", answer)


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
