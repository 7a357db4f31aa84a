"""The idle times of the pods that have a timeout."""

from collections.abc import Iterable

from prometheus_client import Metric
from prometheus_client.core import GaugeMetricFamily
from prometheus_client.registry import Collector

from nodeagent.loops.idle.timers import IdleTimers

_LABELS = "node", "namespace", "pod"


class IdleMetrics(Collector):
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
            seconds, timeout = self._timers.idleness_of(about)
            if timeout:
                labels = self._node, about.namespace, about.name
                timeouts.add_metric(labels, timeout)
                if seconds is not None:
                    times.add_metric(labels, seconds)
        return times, timeouts
