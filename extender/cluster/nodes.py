"""The watch on Nodes. Placement does not wait for it: without it, only shortcuts are lost."""

import asyncio
import time

from extender.core.node_facts import NodeFacts
from gpuslice.model.node import Node


class NodeHandler:
    def __init__(self, facts: NodeFacts) -> None:
        self._facts = facts
        self._uids: dict[str, str] = {}
        self.synced = asyncio.Event()

    def changed(self, node: Node) -> None:
        self._uids[node.metadata.name] = node.metadata.uid
        self._facts.put_node(node, time.monotonic())

    def deleted(self, node: Node) -> None:
        self._remove(node.metadata.name)

    def listed(self, uids: set[str]) -> None:
        for name in [name for name, uid in self._uids.items() if uid not in uids]:
            self._remove(name)
        self.synced.set()

    def _remove(self, name: str) -> None:
        self._uids.pop(name, None)
        self._facts.remove_node(name)
