"""What admission does when a GPU pod is updated."""

import contextlib

from msgspec.structs import replace

from extender.admission.rules.gangs import judge_gang_edit
from extender.admission.rules.request import Context
from gpuslice.allocations.records import OwnAllocation, record_of
from gpuslice.allocations.resizing import UnknownGpu, check_shape, is_divided_by_hardware, resized
from gpuslice.gpus.request import Request, RequestError
from gpuslice.objects import names
from gpuslice.objects.pod_details import PodDetails
from gpuslice.requests import kai
from gpuslice.requests.parsing import read_request, slots_of
from gpuslice.requests.spare import is_spare
from gpuslice.requests.statements import MAX_WARNINGS, quote

# How the annotations begin that can change what a pod's containers ask for.
_SIZES = (*names.AMOUNTS, *names.AMOUNT_ALIASES, *kai.AMOUNTS, names.MOVED_LIMITS, names.ADMISSION)


def judge_edit(pod: PodDetails, before: PodDetails, context: Context) -> list[str]:
    """Gives warnings, or raises RequestError to refuse a change of the annotations."""
    if pod.metadata.annotations == before.metadata.annotations:
        return []
    if is_spare(pod.metadata.annotations) != is_spare(before.metadata.annotations):
        raise RequestError(f"{names.SPARE} is read when a pod is created. Create the pod anew")
    if pod.spec.node_name and names.ALLOCATION in before.metadata.annotations:
        return _judge_resize(pod, before, context)[:MAX_WARNINGS]
    of_gang = [] if pod.spec.node_name else judge_gang_edit(pod.metadata, before.metadata)
    return (of_gang + _judge_request(pod, before, context))[:MAX_WARNINGS]


def resize_patch(pod: PodDetails, before: PodDetails, unix_time: float) -> list[dict[str, str]]:
    """Marks an edit as a resize. The token says when, and no two are the same."""
    # An edit that removes the allocation is refused later, in clearer words than a failed patch.
    has_allocation = all(names.ALLOCATION in each.metadata.annotations for each in (pod, before))
    if not has_allocation or not _is_resize(pod, before):
        return []
    token = f"{int(unix_time)}-{before.metadata.resource_version}"
    path = f"/metadata/annotations/{names.RESIZE.replace('/', '~1')}"
    return [{"op": "add", "path": path, "value": token}]


def _is_resize(pod: PodDetails, before: PodDetails) -> bool:
    new, old = pod.metadata.annotations, before.metadata.annotations
    if new.get(names.RESIZE) != old.get(names.RESIZE):
        return True
    edited = {key for key, _ in new.items() ^ old.items()}
    return any(key.startswith(_SIZES) for key in edited) and _amounts(_marked(pod)) != _amounts(
        before
    )


def _amounts(pod: PodDetails) -> object:
    request = _read(pod, [])
    if not isinstance(request, Request):
        return request
    return [(c.name, c.gpus, c.memory, c.memory_limit, c.cores) for c in request.containers]


def _marked(pod: PodDetails) -> PodDetails:
    annotations = pod.metadata.annotations | {names.RESIZE: "new"}
    return replace(pod, metadata=replace(pod.metadata, annotations=annotations))


def _judge_resize(pod: PodDetails, before: PodDetails, context: Context) -> list[str]:
    new, old = pod.metadata.annotations, before.metadata.annotations
    warnings = _of_container_edit(pod, before)
    if names.GPUMEM in new:
        warnings += [
            f"{key} is ignored: the pod has {quote(names.GPUMEM, new[names.GPUMEM])}"
            for key in (kai.FRACTION, kai.MEMORY)
            if key in new and new[key] != old.get(key)
        ]
    if new.get(names.COMPUTE_PRIORITY) != old.get(names.COMPUTE_PRIORITY):
        warnings.append(f"{names.COMPUTE_PRIORITY} is read only when a container starts")
    if not _is_resize(pod, before):
        if (request := _read(pod, [])) != _read(before, []):
            if isinstance(request, str):
                raise RequestError(request)
            warnings.append("the pod keeps the GPUs that it has. For others, create the pod anew")
        return warnings
    if not isinstance(record := record_of(before), OwnAllocation):
        raise RequestError(f"the pod's {names.ALLOCATION} cannot be read. Create the pod anew")
    if record.allocation.is_spare:
        raise RequestError("a spare pod cannot be resized. For another limit, create the pod anew")
    allocation, gpus = record.allocation, context.gpus_of(pod.spec.node_name)
    request = check_shape(read_request(_marked(pod), warn=warnings.append), allocation)
    context.ranges.check(pod, request)
    earlier, by_id = _read(before, []), {gpu.id: gpu for gpu in gpus}
    unchanged = earlier.containers if isinstance(earlier, Request) else ()
    for container in (each for each in request.containers if each not in unchanged):
        own = (by_id.get(grant.gpu) for grant in allocation.containers[container.name])
        if any(gpu and is_divided_by_hardware(container, gpu) for gpu in own):
            raise RequestError(
                f"container {container.name} has a MIG instance or a partition to itself, whose "
                "size cannot change while it runs. For another share, create the pod anew"
            )
    with contextlib.suppress(UnknownGpu):
        for name, grants in resized(request, allocation, gpus).containers.items():
            was_whole = all(
                g.memory_mib >= by_id[g.gpu].memory_mib for g in allocation.containers[name]
            )
            if was_whole and names.RESIZE not in old and grants != allocation.containers[name]:
                warnings.append(
                    f"container {name} started with a whole GPU and no limiter, so until it "
                    "restarts it sees all of the GPU, and is evicted if it uses more than its limit"
                )
    return warnings


def _judge_request(pod: PodDetails, before: PodDetails, context: Context) -> list[str]:
    new, old = pod.metadata.annotations, before.metadata.annotations
    warnings: list[str] = []
    request, slots = _read(pod, warnings), slots_of(before)
    is_same = request == _read(before, [])
    if pod.spec.node_name and not slots and pod.uses_claims:
        if is_same and new.get(names.ADMISSION) == old.get(names.ADMISSION):
            return []
        raise RequestError(
            "a pod's part of a claim cannot change once the pod has a node, since that would "
            "change its neighbours' parts. Create the pod anew"
        )
    if of_container := _of_container_edit(pod, before):
        warnings += of_container
    elif is_same:
        return []
    if pod.spec.node_name:
        return ["the pod keeps the share that it has. For another, create the pod anew"]
    if isinstance(request, str):
        return [f"the pod will not be placed: {request}"]
    is_steered = any(names.STEERED in each.resources.limits for each in before.spec.containers)
    if request and (slots or is_steered):
        if lacking := [each.name for each in request.containers if each.name not in slots]:
            raise RequestError(
                f"container {lacking[0]} asked for no GPU when the pod was created, and cannot "
                "get one now. Create the pod anew"
            )
        context.ranges.check(pod, request)
    return warnings


def _of_container_edit(pod: PodDetails, before: PodDetails) -> list[str]:
    return [
        f"{key} is read only when the pod is created"
        for key in (names.CONTAINER, kai.CONTAINER)
        if pod.metadata.annotations.get(key) != before.metadata.annotations.get(key)
    ]


def _read(pod: PodDetails, warnings: list[str]) -> Request | str | None:
    try:
        return read_request(pod, warn=warnings.append)
    except RequestError as cause:
        return str(cause)
