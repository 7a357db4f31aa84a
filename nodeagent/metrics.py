"""The agent's metrics."""

import contextlib
import logging
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence

from prometheus_client import CollectorRegistry, Counter, Histogram, Metric, ProcessCollector
from prometheus_client.core import GaugeMetricFamily
from prometheus_client.registry import Collector

from gpuslice.gpus.inventory import Gpu
from gpuslice.objects.units import ALL_CORES
from gpuslice.runtime.metricchoice import ChosenMetrics
from nodeagent.core.device import Device
from nodeagent.core.usage import Usage, Use
from nodeagent.hami_metrics import hami_families

log = logging.getLogger(__name__)

_GAUGES: dict[str, tuple[str, Callable[[Device], float | None]]] = {
    "healthy": ("Whether the GPU takes new pods.", lambda gpu: not gpu.problem),
    "memory_used_bytes": ("Memory in use, by anyone.", lambda gpu: gpu.gauges.memory_used),
    "utilization_ratio": ("Part of the time that it was busy.", lambda gpu: gpu.gauges.load),
    "temperature_celsius": ("Temperature.", lambda gpu: gpu.gauges.celsius),
    "power_watts": ("Power drawn.", lambda gpu: gpu.gauges.watts),
}
_CONTAINER_GAUGES: dict[str, tuple[str, Callable[[Use], float | None]]] = {
    "memory_used_bytes": ("Memory in use, measured from outside.", lambda use: use.memory),
    "memory_share_bytes": ("Memory allocated.", lambda use: use.share.memory),
    "memory_limit_bytes": ("The most memory that it may use.", lambda use: use.share.limit),
    "utilization_ratio": ("Its part of the GPU's compute.", lambda use: use.load),
    "cores_share_ratio": ("Compute allocated.", lambda use: use.share.cores / ALL_CORES),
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
        self.evictions = Counter(
            "gpuslice_evictions",
            "The watchdog's evictions. The cause is over_limit, spare, or borrowing for a "
            "pod that burst. The result is evicted, refused or observed.",
            ("cause", "result"),
            registry=registry,
        )
        self.judged = Counter(
            "gpuslice_watchdog_readings",
            "Fresh readings of a GPU with pods that the watchdog has acted on.",
            ("gpu",),
            registry=registry,
        )
        self._dropped = Counter(
            "gpuslice_impossible_readings",
            "Figures that were dropped as impossible, and so evict nobody. The figure is "
            "process_memory, process_memory_total, memory_used, utilization, "
            "process_utilization, temperature, power, numa_node, memory_size, compute_size,"
            " id or ledger.",
            ("gpu", "figure"),
            registry=registry,
        )
        self._logged: set[tuple[str, str]] = set()

    def drop(self, gpu: str, figure: str) -> None:
        self._dropped.labels(gpu, figure).inc()
        if (gpu, figure) not in self._logged:
            self._logged.add((gpu, figure))
            log.warning(
                "GPU %s: an impossible %s is dropped; later ones are only counted", gpu, figure
            )

    @contextlib.contextmanager
    def handover(self) -> Iterator[None]:
        with self._handovers.time(), self._refusals.count_exceptions():
            yield


class IdleCounters:
    def __init__(self, registry: CollectorRegistry) -> None:
        self.warnings = Counter(
            "gpuslice_idle_warnings", "Warnings that an idle timeout is near.", registry=registry
        )
        self.evictions = Counter(
            "gpuslice_idle_evictions",
            "Evictions of idle pods. The result is evicted or refused.",
            ("result",),
            registry=registry,
        )


class GpuMetrics(Collector):
    """The latest readings. What is unknown has no sample."""

    def __init__(
        self, node: str, stale_seconds: float, chosen: ChosenMetrics, *, as_hami: bool
    ) -> None:
        self._node, self._stale_seconds = node, stale_seconds
        self._chosen, self._as_hami = chosen, as_hami
        self._gpus: Sequence[Gpu] = ()
        self._devices: Sequence[Device] = ()
        self._usages: Sequence[Usage] = ()
        self.on_change: Callable[[], None] = lambda: None

    def show(
        self, gpus: Sequence[Gpu], devices: Mapping[str, Device], usages: Mapping[str, Usage]
    ) -> None:
        self._gpus = gpus
        self._devices = [devices[gpu.id] for gpu in gpus]
        self._usages = [usages[gpu.id] for gpu in gpus]
        self.on_change()

    def current(self) -> list[Usage]:
        oldest = time.monotonic() - self._stale_seconds
        return [usage if usage.at >= oldest else usage.forgotten() for usage in self._usages]

    def collect(self) -> Iterable[Metric]:
        devices, usages = self._devices, self.current()
        yield from self._of_devices(devices)
        yield from self._of_use(usages)
        if self._as_hami:
            yield from hami_families(self._node, devices, usages)

    def _of_devices(self, devices: Sequence[Device]) -> Iterable[Metric]:
        info = GaugeMetricFamily(
            "gpuslice_gpu_info",
            "Always 1. Its labels say what the GPU is.",
            labels=("node", "gpu", "vendor", "model", "driver_version", "pci_address"),
        )
        for gpu in devices:
            labels = gpu.id, gpu.vendor, gpu.model, gpu.driver_version, gpu.pci_address
            info.add_metric((self._node, *labels), 1)
        yield info
        for name, (meaning, value_of) in _GAUGES.items():
            family = GaugeMetricFamily(f"gpuslice_gpu_{name}", meaning, labels=("node", "gpu"))
            for gpu in devices:
                if (value := value_of(gpu)) is not None:
                    family.add_metric((self._node, gpu.id), value)
            yield family

    def _of_use(self, usages: Sequence[Usage]) -> Iterable[Metric]:
        enforcement = GaugeMetricFamily(
            "gpuslice_gpu_enforcement_info",
            "Always 1. Its label says what keeps containers to their limits.",
            labels=("node", "gpu", "mechanism"),
        )
        for device in self._gpus:
            enforcement.add_metric((self._node, device.id, device.enforcement), 1)
        outside = GaugeMetricFamily(
            "gpuslice_gpu_memory_outside_bytes",
            "Memory that unmanaged processes use.",
            labels=("node", "gpu"),
        )
        for usage in usages:
            if usage.outside is not None:
                outside.add_metric((self._node, usage.gpu.id), usage.outside)
        yield from (enforcement, outside)
        uses = [use for usage in usages for use in usage.uses]
        copied = self._chosen.choice.pod_labels
        labels = ("node", "gpu", "namespace", "pod", "container", *copied)
        for name, (meaning, value_of) in _CONTAINER_GAUGES.items():
            family = GaugeMetricFamily(f"gpuslice_container_{name}", meaning, labels=labels)
            for use in uses:
                if (value := value_of(use)) is not None:
                    pod, container, gpu = use.share[:3]
                    own = self._node, gpu, pod.namespace, pod.name, container
                    more = (pod.labels.get(key.strip(), "") for key in copied.values())
                    family.add_metric((*own, *more), value)
            yield family
