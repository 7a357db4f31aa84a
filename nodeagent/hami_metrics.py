"""The node's half of HAMi's dashboard, under its names and scales."""

from collections.abc import Iterator, Sequence

from prometheus_client.core import GaugeMetricFamily

from nodeagent.core.device import Device
from nodeagent.core.usage import Usage

_OF_GPU = ("zone", "node", "device_uuid", "device_index", "device_type")
_OF_CONTAINER = ("zone", "namespace", "pod", "container", "vdevice_index", "device_uuid")


def hami_families(
    node: str, devices: Sequence[Device], usages: Sequence[Usage]
) -> Iterator[GaugeMetricFamily]:
    def gauge(name: str, meaning: str, labels: tuple[str, ...]) -> GaugeMetricFamily:
        return GaugeMetricFamily(f"hami_{name}", meaning, labels=labels)

    def add(
        family: GaugeMetricFamily, labels: tuple[str, ...], value: float | None, scale: int = 1
    ) -> None:
        if value is not None:
            family.add_metric(("vGPU", *labels), value * scale)

    used = gauge("host_gpu_memory_used_bytes", "Memory in use, by anyone.", _OF_GPU)
    busy = gauge("host_gpu_utilization_ratio", "Time busy, from 0 to 100.", _OF_GPU)
    for index, gpu in enumerate(devices):
        of_gpu = node, gpu.id, str(index), f"{gpu.vendor.upper()}-{gpu.model}"
        add(used, of_gpu, gpu.gauges.memory_used)
        add(busy, of_gpu, gpu.gauges.load, 100)

    held = gauge("vgpu_memory_used_bytes", "Memory in use.", _OF_CONTAINER)
    limit = gauge("vgpu_memory_limit_bytes", "How much it may use.", _OF_CONTAINER)
    load = gauge("container_device_utilization_ratio", "From 0 to 100.", _OF_CONTAINER)
    for use in (use for usage in usages for use in usage.uses):
        pod, container, gpu_id, position = use.share[:4]
        of_use = pod.namespace, pod.name, container, str(position), gpu_id
        add(held, of_use, use.memory)
        add(limit, of_use, use.share.limit)
        add(load, of_use, use.load, 100)
    yield from (used, busy, held, limit, load)
