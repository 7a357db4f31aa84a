"""The latest readings, as gpuslice top and the web page show them."""

from collections.abc import Callable, Iterable, Mapping
from typing import NamedTuple

from gpuslice.gpus.readings import ContainerReading, GpuReading, NodeReading
from gpuslice.objects.pod import Metadata
from gpuslice.objects.units import ALL_CORES, MIB
from nodeagent.core.claimed import Prepared, with_pools_divided
from nodeagent.core.usage import Usage, Use
from nodeagent.core.vendors import TRAITS

# Measured load never quite reaches what is there.
_FULL = 0.9


class Idleness(NamedTuple):
    seconds: int | None = None
    timeout: int | None = None
    fate: str = ""


IdlenessOf = Callable[[Metadata], Idleness]


def report(
    usages: Iterable[Usage],
    claims: Mapping[str, Prepared],
    idleness_of: IdlenessOf = lambda _: Idleness(),
) -> NodeReading:
    return {usage.gpu.id: _of_gpu(usage, claims, idleness_of) for usage in usages}


def _of_gpu(usage: Usage, claims: Mapping[str, Prepared], idleness_of: IdlenessOf) -> GpuReading:
    idleness = {use.share.pod.uid: idleness_of(use.share.pod) for use in usage.uses}
    containers = [
        ContainerReading(
            namespace=share.pod.namespace,
            pod=share.pod.name,
            container=share.container,
            claim=claims[share.claim].name if share.claim in claims else "",
            share_mib=share.memory // MIB,
            limit_mib=share.limit // MIB,
            used_mib=None if memory is None else memory // MIB,
            cores=share.cores,
            used_cores=None if load is None else round(load * ALL_CORES),
            is_bursting=(memory or 0) > divided.share.memory and not share.is_spare,
            is_spare=share.is_spare,
            is_throttled=_is_throttled(usage, divided),
            idle_seconds=idleness[share.pod.uid].seconds,
            idle_timeout_seconds=idleness[share.pod.uid].timeout,
            idle_fate=idleness[share.pod.uid].fate,
        )
        for (share, memory, load), divided in zip(
            usage.uses, with_pools_divided(usage).uses, strict=True
        )
        if share.container_id
    ]
    used = None if usage.free is None else usage.gpu.memory_mib - usage.free // MIB
    return GpuReading(used, containers)


def _is_throttled(usage: Usage, use: Use) -> bool:
    """Inferred: it takes all that it allocated, and a mask or a busy neighbour denies it more."""
    cores, load = use.share.cores / ALL_CORES, use.load
    if not load or load < _FULL * cores or not usage.is_enforced(use.share):
        return False
    others = sum(each.load or 0 for each in usage.uses if each.share.key != use.share.key)
    is_masked = TRAITS[usage.gpu.vendor].masks_compute and cores > 0
    return is_masked or (others > 0 and load + others >= _FULL)
