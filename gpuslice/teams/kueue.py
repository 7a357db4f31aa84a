"""Kueue's marks on a pod, and what it charges with the configuration in deploy/examples/kueue.

Kueue reads only resource limits. It adds each one up over the pod, and then multiplies the memory
and the cores by the count of the same spelling, if there is one.
"""

import math
from collections.abc import Mapping

from gpuslice.gpus.request import ContainerRequest, Request
from gpuslice.objects import names
from gpuslice.objects.pod import Metadata, Pod
from gpuslice.objects.resources import number_in
from gpuslice.objects.units import MIB
from gpuslice.objects.vendors import VENDORS
from gpuslice.requests.admission_record import MovedLimits
from gpuslice.teams.accounts import Use

QUEUE_NAME = "kueue.x-k8s.io/queue-name"
GATE = "kueue.x-k8s.io/admission"
# Labels: of a pod that Kueue holds back itself, and of any pod that it has admitted.
MANAGED = "kueue.x-k8s.io/managed"
POD_SET = "kueue.x-k8s.io/podset"
# An annotation that names the kind of the pod's workload.
PARENT = "kueue.x-k8s.io/pod-suspending-parent"

NO_EXACT_INSTANCE = (
    "a pod in one of Kueue's queues gets a MIG instance or a partition only if it asks for exactly "
    f"its memory and for {names.GPUCORES}: 100"
)

_SPELLINGS = (
    (names.GPUS, names.GPUMEM, names.GPUCORES),
    *((each.count, each.memory, each.cores) for each in VENDORS.values()),
)


def is_charged_by_template(pod: Metadata) -> bool:
    """Takes a new pod. Kueue charges a plain pod, or a Deployment's, only once it is stored."""
    return POD_SET in pod.labels or pod.annotations.get(PARENT, "deployment") != "deployment"


def charge_for(pod: Pod, limits: Mapping[str, Mapping[str, str]]) -> Use:
    """The limits are by container and resource."""

    def total(key: str) -> int:
        unit = MIB if key == names.GPUMEM else 1
        stated = {name: own[key] for name, own in limits.items() if key in own}
        return pod.peak({name: math.ceil(number_in(text) / unit) for name, text in stated.items()})

    charge = Use()
    for count, memory, cores in _SPELLINGS:
        times = total(count) if any(count in own for own in limits.values()) else 1
        charge = charge.plus(Use(total(memory) * times, total(cores) * times))
    return charge


def most_allocated(request: Request) -> Use:
    """The request must state each container's memory as a size."""
    return Use().plus(*map(_in_all, _counted(request)))


def limits_for(request: Request) -> MovedLimits:
    """Returns the limits for which Kueue charges exactly that."""
    first, *others = containers = _counted(request)
    if not others:
        count = {names.GPUS: str(first.gpus)} if first.gpus > 1 else {}
        return {first.name: _as_limits(Use(first.memory.mib, first.cores or 0)) | count}
    # Counts would multiply the other containers' amounts too, so each states its total. And Kueue
    # does not add an init container's to the rest.
    lasting = [each.name for each in containers if each.name in request.phases[-1]] or [first.name]
    totals = dict.fromkeys(lasting, Use())
    for each in containers:
        name = each.name if each.name in totals else lasting[-1]
        totals[name] = totals[name].plus(_in_all(each))
    return {name: _as_limits(total) for name, total in totals.items()}


def _counted(request: Request) -> list[ContainerRequest]:
    """Init containers cost nothing only where they are sure to reuse the app container's GPUs."""
    *earlier, lasting = request.phases
    containers = list(request.containers)
    if len(lasting) == 1 and not any(lasting & phase for phase in earlier):
        (app,) = (each for each in containers if each.name in lasting)
        if all(_is_within(each, app) for each in containers):
            return [app]
    return containers


def _is_within(one: ContainerRequest, other: ContainerRequest) -> bool:
    return (
        one.gpus <= other.gpus
        and one.memory.mib <= other.memory.mib
        and (one.cores or 0) <= (other.cores or 0)
        and one.selector == other.selector
    )


def _in_all(container: ContainerRequest) -> Use:
    return Use(container.memory.mib * container.gpus, (container.cores or 0) * container.gpus)


def _as_limits(use: Use) -> dict[str, str]:
    cores = {names.GPUCORES: str(use.cores)} if use.cores else {}
    return {names.GPUMEM: f"{use.memory_mib}Mi"} | cores
