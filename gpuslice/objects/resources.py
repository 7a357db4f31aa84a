"""What a pod requests of its node, resource by resource, as kube-scheduler adds it up."""

import functools
import math
import re
from collections import Counter
from collections.abc import Container, Iterable, Mapping
from typing import NamedTuple

from msgspec.structs import replace

from gpuslice.objects.pod import Pod, PodSpec, Quantity, Resources, ResourceStatus
from gpuslice.objects.units import MIB

CPU, MEMORY, STORAGE = "cpu", "memory", "ephemeral-storage"
HUGE_PAGES = "hugepages-"
# Every pod takes one of these.
PODS = "pods"

# By the resource's name. CPU is in thousandths, and the rest in bytes or pieces.
Quantities = Mapping[str, int]

_LONGEST_CACHED = 256
_QUANTITY = re.compile(r"\+?((?:[0-9]++\.?[0-9]*+|\.[0-9]++)(?:[eE][+-]?[0-9]++)?)([a-zA-Z]{0,2})")
_SCALES = {"n": 1e-9, "u": 1e-6, "m": 1e-3, "": 1.0}
_SCALES |= {letter: 1000.0**power for power, letter in enumerate("kMGTPE", start=1)}
_SCALES |= {f"{letter}i": 1024.0**power for power, letter in enumerate("KMGTPE", start=1)}
# Kubernetes states this limit for a quantity, though its API server stores larger ones.
MAX_QUANTITY = float(1 << 63)
# The extender's arrays are of 32 bits.
_MOST = 1 << 30
_RESIZABLE = CPU, MEMORY


class Footprint(NamedTuple):
    cpu_milli: int = 0
    ram_mib: int = 0


NOTHING = Footprint()


def number_in(quantity: Quantity) -> float:
    """At most MAX_QUANTITY. 0 for a negative amount, and for what is no quantity."""
    if not (match := _QUANTITY.fullmatch(str(quantity))) or match[2] not in _SCALES:
        return 0
    return min(float(match[1]) * _SCALES[match[2]], MAX_QUANTITY)


def spec_in_effect(pod: Pod) -> PodSpec:
    """Returns the spec with the requests that count while CPU or RAM is being resized.

    Each is the largest of what is asked, allocated and applied. An infeasible resize asks nothing.
    """
    spec, status = pod.spec, pod.status
    if not (statuses := (*status.init_container_statuses, *status.container_statuses)):
        return spec
    by_name, changed = {own.name: own for own in statuses}, {}
    for container in pod.all_containers:
        if (own := by_name.get(container.name)) and (
            new := _resized(container.resources, own, pod)
        ):
            changed[container.name] = replace(container, resources=new)
    for_the_pod = spec.resources and _resized(spec.resources, status, pod)
    if not (changed or for_the_pod):
        return spec
    return replace(
        spec,
        containers=[changed.get(c.name, c) for c in spec.containers],
        init_containers=[changed.get(c.name, c) for c in spec.init_containers],
        resources=for_the_pod or spec.resources,
    )


def _resized(asked: Resources, own: ResourceStatus, pod: Pod) -> Resources | None:
    """Returns None unless the kubelet reports other requests than those."""
    allocated, applied = own.allocated_resources, own.resources.requests if own.resources else None
    if (allocated or asked.requests) == asked.requests == (applied or asked.requests):
        return None
    amounts = [allocated or {}, applied or {}]
    conditions = pod.status.conditions
    if not any(c.type == "PodResizePending" and c.reason == "Infeasible" for c in conditions):
        amounts.append(asked.requests)
    largest = {
        name: max((requests.get(name, 0) for requests in amounts), key=number_in)
        for name in _RESIZABLE
        if name in asked.requests
    }
    return replace(asked, requests=asked.requests | largest)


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


def footprint_of(pod: Pod) -> Footprint:
    return _footprint(requests_of(pod))


def footprint_in(written: Mapping[str, Quantity]) -> Footprint:
    return _footprint(quantities_in(written))


def _footprint(amounts: Quantities) -> Footprint:
    ram_mib = -(-amounts.get(MEMORY, 0) // MIB)
    return Footprint(min(amounts.get(CPU, 0), _MOST), min(ram_mib, _MOST))
