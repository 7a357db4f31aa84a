"""Brings the limits of resized containers up to date, and says when one has fallen for good."""

import logging
import time
from collections.abc import Mapping, Sequence

from gpuslice.allocations.resizing import acknowledgement
from gpuslice.gpus.inventory import Gpu
from gpuslice.objects import names
from gpuslice.objects.pod_details import PodDetails
from gpuslice.objects.units import MIB
from nodeagent.core.shares import limit_mib
from nodeagent.core.shrinking import Shrink, shrinks_of
from nodeagent.core.usage import Usage
from nodeagent.devices.protocol import Cap
from nodeagent.host.limiter_files import LimiterFiles
from nodeagent.loops.pod_cache import PodCache

log = logging.getLogger(__name__)

Shrinks = Mapping[tuple[str, str], Shrink]


class Resizing:
    def __init__(self, files: LimiterFiles, pod_cache: PodCache, stale_seconds: float) -> None:
        self._files, self._pod_cache, self._stale_seconds = files, pod_cache, stale_seconds
        # By acknowledgement, when the limits fell.
        self._fell_at: dict[str, float] = {}
        self._caps: list[Cap] = []
        # For the GPUNode. The extender frees the room of these.
        self.shrunk: tuple[str, ...] = ()

    def update(self, gpus: Sequence[Gpu], usages: Mapping[str, Usage]) -> None:
        fell_at, self._fell_at, self._caps, shrunk = self._fell_at, {}, [], []
        for pod in self._pod_cache.with_shares():
            if names.RESIZE not in pod.metadata.annotations:
                continue
            name, shrinks = acknowledgement(pod.metadata), shrinks_of(pod, gpus)
            fresh_since = time.monotonic() - self._stale_seconds
            falls = bool(shrinks) and (
                name in fell_at or _allowed(pod, shrinks, usages, fresh_since)
            )
            if not self._write(pod, shrinks, falls=falls) or not falls:
                continue
            self._fell_at[name] = fell_at.get(name) or time.monotonic()
            # The container may have taken more just before its limit fell.
            if name in self.shrunk or _allowed(pod, shrinks, usages, self._fell_at[name]):
                shrunk.append(name)
        self.shrunk = tuple(sorted(shrunk))

    def with_own_caps(self, caps: list[Cap]) -> list[Cap]:
        """A container that has grown to a whole GPU needs one too, to lift its last."""
        own = {cap.pod_uid for cap in self._caps}
        return [cap for cap in caps if cap.pod_uid not in own] + self._caps

    def _write(self, pod: PodDetails, shrinks: Shrinks, *, falls: bool) -> bool:
        """Tells whether all were written."""
        for share in self._pod_cache.shares_of(pod):
            has = wanted = share.memory, share.limit, share.cores
            if shrink := shrinks.get((share.container, share.gpu)):
                wanted = (
                    shrink.after.memory_mib * MIB,
                    limit_mib(shrink.after) * MIB,
                    shrink.after.cores,
                )
            if share.container_id:
                limit = wanted[1] if falls else share.limit
                self._caps.append(Cap(share.gpu, share.pod.uid, share.container_id, limit))
            # An earlier agent may have let an amount fall, and said so. So none is raised again.
            amounts = [
                new if falls or new == old else None for old, new in zip(has, wanted, strict=True)
            ]
            try:
                self._files.set_amounts(share, amounts)
            except OSError as error:
                log.warning("cannot update the limits of pod %s: %s", share.pod.name, error)
                return False
        return True


def _allowed(pod: PodDetails, shrinks: Shrinks, usages: Mapping[str, Usage], since: float) -> bool:
    """Judges by later readings. A pod that has yet to start would get its old limits."""
    used = {
        (use.share.container, use.share.gpu): use.memory
        for usage in usages.values()
        for use in usage.uses
        if usage.at > since and use.share.pod.uid == pod.metadata.uid
    }
    running = pod.running_ids
    return pod.status.phase == "Running" and all(
        shrink.allows(used.get(key) if key[0] in running else 0) for key, shrink in shrinks.items()
    )
