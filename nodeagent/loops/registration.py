"""Keeps the device plugin registered while the settings change.

The kubelet fails, for good, a pod that it admits while the plugin is away.
"""

import asyncio
import time
from collections.abc import Callable, Collection
from pathlib import Path
from typing import NoReturn

from gpuslice.runtime.errors import Failure
from gpuslice.runtime.program import running, wait_at_most
from nodeagent.kubelet.plugin import UNREGISTERED, DevicePlugin, PluginBackend

# The kubelet gives PreStartContainer 30 s, and calls it again after a failure.
_CHANGE_SECONDS = 20


class Registration:
    """Passes the kubelet's calls to the backend of the current settings."""

    def __init__(self) -> None:
        self._folder: Path | None = None
        self._plugin: DevicePlugin | None = None
        self._backend: PluginBackend | None = None
        self._slots: frozenset[str] = frozenset()
        self._moved = asyncio.Event()
        self._attached = asyncio.Event()
        self.on_change: Callable[[], None] = lambda: None
        # When the kubelet last came or went.
        self.changed_at = 0.0
        self._preparing = 0
        self._prepared = asyncio.Event()

    @property
    def problem(self) -> str:
        return self._plugin.problem if self._plugin else UNREGISTERED

    def advertise(self, slots: frozenset[str]) -> None:
        self._slots = slots
        if self._plugin:
            self._plugin.advertise(slots)

    def attach(self, folder: Path, backend: PluginBackend) -> None:
        self._backend = backend
        self._attached.set()
        if folder != self._folder:
            self._folder, self._plugin = folder, DevicePlugin(folder, self)
            self._plugin.on_change = self._note_change
            self._plugin.advertise(self._slots)
            self._moved.set()

    def _note_change(self) -> None:
        self.changed_at = time.monotonic()
        self.on_change()

    async def detach(self) -> None:
        """Returns once the backend writes no more files, so that the next one finds them all."""
        self._attached.clear()
        while self._preparing:
            self._prepared.clear()
            await self._prepared.wait()

    async def run(self) -> NoReturn:
        await self._moved.wait()
        while True:
            self._moved.clear()
            assert self._plugin
            async with running(self._plugin.run()):
                await self._moved.wait()

    def allocate(self) -> tuple[list[str], dict[str, str]]:
        """A detached backend serves too: its answer names no GPU, and admission cannot wait."""
        assert self._backend
        return self._backend.allocate()

    async def prepare(self, slots: Collection[str]) -> None:
        await wait_at_most(_CHANGE_SECONDS, self._attached)
        if not self._backend or not self._attached.is_set():
            raise Failure("the agent is reading the GPUs again after a change of its settings")
        self._preparing += 1
        try:
            await self._backend.prepare(slots)
        finally:
            self._preparing -= 1
            self._prepared.set()
