"""An idle clock for each GPU pod of a node, and the timeouts that apply to it."""

import asyncio
import time
from collections.abc import Container, Iterable
from dataclasses import dataclass

from prometheus_client import Metric
from prometheus_client.core import GaugeMetricFamily
from prometheus_client.registry import Collector

from gpuslice.kube.eviction import Eviction
from gpuslice.kube.named_watches import NamedWatches
from gpuslice.objects.pod import Metadata, Pod
from gpuslice.requests.gangs import gang_of, widened
from gpuslice.requests.idle_timeout import stated_timeout, waits_until_needed
from nodeagent.core.idle_clock import Activity, IdleClock
from nodeagent.core.report import Idleness
from nodeagent.host.state_files import IdleFile, SavedClock

# A restart loses at most this much of a clock, or a tenth of it.
_SAVE_SECONDS = 60
_LABELS = "node", "namespace", "pod"


@dataclass
class Timer:
    pod: Pod
    # As the pod had it when it arrived, so that it cannot join a busy gang later.
    gang: str
    clock: IdleClock
    is_saved: bool = False
    is_evicted: bool = False
    # Its time is up, and the extender evicts it when another pod needs its room.
    is_offered: bool = False
    # As the evictor last found them.
    is_kept_by_gang: bool = False
    refusal: Eviction | None = None
    retry_at: float = 0
    refusal_said_at: float | None = None
    faults_said: tuple[str, ...] = ()


class IdleTimers:
    def __init__(self, namespaces: NamedWatches, stale_seconds: float) -> None:
        self.namespaces = namespaces
        self.stale_seconds = stale_seconds
        self.by_uid: dict[str, Timer] = {}
        self.advanced = asyncio.Event()
        self._file: IdleFile | None = None
        self._saved: dict[str, SavedClock] = {}
        self._observed_at = 0.0

    def keep_in(self, file: IdleFile) -> None:
        if not self._file:
            self._saved = file.read()
        elif self._file.path != file.path:
            self._file.write({})
            file.write(self._saved)
        self._file = file

    def observe(self, activities: Iterable[Activity], present: Container[str]) -> None:
        """Takes every reading. `present` has the uids of the node's pods."""
        self._observed_at = time.monotonic()
        earlier, self.by_uid = self.by_uid, {}
        for activity in activities:
            uid = activity.pod.metadata.uid
            timer = self.by_uid[uid] = earlier.get(uid) or self._new_timer(activity.pod)
            timer.pod = activity.pod
            timer.clock.advance(activity, self.stale_seconds)
            timer.is_saved |= bool(self.timeouts_of(timer.pod.metadata))
        used = {timer.pod.metadata.namespace for timer in self.by_uid.values()}
        idle = {each.pod.metadata.namespace for each in self.by_uid.values() if each.clock.seconds}
        self.namespaces.want(idle | (used & self.namespaces.wanted))
        self._save(present)
        self.advanced.set()

    def timeouts_of(self, pod: Metadata) -> set[int]:
        abouts = filter(None, (pod, self.namespaces.get(pod.namespace)))
        return {seconds for about in abouts if (seconds := stated_timeout(about).seconds)}

    def waits_until_needed(self, pod: Metadata) -> bool:
        return waits_until_needed(filter(None, (pod, self.namespaces.get(pod.namespace))))

    def offered(self) -> tuple[str, ...]:
        """Returns the uids for the GPUNode. One reading that shows use takes a pod off the list."""
        return tuple(
            uid
            for uid, timer in sorted(self.by_uid.items())
            if timer.is_offered
            and timer.clock.is_idle_at(time.monotonic(), self.stale_seconds)
            and timer.clock.expired(self.timeouts_of(timer.pod.metadata))
        )

    def idleness_of(self, pod: Metadata) -> Idleness:
        timer = self.by_uid.get(pod.uid)
        is_fresh = time.monotonic() - self._observed_at <= self.stale_seconds
        seconds = int(timer.clock.seconds) if timer and timer.clock.is_known and is_fresh else None
        timeout = min(self.timeouts_of(pod), default=None)
        return Idleness(seconds, timeout, self._fate_of(timer) if timer and timeout else "")

    def _fate_of(self, timer: Timer) -> str:
        if timer.is_offered or self.waits_until_needed(timer.pod.metadata):
            return "when-needed"
        if timer.is_kept_by_gang:
            return "gang"
        if timer.refusal:
            return "budget" if timer.refusal.is_for_a_budget else "refused"
        return "evict-with-gang" if timer.gang else "evict"

    def _new_timer(self, pod: Pod) -> Timer:
        if saved := self._saved.get(pod.metadata.uid):
            name = widened(saved.gang, pod.metadata)
            return Timer(pod, name, IdleClock(saved.seconds), is_saved=True)
        gang = gang_of(pod.metadata)
        return Timer(pod, gang.name if gang else "", IdleClock())

    def _save(self, present: Container[str]) -> None:
        """A clock that has gone back is written at once, so the file is never ahead."""
        # After a restart, a pod with a claim has no timer until the claim has been read.
        wanted = {uid: saved for uid, saved in self._saved.items() if uid in present}
        for uid, timer in self.by_uid.items():
            seconds, saved = int(timer.clock.seconds), wanted.get(uid)
            is_close = saved and 0 <= seconds - saved.seconds < min(seconds / 10, _SAVE_SECONDS)
            if timer.is_saved and not is_close:
                wanted[uid] = SavedClock(seconds, timer.gang)
        if self._file and wanted != self._saved:
            self._file.write(wanted)
            self._saved = wanted


class IdleMetrics(Collector):
    """The idle times of the pods that have a timeout."""

    def __init__(self, node: str, timers: IdleTimers) -> None:
        self._node, self._timers = node, timers

    def collect(self) -> Iterable[Metric]:
        times = GaugeMetricFamily(
            "gpuslice_pod_idle_seconds", "How long it has used no GPU compute.", labels=_LABELS
        )
        timeouts = GaugeMetricFamily(
            "gpuslice_pod_idle_timeout_seconds", "The idle timeout that applies.", labels=_LABELS
        )
        for timer in list(self._timers.by_uid.values()):
            about = timer.pod.metadata
            seconds, timeout, _ = self._timers.idleness_of(about)
            if timeout:
                labels = self._node, about.namespace, about.name
                timeouts.add_metric(labels, timeout)
                if seconds is not None:
                    times.add_metric(labels, seconds)
        return times, timeouts
