"""Keeps a device plugin registered for each resource that has a count."""

import asyncio
from collections.abc import Callable, Collection, Mapping
from pathlib import Path
from typing import NoReturn

from gpuslice.runtime.program import running
from nodeagent.core.edits import NO_OTHER_GPUS
from nodeagent.core.offer import ID_PREFIX
from nodeagent.kubelet.plugin import DevicePlugin


class GpuCountAdvertiser:
    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._plugins: dict[str, DevicePlugin] = {}
        self._changed = asyncio.Event()
        self.on_change: Callable[[], None] = lambda: None

    @property
    def problem(self) -> str:
        return next((plugin.problem for plugin in self._plugins.values() if plugin.problem), "")

    def advertise(self, counts: Mapping[str, int]) -> None:
        """With no count it does not register, which would displace the vendor's own plugin."""
        if counts.keys() != self._plugins.keys():
            self._plugins = {name: DevicePlugin(self._folder, self, name) for name in counts}
            self._changed.set()
        for name, plugin in self._plugins.items():
            plugin.on_change = self.on_change
            plugin.advertise(frozenset(f"{ID_PREFIX}{n}" for n in range(counts[name])))

    async def run(self) -> NoReturn:
        while True:
            self._changed.clear()
            async with running(*(plugin.run() for plugin in self._plugins.values())):
                await self._changed.wait()

    def allocate(self) -> tuple[list[str], dict[str, str]]:
        return [], dict(variable.split("=", 1) for variable in NO_OTHER_GPUS.env)

    async def prepare(self, slots: Collection[str]) -> None:
        """Nothing is handed over."""
