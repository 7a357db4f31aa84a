"""Edits a running pod's amounts, and waits for its share to follow."""

import asyncio
import contextlib
import time
from collections.abc import Callable, Mapping
from datetime import UTC, datetime

from gpuslice.allocations.records import OwnAllocation, record_of
from gpuslice.allocations.resizing import asked_time, unfinished_resize
from gpuslice.gpus.request import RequestError
from gpuslice.kube import paths
from gpuslice.kube.client import Api, ApiError
from gpuslice.kube.watch import list_all
from gpuslice.objects import names
from gpuslice.objects.decoding import decode
from gpuslice.objects.pod import Object, Pod
from gpuslice.requests.parsing import stated_by
from gpuslice.runtime.errors import Failure

_LOOK_SECONDS = 0.2
_LOOKS_BETWEEN_EVENTS = 5


class _Event(Object):
    reason: str = ""
    message: str = ""


async def ask_for(api: Api, pod: Pod, wanted: Mapping[str, Mapping[str, str]]) -> Pod:
    """`wanted` is by container and annotation. The container "" is the one that has a GPU."""
    if pod.finished or not isinstance(record := record_of(pod), OwnAllocation):
        raise Failure("it has no share that gpuslice has allocated, and only those can be resized")
    containers, about = list(record.allocation.containers), pod.metadata
    try:
        _, main, _ = stated_by(pod, lambda _: None)
    except RequestError as cause:
        raise Failure(f"its request cannot be read: {cause}") from None
    annotations = {}
    for named, amounts in wanted.items():
        name = named or (containers[0] if len(containers) == 1 else main)
        if name not in containers:
            raise Failure(
                f"choose one of its containers with a GPU, with -c: {', '.join(containers)}"
            )
        for key, text in amounts.items():
            own = f"{key}.{name}"
            if name != main or own in about.annotations:
                annotations[own] = text
            if name == main and (key in about.annotations or own not in about.annotations):
                annotations[key] = text
    change = {"metadata": {"uid": about.uid, "annotations": annotations}}
    return decode(await api.patch(paths.pod(about.namespace, about.name), change), Pod)


async def await_resize(
    api: Api, pod: Pod, seconds: float | None, tell: Callable[[str], None] = lambda _: None
) -> Pod:
    """`tell` takes each new cause for the wait. Raises Failure, and the resize then goes on."""
    about, started, cause, looks = pod.metadata, time.monotonic(), "", 0
    while unfinished_resize(pod.metadata):
        is_late = seconds is not None and time.monotonic() >= started + seconds and looks
        if is_late or (looks := looks + 1) % _LOOKS_BETWEEN_EVENTS == 0:
            event = await _last_event(api, pod)
            if event.reason == "GPUResizeRefused":
                raise Failure(event.message)
            if event.message != cause:
                tell(cause := event.message)
        if is_late:
            raise Failure(f"{cause or 'The resize waits'}. It will be done when it can be")
        await asyncio.sleep(_LOOK_SECONDS)
        found = await api.find(paths.pod(about.namespace, about.name), Pod)
        if (
            not found
            or found.metadata.uid != about.uid
            or found.finished
            or found.metadata.deletion_timestamp
        ):
            raise Failure("the pod has ended")
        if found.metadata.annotations.get(names.RESIZE) != about.annotations.get(names.RESIZE):
            raise Failure("someone has asked for another size meanwhile")
        pod = found
    return pod


async def why_unfinished(api: Api, pod: Pod) -> str:
    """Returns nothing unless a resize has been asked for and is not done."""
    if pod.finished or not unfinished_resize(pod.metadata):
        return ""
    return (await _last_event(api, pod)).message or "The resize waits"


async def _last_event(api: Api, pod: Pod) -> _Event:
    """Looks only at this resize, whose token begins with the time at which it was asked for."""
    about = pod.metadata
    fields = f"involvedObject.uid={about.uid}"
    asked_at = datetime.fromtimestamp(asked_time(about), UTC).strftime("%Y-%m-%dT%H:%M:%SZ")
    with contextlib.suppress(ApiError):
        path = paths.namespaced(about.namespace, "events")
        events = await list_all(api, path, _Event, {"fieldSelector": fields})
        own = [
            each
            for each in events
            if each.reason in ("GPUResizePending", "GPUResizeRefused")
            and (each.metadata.creation_timestamp or "") >= asked_at
        ]
        return max(own, key=lambda each: each.metadata.creation_timestamp or "", default=_Event())
    return _Event()
