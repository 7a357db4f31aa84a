"""The ConfigMap through which moves are asked for, and outlive a change of leader."""

import asyncio
import logging
import time
from typing import NoReturn

import msgspec

from extender.core.moves.active import ActiveMoves
from gpuslice.kube import paths
from gpuslice.kube.client import Api, ApiError
from gpuslice.kube.watch import list_and_watch
from gpuslice.model import names
from gpuslice.model.moves import PROGRESS, MoveRequest, MovesConfigMap, Progress

log = logging.getLogger(__name__)

_MINUTE = 60


class MoveRecord:
    def __init__(self, api: Api, namespace: str, moves: ActiveMoves) -> None:
        self._api, self._namespace, self._moves = api, namespace, moves
        self._path = paths.config_map(namespace, names.MOVES_CONFIG_MAP)
        self.progress = self._stored = Progress()
        self.request = MoveRequest()
        self._writing = asyncio.Lock()

    async def take_over(self) -> None:
        """Reserves the room again. Call it after the Lease is ours, and before placing a pod."""
        while True:
            try:
                found = await self._api.get(self._path, MovesConfigMap)
                break
            except ApiError as error:
                log.warning("cannot read the moves that are under way: %s", error)
                if error.status in (403, 404):
                    found = MovesConfigMap()
                    break
                await asyncio.sleep(1)
        self.progress, self._stored = found.progress, found.progress
        for stored in self.progress.active:
            move = self._moves.begin(stored, time.monotonic())
            # Its eviction may be on its way.
            move.is_evicted = move.is_inherited = True

    async def follow(self) -> NoReturn:
        collection = paths.namespaced(self._namespace, "configmaps")
        fields = f"metadata.name={names.MOVES_CONFIG_MAP}"
        await list_and_watch(self._api, collection, MovesConfigMap, self, fields)

    def evictions_in_the_last_minute(self) -> int:
        since = time.time() - _MINUTE
        return sum(at > since for at in self.progress.started)

    async def save(self) -> None:
        """Raises ApiError."""
        async with self._writing:
            progress, now = self.progress, time.time()
            progress.active = [move.stored for move in self._moves.by_uid.values()]
            if progress != self._stored:
                progress.resting = {uid: at for uid, at in progress.resting.items() if at > now}
                progress.started = [at for at in progress.started if at > now - _MINUTE]
                text = msgspec.json.encode(progress)
                # If no answer comes, it is unknown what is stored.
                self._stored = Progress(version=0)
                await self._api.patch(self._path, {"data": {PROGRESS: text.decode()}})
                self._stored = msgspec.json.decode(text, type=Progress)

    def changed(self, config_map: MovesConfigMap) -> None:
        self.request = config_map.request
        if not self._writing.locked():
            # An earlier leader's last write may have come late.
            self._stored = config_map.progress

    def deleted(self, config_map: MovesConfigMap) -> None:
        self.request = MoveRequest()

    def listed(self, uids: set[str]) -> None:
        pass
