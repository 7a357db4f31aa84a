"""Keeps a node's ResourceSlices equal to its open GPUs."""

import logging
from typing import Any

from gpuslice.kube import paths
from gpuslice.kube.client import Api, ApiError
from gpuslice.kube.watch import list_all, list_and_watch
from gpuslice.objects import names
from gpuslice.objects.pod import Fields, Object
from gpuslice.runtime.program import running
from nodeagent.core.slices import SliceDevice, shortened, slices_of
from nodeagent.loops.publisher import Publisher
from nodeagent.loops.reconciler import Reconciler

log = logging.getLogger(__name__)


class _Pool(Fields):
    name: str
    generation: int


class _Spec(Fields):
    pool: _Pool


class _Slice(Object):
    spec: _Spec


class SlicePublisher(Reconciler):
    """Goes by what it wrote, since the server drops the fields of features that are off."""

    def __init__(self, api: Api, gpu_nodes: Publisher, only_node: str = "") -> None:
        super().__init__()
        self._api = api
        self._gpu_nodes = gpu_nodes
        self._fields = f"spec.driver={names.DRIVER}" + (
            f",spec.nodeName={only_node}" if only_node else ""
        )
        self._stored: dict[str, dict[str, _Slice]] = {}
        self._written: dict[str, dict[str, list[SliceDevice]]] = {}

    async def run(self) -> None:
        async with running(list_and_watch(self._api, paths.SLICES, _Slice, self, self._fields)):
            await self._keep_writing()

    def changed(self, item: _Slice) -> None:
        node = item.spec.pool.name
        self._stored.setdefault(node, {})[item.metadata.name] = item
        self._check_soon(node)

    def deleted(self, item: _Slice) -> None:
        self._stored.get(item.spec.pool.name, {}).pop(item.metadata.name, None)
        self._check_soon(item.spec.pool.name)

    def listed(self, uids: set[str]) -> None:
        for each in [each for of_node in self._stored.values() for each in of_node.values()]:
            if each.metadata.uid not in uids:
                self.deleted(each)
        self._listed.set()

    async def _reconcile(self, node: str) -> None:
        wanted = {
            f"{shortened(node, 170)}-gpuslice-{end}": devices
            for end, devices in slices_of(self.wanted[node]).items()
        }
        stored = self._stored.setdefault(node, {})
        if self._written.get(node, {}) == wanted and stored.keys() == wanted.keys():
            return
        # The watch may be behind our own writes.
        query = {"fieldSelector": f"spec.driver={names.DRIVER},spec.nodeName={node}"}
        if wanted:
            # The extender must see the mode before the scheduler sees a GPU.
            await self._gpu_nodes.up_to_date.wait()
        try:
            now = {
                e.metadata.name: e for e in await list_all(self._api, paths.SLICES, _Slice, query)
            }
            if self._written.get(node) != wanted or now.keys() != wanted.keys():
                self._written.pop(node, None)
                await self._write(node, wanted, now)
        except ApiError as error:
            log.warning("cannot publish the ResourceSlices of %s: %s", node, error)
            self._check_soon(node)
        else:
            self._written[node] = wanted

    async def _write(
        self, node: str, wanted: dict[str, list[SliceDevice]], stored: dict[str, _Slice]
    ) -> None:
        generation = 1 + max((each.spec.pool.generation for each in stored.values()), default=0)
        for name in stored.keys() - wanted.keys():
            await self._api.call("DELETE", paths.named(paths.SLICES, name))
        if not wanted:
            return
        owner = await self._api.get(paths.named(paths.NODES, node), Object)
        owners = [{"apiVersion": "v1", "kind": "Node", "name": node, "uid": owner.metadata.uid}]
        pool = {"name": node, "generation": generation, "resourceSliceCount": len(wanted)}
        for name, devices in wanted.items():
            body: dict[str, Any] = {
                "metadata": {"name": name, "ownerReferences": owners},
                "spec": {
                    "driver": names.DRIVER,
                    "nodeName": node,
                    "pool": pool,
                    "devices": devices,
                },
            }
            if name in stored:
                await self._api.patch(paths.named(paths.SLICES, name), body)
            else:
                await self._api.call("POST", paths.SLICES, body)
