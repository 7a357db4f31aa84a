"""The base of a handler that keeps something for each object of a collection."""

import asyncio
from typing import Generic, TypeVar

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
