"""Writes what is out of date, a node at a time, and tries again after a failure."""

import abc
import asyncio
from typing import NoReturn

from gpuslice.gpus.inventory import Inventory
from gpuslice.runtime.program import for_each

_AT_ONCE = 16
_LONGEST_PAUSE_SECONDS = 5


class Reconciler(abc.ABC):
    """An agent publishes its one node; the local cluster publishes thousands."""

    def __init__(self) -> None:
        self.wanted: dict[str, Inventory] = {}
        self._unchecked: set[str] = set()
        self._listed = asyncio.Event()
        self._work = asyncio.Event()
        self.up_to_date = asyncio.Event()

    def publish(self, node: str, inventory: Inventory) -> None:
        if self.wanted.get(node) != inventory:
            self.wanted[node] = inventory
            self._check_soon(node)

    def withdraw(self, node: str) -> None:
        """The Node is gone, and its objects go with it."""
        self.wanted.pop(node, None)
        self._unchecked.discard(node)

    @abc.abstractmethod
    async def run(self) -> None: ...

    @abc.abstractmethod
    async def _reconcile(self, node: str) -> None: ...

    async def _keep_writing(self) -> NoReturn:
        await self._listed.wait()
        pause = 0.1
        while True:
            self._work.clear()
            nodes, self._unchecked = self._unchecked, set()
            await for_each(sorted(nodes), self._reconcile, _AT_ONCE)
            if self._unchecked:
                await asyncio.sleep(pause)
                pause = min(pause * 2, _LONGEST_PAUSE_SECONDS)
            else:
                pause = 0.1
                self.up_to_date.set()
                await self._work.wait()

    def _check_soon(self, node: str) -> None:
        if node in self.wanted:
            self._unchecked.add(node)
            self.up_to_date.clear()
            self._work.set()
