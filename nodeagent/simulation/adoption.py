"""Brings to life the bare Node objects that an autoscaler makes for a pool."""

import asyncio
import logging
from collections.abc import Callable, Set
from typing import NoReturn

from gpuslice.autoscaling.pools import Pool, Pools
from gpuslice.gpus.inventory import Inventory
from gpuslice.kube import paths
from gpuslice.kube.client import Api, ApiError
from gpuslice.kube.mirror import Mirror
from gpuslice.kube.watch import list_and_watch
from gpuslice.objects.node import Node
from gpuslice.objects.pod import Metadata
from gpuslice.objects.resources import PODS, quantities_in
from gpuslice.runtime.program import running
from gpuslice.runtime.yamlfile import FollowedFile
from gpuslice.simulation.fleet import NodeGroup
from nodeagent.loops.publisher import Publisher
from nodeagent.simulation.kubelets import NEVER_START
from nodeagent.simulation.objects import kubelet_labels, status_of

log = logging.getLogger(__name__)


class Adoption(Mirror[Node]):
    def __init__(
        self,
        api: Api,
        pools: FollowedFile[Pools],
        fleet: Set[str],
        publisher: Publisher,
        inventory_of: Callable[[NodeGroup], Inventory],
        on_adopted: Callable[[str], None],
    ) -> None:
        super().__init__()
        self._api, self._pools, self._fleet, self._publisher = api, pools, fleet, publisher
        self._inventory_of, self._on_adopted = inventory_of, on_adopted
        # By name, the uid of each Node that was taken on.
        self._adopted: dict[str, str] = {}
        self._queue = asyncio.Queue[tuple[Node, NodeGroup, Pool]]()

    async def run(self) -> NoReturn:
        async with running(list_and_watch(self._api, paths.NODES, Node, self)):
            while True:
                node, group, pool = await self._queue.get()
                while self._adopted.get(group.name) == node.metadata.uid:
                    try:
                        await self._adopt(node, group, pool)
                        break
                    except ApiError as error:
                        log.warning("cannot adopt the node %s: %s", group.name, error)
                        await asyncio.sleep(1)

    def put(self, node: Node) -> None:
        about, name = node.metadata, node.metadata.name
        if (
            name in self._fleet
            or NEVER_START in about.annotations
            or self._adopted.get(name) == about.uid
        ):
            return
        self._pools.refresh()
        if pool := self._pools.content.by_name.get(self._pools.content.of_node(about.labels)):
            self._adopted[name] = about.uid
            group = NodeGroup(name, pool.gpus)
            # What the autoscaler's instance type has comes first.
            stated = node.status.allocatable
            group.cpu = str(stated.get("cpu") or pool.cpu or group.cpu)
            group.memory = str(stated.get("memory") or pool.memory or group.memory)
            group.pods = {**pool.allocatable, **quantities_in(stated)}.get(PODS) or group.pods
            self._queue.put_nowait((node, group, pool))

    def remove(self, about: Metadata) -> None:
        if self._adopted.pop(about.name, None):
            self._publisher.withdraw(about.name)

    async def _adopt(self, node: Node, group: NodeGroup, pool: Pool) -> None:
        path, inventory = paths.named(paths.NODES, group.name), self._inventory_of(group)
        labels = kubelet_labels(group.name).items()
        if lacking := {key: value for key, value in labels if key not in node.metadata.labels}:
            await self._api.patch(path, {"metadata": {"labels": lacking}})
        self._on_adopted(group.name)
        status = status_of(group, inventory, is_in_pool=True)
        others = {name: node.status.allocatable.get(name, n) for name, n in pool.resources.items()}
        status["capacity"] = status["allocatable"] = others | status["capacity"]
        await self._api.patch(f"{path}/status", {"status": status | {"phase": "Running"}})
        if group.name in self._adopted:
            self._publisher.publish(group.name, inventory)
