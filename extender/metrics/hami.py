"""The scheduler's half of HAMi's dashboard, under its names and scales."""

from collections.abc import Iterator, Mapping

from prometheus_client.core import GaugeMetricFamily

from gpuslice.objects.units import ALL_CORES, MIB
from gpuslice.scheduling.state.ledger import NodeState

_LABELS = ("zone", "node", "device_uuid", "device_index", "device_type")


def hami_families(states: Mapping[str, NodeState]) -> Iterator[GaugeMetricFamily]:
    def by_gpu(name: str, meaning: str, *more: str) -> GaugeMetricFamily:
        return GaugeMetricFamily(f"hami_{name}", meaning, labels=(*_LABELS, *more))

    size = by_gpu("gpu_memory_limit_bytes", "Memory that can be allocated")
    memory = by_gpu("gpu_memory_allocated_bytes", "Memory that is allocated", "device_cores")
    cores = by_gpu("gpu_core_allocated_ratio", "Compute that is allocated, from 0 to 100")
    containers = by_gpu("gpu_shared_count", "Containers that have a share")
    part = by_gpu("node_gpu_memory_allocated_ratio", "Memory that is allocated, from 0 to 1")
    for node, state in states.items():
        for index, (gpu, load) in enumerate(state.laid_out()):
            labels = ("vGPU", node, gpu.id, str(index), gpu.model)
            size.add_metric(labels, gpu.memory_mib * MIB)
            memory.add_metric((*labels, str(ALL_CORES)), load.memory_mib * MIB)
            cores.add_metric(labels, load.cores)
            containers.add_metric(labels, load.containers)
            part.add_metric(labels, load.memory_mib / max(gpu.memory_mib, 1))
    yield from (size, memory, cores, containers, part)
