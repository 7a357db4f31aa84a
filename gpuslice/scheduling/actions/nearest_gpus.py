"""Finds the GPUs that are nearest to fitting a pending pod, for a reservation."""

import itertools
from collections.abc import Mapping
from typing import NamedTuple

import msgspec
import numpy as np

from gpuslice.allocations.arrangement import arrange, largest_first, options_of
from gpuslice.gpus.allocation import peak_loads
from gpuslice.gpus.fit import Amounts, Room, capacity, excess, fits, free_beside, plus, taken_by
from gpuslice.gpus.inventory import Gpu
from gpuslice.gpus.mig import overlapping, with_overlaps
from gpuslice.gpus.request import Request
from gpuslice.objects.node_rules import needs_a_node_of_its_own
from gpuslice.objects.units import ALL_CORES
from gpuslice.scheduling.placement.fit import Fit, Limits
from gpuslice.scheduling.placer import Placer
from gpuslice.scheduling.state.ledger import NodeState
from gpuslice.scheduling.state.pending import PendingPod
from gpuslice.scheduling.state.table import Floats, GpuArrays
from gpuslice.teams.accounts import Charges, charges_of

_NODES_TRIED = 16
_STEPS = 100
# A GPU that the gang reserves anyway is better than any other that it must wait for.
_TAKEN_LACK = 1e-9

# By node and then by GPU id.
Needs = dict[str, dict[str, Amounts]]


class Nearest(NamedTuple):
    node: str
    # By GPU id.
    taken: Mapping[str, Amounts]
    charges: Charges


class _Lasting(NamedTuple):
    """The pods that outlasted a reservation of their GPU, and the room beside them."""

    uids: frozenset[str]
    room: Amounts


class NearestGpus:
    def __init__(self, placer: Placer) -> None:
        self._placer = placer
        # By node and GPU id. Nobody waits for those pods again until one of them has ended.
        self._lasting: dict[tuple[str, str], _Lasting] = {}

    def lack(self, needs: Needs) -> float:
        states = self._placer.ledger.states()
        return sum(
            _lack(own, _free_rooms(states[node])) for node, own in needs.items() if node in states
        )

    def could_hold(self, needs: Needs) -> bool:
        """Whether those GPUs are open, and large enough when empty."""
        for node, own in needs.items():
            state = self._placer.ledger.states().get(node)
            gpus = state.cards if state and not state.closed else ()
            rooms = {gpu.id: capacity(gpu) for gpu in gpus if gpu.is_open}
            if not all(gpu in rooms and fits(need, rooms[gpu]) for gpu, need in own.items()):
                return False
        return True

    def note_lasting(self, needs: Needs) -> None:
        ledger = self._placer.ledger
        for node, own in needs.items():
            rooms, assignments = _free_rooms(ledger.states()[node]), ledger.assignments_on(node)
            gpus = ledger.states()[node].cards
            for gpu, need in own.items():
                if not fits(need, free := rooms[gpu][1]):
                    on_it = frozenset(
                        uid
                        for uid, each in assignments.items()
                        if gpu in with_overlaps(each.loads, gpus)
                    )
                    self._lasting[node, gpu] = _Lasting(on_it, free)

    def forget_the_ended(self) -> None:
        uids = self._placer.ledger.uids
        self._lasting = {gpu: each for gpu, each in self._lasting.items() if each.uids <= uids}

    def nearest(self, pending_pod: PendingPod, others: Needs) -> Nearest | None:
        """others: what the members of its gang before it would take."""
        placer = self._placer
        barred = {*placer.facts.barred_since(pending_pod.since)}
        if others and needs_a_node_of_its_own(pending_pod.pod):
            barred.update(others)
        gpus = placer.ledger.gpu_arrays([node for node in pending_pod.nodes if node not in barred])
        if not len(gpus.starts):
            return None
        lacks = self._lacks_by_node(pending_pod, gpus, others)
        ranked = np.flatnonzero(np.isfinite(lacks) & (gpus.positions >= 0))
        ranked = ranked[np.argsort(lacks[ranked], kind="stable")]
        # A pod of several containers may be too large for the nearest nodes, so try all sizes.
        sizes = np.stack([gpus.counts[ranked], gpus.kind[gpus.starts[ranked]]], axis=1)
        one_of_each = ranked[np.sort(np.unique(sizes, axis=0, return_index=True)[1])]
        tried = itertools.chain(ranked[:_NODES_TRIED].tolist(), one_of_each[:_NODES_TRIED].tolist())
        nodes = (gpus.names[index] for index in dict.fromkeys(tried))
        plans = (self._plan(pending_pod, node, others.get(node, {})) for node in nodes)
        return next(filter(None, plans), None)

    def _lacks_by_node(self, pending_pod: PendingPod, gpus: GpuArrays, others: Needs) -> Floats:
        """For the pod's largest container. Infinite where waiting would not help."""
        placer, container = self._placer, largest_first(pending_pod.request)[0]
        allowance = placer.ledger.quotas.allowance(pending_pod.account)
        limits = Limits(gpus)
        fit = Fit(gpus, container, (), limits)
        alone = Request(
            (msgspec.structs.replace(container, gpus=1),), (frozenset([container.name]),)
        )
        is_allowed = [not allowance.objection_on(alone, kind) for kind in gpus.table.kinds]
        usable = (
            limits.matching(container.selector)
            & np.array(is_allowed).take(gpus.kind)
            & (gpus.healthy > 0)
            & (gpus.size >= fit.memory)
            & ~placer.queue.ahead_of(pending_pod.position).take(gpus.reserved_for)
        )
        lacks = (
            np.maximum(fit.memory - gpus.free_memory, 0) / gpus.size
            + np.maximum(fit.cores - gpus.free_cores, 0) / ALL_CORES
            + np.maximum(fit.slots - gpus.free_slots, 0) / gpus.slots
        )
        special = {node for node, _ in self._lasting}.union(others) & placer.ledger.states().keys()
        rows = dict(zip(gpus.names, itertools.count())) if special else {}
        for node in special & rows.keys():
            span, state = gpus.of_node(rows[node]), placer.ledger.states()[node]
            possible = self._possible_rooms(node, state, others.get(node, {}))
            if len(possible) == span.stop - span.start:
                usable[span] &= list(map(fits, fit.rooms(span), possible))
                lacks[span][[gpu.id in others.get(node, ()) for gpu in state.cards]] = _TAKEN_LACK
        lacks[~usable] = np.inf
        ordered = lacks[np.lexsort((lacks, gpus.node))]
        is_needed = np.arange(len(lacks)) - gpus.starts.take(gpus.node) < container.gpus
        by_node = np.add.reduceat(np.where(is_needed, ordered, 0), gpus.starts)
        return np.where(gpus.counts >= container.gpus, by_node, np.inf)

    def _possible_rooms(
        self, node: str, state: NodeState, others: Mapping[str, Amounts]
    ) -> list[Amounts]:
        """What each GPU would have free once the pods that are expected to end have ended."""
        rooms: list[Amounts] = []
        for gpu, free in _free_rooms(state).values():
            lasting = self._lasting.get((node, gpu.id))
            room = Room(*map(max, lasting.room, free)) if lasting else capacity(gpu)
            rooms.append(plus(room, [others.get(gpu.id, (0, 0, 0))], -1))
        for other in others if state.allocated is not None else ():
            for index in overlapping(other, state.cards):
                rooms[index] = 0, 0, 0
        return rooms

    def _plan(
        self, pending_pod: PendingPod, node: str, others: Mapping[str, Amounts]
    ) -> Nearest | None:
        placer, request = self._placer, pending_pod.request
        state = placer.ledger.states()[node]
        gpus, rooms = state.cards, _free_rooms(state)
        closed = placer.gpus_closed_to(pending_pod, node)
        options = {}
        for container in request.containers:
            needs = options_of(container, gpus)
            lacks = {n: _lack({gpus[n].id: need}, rooms) for n, need in needs.items()}
            lacks |= {n: _TAKEN_LACK for n in needs if gpus[n].id in others}
            order = sorted((n for n in needs if gpus[n].id not in closed), key=lacks.__getitem__)
            options[container.name] = {n: needs[n] for n in order}
        allowance = placer.ledger.quotas.allowance(pending_pod.account)
        possible = self._possible_rooms(node, state, others)
        found = arrange(request, gpus, options, possible, _STEPS, allowance).outcome
        if isinstance(found, str):
            return None
        loads = peak_loads(found, request.phases)
        taken = {gpu: taken_by(load, rooms[gpu][0]) for gpu, load in loads.items()}
        in_order = {gpu.id: taken[gpu.id] for gpu in gpus if gpu.id in taken}
        return Nearest(node, in_order, charges_of(loads, gpus))


def _free_rooms(state: NodeState) -> dict[str, tuple[Gpu, Amounts]]:
    pairs = zip(state.cards, state.promised, strict=True)
    # A placement goes further below zero with each instance that is in its way.
    return {
        gpu.id: (
            gpu,
            plus(capacity(gpu), [taken_by(load, gpu)], -1)
            if gpu.parent
            else free_beside(load, gpu),
        )
        for gpu, load in pairs
    }


def _lack(needs: Mapping[str, Amounts], rooms: dict[str, tuple[Gpu, Amounts]]) -> float:
    """In parts of a GPU's memory, cores and slots, added up."""
    total = 0.0
    for gpu in needs.keys() & rooms.keys():
        need, (device, free) = needs[gpu], rooms[gpu]
        memory, cores, slots = excess(need, free)
        total += (
            memory / max(device.memory_mib, 1) + cores / ALL_CORES + slots / device.max_containers
        )
    return total
