"""The webhook and filter calls of an ordinary pod, sent straight to the extender and timed."""

import asyncio
import contextlib
import random
import time
from collections.abc import AsyncIterator

import aiohttp
import msgspec

from benchmarks import fleet
from gpuslice.runtime.errors import Failure
from gpuslice_cli.localcluster.cluster import LocalCluster

# A stall is understated by at most this.
_PAUSE_SECONDS = 0.005


class Probes:
    def __init__(
        self, cluster: LocalCluster, session: aiohttp.ClientSession, nodes: list[str]
    ) -> None:
        self._session = session
        pod = fleet.pod("probe", random.Random(0), (1000, 0))
        pod["metadata"] |= {"namespace": "default", "uid": "probe"}
        review = {"uid": "probe", "operation": "CREATE", "namespace": "default", "object": pod}
        # The URL, the body, and what a good reply has.
        self._calls = {
            "webhook": (f"{cluster.webhook_url}/admit", {"request": review}, b'"allowed":true'),
            "filter": (f"{cluster.extender_url}/filter", {"Pod": pod, "NodeNames": nodes}, b'":["'),
        }

    @contextlib.asynccontextmanager
    async def timing(self) -> AsyncIterator[dict[str, float]]:
        """After the block, the longest call of each kind, in seconds."""
        longest, is_over = dict.fromkeys(self._calls, 0.0), False

        async def keep_calling(kind: str) -> None:
            url, content, expected = self._calls[kind]
            body = msgspec.json.encode(content)
            while not is_over:
                started = time.perf_counter()
                async with self._session.post(url, data=body, ssl=False) as response:
                    reply = await response.read()
                longest[kind] = max(longest[kind], time.perf_counter() - started)
                if expected not in reply:
                    raise Failure(f"the ordinary pod's {kind} call failed: {reply[:300]!r}")
                await asyncio.sleep(_PAUSE_SECONDS)

        callers = asyncio.gather(*map(keep_calling, self._calls))
        try:
            yield longest
        finally:
            # A call that is still waiting may be the longest.
            is_over = True
            await callers
