"""The agent's metrics."""

import contextlib
from collections.abc import Callable, Iterable, Iterator

from prometheus_client import CollectorRegistry, Counter, Histogram, Metric, ProcessCollector
from prometheus_client.core import GaugeMetricFamily
from prometheus_client.registry import Collector

from nodeagent.core.device import Device

_GAUGES: dict[str, tuple[str, Callable[[Device], float | None]]] = {
    "healthy": ("Whether the card takes new pods.", lambda card: not card.problem),
    "memory_used_bytes": ("Memory in use, by anyone.", lambda card: card.gauges.memory_used),
    "utilization_ratio": ("Part of the time that it was busy.", lambda card: card.gauges.load),
    "temperature_celsius": ("Temperature.", lambda card: card.gauges.celsius),
    "power_watts": ("Power drawn.", lambda card: card.gauges.watts),
}


class Counters:
    def __init__(self, registry: CollectorRegistry) -> None:
        ProcessCollector(registry=registry)
        self._handovers = Histogram(
            "gpuslice_handover_duration_seconds",
            "Checking a container and writing its CDI spec.",
            buckets=(0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.5, 1, 5),
            registry=registry,
        )
        self._refusals = Counter(
            "gpuslice_handover_refusals", "Container starts that were refused.", registry=registry
        )

    @contextlib.contextmanager
    def handover(self) -> Iterator[None]:
        with self._handovers.time(), self._refusals.count_exceptions():
            yield


class CardMetrics(Collector):
    """What is unknown has no sample."""

    def __init__(self, node: str) -> None:
        self._node = node
        self.devices: list[Device] = []

    def collect(self) -> Iterable[Metric]:
        devices = self.devices
        info = GaugeMetricFamily(
            "gpuslice_gpu_info",
            "What the card is.",
            labels=("node", "gpu", "vendor", "model", "driver_version", "pci_address"),
        )
        for card in devices:
            labels = card.id, card.vendor, card.model, card.driver_version, card.pci_address
            info.add_metric((self._node, *labels), 1)
        yield info
        for name, (meaning, value_of) in _GAUGES.items():
            family = GaugeMetricFamily(f"gpuslice_gpu_{name}", meaning, labels=("node", "gpu"))
            for card in devices:
                if (value := value_of(card)) is not None:
                    family.add_metric((self._node, card.id), value)
            yield family
