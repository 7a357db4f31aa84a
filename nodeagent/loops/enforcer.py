"""Acts on the watchdog's verdicts: Events, and evictions through the Eviction API."""

import asyncio
import time
from collections.abc import Sequence
from typing import NamedTuple, NoReturn

from gpuslice.gpus.inventory import Gpu
from gpuslice.kube.client import Api
from gpuslice.kube.events import Events
from gpuslice.kube.eviction import Outcome, evict
from gpuslice.objects.pod import Metadata
from gpuslice.objects.units import MIB
from nodeagent.core.settings import NodeSettings
from nodeagent.core.shares import Share
from nodeagent.core.usage import Usage, Use
from nodeagent.core.watchdog import OVER_LIMIT, Excess, Watchdog
from nodeagent.loops.spare_evictor import SpareEvictor
from nodeagent.metrics import Counters

# The same message about the same pod is an Event only this often.
_QUIET_SECONDS = 600


class Scene(NamedTuple):
    """A GPU as it is offered, its latest reading, and its shares as they are now."""

    gpu: Gpu
    usage: Usage
    shares: Sequence[Share]
    # Whether a container is waiting for some of its own share.
    is_starved: bool = False


class Enforcer:
    def __init__(
        self,
        api: Api,
        events: Events,
        counters: Counters,
        settings: NodeSettings,
        stale_seconds: float,
    ) -> None:
        self._api, self._events, self._counters = api, events, counters
        self._settings, self._stale_seconds = settings, stale_seconds
        self._watchdogs: dict[str, Watchdog] = {}
        self._spare_evictors: dict[str, SpareEvictor] = {}
        self._said_at: dict[tuple[str, str], float] = {}
        self._scenes: Sequence[Scene] = ()
        self._work = asyncio.Event()

    def consider(self, scenes: Sequence[Scene]) -> None:
        self._scenes = scenes
        self._work.set()

    async def run(self) -> NoReturn:
        while True:
            await self._work.wait()
            self._work.clear()
            await self.act(self._scenes)

    async def act(self, scenes: Sequence[Scene]) -> None:
        earlier, self._spare_evictors = self._spare_evictors, {}
        for gpu, usage, shares, is_starved in scenes:
            if any(share.is_spare for share in shares):
                evictor = self._spare_evictors[gpu.id] = earlier.get(gpu.id) or SpareEvictor(
                    self._api, self._events, self._counters, self._stale_seconds
                )
                await evictor.act(gpu, usage, shares, is_starved=is_starved)
        for gpu, usage, _, is_starved in scenes:
            if usage.uses:
                await self._watch(gpu.id, usage, is_starved)

    async def _watch(self, gpu: str, usage: Usage, is_starved: bool) -> None:
        if gpu not in self._watchdogs:
            self._watchdogs[gpu] = Watchdog(self._settings, self._stale_seconds)
        watchdog, now = self._watchdogs[gpu], time.monotonic()
        if not watchdog.is_fresh(usage, now):
            return
        verdict = watchdog.judge(usage, now, is_starved=is_starved)
        for use in verdict.newly_over:
            self._say(use.share.pod, "GPUMemoryOverLimit", _describe(use))
        if verdict.victim:
            await self._evict(verdict.victim, verdict.cause, watchdog)
        self._counters.judged.labels(gpu).inc()

    async def _evict(self, victim: Excess, cause: str, watchdog: Watchdog) -> None:
        pod = victim.pod
        why = "it stays past its limit" if cause == OVER_LIMIT else "the GPU has run short"
        why += f". {_describe(victim.use)}"
        if self._settings.watchdog == "observe":
            if self._say(pod, "GPUWouldEvict", f"The pod would be evicted, as {why}"):
                self._counters.evictions.labels(cause, "observed").inc()
            return
        eviction = await evict(self._api, pod, timeout_seconds=self._stale_seconds)
        if eviction.outcome is Outcome.EVICTED:
            self._counters.evictions.labels(cause, "evicted").inc()
            self._say(pod, "GPUEvicted", f"The pod is evicted, as {why}")
        if eviction.is_done:
            # It may be on other GPUs too.
            for other in self._watchdogs.values():
                other.note_eviction(pod.uid, time.monotonic())
            return
        # With no clear answer it may yet go, so the next in line must not follow it.
        if eviction.outcome is Outcome.REFUSED:
            watchdog.spare(pod.uid, time.monotonic())
        self._counters.evictions.labels(cause, "refused").inc()
        self._say(pod, "GPUEvictionRefused", f"The pod should go, as {why}. But: {eviction.cause}")

    def _say(self, pod: Metadata, reason: str, message: str) -> bool:
        now = time.monotonic()
        self._said_at = {key: at for key, at in self._said_at.items() if now - at < _QUIET_SECONDS}
        if (pod.uid, reason) in self._said_at:
            return False
        self._said_at[pod.uid, reason] = now
        self._events.record("Pod", pod, reason, message)
        return True


def _describe(use: Use) -> str:
    share = use.share
    return (
        f"Container {share.container} uses {(use.memory or 0) // MIB} MiB of GPU {share.gpu}; "
        f"its share is {share.memory // MIB} MiB and its limit {share.limit // MIB} MiB"
    )
