"""The most that HAMi can have given a pod. Anyone may write its record, but limits are fixed."""

from typing import NamedTuple

from gpuslice.gpus.inventory import MAX_GPUS
from gpuslice.hami import options as hami_options
from gpuslice.objects import names
from gpuslice.objects.pod import Container, Pod
from gpuslice.objects.resources import number_in
from gpuslice.objects.units import ALL_CORES, MAX_MEMORY_MIB
from gpuslice.objects.vendors import VENDORS

_NOT_COUNTS = frozenset((*names.SHARE_LIMITS, names.HAMI_PRIORITY))
# HAMi multiplies a memory limit by its setting memoryFactor, which we cannot read.
_MEMORY_FACTORS = frozenset((*range(2, 11), 1000, 1024))


class Ceiling(NamedTuple):
    """One container's limits for one vendor."""

    container: str
    gpus: int
    # On each GPU. With a percentage, that depends on the GPU and is not known here.
    memory_mib: int
    percent: int
    cores: int | None

    def allows(self, memory_mib: int, cores: int) -> bool:
        factor, rest = divmod(memory_mib, self.memory_mib)
        if memory_mib > self.memory_mib and (rest or factor not in _MEMORY_FACTORS):
            return False
        # Where none are stated, HAMi gives its setting defaultCores.
        return cores <= self.cores if self.cores is not None else cores < ALL_CORES


def ceiling_of(container: Container, vendor: str) -> Ceiling | None:
    """None if it asks HAMi for no GPU of that vendor."""
    own = VENDORS[vendor]
    prefix = own.count.partition("/")[0] + "/"
    if prefix not in "".join(container.resources.limits):
        return None
    limits = {k: v for k, v in container.resources.limits.items() if k.startswith(prefix)}
    # HAMi can be installed with another name for the count.
    count_key = own.count
    if count_key not in limits:
        count_key = min(limits.keys() - _NOT_COUNTS, default="")
    if not count_key and limits.keys().isdisjoint(names.SHARE_LIMITS):
        return None

    def amount(key: str, most: int) -> int:
        return min(int(number_in(limits[key])), most) if key in limits else 0

    if not (gpus := amount(count_key, MAX_GPUS) if count_key else 1):
        return None
    memory = amount(own.memory, MAX_MEMORY_MIB)
    percent = (not memory and amount(own.percentage or "", 100)) or 100
    cores = None
    if own.cores in limits:
        cores = amount(own.cores, ALL_CORES)
    elif own.has_compute_units or (not memory and percent == 100):
        cores = ALL_CORES
    return Ceiling(container.name, gpus, memory or MAX_MEMORY_MIB, percent, cores)


def could_be_from_hami(pod: Pod) -> bool:
    """Whether anything but its limits rules out that HAMi placed the pod."""
    scheduler, limits = pod.spec.scheduler_name, [c.resources.limits for c in pod.all_containers]
    if scheduler == names.SCHEDULER or pod.has_slot:
        return False
    # HAMi can extend the default scheduler. A bare count there is for the vendor's own plugin.
    return (
        scheduler not in ("", "default-scheduler")
        or hami_options.BIND_PHASE in pod.metadata.annotations
        or any(key in each for each in limits if each for key in names.SHARE_LIMITS)
    )
