"""Makes and ends the reservations of GPUs as time passes, and says so in Events."""

import asyncio
import contextlib
import time
from typing import NoReturn

from extender.execution.binder import can_be_bound
from extender.execution.pacing import in_slices
from extender.execution.requeue import Requeuer
from gpuslice.kube.client import Api, ApiError
from gpuslice.kube.events import Events
from gpuslice.scheduling.actions.reserve import Notice, Outcome, Reserver
from gpuslice.scheduling.placer import Placer

_LOOK_SECONDS = 0.5
# Of this process's time.
_PART = 0.1


async def keep_reserving(api: Api, placer: Placer, requeuer: Requeuer, events: Events) -> NoReturn:
    reserver = Reserver(placer)
    while True:
        await asyncio.sleep(_LOOK_SECONDS)
        if not (placer.queue and placer.rules.reserve_after_seconds):
            continue
        await requeuer.dispatch()
        async for notice in in_slices(reserver.review(time.monotonic(), time.time()), _PART):
            if notice:
                await _announce(api, placer, events, notice)


async def _announce(api: Api, placer: Placer, events: Events, notice: Notice) -> None:
    pod, ((node, gpus), *others) = notice.pending_pod.pod, notice.reserved.items()
    which = f"{', '.join(gpus[:8])}{' and more' * (len(gpus) > 8)} on node {node}"
    which += f", and GPUs on {len(others)} more for the pod's gang" * bool(others)
    if notice.outcome is Outcome.LAPSED:
        message = f"No longer waiting for {which}, since no pod there has made room"
        events.record("Pod", pod.metadata, "GPUReservationLapsed", message, warning=False)
        return
    with contextlib.suppress(ApiError):
        if not await can_be_bound(api, placer, pod, node, gpus):
            return
    message = f"Reserved {which}: later pods of no higher priority stay off until this one fits"
    events.record("Pod", pod.metadata, "GPUReserved", message, warning=False)
