"""What a spare pod may ask for."""

from msgspec.structs import replace

from gpuslice.gpus.request import Request, RequestError
from gpuslice.objects import names
from gpuslice.requests.statements import Warn, stated_truth

# An owner waits this long for its memory, besides the time until the next reading.
GRACE_SECONDS = 5
# That of the PriorityClass. Both autoscaling and preemption pass over such a pod.
PRIORITY = -1_000_000_000


def is_spare(annotations: dict[str, str]) -> bool:
    """Raises RequestError."""
    return bool(stated_truth(annotations, names.SPARE))


def conflict_with(what: str, why: str) -> RequestError:
    return RequestError(f"a pod with {names.SPARE} cannot have {what}, since {why}. Keep one")


def as_spare(request: Request, warn: Warn) -> Request:
    """Raises RequestError."""
    for container in request.containers:
        if container.selector.isolated:
            raise conflict_with(f"{names.ISOLATION}: required", "it runs in others' memory")
        if container.cores:
            warn(f"{names.GPUCORES} is ignored: a spare pod runs when nobody else wants the GPU")
        if container.memory_limit:
            warn(f"{names.GPUMEM_LIMIT} is ignored: the limit of a spare pod is its {names.GPUMEM}")
    containers = (replace(each, cores=0, memory_limit=None) for each in request.containers)
    # Where most is to spare, an owner's growth is least likely to evict it.
    return Request(tuple(containers), request.phases, "spread", is_spare=True)
