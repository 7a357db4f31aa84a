"""Keeps GPUNode objects equal to what was read from the GPUs, writing only on a difference."""

import contextlib
import logging
from typing import Any

from msgspec.structs import replace

from gpuslice.gpus.inventory import GPUNode, Inventory, UnreadableInventory
from gpuslice.gpus.mig import layout
from gpuslice.kube import paths
from gpuslice.kube.client import Api, ApiError
from gpuslice.kube.watch import list_and_watch
from gpuslice.objects.decoding import decode
from gpuslice.objects.pod import Object
from gpuslice.runtime.program import running, wait_at_most
from nodeagent.loops.reconciler import Reconciler

log = logging.getLogger(__name__)

_LISTING_SECONDS = 2


class Publisher(Reconciler):
    def __init__(self, api: Api, only_node: str = "") -> None:
        super().__init__()
        self._api = api
        self._fields = f"metadata.name={only_node}" if only_node else ""
        self._stored: dict[str, GPUNode] = {}
        self._awaiting_watch: set[str] = set()

    async def run(self) -> None:
        async with running(list_and_watch(self._api, paths.GPU_NODES, GPUNode, self, self._fields)):
            await self._keep_writing()

    async def close(self, node: str, problem: str) -> None:
        """Gives a node that offers shares that problem, and keeps the rest of its record."""
        await wait_at_most(_LISTING_SECONDS, self._listed)
        with contextlib.suppress(KeyError, UnreadableInventory):
            last = self.wanted.get(node) or self._stored[node].inventory()
            if last.slots and not last.problem:
                self.publish(node, replace(last, problem=problem))

    def changed(self, gpu_node: GPUNode) -> None:
        name = gpu_node.metadata.name
        self._stored[name] = gpu_node
        self._awaiting_watch.discard(name)
        if name in self.wanted and not self._is_current(name):
            self._check_soon(name)

    def deleted(self, gpu_node: GPUNode) -> None:
        self._stored.pop(gpu_node.metadata.name, None)
        self._awaiting_watch.discard(gpu_node.metadata.name)
        self._check_soon(gpu_node.metadata.name)

    def listed(self, uids: set[str]) -> None:
        for gone in [each for each in self._stored.values() if each.metadata.uid not in uids]:
            self.deleted(gone)
        self._listed.set()

    def _is_current(self, node: str) -> bool:
        with contextlib.suppress(KeyError, UnreadableInventory):
            return self._stored[node].inventory().spec() == self.wanted[node].spec()
        return False

    async def _reconcile(self, node: str) -> None:
        if not (wanted := self.wanted.get(node)) or self._is_current(node):
            return
        try:
            # Read each time: a Node that was made again has a new uid.
            owner = await self._api.get(paths.named(paths.NODES, node), Object)
            body = _gpu_node(node, owner.metadata.uid, wanted)
            self._awaiting_watch.add(node)
            if node in self._stored:
                # A patch, which leaves other people's labels and annotations alone.
                change = [
                    {"op": "add", "path": path, "value": value}
                    for path, value in (
                        ("/metadata/ownerReferences", body["metadata"]["ownerReferences"]),
                        ("/spec", body["spec"]),
                        ("/status", body["status"]),
                    )
                ]
                reply = await self._api.patch(paths.named(paths.GPU_NODES, node), change)
            else:
                reply = await self._api.call("POST", paths.GPU_NODES, body)
        except ApiError as error:
            log.warning("cannot publish the GPUs of %s: %s", node, error)
            self._check_soon(node)
            return
        # Unless the watch has shown something newer meanwhile.
        if node in self._awaiting_watch:
            self._stored[node] = decode(reply, GPUNode)


def _gpu_node(node: str, node_uid: str, inventory: Inventory) -> dict[str, Any]:
    gpus = layout(inventory.gpus, ())
    return {
        "apiVersion": "gpuslice.io/v1alpha1",
        "kind": "GPUNode",
        "metadata": {
            "name": node,
            "ownerReferences": [
                {"apiVersion": "v1", "kind": "Node", "name": node, "uid": node_uid}
            ],
        },
        "spec": inventory.spec(),
        # For kubectl's columns, which cannot count or add.
        "status": {
            "gpus": len(gpus),
            "healthy": sum(gpu.healthy for gpu in gpus),
            "models": ", ".join(dict.fromkeys(gpu.model for gpu in gpus)),
            "memoryMiB": sum(gpu.memory_mib for gpu in gpus),
            "outsideMiB": sum(gpu.outside_mib for gpu in gpus),
        },
    }
