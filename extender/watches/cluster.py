"""The watches on Nodes, Namespaces and PodDisruptionBudgets. Only the cycle waits for these."""

import time

from extender.watches.agents import AgentHandler
from gpuslice.allocations.disruption import Budget
from gpuslice.allocations.moves import stated_movable
from gpuslice.kube.mirror import Mirror
from gpuslice.objects import names
from gpuslice.objects.node import Node
from gpuslice.objects.pod import Metadata, Object
from gpuslice.scheduling.state.cluster_state import ClusterState
from gpuslice.scheduling.state.node_facts import NodeFacts


class NodeHandler(Mirror[Node]):
    def __init__(self, facts: NodeFacts, agents: AgentHandler) -> None:
        super().__init__()
        self._facts, self._agents = facts, agents

    def put(self, node: Node) -> None:
        self._facts.put_node(node, time.monotonic())
        slots = self._facts.limits[node.metadata.name].allocatable.get(names.SLOT)
        self._agents.set_slots(node.metadata.name, bool(slots))

    def remove(self, about: Metadata) -> None:
        self._facts.remove_node(about.name)
        self._agents.set_slots(about.name, True)


class NamespaceHandler(Mirror[Object]):
    def __init__(self, state: ClusterState) -> None:
        super().__init__()
        self._labels, self._movable = state.facts.namespaces, state.moves.movable_namespaces

    def put(self, namespace: Object) -> None:
        about = namespace.metadata
        self._labels[about.name] = about.labels
        (self._movable.add if stated_movable(about) else self._movable.discard)(about.name)

    def remove(self, about: Metadata) -> None:
        self._labels.pop(about.name, None)
        self._movable.discard(about.name)


class BudgetHandler(Mirror[Budget]):
    """Makes the preemptors try again when a pod that was protected may no longer be."""

    def __init__(self, state: ClusterState) -> None:
        super().__init__()
        self._changes, self._by_uid = state.queue.for_preemption, state.evictions.budgets

    def put(self, budget: Budget) -> None:
        before = self._by_uid.get(budget.metadata.uid, budget)
        self._by_uid[budget.metadata.uid] = budget
        is_larger = budget.status.disruptions_allowed > before.status.disruptions_allowed
        frees_unready = before.guards_unready_pods and not budget.guards_unready_pods
        self._changes.is_everywhere |= is_larger or frees_unready or budget.spec != before.spec

    def remove(self, about: Metadata) -> None:
        self._by_uid.pop(about.uid, None)
        self._changes.is_everywhere = True
