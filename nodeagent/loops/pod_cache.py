"""The unfinished pods of this node, and the claims that have been prepared for them."""

import asyncio
import contextlib
from collections.abc import Callable
from typing import NoReturn, TypeVar

from gpuslice.allocations.records import record_of
from gpuslice.gpus.inventory import Gpu
from gpuslice.kube import paths
from gpuslice.kube.client import Api
from gpuslice.kube.watch import list_and_watch
from gpuslice.objects.pod_details import PodDetails
from nodeagent.core.claimed import Prepared, claim_shares
from nodeagent.core.shares import Share, shares_of

T = TypeVar("T")


class PodCache:
    def __init__(self) -> None:
        self.by_uid: dict[str, PodDetails] = {}
        self.claims: dict[str, Prepared] = {}
        self.complete = False
        self.changes = 0
        self.on_change: Callable[[], None] = lambda: None
        self._gpus: tuple[Gpu, ...] = ()
        # Of the pods that have a record. Read on arrival, where the watch contains a failure.
        self._recorded: dict[str, list[Share]] = {}
        self._shares: dict[str, list[Share]] | None = None
        self._changed = asyncio.Event()

    async def run(self, api: Api, node: str) -> NoReturn:
        await list_and_watch(
            api, paths.PODS, PodDetails, self, f"spec.nodeName={node},{paths.UNFINISHED}"
        )

    async def listing(self) -> None:
        await self.until(lambda: True, None)

    async def find(self, uid: str, seconds: float) -> PodDetails | None:
        """The kubelet can learn of a pod before we do."""
        return await self.until(lambda: self.by_uid.get(uid), seconds)

    async def until(self, found: Callable[[], T], seconds: float | None) -> T | None:
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(seconds):
                while not self.complete or not (value := found()):
                    self._changed.clear()
                    await self._changed.wait()
                return value
        return None

    def shares_of(self, pod: PodDetails) -> list[Share]:
        return self._by_pod().get(pod.metadata.uid, [])

    def shares_on(self, gpu: str) -> list[Share]:
        return [share for shares in self._by_pod().values() for share in shares if share.gpu == gpu]

    def with_gpus(self) -> list[PodDetails]:
        pods = self.by_uid.items()
        return [pod for uid, pod in pods if uid in self._recorded or self.shares_of(pod)]

    def with_shares(self) -> list[PodDetails]:
        """Returns the pods with our shares or HAMi's. An unreadable record might hold anything."""
        return [pod for uid, pod in self.by_uid.items() if uid in self._recorded]

    def claims_in_use(self) -> list[Prepared]:
        return [each for each in self.claims.values() if each.pods_among(self.by_uid.values())]

    def is_gone(self, uid: str) -> bool:
        """Takes a pod or a claim."""
        return self.complete and uid not in self.by_uid and uid not in self.claims

    def set_claims(self, claims: dict[str, Prepared]) -> None:
        self.claims = claims
        self._announce()

    def set_gpus(self, gpus: tuple[Gpu, ...]) -> None:
        """HAMi's ids are matched to these."""
        if gpus != self._gpus:
            self._gpus, self._shares = gpus, None
            self._recorded = {uid: shares_of(self.by_uid[uid], gpus) for uid in self._recorded}

    def changed(self, pod: PodDetails) -> None:
        if record_of(pod) is None:
            self._recorded.pop(pod.metadata.uid, None)
        else:
            self._recorded[pod.metadata.uid] = shares_of(pod, self._gpus)
        self.by_uid[pod.metadata.uid] = pod
        self._announce()

    def deleted(self, pod: PodDetails) -> None:
        self.by_uid.pop(pod.metadata.uid, None)
        self._recorded.pop(pod.metadata.uid, None)
        self._announce()

    def listed(self, uids: set[str]) -> None:
        self.by_uid = {uid: pod for uid, pod in self.by_uid.items() if uid in uids}
        self._recorded = {uid: own for uid, own in self._recorded.items() if uid in uids}
        self.complete = True
        self._announce()

    def _by_pod(self) -> dict[str, list[Share]]:
        if self._shares is None:
            self._shares = {uid: list(self._recorded.get(uid, ())) for uid in self.by_uid}
            for share in claim_shares(self.claims.values(), list(self.by_uid.values())):
                self._shares[share.pod.uid].append(share)
        return self._shares

    def _announce(self) -> None:
        self._shares = None
        self.changes += 1
        self._changed.set()
        self.on_change()
