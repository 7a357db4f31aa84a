"""Handlers that keep something for each object of a watched collection."""

import asyncio
from typing import Generic, NoReturn, TypeVar

from gpuslice.kube.client import Api
from gpuslice.kube.watch import list_and_watch
from gpuslice.objects.pod import Metadata, Object

T = TypeVar("T", bound=Object)


class Mirror(Generic[T]):
    """Calls remove for each object that has gone, also if the watch missed that."""

    def __init__(self) -> None:
        # By namespace and name.
        self._uids: dict[tuple[str, str], str] = {}
        self.synced = asyncio.Event()

    def put(self, item: T, /) -> None:
        raise NotImplementedError

    def remove(self, about: Metadata) -> None:
        """Does nothing, unless the subclass has kept something."""

    def changed(self, item: T) -> None:
        key, uid = (item.metadata.namespace, item.metadata.name), item.metadata.uid
        if self._uids.get(key, uid) != uid:
            self._drop(key)
        self._uids[key] = uid
        self.put(item)

    def deleted(self, item: T) -> None:
        self._drop((item.metadata.namespace, item.metadata.name))

    def listed(self, uids: set[str]) -> None:
        for key in [key for key, uid in self._uids.items() if uid not in uids]:
            self._drop(key)
        self.synced.set()

    def _drop(self, key: tuple[str, str]) -> None:
        if (uid := self._uids.pop(key, None)) is not None:
            self.remove(Metadata(key[1], key[0], uid))


class Store(Mirror[T]):
    """A copy of a collection, for as long as it is followed."""

    def __init__(self, kind: type[T]) -> None:
        super().__init__()
        self._kind = kind
        self.by_uid: dict[str, T] = {}

    async def follow(self, api: Api, path: str, fields: str = "") -> NoReturn:
        try:
            await list_and_watch(api, path, self._kind, self, fields)
        finally:
            self.synced.clear()
            self._uids.clear()
            self.by_uid.clear()

    def put(self, item: T) -> None:
        self.by_uid[item.metadata.uid] = item

    def remove(self, about: Metadata) -> None:
        del self.by_uid[about.uid]
