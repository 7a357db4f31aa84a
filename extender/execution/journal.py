"""The ConfigMap through which plans and moves outlive a change of leader, and moves are asked for.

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
from gpuslice.allocations.moves import PLANS, PROGRESS, MoveRequest, MovesConfigMap, StoredPlan
from gpuslice.kube import paths
from gpuslice.kube.client import Api, ApiError
from gpuslice.kube.watch import list_and_watch
from gpuslice.objects import names
from gpuslice.objects.decoding import decode
from gpuslice.scheduling.state.moves import ActiveMoves

log = logging.getLogger(__name__)

_MINUTE = 60
_UNAUTHORIZED, _CONFLICT, _THROTTLED = 401, 409, 429
# With this many pods in its plans, the ConfigMap stays under its limit of 1 MiB.
_MOST_PODS = 2500
# After a write there is a pause that grows with its size, so that the plans of a burst share them.
_BYTES_A_SECOND = 50_000
_LONGEST_PAUSE_SECONDS = 1


def is_final(error: ApiError) -> bool:
    """Tells whether the same call would be refused again."""
    return error.refused and error.status not in (_UNAUTHORIZED, _CONFLICT, _THROTTLED)


class Journal:
    def __init__(
        self, api: Api, namespace: str, moves: ActiveMoves, confirm: Callable[[], Awaitable[None]]
    ) -> None:
        self._api, self._namespace, self._moves, self._confirm = api, namespace, moves, confirm
        self._path = paths.config_map(namespace, names.MOVES_CONFIG_MAP)
        self.request = MoveRequest()
        # The oldest come first.
        self.plans: list[StoredPlan] = []
        # What was last written, and the version that this gave. Both are empty if unknown.
        self._stored: dict[str, str] = {}
        self._version = ""
        self._writing = asyncio.Lock()
        self._writes = self._last_good_write = 0
        self._not_before = 0.0

    async def take_over(self) -> MovesConfigMap:
        """Reads what earlier leaders recorded. After this, no write of theirs can land."""
        self.plans, self._stored, self._version = [], {}, ""
        while True:
            try:
                answer = await self._api.patch(self._path, {"metadata": new_version()})
                found = decode(answer, MovesConfigMap)
                self._stored = _own_part(found)
                return found
            except ApiError as error:
                log.warning("cannot read the plans that are under way: %s", error)
                if is_final(error):
                    return MovesConfigMap()
                await asyncio.sleep(1)

    async def follow(self) -> NoReturn:
        collection = paths.namespaced(self._namespace, "configmaps")
        fields = f"metadata.name={names.MOVES_CONFIG_MAP}"
        await list_and_watch(self._api, collection, MovesConfigMap, self, fields)

    async def save(self) -> None:
        """Raises ApiError or CannotPlace. Callers that come during a write share the next one."""
        wanted = self._writes + 1
        async with self._writing:
            while self._last_good_write < wanted and self._content() != self._stored:
                try:
                    await self._write()
                except ApiError as error:
                    if error.status != _CONFLICT:
                        raise

    def _content(self) -> dict[str, str]:
        progress, now = self._moves.progress, time.time()
        progress.active = [move.stored for move in self._moves.by_uid.values()]
        progress.resting = {uid: at for uid, at in progress.resting.items() if at > now}
        progress.started = [at for at in progress.started if at > now - _MINUTE]
        plans, pods = [], 0
        for plan in reversed(self.plans):
            if pods < _MOST_PODS:
                plans.append(plan)
                pods += len(plan.rooms) + sum(map(len, plan.victims))
        parts = {PROGRESS: progress, PLANS: plans[::-1]}
        return {key: msgspec.json.encode(part).decode() for key, part in parts.items()}

    async def _write(self) -> None:
        await asyncio.sleep(self._not_before - time.monotonic())
        version, self._version, self._stored = self._version, "", {}
        if not version:
            version = (await self._api.get(self._path, MovesConfigMap)).metadata.resource_version
            # So that version is older than any later leader's, as that of our own write is.
            await self._confirm()
        number = self._writes = self._writes + 1
        content, about = self._content(), new_version() | {"resourceVersion": version}
        answer = await self._api.patch(self._path, {"metadata": about, "data": content})
        self._version = decode(answer, MovesConfigMap).metadata.resource_version
        self._stored, self._last_good_write = content, number
        pause = min(len(content[PLANS]) / _BYTES_A_SECOND, _LONGEST_PAUSE_SECONDS)
        self._not_before = time.monotonic() + pause

    def changed(self, config_map: MovesConfigMap) -> None:
        self.request = config_map.request
        # Someone may have edited it. The watch can be behind, so it proves nothing to be stored.
        if not self._writing.locked() and _own_part(config_map) != self._stored:
            self._stored = {}

    def deleted(self, config_map: MovesConfigMap) -> None:
        self.request = MoveRequest()

    def listed(self, uids: set[str]) -> None:
        pass


def _own_part(config_map: MovesConfigMap) -> dict[str, str]:
    parts = {PROGRESS: config_map.progress, PLANS: config_map.plans}
    return {key: msgspec.json.encode(part).decode() for key, part in parts.items()}
