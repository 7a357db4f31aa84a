"""What a bound pod's share is to become, once its amounts have been edited."""

from collections.abc import Callable, Sequence

from gpuslice.allocations.arrangement import grant_of
from gpuslice.gpus.allocation import Allocation, Grant
from gpuslice.gpus.inventory import Gpu
from gpuslice.gpus.request import ContainerRequest, Request, RequestError
from gpuslice.gpus.sizing import amounts_on
from gpuslice.objects import names
from gpuslice.objects.pod import Metadata
from gpuslice.objects.units import ALL_CORES
from gpuslice.objects.vendors import VENDORS

_ANEW = "For another share, create the pod anew"


class UnknownGpu(Exception):
    """The pod has a GPU that its node does not list now."""


def unfinished_resize(pod: Metadata) -> str:
    """Returns the resize's token, or nothing. An edit with no token is no resize."""
    token = pod.annotations.get(names.RESIZE, "")
    return "" if token == pod.annotations.get(names.RESIZED) else token


def asked_time(pod: Metadata) -> int:
    """Returns the token's Unix time. A token that admission did not write comes last."""
    second = pod.annotations.get(names.RESIZE, "").partition("-")[0]
    return min(int(second), 1 << 32) if second.isdecimal() and len(second) < 11 else 1 << 32


def acknowledgement(pod: Metadata) -> str:
    """Returns the text by which the agent says that the limits have fallen for this edit."""
    return f"{pod.uid} {pod.annotations.get(names.RESIZE, '')}"


def check_shape(request: Request | None, allocation: Allocation) -> Request:
    """Raises RequestError."""
    asked = {each.name: each.gpus for each in request.containers} if request else {}
    if not request or asked.keys() != allocation.containers.keys():
        raise RequestError(f"which containers have a GPU cannot change while a pod runs. {_ANEW}")
    if any(asked[name] != len(grants) for name, grants in allocation.containers.items()):
        raise RequestError(f"the number of GPUs cannot change while a pod runs. {_ANEW}")
    return request


def resized(request: Request | None, allocation: Allocation, gpus: Sequence[Gpu]) -> Allocation:
    """Returns the new allocation, on the same GPUs. Raises RequestError or UnknownGpu."""
    containers = {each.name: each for each in check_shape(request, allocation).containers}
    by_id = {gpu.id: gpu for gpu in gpus}
    try:
        return Allocation(
            1,
            {
                name: [_resized(containers[name], grant, by_id[grant.gpu]) for grant in grants]
                for name, grants in allocation.containers.items()
            },
        )
    except KeyError:
        raise UnknownGpu from None


def is_divided_by_hardware(container: ContainerRequest, gpu: Gpu) -> bool:
    return gpu.isolation == "mig" or bool(container.selector.isolated)


def _resized(container: ContainerRequest, grant: Grant, gpu: Gpu) -> Grant:
    if is_divided_by_hardware(container, gpu):
        return grant
    memory, cores = amounts_on(container, max(gpu.memory_mib, 1))
    if memory > max(gpu.memory_mib, grant.memory_mib):
        raise RequestError(
            f"container {container.name} asks for {memory} MiB, and its GPU has only "
            f"{gpu.memory_mib}. {_ANEW}"
        )
    has_mask = any(0 < each < ALL_CORES for each in (cores, grant.cores))
    if VENDORS[gpu.vendor].has_compute_units and has_mask and cores != grant.cores:
        raise RequestError(
            f"on AMD, {names.GPUCORES} is a compute mask, which is fixed when a process starts. "
            + _ANEW
        )
    return grant_of(container, gpu, (memory, cores, 1))


def larger_of(one: Allocation, other: Allocation) -> Allocation:
    """Amount by amount. Both are for the same containers and GPUs."""
    return _combined(max, one, other)


def smaller_of(one: Allocation, other: Allocation) -> Allocation:
    return _combined(min, one, other)


def _combined(choose: Callable[[int, int], int], one: Allocation, other: Allocation) -> Allocation:
    def combine(a: Grant, b: Grant) -> Grant:
        memory = choose(a.memory_mib, b.memory_mib)
        limit = choose(max(a.limit_mib, a.memory_mib), max(b.limit_mib, b.memory_mib))
        return Grant(a.gpu, memory, choose(a.cores, b.cores), limit if limit > memory else 0)

    return Allocation(
        1,
        {
            name: [*map(combine, own, other.containers[name])]
            for name, own in one.containers.items()
        },
    )
