"""The watch on Namespaces, for their labels and for whether their pods may be moved."""

import asyncio
from typing import NoReturn

from gpuslice.allocations.moves import stated_movable
from gpuslice.kube import paths
from gpuslice.kube.client import Api
from gpuslice.kube.watch import list_and_watch
from gpuslice.objects.pod import Object
from gpuslice.scheduling.state.cluster_state import ClusterState


class NamespaceHandler:
    def __init__(self, state: ClusterState) -> None:
        self._labels, self._movable = state.facts.namespaces, state.moves.movable_namespaces
        self._uids: dict[str, str] = {}
        self.synced = asyncio.Event()

    async def run(self, api: Api) -> NoReturn:
        await list_and_watch(api, paths.NAMESPACES, Object, self)

    def changed(self, namespace: Object) -> None:
        about = namespace.metadata
        self._uids[about.name], self._labels[about.name] = about.uid, about.labels
        (self._movable.add if stated_movable(about) else self._movable.discard)(about.name)

    def deleted(self, namespace: Object) -> None:
        self._remove(namespace.metadata.name)

    def listed(self, uids: set[str]) -> None:
        for name in [name for name, uid in self._uids.items() if uid not in uids]:
            self._remove(name)
        self.synced.set()

    def _remove(self, name: str) -> None:
        self._uids.pop(name, None)
        self._labels.pop(name, None)
        self._movable.discard(name)
