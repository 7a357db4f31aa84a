"""A copy of a collection that a watch keeps up to date."""

import asyncio
from typing import Generic, NoReturn, TypeVar

from gpuslice.kube.client import Api
from gpuslice.kube.watch import list_and_watch
from gpuslice.objects.pod import Object

T = TypeVar("T", bound=Object)


class Store(Generic[T]):
    def __init__(self, kind: type[T]) -> None:
        self._kind = kind
        self.by_uid: dict[str, T] = {}
        self.listed_once = asyncio.Event()

    async def follow(self, api: Api, path: str, fields: str = "") -> NoReturn:
        try:
            await list_and_watch(api, path, self._kind, self, fields)
        finally:
            self.listed_once.clear()
            self.by_uid.clear()

    def changed(self, item: T) -> None:
        self.by_uid[item.metadata.uid] = item

    def deleted(self, item: T) -> None:
        self.by_uid.pop(item.metadata.uid, None)

    def listed(self, uids: set[str]) -> None:
        for uid in self.by_uid.keys() - uids:
            del self.by_uid[uid]
        self.listed_once.set()
