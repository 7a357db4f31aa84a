"""Writes a pod's node and allocation in one Binding, and finds out what became of it."""

import asyncio
import logging
import time
import weakref
from collections.abc import Awaitable, Callable, Iterable
from typing import NoReturn

from extender.execution.ram_keeper import RamKeeper
from extender.execution.requeue import touch
from extender.execution.tickets import issue_ticket
from gpuslice.gpus.allocation import Allocation, Grant
from gpuslice.kube import paths
from gpuslice.kube.client import Api, ApiError
from gpuslice.objects import names
from gpuslice.objects.pod import Metadata, Pod
from gpuslice.runtime.program import for_each
from gpuslice.scheduling.placer import CannotPlace, Placer

log = logging.getLogger(__name__)

# How often a Binding is planned anew because someone changed the pod meanwhile.
_ATTEMPTS = 5
# The watch normally settles a write within milliseconds.
_OVERDUE_SECONDS = 2
# The API server gives up on a request after a minute.
_LONGEST_WRITE_SECONDS = 60
_RETRY_SECONDS = 0.5
_AT_ONCE = 32


async def send_binding(
    api: Api, pod: Metadata, node: str, allocation: Allocation | None, *, is_dry_run: bool = False
) -> None:
    binding = {
        "apiVersion": "v1",
        "kind": "Binding",
        "metadata": {
            "name": pod.name,
            "uid": pod.uid,
            "resourceVersion": pod.resource_version,
            "annotations": {names.ALLOCATION: allocation.encode()} if allocation else {},
        },
        "target": {"kind": "Node", "name": node},
    }
    path = paths.pod(pod.namespace, pod.name) + "/binding"
    await api.call("POST", f"{path}?dryRun=All" if is_dry_run else path, binding)


async def can_be_bound(api: Api, placer: Placer, pod: Pod, node: str, gpus: Iterable[str]) -> bool:
    """Tests the Binding with a dry run, so that nobody is evicted in vain. Raises ApiError."""
    about, uid = pod.metadata, pod.metadata.uid
    grants = [Grant(gpu, 1, 0) for gpu in gpus]
    stand_in = Allocation(1, {pod.all_containers[-1].name: grants}) if grants else None
    any_version = Metadata(name=about.name, namespace=about.namespace, uid=uid)
    try:
        await issue_ticket(api, pod)
        await send_binding(api, any_version, node, stand_in, is_dry_run=True)
    except ApiError as error:
        if _is_denial(error):
            log.warning("%s could not be bound to %s: %s", pod.full_name, node, error)
            if uid in placer.waiting or uid in placer.clearings:
                placer.records.deny(uid, time.monotonic())
        elif error.status not in (404, 409):
            raise
        elif uid in placer.waiting:
            # It is gone, going or bound.
            placer.forget(uid)
        return False
    return True


def _is_denial(error: ApiError) -> bool:
    return error.refused and error.status not in (401, 404, 409, 429)


class Binder:
    def __init__(
        self,
        api: Api,
        placer: Placer,
        *,
        confirm: Callable[[], Awaitable[None]],
        is_confirmed: Callable[[Metadata], bool],
        ram: RamKeeper,
    ) -> None:
        """`confirm` raises CannotPlace if another replica has taken over.

        `is_confirmed` tells whether that was checked after this version of the pod came to be.
        """
        self._api, self._placer, self._ram = api, placer, ram
        self._confirm, self._is_confirmed = confirm, is_confirmed
        # Unsettled pods whose change the API server refuses.
        self._untouchable: set[str] = set()
        # The scheduler may bind a pod again while its first call still runs.
        self._turns = weakref.WeakValueDictionary[str, asyncio.Lock]()

    async def bind(self, target: Metadata, node: str) -> None:
        """Returns once the pod is on the node. Raises CannotPlace or ApiError."""
        async with self._turn(target.uid):
            hold = self._placer.choices.get(target.uid)
            pod = hold.pod if hold and hold.owner.resource_version else await self._resolve(target)
            for _ in range(_ATTEMPTS):
                if not pod or pod.metadata.uid != target.uid or pod.metadata.deletion_timestamp:
                    raise CannotPlace(f"pod {target.namespace}/{target.name} was deleted")
                if pod.spec.node_name:
                    break
                if not self._is_confirmed(pod.metadata):
                    await self._confirm()
                allocation = self._placer.commit(pod, node, time.monotonic())
                room = self._placer.ledger.assignment(target.uid)
                await self._hold_ram(target)
                try:
                    await issue_ticket(self._api, pod)
                    await send_binding(self._api, pod.metadata, node, allocation)
                except ApiError as error:
                    pod = await self._after_failure(target, error)
                    if pod and pod.metadata.uid == target.uid and room:
                        self._placer.keep_for_another_try(pod, room, time.monotonic())
                else:
                    return
            if not pod or not pod.spec.node_name:
                raise CannotPlace("the pod kept changing while it was being bound")
            if pod.spec.node_name != node:
                raise CannotPlace(f"the pod is already bound to {pod.spec.node_name}")

    async def take_over(self, pods: Iterable[Metadata]) -> None:
        """Makes sure that no Binding from an earlier leader can still land on these pods."""
        started = time.monotonic()
        for pod in pods:
            self._placer.assume_binding_in_flight(pod, started)
        await self.settle(started)
        while unsure := {pod.uid for pod in self._unchecked(started)}:
            # One pod that some policy guards must not stop all others for good.
            if unsure <= self._untouchable and time.monotonic() > started + _LONGEST_WRITE_SECONDS:
                for uid in unsure:
                    self._placer.refused(uid)
            else:
                await asyncio.sleep(_RETRY_SECONDS)
                await self.settle(started)

    async def settle_overdue(self) -> NoReturn:
        while True:
            await asyncio.sleep(_OVERDUE_SECONDS / 2)
            await self.settle(time.monotonic() - _OVERDUE_SECONDS)

    async def settle(self, since: float) -> None:
        """Looks into every write that was last checked by that time."""

        async def check(pod: Metadata) -> None:
            if (turn := self._turn(pod.uid)).locked():
                return
            async with turn:
                try:
                    await self._resolve(pod)
                except ApiError as error:
                    log.warning("cannot settle a bind of %s/%s: %s", pod.namespace, pod.name, error)
                    if error.status in (400, 403, 422):
                        self._untouchable.add(pod.uid)

        self._untouchable &= self._placer.writes.keys()
        if overdue := self._unchecked(since):
            await for_each(overdue, check, _AT_ONCE)

    async def _hold_ram(self, pod: Metadata) -> None:
        try:
            await self._ram.hold(pod.uid, pod)
        except CannotPlace:
            self._placer.refused(pod.uid)
            raise

    def _unchecked(self, since: float) -> list[Metadata]:
        return [write.about for write in self._placer.writes.values() if write.checked <= since]

    def _turn(self, uid: str) -> asyncio.Lock:
        return self._turns.setdefault(uid, asyncio.Lock())

    async def _after_failure(self, target: Metadata, error: ApiError) -> Pod | None:
        """Returns the pod, if the bind has landed or is worth another attempt."""
        if _is_denial(error):
            self._placer.denied(target.uid, time.monotonic())
            raise error
        if error.refused and error.status != 409:
            self._placer.refused(target.uid)
            raise error
        pod = await self._resolve(target)
        if error.refused or (pod and pod.spec.node_name):
            return pod
        raise error

    async def _resolve(self, target: Metadata) -> Pod | None:
        """Reads the pod. A write that could still land on it is made impossible first."""
        path = paths.pod(target.namespace, target.name)
        pod = await self._api.find(path, Pod)
        if not self._placer.settle(target.uid, pod, time.monotonic()):
            pod = await touch(self._api, target)
            self._placer.settle(target.uid, pod, time.monotonic())
        return pod
