"""Empties the least used nodes, and then the least used GPUs.

Every pod goes to room that is free now. So no move waits for another, and each can fail alone.
"""

import functools
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from gpuslice.allocations.arrangement import largest_first
from gpuslice.allocations.assignment import Assignment, loads_by_gpu
from gpuslice.allocations.moves import (
    PROTECTED,
    StoredMove,
    lasting_obstacle,
    request_as_allocated,
    stated_movable,
)
from gpuslice.gpus.mig import is_placement
from gpuslice.objects.node_rules import NodeConstraints, PodWithRules
from gpuslice.objects.resources import footprint_of
from gpuslice.objects.units import ALL_CORES
from gpuslice.scheduling.moves.relocation import Relocation, obstacle_to_moving
from gpuslice.scheduling.placement.fit import Fit, Limits
from gpuslice.scheduling.placer import Placer
from gpuslice.scheduling.state.holds import HoldKind, key_of
from gpuslice.scheduling.state.moves import hold_for
from gpuslice.scheduling.state.table import Bools
from gpuslice.scheduling.transaction import Snapshot

# It outweighs how full any GPU in use is.
_EMPTY_COST = 10
_NODES_TRIED = 32


class PlannedMove(NamedTuple):
    source: Assignment
    move: StoredMove
    # The moves of one group together empty a node or a GPU.
    group: int


class DefragPlan(NamedTuple):
    moves: list[PlannedMove]
    gpus_freed: int
    nodes_freed: list[str]
    # Whether more would be possible with more moves.
    is_cut_short: bool


def obstacles_to_defrag(
    placer: Placer, pods: Iterable[PodWithRules], unix_time: float
) -> dict[str, str]:
    """Returns for each pod that has opted in, by uid, why it must stay, or nothing."""
    obstacles, budgets = {}, placer.evictions.left()
    for pod in pods:
        uid, stated = pod.metadata.uid, stated_movable(pod.metadata)
        allocated, assignment = placer.allocated_pods.by_uid.get(uid), placer.ledger.assignment(uid)
        gpus = placer.open_gpus_on(pod.spec.node_name)
        if not (allocated and assignment and gpus) or allocated.is_leaving:
            continue
        has_opted_in = allocated.namespace in placer.moves.movable_namespaces
        if not (has_opted_in if stated is None else stated) or uid in placer.moves.by_uid:
            continue
        if obstacle := lasting_obstacle(pod) or obstacle_to_moving(placer, allocated, unix_time):
            obstacles[uid] = obstacle
        elif any(map(is_placement, assignment.loads)):
            obstacles[uid] = "it has a dynamic MIG instance"
        elif not request_as_allocated(pod, gpus):
            obstacles[uid] = "its request has been edited"
        else:
            obstacles[uid] = "" if budgets.allow([allocated]) else PROTECTED
    return obstacles


def plan_defrag(cluster: Snapshot, movable: Iterable[PodWithRules], most: int) -> DefragPlan:
    return _Planner(cluster, movable, most).plan()


class _Planner:
    """Knows each GPU by its index in the ledger's arrays."""

    def __init__(self, cluster: Snapshot, movable: Iterable[PodWithRules], most: int) -> None:
        self._cluster = cluster = cluster.fork()
        self._most = most
        self._pods = pods = {pod.metadata.uid: pod for pod in movable}
        self._relocation = functools.cache(lambda uid: Relocation(cluster, pods[uid]))
        self._admitting: dict[bytes, Bools] = {}
        self._moves: dict[str, PlannedMove] = {}
        self._groups, self._is_cut_short = 0, False
        self._states = cluster.ledger.states()
        # No node comes or goes, so these arrays follow the ledger whenever that is summed up.
        self._gpus = gpus = cluster.ledger.gpu_arrays()
        self._rows = gpus.table.rows
        self._spans = {node: gpus.of_node(self._rows[node]) for node in sorted(self._rows)}
        # By GPU, the entries of the ledger that are on it or will be, each with its part of it.
        self._on: list[dict[str, float]] = [{} for _ in gpus.node]
        self._is_used, self._is_open = np.zeros((2, len(gpus.node)), np.bool_)
        for node, span in self._spans.items():
            for uid, assignment in cluster.ledger.assignments_on(node).items():
                # Such a pod's room cannot be counted on, but it keeps no GPU from being emptied.
                is_moving = key_of(HoldKind.REPLACEMENT, uid) in cluster.unbound
                if not (is_moving or uid in cluster.leaving):
                    self._enter(uid, assignment)
            # An empty node may be about to be removed, and filling it would free none.
            if self._is_used[span].any():
                self._is_open[span] = [not gpu.parent for gpu in self._states[node].gpus]
        self._is_open &= gpus.reserved_for == 0

    def plan(self) -> DefragPlan:
        used_before, used = self._is_used.copy(), self._is_used
        for span in sorted(self._spans.values(), key=self._weight):
            self._try_to_empty(span, may_open_gpus=True)
        for span in sorted((slice(n, n + 1) for n in range(len(used))), key=self._weight):
            self._try_to_empty(span, may_open_gpus=False)
        spans = self._spans.items()
        freed = [node for node, span in spans if used_before[span].any() and not used[span].any()]
        moves = sorted(self._moves.values(), key=lambda move: move.group)
        return DefragPlan(moves, int(used_before.sum() - used.sum()), freed, self._is_cut_short)

    def _weight(self, span: slice) -> tuple[float, int]:
        parts = [part for on_gpu in self._on[span] for part in on_gpu.values()]
        return round(sum(parts), 6), len(parts)

    def _try_to_empty(self, span: slice, *, may_open_gpus: bool) -> None:
        parts: dict[str, float] = {}
        for on_gpu in self._on[span]:
            for uid, part in on_gpu.items():
                parts[uid] = parts.get(uid, 0) + part
        if not parts or not parts.keys() <= self._pods.keys():
            return
        if len(self._moves) + sum(uid not in self._moves for uid in parts) > self._most:
            self._is_cut_short = True
            return
        was_open, used = self._is_open[span].copy(), np.count_nonzero(self._is_used)
        self._is_open[span] = False
        earlier: dict[str, PlannedMove | None] = {}
        for uid in sorted(parts, key=lambda uid: -parts[uid]):
            if not (move := self._to_fullest(uid, may_be_empty=may_open_gpus)):
                break
            before = earlier[uid] = self._moves.get(uid)
            group = before.group if before else self._groups
            self._put(uid, PlannedMove(self._source_of(uid), move, group))
        if len(earlier) == len(parts) and np.count_nonzero(self._is_used) <= used:
            self._groups += 1
            return
        for uid, before in earlier.items():
            self._put(uid, before)
        self._is_open[span] = was_open

    def _to_fullest(self, uid: str, *, may_be_empty: bool) -> StoredMove | None:
        relocation, gpus = self._relocation(uid), self._gpus
        if not (request := relocation.request):
            return None
        usable = self._is_open & self._likely_nodes(uid).take(gpus.node)
        if not may_be_empty:
            usable &= self._is_used
        fit = Fit(gpus, largest_first(request)[0], (), Limits(gpus, usable))
        fitting = np.flatnonzero(fit.on_gpu & fit.on_node.take(gpus.node))
        costs = gpus.free_memory[fitting] / gpus.size[fitting]
        costs += gpus.free_cores[fitting] / (2 * ALL_CORES) + _EMPTY_COST * ~self._is_used[fitting]
        for _ in range(_NODES_TRIED):
            if not len(fitting):
                break
            best = fitting[costs.argmin()]
            node = gpus.names[gpus.node[best]]
            span, is_single = self._spans[node], len(request.containers) == fit.container.gpus == 1
            on_node = enumerate(self._states[node].gpus, span.start)
            ids = [gpu.id for n, gpu in on_node if (n == best if is_single else usable[n])]
            if move := relocation.to(node, ids):
                return move
            elsewhere = gpus.node[fitting] != gpus.node[best]
            fitting, costs = fitting[elsewhere], costs[elsewhere]
        return None

    def _likely_nodes(self, uid: str) -> Bools:
        """Rules out most of the nodes that the relocation would refuse, which is far quicker."""
        pod, facts, gpus = self._pods[uid], self._cluster.facts, self._gpus
        (cpu, ram), constraints = footprint_of(pod), NodeConstraints.of(pod)
        if constraints.key not in self._admitting:
            admitting = [
                node in facts.limits
                and constraints.admit(node, facts.labels[node], facts.limits[node])
                for node in gpus.names
            ]
            self._admitting[constraints.key] = np.array(admitting, np.bool_)
        may_leave = not self._relocation(uid).stays_on_its_node
        has_room: Bools = (gpus.free_cpu >= cpu) & (gpus.free_ram >= ram) & may_leave
        # There it leaves what it has to its replacement.
        has_room[self._rows[pod.spec.node_name]] = True
        return has_room & self._admitting[constraints.key]

    def _source_of(self, uid: str) -> Assignment:
        source = self._cluster.ledger.assignment(uid)
        assert source
        return source

    def _put(self, uid: str, planned: PlannedMove | None) -> None:
        """Makes or takes back a pod's move. Its present room stays taken in either case."""
        cluster, key = self._cluster, key_of(HoldKind.REPLACEMENT, uid)
        for index in self._parts_of(cluster.ledger.assignment(key) or self._source_of(uid)):
            del self._on[index][uid]
            self._is_used[index] = bool(self._on[index])
        cluster.release(key)
        self._moves.pop(uid, None)
        if planned:
            self._moves[uid], hold = planned, hold_for(planned.move, cluster.ledger)
            if planned.move.node != planned.source.node:
                hold.pod = self._pods[uid]
            cluster.hold(hold)
        cluster.ledger.states()
        self._enter(uid, cluster.ledger.assignment(key) or self._source_of(uid))

    def _enter(self, uid: str, assignment: Assignment) -> None:
        for index, part in self._parts_of(assignment).items():
            self._on[index][uid], self._is_used[index] = part, True

    def _parts_of(self, assignment: Assignment) -> dict[int, float]:
        gpus = self._states[assignment.node].gpus
        loads = loads_by_gpu(assignment, gpus)
        return {
            index: max(load.memory_mib / max(gpu.memory_mib, 1), load.cores / ALL_CORES)
            for index, gpu in enumerate(gpus, self._spans[assignment.node].start)
            if (load := loads.get(gpu.id))
        }
