"""What a node's pods are expected to use, for its GPUNode. Amounts are bytes, unless named MiB."""

import math
from collections import deque
from collections.abc import Iterable, Sequence

from gpuslice.allocations.resizing import unfinished_resize
from gpuslice.gpus.inventory import Gpu
from gpuslice.objects.units import MIB
from nodeagent.core.shares import Share
from nodeagent.core.spare import by_pod, held_in, kept_for
from nodeagent.core.usage import STEP_MIB, Usage

# Above a container's peak. docs/reference/benchmarks.md shows what they give on a trace.
_MARGIN_OF_A_SHARE, _LEAST_MARGIN = 0.05, 512 * MIB
_LONGEST_PAUSE_SECONDS = 60

# By GPU id and pod uid.
ExpectedMib = dict[str, dict[str, int]]


def can_take_spare_pods(gpu: Gpu) -> bool:
    return gpu.isolation != "mig" and gpu.max_containers > 1


class _Peak:
    """The most in a sliding window. Each amount stands until the next."""

    def __init__(self, now: float) -> None:
        self.since = now
        # Falling amounts, each with the time until which it stood.
        self._earlier = deque[tuple[int, float]]()
        self._latest = 0

    def with_amount(self, amount: int, now: float, window: float) -> int:
        earlier = self._earlier
        while earlier and earlier[-1][0] <= self._latest:
            earlier.pop()
        earlier.append((self._latest, now))
        while earlier[0][1] < now - window:
            earlier.popleft()
        self._latest = amount
        return max(earlier[0][0], amount)


class ExpectedUse:
    """Each change is a write, so more is offered only after a pause, and less at once."""

    def __init__(self, window_seconds: float) -> None:
        self._window = window_seconds
        self.pause = min(window_seconds / 10, _LONGEST_PAUSE_SECONDS)
        self._peaks: dict[tuple[object, ...], _Peak] = {}
        self.mib: ExpectedMib = {}
        self._changed_at = -math.inf

    def update(self, usages: Iterable[tuple[Usage, Sequence[Share]]], now: float) -> ExpectedMib:
        """Takes each GPU's fresh reading, with its shares as they are now."""
        earlier, self._peaks = self._peaks, {}
        wanted: ExpectedMib = {}
        is_urgent = False
        for usage, shares in usages if self._window else ():
            if usage.free is None or not can_take_spare_pods(usage.gpu):
                continue
            least, expected = self._of_gpu(usage, shares, earlier, now)
            allocated = {share.pod.uid: share.pod_memory for share in shares}
            wanted[usage.gpu.id] = {
                uid: -(-amount // MIB)
                for uid, amount in expected.items()
                if amount != allocated[uid]
            }
            told = self.mib.get(usage.gpu.id, {})
            is_urgent |= any(
                amount > (told[uid] * MIB if uid in told else allocated[uid])
                for uid, amount in least.items()
            )
        is_due = now >= self._changed_at + self.pause and wanted != self.mib
        if is_due or is_urgent or wanted.keys() != self.mib.keys():
            self.mib, self._changed_at = wanted, now
        return self.mib

    def _of_gpu(
        self,
        usage: Usage,
        shares: Sequence[Share],
        earlier: dict[tuple[object, ...], _Peak],
        now: float,
    ) -> tuple[dict[str, int], dict[str, int]]:
        """Returns by uid the least that may stand in the GPUNode, and what should."""
        held, peaks = held_in(usage), dict[str, int]()
        for share in shares:
            name = share.container_id
            if name in held and name in usage.counted and not unfinished_resize(share.pod):
                key = name, share.gpu, share.memory
                peak = self._peaks[key] = earlier.get(key) or _Peak(now)
                most = peak.with_amount(held[name], now, self._window)
                if now >= peak.since + self._window:
                    peaks[name] = most

        def least(share: Share) -> int:
            if (peak := peaks.get(share.container_id)) is not None:
                return kept_for(share, peak)
            # One that may burst and nears the end of its share counts with its limit.
            is_within = kept_for(share, used := held.get(share.container_id, 0)) <= share.memory
            return share.memory if is_within else max(share.limit, used)

        def expected(share: Share) -> int:
            if (peak := peaks.get(share.container_id)) is None:
                return least(share)
            margin, step = max(_MARGIN_OF_A_SHARE * share.memory, _LEAST_MARGIN), STEP_MIB * MIB
            return kept_for(share, peak, math.ceil((peak + margin) / step) * step - peak)

        return by_pod(shares, least), by_pod(shares, expected)
