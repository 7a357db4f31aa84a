"""Reaches the extender and the agents through the API server, and so with the caller's rights."""

import asyncio
import contextlib
import re
from collections.abc import Mapping

import aiohttp
import msgspec

from gpuslice.access import passes
from gpuslice.gpus.readings import NodeReading, Readings
from gpuslice.kube import paths
from gpuslice.kube.client import Api, ApiError, Query
from gpuslice.runtime.program import for_each

# Each is a call of its own.
MOST_AGENTS = 200
_AT_ONCE = 16
_READING_SECONDS = 2


async def fetch(
    api: Api, address: str, route: str, query: Query | None = None, with_pass: str = ""
) -> bytes:
    """The address is NAMESPACE/pods/NAME:PORT, the same with services, or a local URL."""
    headers = {passes.HEADER: with_pass} if with_pass else {}
    if proxied := re.fullmatch(r"([a-z0-9-]+)/(pods|services)/([a-z0-9][a-z0-9.-]*:\w+)", address):
        path = f"{paths.namespaced(proxied[1], proxied[2])}/{proxied[3]}/proxy{route}"
        return await api.call("GET", path, query=query, headers=headers)
    # The API server relays nothing to loopback.
    if not (api.is_on_loopback and re.fullmatch(r"http://127\.0\.0\.1:[0-9]+", address)):
        raise ApiError(0, "it has no address that can be reached")
    timeout = aiohttp.ClientTimeout(total=api.timeout)
    try:
        async with aiohttp.request(
            "GET",
            address + route,
            params=query,
            headers=headers,
            timeout=timeout,
            allow_redirects=False,
        ) as response:
            if response.status != 200:
                raise ApiError(response.status, (await response.text(errors="replace")).strip())
            return await response.read()
    except (aiohttp.ClientError, TimeoutError) as error:
        raise ApiError(0, f"no answer from {address}: {error}") from None


async def readings(api: Api, agents: Mapping[str, str], with_pass: str = "") -> Readings:
    """Takes each agent's address by node. One that does not answer in time is left out."""
    found: Readings = {}

    async def read(node: str) -> None:
        with contextlib.suppress(ApiError, msgspec.DecodeError):
            answer = await fetch(api, agents[node], "/usage", {"node": node}, with_pass)
            found[node] = msgspec.json.decode(answer, type=NodeReading)

    with contextlib.suppress(TimeoutError):
        async with asyncio.timeout(_READING_SECONDS + len(agents) / 100):
            await for_each(list(agents)[:MOST_AGENTS], read, _AT_ONCE)
    return found
