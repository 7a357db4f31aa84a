"""Writes the new allocation of a pod that is resized, and says in Events what it waits for."""

import asyncio
import logging
import math
import time
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from typing import NoReturn

from extender.execution.ram_keeper import RamKeeper
from extender.execution.requeue import Requeuer, touch
from extender.metrics.registry import Metrics
from gpuslice.gpus.allocation import Allocation
from gpuslice.kube import paths
from gpuslice.kube.client import Api, ApiError
from gpuslice.kube.events import Events
from gpuslice.objects import names
from gpuslice.runtime.program import for_each, wait_at_most
from gpuslice.scheduling.placer import CannotPlace, Placer
from gpuslice.scheduling.state.resizes import STILL_IN_USE, Resize

log = logging.getLogger(__name__)

# For the agents' word that a limit has fallen.
_LOOK_SECONDS = 0.25
_RETRY_SECONDS = 1
# An agent needs two readings to see that a shrink is safe.
_SHRINK_SECONDS = 6
_AT_ONCE = 16


@dataclass
class _Attempts:
    """For one version of a pod."""

    not_before: float = 0
    # One was unanswered, and may yet land.
    is_unsure: bool = False


class Resizer:
    def __init__(
        self,
        api: Api,
        placer: Placer,
        requeuer: Requeuer,
        events: Events,
        metrics: Metrics,
        *,
        confirm: Callable[[], Awaitable[None]],
        ram: RamKeeper,
    ) -> None:
        self._ram = ram
        self._api, self._resizes, self._requeuer = api, placer.resizes, requeuer
        self._events, self._metrics, self._confirm = events, metrics, confirm
        self._changed = asyncio.Event()
        self._resizes.on_change = self._changed.set
        self._attempts: dict[Resize, _Attempts] = {}
        # By uid and token, when each resize was first seen, and what its last Event said.
        self._told: dict[tuple[str, str], tuple[float, str]] = {}

    async def run(self) -> NoReturn:
        while True:
            self._changed.clear()
            await self.step(time.monotonic())
            if self._resizes.by_uid:
                await wait_at_most(_LOOK_SECONDS, self._changed)
            else:
                await self._changed.wait()

    async def step(self, now: float) -> None:
        await self._requeuer.dispatch()
        resizes = list(self._resizes.by_uid.values())
        self._attempts = {each: self._attempts.get(each) or _Attempts() for each in resizes}
        self._told = {_name(each): self._told.get(_name(each), (now, "")) for each in resizes}
        due = [
            each
            for each in resizes
            if self._attempts[each].not_before <= now
            and (each.is_suspect or self._resizes.next_allocation(each))
        ]
        for resize in {*resizes} - {*due}:
            self._announce_the_wait(resize, now)
        await for_each(due, self._advance, _AT_ONCE)

    async def _advance(self, resize: Resize) -> None:
        attempts, about = self._attempts[resize], resize.pod.metadata
        attempts.not_before = time.monotonic() + _RETRY_SECONDS
        try:
            if resize.is_suspect:
                await touch(self._api, about)
            elif allocation := self._resizes.next_allocation(resize):
                await self._ram.hold(resize.key, about)
                await self._confirm()
                await self._write(resize, allocation, attempts)
        except (ApiError, CannotPlace) as error:
            log.warning("cannot resize %s: %s", resize.pod.full_name, error)
        else:
            # The watch will show the pod's next version.
            attempts.not_before = math.inf

    async def _write(self, resize: Resize, allocation: Allocation, attempts: _Attempts) -> None:
        about, is_done = resize.pod.metadata, allocation == resize.wanted
        annotations = {names.ALLOCATION: allocation.encode()} | (
            {names.RESIZED: resize.token} if is_done else {}
        )
        change = {"resourceVersion": about.resource_version, "annotations": annotations}
        was_unsure, attempts.is_unsure = attempts.is_unsure, True
        try:
            await self._api.patch(
                f"{paths.pod(about.namespace, about.name)}/status", {"metadata": change}
            )
        except ApiError as error:
            if error.status in (404, 409):
                return
            attempts.is_unsure = was_unsure or not error.refused
            if error.status in (403, 422) and not attempts.is_unsure:
                self._resizes.withdraw(resize)
            raise
        if is_done:
            self._metrics.resizes.inc()
            self._events.record("Pod", about, "GPUResized", _in_words(allocation), warning=False)

    def _announce_the_wait(self, resize: Resize, now: float) -> None:
        since, told = self._told[_name(resize)]
        is_overdue = resize.shrinks and now > since + _SHRINK_SECONDS
        cause = resize.refusal or resize.obstacle or (STILL_IN_USE if is_overdue else "")
        if cause and cause != told and self._attempts[resize].not_before != math.inf:
            self._told[_name(resize)] = since, cause
            reason, message = "GPUResizePending", f"The resize waits, because {cause}"
            if resize.refusal:
                reason, message = "GPUResizeRefused", f"The pod keeps its share: {cause}"
            self._events.record(
                "Pod", resize.pod.metadata, reason, message, warning=bool(resize.refusal)
            )


def _name(resize: Resize) -> tuple[str, str]:
    return resize.pod.metadata.uid, resize.token


def _in_words(allocation: Allocation) -> str:
    shares = (
        f"container {name} has {grants[0].memory_mib} MiB and {grants[0].cores} cores"
        for name, grants in allocation.containers.items()
    )
    return f"Now {', and '.join(shares)}"[:1000]
