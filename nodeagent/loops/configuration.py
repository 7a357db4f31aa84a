"""The settings of this node, as its labels and the settings file change."""

import asyncio
import logging
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any, NoReturn

import msgspec

from gpuslice.kube import paths
from gpuslice.kube.client import Api
from gpuslice.kube.watch import list_and_watch
from gpuslice.objects.node import Node
from gpuslice.objects.pod import Fields, Quantity
from gpuslice.objects.resources import NOTHING, footprint_in
from gpuslice.runtime.program import running
from gpuslice.runtime.yamlfile import FollowedFile
from nodeagent.core.settings import NodeSettings, SettingsFile

log = logging.getLogger(__name__)


class _Status(Fields):
    allocatable: dict[str, Quantity] = {}
    node_info: dict[str, Any] = {}


class _Node(Node):
    status: _Status = msgspec.field(default_factory=_Status)  # type: ignore[assignment]


class Configuration:
    def __init__(self, node: str, path: Path | None) -> None:
        self._node = node
        self._file = FollowedFile.of(path, SettingsFile)
        self._labels: dict[str, str] | None = None
        self.allocatable = NOTHING
        # As the kubelet reports it: containerd://1.7.24
        self.runtime = ""
        self.has_dra = False
        self.annotations: dict[str, str] = {}
        self.taints: set[str] = set()
        self.on_change: Callable[[], None] = lambda: None
        self._changed = asyncio.Event()

    @property
    def labels(self) -> dict[str, str]:
        return self._labels or {}

    async def run(self, api: Api, round_seconds: float) -> NoReturn:
        async with running(
            list_and_watch(api, paths.NODES, _Node, self, f"metadata.name={self._node}")
        ):
            while True:
                await asyncio.sleep(round_seconds * 2)
                if self._file.refresh():
                    self._changed.set()

    async def other_than(self, known: NodeSettings | None) -> NodeSettings:
        while True:
            self._changed.clear()
            if self._labels is not None:
                settings = self._file.content.for_node(self._node, self._labels)
                if settings != known:
                    return settings
            await self._changed.wait()

    def changed(self, node: _Node) -> None:
        self._labels, self.annotations = node.metadata.labels, node.metadata.annotations
        status = node.status
        self.allocatable = footprint_in(status.allocatable)
        self.runtime = status.node_info.get("containerRuntimeVersion", "")
        minor = re.match(r"v1\.([0-9]+)", status.node_info.get("kubeletVersion", ""))
        self.has_dra = bool(minor and int(minor[1]) >= 34)
        self.taints = {taint.key for taint in node.spec.taints}
        self.on_change()
        self._changed.set()

    def deleted(self, node: _Node) -> None:
        pass

    def listed(self, uids: set[str]) -> None:
        if not uids:
            log.warning("waiting for a Node named %s (option --node)", self._node)
