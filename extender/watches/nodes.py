"""The watch on Nodes. Placement does not wait for it: without it, only shortcuts are lost."""

import asyncio
import time

from extender.watches.agents import AgentHandler
from gpuslice.objects import names
from gpuslice.objects.node import Node
from gpuslice.scheduling.state.node_facts import NodeFacts


class NodeHandler:
    def __init__(self, facts: NodeFacts, agents: AgentHandler) -> None:
        self._agents = agents
        self._facts = facts
        self._uids: dict[str, str] = {}
        self.synced = asyncio.Event()

    def changed(self, node: Node) -> None:
        self._uids[node.metadata.name] = node.metadata.uid
        self._facts.put_node(node, time.monotonic())
        slots = self._facts.limits[node.metadata.name].allocatable.get(names.SLOT)
        self._agents.set_slots(node.metadata.name, bool(slots))

    def deleted(self, node: Node) -> None:
        self._remove(node.metadata.name)

    def listed(self, uids: set[str]) -> None:
        for name in [name for name, uid in self._uids.items() if uid not in uids]:
            self._remove(name)
        self.synced.set()

    def _remove(self, name: str) -> None:
        self._uids.pop(name, None)
        self._facts.remove_node(name)
        self._agents.set_slots(name, True)
