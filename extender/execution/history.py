"""Keeps the teams' past use up to date, and stores it for the next leader."""

import asyncio
import logging
import time
from typing import NoReturn

from gpuslice.kube import paths
from gpuslice.kube.client import Api, ApiError
from gpuslice.objects import names
from gpuslice.scheduling.state.cluster_state import ClusterState
from gpuslice.teams.history import KEY, History, HistoryConfigMap

log = logging.getLogger(__name__)

_SAMPLE_SECONDS = 1
# After a write there is a pause that grows with its size.
_SHORTEST_PAUSE_SECONDS, _BYTES_A_SECOND = 5, 2000
_RETRY_SECONDS = 30


class HistoryKeeper:
    def __init__(self, api: Api, state: ClusterState, namespace: str) -> None:
        self._api, self._state = api, state
        self._path = paths.config_map(namespace, names.HISTORY_CONFIG_MAP)
        self._history = History()
        # Nothing is written over a history that has not been read.
        self._is_read = False

    async def take_over(self) -> None:
        """Does not wait for a failing API server, since pods can be placed without a history."""
        self._is_read = False
        try:
            stored = (await self._api.get(self._path, HistoryConfigMap)).history
        except ApiError as error:
            log.warning("cannot read the teams' past use: %s", error)
        else:
            self._history, self._is_read = stored, True
            self._state.evictions.blocked_since |= stored.blocked_since
        self._sample()

    async def keep_sampling(self) -> NoReturn:
        while True:
            await asyncio.sleep(_SAMPLE_SECONDS)
            self._sample()

    async def keep_storing(self) -> NoReturn:
        """While no use changes, the next leader can work out the rest from the last record."""
        stored: object = {}, {}
        while True:
            await asyncio.sleep(_SAMPLE_SECONDS if self._is_read else _RETRY_SECONDS)
            blocked_since = dict(self._state.evictions.blocked_since)
            if not self._is_read:
                await self.take_over()
            elif (current := (self._history.use, blocked_since)) != stored:
                text = self._history.encode(blocked_since)
                try:
                    await self._api.patch(self._path, {"data": {KEY: text}})
                    stored = current
                except ApiError as error:
                    log.warning("cannot store the teams' past use: %s", error)
                await asyncio.sleep(_SHORTEST_PAUSE_SECONDS + len(text) / _BYTES_A_SECOND)

    def _sample(self) -> None:
        teams, half_life = self._state.ledger.teams, self._state.rules.half_life_seconds
        self._history = self._history.advanced(time.time(), half_life, teams.own_uses())
        teams.past = self._history.past
