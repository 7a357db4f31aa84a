"""The watches on Nodes, Namespaces, PodDisruptionBudgets, LimitRanges and volumes."""

import itertools
import time
from collections.abc import Coroutine, Mapping
from typing import Any, NoReturn

from extender.watches.agents import AgentHandler
from gpuslice.allocations.disruption import Budget
from gpuslice.allocations.moves import stated_movable
from gpuslice.kube import paths
from gpuslice.kube.client import Api
from gpuslice.kube.mirror import Mirror
from gpuslice.kube.watch import list_all, list_and_watch
from gpuslice.objects import names
from gpuslice.objects.node import Node
from gpuslice.objects.pod import Metadata, Object, Pod
from gpuslice.objects.volumes import PersistentVolume, PersistentVolumeClaim, StorageClass, Volumes
from gpuslice.requests.limit_ranges import NO_RANGES, Entry, LimitRange, Ranges, entries_of
from gpuslice.scheduling.state.cluster_state import ClusterState
from gpuslice.scheduling.state.node_facts import NodeFacts

# The API server names here the resources that it has given a default.
_DEFAULTED = "kubernetes.io/limit-ranger"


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


class LimitRangeHandler(Mirror[LimitRange]):
    def __init__(self, api: Api, aliases: Mapping[str, str]) -> None:
        super().__init__()
        self._api, self._aliases = api, aliases
        # By namespace, and then by uid.
        self._entries: dict[str, dict[str, list[Entry]]] = {}
        self._ranges: dict[str, Ranges] = {}

    def ranges_in(self, namespace: str) -> Ranges:
        if namespace in self._entries and namespace not in self._ranges:
            self._ranges[namespace] = Ranges(itertools.chain(*self._entries[namespace].values()))
        return self._ranges.get(namespace, NO_RANGES)

    def must_read(self, namespace: str, pod: Pod) -> bool:
        """Tells whether the API server has seen a LimitRange before the watch has."""
        defaulted = pod.metadata.annotations.get(_DEFAULTED)
        if namespace in self._entries or not defaulted:
            return False
        return any(key in defaulted for key in (*names.LIMIT_AMOUNTS, *self._aliases))

    async def ranges_for(self, namespace: str, pod: Pod) -> Ranges:
        if not self.must_read(namespace, pod):
            return self.ranges_in(namespace)
        found = await list_all(self._api, paths.namespaced(namespace, "limitranges"), LimitRange)
        return Ranges.of(found, self._aliases)

    def put(self, limit_range: LimitRange) -> None:
        about, entries = limit_range.metadata, entries_of(limit_range, self._aliases)
        self.remove(about)
        if entries:
            self._entries.setdefault(about.namespace, {})[about.uid] = entries

    def remove(self, about: Metadata) -> None:
        self._ranges.pop(about.namespace, None)
        others = self._entries.pop(about.namespace, {})
        others.pop(about.uid, None)
        if others:
            self._entries[about.namespace] = others


def volume_watches(api: Api, volumes: Volumes) -> list[Coroutine[Any, Any, NoReturn]]:
    """Placement does not wait for these, since the scheduler checks volumes."""
    return [
        list_and_watch(api, paths.VOLUME_CLAIMS, PersistentVolumeClaim, volumes.claims),
        list_and_watch(api, paths.VOLUMES, PersistentVolume, volumes.volumes),
        list_and_watch(api, paths.STORAGE_CLASSES, StorageClass, volumes.classes),
    ]
