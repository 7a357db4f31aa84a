"""CPU and RAM, counted as kube-scheduler counts them."""

import functools
import math
import re
from collections.abc import Mapping
from typing import NamedTuple

from msgspec.structs import replace

from gpuslice.objects.pod import Pod, PodSpec, Quantity, Resources, ResourceStatus
from gpuslice.objects.units import MIB

_QUANTITY = re.compile(r"\+?((?:[0-9]++\.?[0-9]*+|\.[0-9]++)(?:[eE][+-]?[0-9]++)?)([a-zA-Z]{0,2})")
_SCALES = {"n": 1e-9, "u": 1e-6, "m": 1e-3, "": 1.0}
_SCALES |= {letter: 1000.0**power for power, letter in enumerate("kMGTPE", start=1)}
_SCALES |= {f"{letter}i": 1024.0**power for power, letter in enumerate("KMGTPE", start=1)}
# Kubernetes states this limit for a quantity, though its API server stores larger ones.
MAX_QUANTITY = float(1 << 63)
# The extender's arrays are of 32 bits.
_MOST = 1 << 30
_LONGEST_CACHED = 32
_RESIZABLE = "cpu", "memory"


class Footprint(NamedTuple):
    cpu_milli: int = 0
    ram_mib: int = 0


NOTHING = Footprint()


def number_in(quantity: Quantity) -> float:
    """At most MAX_QUANTITY. 0 for a negative amount, and for what is no quantity."""
    if not (match := _QUANTITY.fullmatch(str(quantity))) or match[2] not in _SCALES:
        return 0
    return min(float(match[1]) * _SCALES[match[2]], MAX_QUANTITY)


def _footprint(cpu: Quantity, memory: Quantity) -> Footprint:
    amounts = number_in(cpu) / 1e-3, number_in(memory) / MIB
    return Footprint(*(math.ceil(round(min(each, _MOST), 6)) for each in amounts))


_cached_footprint = functools.lru_cache(4096)(_footprint)


def footprint_in(amounts: Mapping[str, Quantity]) -> Footprint:
    cpu, memory = amounts.get("cpu", ""), amounts.get("memory", "")
    is_short = len(f"{cpu}{memory}") <= _LONGEST_CACHED
    return (_cached_footprint if is_short else _footprint)(cpu, memory)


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


def footprint_of(pod: Pod) -> Footprint:
    spec = spec_in_effect(pod)
    cpu = ram = init_cpu = init_ram = 0
    for container in spec.init_containers:
        if requests := container.resources.requests:
            own_cpu, own_ram = footprint_in(requests)
            if container.is_sidecar:
                cpu, ram = cpu + own_cpu, ram + own_ram
            else:
                init_cpu, init_ram = max(init_cpu, cpu + own_cpu), max(init_ram, ram + own_ram)
    for container in spec.containers:
        if requests := container.resources.requests:
            own_cpu, own_ram = footprint_in(requests)
            cpu, ram = cpu + own_cpu, ram + own_ram
    stated = footprint_in(spec.resources.requests) if spec.resources else NOTHING
    overhead = footprint_in(spec.overhead) if spec.overhead else NOTHING
    return Footprint(
        min((stated.cpu_milli or max(cpu, init_cpu)) + overhead.cpu_milli, _MOST),
        min((stated.ram_mib or max(ram, init_ram)) + overhead.ram_mib, _MOST),
    )
