"""The GPUs that the extenders have reserved, as their metrics and Events tell."""

import asyncio
from collections.abc import Sequence

import aiohttp
from prometheus_client.parser import text_string_to_metric_families

from benchmarks.recount import GpuKey, Json
from gpuslice.kube.client import Api

_RESERVED, _LEADER = "gpuslice_gpu_reserved", "gpuslice_leader"
# A paused replica never answers.
_TIMEOUT = aiohttp.ClientTimeout(total=2)


async def reserved_by_leaders(urls: Sequence[str]) -> list[set[GpuKey]]:
    """For a moment there can be no leader, or one that has yet to learn of its successor."""
    return [each for each in await asyncio.gather(*map(_reserved, urls)) if each is not None]


async def count_announced(api: Api) -> int:
    events = await api.get("/api/v1/events", Json, {"fieldSelector": "reason=GPUReserved"})
    return sum(event.get("count") or 1 for event in events["items"])


async def _reserved(url: str) -> set[GpuKey] | None:
    try:
        async with aiohttp.request("GET", url, timeout=_TIMEOUT) as response:
            lines = (await response.text()).splitlines()
    except (aiohttp.ClientError, TimeoutError):
        return None
    wanted = "\n".join(line for line in lines if line.startswith((_RESERVED, _LEADER)))
    families = text_string_to_metric_families(wanted)
    samples = [sample for family in families for sample in family.samples if sample.value]
    if not any(sample.name == _LEADER for sample in samples):
        return None
    # A GPU with dynamic MIG is reserved whole.
    reserved = (each.labels for each in samples if each.name == _RESERVED)
    return {(each["node"], each["gpu"].partition("/")[0]) for each in reserved}
