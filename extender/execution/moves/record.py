"""The ConfigMap through which moves are asked for, and outlive a change of leader.

A write that got no answer can land at any later time. So each names the version that it replaces,
as a Binding does, and each makes a new version even if it changes nothing else.
"""

import asyncio
import logging
import time
from collections.abc import Awaitable, Callable
from typing import NoReturn

import msgspec

from extender.execution.requeue import new_version
from gpuslice.allocations.moves import PROGRESS, MoveRequest, MovesConfigMap, Progress
from gpuslice.kube import paths
from gpuslice.kube.client import Api, ApiError
from gpuslice.kube.watch import list_and_watch
from gpuslice.objects import names
from gpuslice.objects.decoding import decode
from gpuslice.scheduling.state.moves import ActiveMoves

log = logging.getLogger(__name__)

_MINUTE = 60
_UNAUTHORIZED, _CONFLICT, _THROTTLED = 401, 409, 429


class MoveRecord:
    def __init__(
        self, api: Api, namespace: str, moves: ActiveMoves, confirm: Callable[[], Awaitable[None]]
    ) -> None:
        self._api, self._namespace, self._moves, self._confirm = api, namespace, moves, confirm
        self._path = paths.config_map(namespace, names.MOVES_CONFIG_MAP)
        self.progress = Progress()
        # None is unknown.
        self._stored: Progress | None = None
        self.request = MoveRequest()
        self._writing = asyncio.Lock()

    async def take_over(self) -> None:
        """Reserves the room again. Call it after the Lease is ours, and before placing a pod."""
        found = await self._fence()
        self.progress, self._stored = found.progress, found.progress
        for stored in self.progress.active:
            move = self._moves.begin(stored, time.monotonic())
            # Its eviction may be on its way.
            move.is_evicted = move.is_inherited = True

    async def _fence(self) -> MovesConfigMap:
        """After this, no write of an earlier leader can land."""
        while True:
            try:
                answer = await self._api.patch(self._path, {"metadata": new_version()})
                return decode(answer, MovesConfigMap)
            except ApiError as error:
                log.warning("cannot read the moves that are under way: %s", error)
                if error.refused and error.status not in (_UNAUTHORIZED, _CONFLICT, _THROTTLED):
                    return MovesConfigMap()
                await asyncio.sleep(1)

    async def follow(self) -> NoReturn:
        collection = paths.namespaced(self._namespace, "configmaps")
        fields = f"metadata.name={names.MOVES_CONFIG_MAP}"
        await list_and_watch(self._api, collection, MovesConfigMap, self, fields)

    def evictions_in_the_last_minute(self) -> int:
        since = time.time() - _MINUTE
        return sum(at > since for at in self.progress.started)

    async def save(self) -> None:
        """Raises ApiError or CannotPlace."""
        async with self._writing:
            while self._current() != self._stored:
                try:
                    await self._write()
                except ApiError as error:
                    if error.status != _CONFLICT:
                        raise
                else:
                    return

    def _current(self) -> Progress:
        self.progress.active = [move.stored for move in self._moves.by_uid.values()]
        return self.progress

    async def _write(self) -> None:
        self._stored = None
        version = (await self._api.get(self._path, MovesConfigMap)).metadata.resource_version
        # So that version is older than any later leader's fence.
        await self._confirm()
        progress, now = self._current(), time.time()
        progress.resting = {uid: at for uid, at in progress.resting.items() if at > now}
        progress.started = [at for at in progress.started if at > now - _MINUTE]
        text = msgspec.json.encode(progress)
        about = new_version() | {"resourceVersion": version}
        await self._api.patch(self._path, {"metadata": about, "data": {PROGRESS: text.decode()}})
        self._stored = msgspec.json.decode(text, type=Progress)

    def changed(self, config_map: MovesConfigMap) -> None:
        self.request = config_map.request
        # Someone may have edited it. The watch can be behind, so it proves nothing to be stored.
        if not self._writing.locked() and config_map.progress != self._stored:
            self._stored = None

    def deleted(self, config_map: MovesConfigMap) -> None:
        self.request = MoveRequest()

    def listed(self, uids: set[str]) -> None:
        pass
