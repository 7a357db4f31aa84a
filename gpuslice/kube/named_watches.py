"""Follows a few objects of a large collection, each through a watch of its own."""

import asyncio
from collections.abc import Set
from typing import NoReturn

from gpuslice.kube.client import Api
from gpuslice.kube.mirror import Store
from gpuslice.kube.watch import list_and_watch
from gpuslice.objects.pod import Metadata, Object

# Long, since a fleet has many of these. So read the object again before acting on it.
_WATCH_SECONDS = 600


class NamedWatches:
    def __init__(self, collection: str) -> None:
        self._collection = collection
        self._stores: dict[str, Store[Object]] = {}
        self._changed = asyncio.Event()
        self.wanted: Set[str] = frozenset()

    def want(self, names: Set[str]) -> None:
        if names != self.wanted:
            self.wanted = names
            self._changed.set()

    def get(self, name: str) -> Metadata | None:
        found = self._stores[name].by_uid.values() if name in self._stores else ()
        return next((each.metadata for each in found), None)

    async def run(self, api: Api) -> NoReturn:
        tasks: dict[str, asyncio.Task[NoReturn]] = {}
        async with asyncio.TaskGroup() as group:
            while True:
                await self._changed.wait()
                self._changed.clear()
                for name in tasks.keys() - self.wanted:
                    tasks.pop(name).cancel()
                    del self._stores[name]
                for name in self.wanted - tasks.keys():
                    store = self._stores[name] = Store(Object)
                    fields = f"metadata.name={name}"
                    tasks[name] = group.create_task(
                        list_and_watch(
                            api, self._collection, Object, store, fields, seconds=_WATCH_SECONDS
                        )
                    )
        raise AssertionError
