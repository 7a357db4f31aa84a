"""What a pod requests of its node, resource by resource, as kube-scheduler adds it up."""

import functools
import math
from collections import Counter
from collections.abc import Container, Iterable, Mapping

from gpuslice.objects.footprint import number_in, spec_in_effect
from gpuslice.objects.pod import Pod, Quantity

CPU, MEMORY, STORAGE = "cpu", "memory", "ephemeral-storage"
HUGE_PAGES = "hugepages-"
# Every pod takes one of these.
PODS = "pods"

# By the resource's name. CPU is in thousandths, and the rest in bytes or pieces.
Quantities = Mapping[str, int]

_LONGEST_CACHED = 256


def quantities_in(
    written: Mapping[str, Quantity], in_thousandths: Container[str] = (CPU,)
) -> dict[str, int]:
    return {
        name: math.ceil(round(number_in(each) * (1000 if name in in_thousandths else 1), 6))
        for name, each in written.items()
    }


def requests_of(pod: Pod) -> Quantities:
    spec = spec_in_effect(pod)
    if len(spec.containers) == 1 and not (spec.init_containers or spec.resources or spec.overhead):
        written = spec.containers[0].resources.requests
        if len(str(written)) <= _LONGEST_CACHED:
            return _of_one_container(tuple(written.items()))
    lasting, peak = Counter[str](), Counter[str]()
    for container in spec.init_containers:
        for name, amount in quantities_in(container.resources.requests).items():
            peak[name] = max(peak[name], lasting[name] + amount)
            lasting[name] += amount * container.is_sidecar
    for container in spec.containers:
        lasting.update(quantities_in(container.resources.requests))
    for_the_pod = quantities_in(spec.resources.requests) if spec.resources else {}
    overhead = quantities_in(spec.overhead or {})
    return total_of([dict(lasting | peak) | for_the_pod, overhead, {PODS: 1}])


# Replicas request the same, and the extender keeps an answer for each of tens of thousands.
@functools.lru_cache(1024)
def _of_one_container(written: tuple[tuple[str, Quantity], ...]) -> Quantities:
    return quantities_in(dict(written)) | {PODS: 1}


def total_of(requests: Iterable[Quantities]) -> dict[str, int]:
    total: dict[str, int] = {}
    for each in requests:
        for name, amount in each.items():
            total[name] = total.get(name, 0) + amount
    return total
