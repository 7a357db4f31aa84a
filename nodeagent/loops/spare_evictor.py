"""Evicts spare pods as soon as the pods with a share need their memory."""

import time
from collections.abc import Sequence

from gpuslice.gpus.inventory import Gpu
from gpuslice.kube.client import Api
from gpuslice.kube.events import Events
from gpuslice.kube.eviction import Outcome, delete_past_budgets, evict
from gpuslice.objects.pod import Metadata
from gpuslice.requests.spare import GRACE_SECONDS
from gpuslice.runtime.program import for_each
from nodeagent.core.shares import Share
from nodeagent.core.spare import held_in, room_for_spare_pods, spare_victims
from nodeagent.core.usage import Usage
from nodeagent.core.watchdog import SPARE
from nodeagent.metrics import Counters

_AT_ONCE = 8
# An owner is waiting, and the webhook that approves an eviction may be down.
_TIMEOUT_SECONDS = 2


class SpareEvictor:
    """One GPU's."""

    def __init__(self, api: Api, events: Events, counters: Counters, stale_seconds: float) -> None:
        self._api, self._events, self._counters = api, events, counters
        self._stale_seconds = stale_seconds
        self._evicted: set[str] = set()
        self._seen_at = time.monotonic()
        # A sign of hunger may be from before the last victim had gone.
        self._crowded_at = 0.0

    async def act(
        self, gpu: Gpu, usage: Usage, shares: Sequence[Share], *, is_starved: bool
    ) -> None:
        now, held = time.monotonic(), held_in(usage)
        running = (share for share, _, _ in usage.uses if share.container_id)
        if all(share.is_spare or share.container_id in held for share in running):
            self._seen_at = max(self._seen_at, usage.at)
        self._evicted &= {share.pod.uid for share in shares}
        if self._evicted:
            self._crowded_at = now
        is_blind = now > self._seen_at + self._stale_seconds
        room = room_for_spare_pods(
            gpu, usage.forgotten() if is_blind else usage, shares, is_blind=is_blind
        )
        is_starved = is_starved and usage.at > self._crowded_at
        victims = spare_victims(shares, room, self._evicted, is_starved=is_starved)
        await for_each(victims, self._evict, _AT_ONCE)

    async def _evict(self, pod: Metadata) -> None:
        api, why = self._api, "it is a spare pod, and the pods with a share need its GPU memory"
        result = await evict(
            api, pod, grace_seconds=GRACE_SECONDS, timeout_seconds=_TIMEOUT_SECONDS
        )
        if not result.is_done:
            result = await delete_past_budgets(api, pod)
        if result.is_done:
            self._evicted.add(pod.uid)
        else:
            self._counters.evictions.labels(SPARE, "refused").inc()
            message = f"The pod should go, as {why}. But: {result.cause}"
            self._events.record_once("v1", "Pod", pod, "GPUEvictionRefused", message)
        if result.outcome is Outcome.EVICTED:
            self._counters.evictions.labels(SPARE, "evicted").inc()
            self._events.record("Pod", pod, "GPUSpareEvicted", f"Evicted, as {why}")
