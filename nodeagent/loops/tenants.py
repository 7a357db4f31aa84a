"""The unfinished pods of this node."""

import asyncio
import contextlib
from collections.abc import Callable
from typing import NoReturn

from gpuslice.kube import paths
from gpuslice.kube.client import Api
from gpuslice.kube.watch import follow
from nodeagent.core.shares import Share, shares_of
from nodeagent.core.tenant import Tenant


class Tenants:
    def __init__(self) -> None:
        self.by_uid: dict[str, Tenant] = {}
        self.complete = False
        self._shares: dict[str, list[Share]] | None = None
        self.on_departure: list[Callable[[], None]] = []
        self._news = asyncio.Event()

    async def run(self, api: Api, node: str) -> NoReturn:
        await follow(api, paths.PODS, Tenant, self, f"spec.nodeName={node},{paths.UNFINISHED}")

    async def listing(self) -> None:
        while not self.complete:
            self._news.clear()
            await self._news.wait()

    async def find(self, uid: str, seconds: float) -> Tenant | None:
        """The kubelet can learn of a pod before we do."""
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(seconds):
                while not self.complete or uid not in self.by_uid:
                    self._news.clear()
                    await self._news.wait()
                return self.by_uid[uid]
        return None

    def shares_on(self, gpu: str) -> list[Share]:
        if self._shares is None:
            self._shares = {}
            for pod in self.by_uid.values():
                for share in shares_of(pod):
                    self._shares.setdefault(share.gpu, []).append(share)
        return self._shares.get(gpu, [])

    def is_gone(self, uid: str) -> bool:
        return self.complete and uid not in self.by_uid

    def changed(self, pod: Tenant) -> None:
        self.by_uid[pod.metadata.uid] = pod
        self._shares = None
        self._news.set()

    def deleted(self, pod: Tenant) -> None:
        self.by_uid.pop(pod.metadata.uid, None)
        self._announce()

    def listed(self, uids: set[str]) -> None:
        self.by_uid = {uid: self.by_uid[uid] for uid in uids}
        self.complete = True
        self._announce()

    def _announce(self) -> None:
        self._shares = None
        self._news.set()
        for listener in self.on_departure:
            listener()
