"""Finds the GPUs that are nearest to fitting a pending pod, for a reservation."""

import itertools
from collections.abc import Callable, Iterator, Mapping
from typing import NamedTuple

import msgspec
import numpy as np

from gpuslice.allocations.arrangement import arrange, largest_first, options_of
from gpuslice.gpus.allocation import peak_loads
from gpuslice.gpus.fit import Amounts, Room, capacity, excess, fits, free_beside, plus, taken_by
from gpuslice.gpus.inventory import Gpu
from gpuslice.gpus.mig import overlapping, with_overlaps
from gpuslice.gpus.request import Request
from gpuslice.objects.units import ALL_CORES
from gpuslice.scheduling.placement.fit import Fit, Limits
from gpuslice.scheduling.placer import Placer
from gpuslice.scheduling.state.ledger import NodeState
from gpuslice.scheduling.state.pending import PendingPod, QueuePosition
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
    # The place of the reservation's owner. Pods ahead of it have yet to try their own luck.
    position: QueuePosition


class NearestGpus:
    def __init__(self, placer: Placer) -> None:
        self._placer = placer
        # By node and GPU id. No later pod waits for those again until one of them has ended.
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

    def free_memory_on(self, node: str) -> int:
        state = self._placer.ledger.states().get(node)
        return sum(free[0] for _, free in _free_rooms(state).values()) if state else 0

    def has_free_room(self, needs: Needs) -> bool:
        """Tells whether another pod could start on any of those GPUs."""
        for node, own in needs.items():
            rooms = _free_rooms(self._placer.ledger.states()[node])
            if any(fits((1, 0, 1), rooms[gpu][1]) for gpu in own):
                return True
        return False

    def in_the_way(self, needs: Needs) -> set[str]:
        """Returns the uids of the pods on the GPUs that have too little room."""
        return {uid for _, uids, _ in self._short_gpus(needs) for uid in uids}

    def note_lasting(self, needs: Needs, position: QueuePosition) -> None:
        for gpu, uids, free in self._short_gpus(needs):
            self._lasting[gpu] = _Lasting(uids, free, position)

    def _short_gpus(
        self, needs: Needs
    ) -> Iterator[tuple[tuple[str, str], frozenset[str], Amounts]]:
        ledger = self._placer.ledger
        for node, own in needs.items():
            state, assignments = ledger.states()[node], ledger.assignments_on(node).items()
            rooms = _free_rooms(state)
            for gpu, need in own.items():
                if not fits(need, free := rooms[gpu][1]):
                    uids = (
                        u
                        for u, held in assignments
                        if gpu in with_overlaps(held.loads, state.cards)
                    )
                    yield (node, gpu), frozenset(uids), free

    def forget_the_ended(self) -> None:
        uids = self._placer.ledger.uids
        self._lasting = {gpu: each for gpu, each in self._lasting.items() if each.uids <= uids}

    def nearest(
        self, pending_pod: PendingPod, others: Needs, admits: Callable[[str], bool]
    ) -> Nearest | None:
        """Leaves room for what the earlier members of its gang would take."""
        placer = self._placer
        barred = (
            placer.facts.tainted_or_cordoned_since(pending_pod.since) if pending_pod.since else {}
        )
        gpus = placer.ledger.gpu_arrays([node for node in pending_pod.nodes if node not in barred])
        if not len(gpus.starts):
            return None
        lacks = self._lacks_by_node(pending_pod, gpus, others)
        ranked = np.flatnonzero(np.isfinite(lacks) & (gpus.positions >= 0))
        ranked = ranked[np.argsort(lacks[ranked], kind="stable")]
        # A pod of several containers may be too large for the nearest nodes, so try all sizes.
        sizes = np.stack([gpus.counts[ranked], gpus.kind[gpus.starts[ranked]]], axis=1)
        one_of_each = ranked[np.sort(np.unique(sizes, axis=0, return_index=True)[1])]
        nearest = filter(admits, map(gpus.names.__getitem__, ranked.tolist()))
        of_other_sizes = filter(
            admits, map(gpus.names.__getitem__, one_of_each[:_NODES_TRIED].tolist())
        )
        nodes = itertools.chain(itertools.islice(nearest, _NODES_TRIED), of_other_sizes)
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
        held = (hold.node for hold in (*placer.clearings.values(), *placer.grants.values()))
        special = {node for node, _ in self._lasting}.union(others, held)
        special &= placer.ledger.states().keys()
        rows = dict(zip(gpus.names, itertools.count())) if special else {}
        for node in special & rows.keys():
            span, state = gpus.of_node(rows[node]), placer.ledger.states()[node]
            possible = self._possible_rooms(pending_pod, node, others.get(node, {}))
            if len(possible) == span.stop - span.start:
                usable[span] &= list(map(fits, fit.rooms(span), possible))
                lacks[span][[gpu.id in others.get(node, ()) for gpu in state.cards]] = _TAKEN_LACK
        lacks[~usable] = np.inf
        ordered = lacks[np.lexsort((lacks, gpus.node))]
        is_needed = np.arange(len(lacks)) - gpus.starts.take(gpus.node) < container.gpus
        by_node = np.add.reduceat(np.where(is_needed, ordered, 0), gpus.starts)
        return np.where(gpus.counts >= container.gpus, by_node, np.inf)

    def _possible_rooms(
        self, pending_pod: PendingPod, node: str, others: Mapping[str, Amounts]
    ) -> list[Amounts]:
        """Returns what each GPU would have free once the pods that are expected to end have."""
        placer, rooms = self._placer, list[Amounts]()
        state = placer.ledger.states()[node]
        # A reservation would close such a GPU to the very pod that its room is held for.
        held = {
            gpu
            for uid, assignment in placer.ledger.assignments_on(node).items()
            if uid in placer.clearings or uid in placer.grants
            for gpu in with_overlaps(assignment.loads, state.cards)
        }
        for gpu, free in _free_rooms(state).values():
            room, lasting = capacity(gpu), self._lasting.get((node, gpu.id))
            if gpu.id in held:
                room = Room(0, 0, 0)
            elif lasting and lasting.position <= pending_pod.position:
                room = Room(*map(max, lasting.room, free))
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
        ahead = placer.queue.ahead_of(pending_pod.position)
        closed = {gpu for gpu, n in placer.ledger.reserved_gpus.get(node, {}).items() if ahead[n]}
        options = {}
        for container in request.containers:
            needs = options_of(container, gpus)
            lacks = {n: _lack({gpus[n].id: need}, rooms) for n, need in needs.items()}
            lacks |= {n: _TAKEN_LACK for n in needs if gpus[n].id in others}
            order = sorted((n for n in needs if gpus[n].id not in closed), key=lacks.__getitem__)
            options[container.name] = {n: needs[n] for n in order}
        allowance = placer.ledger.quotas.allowance(pending_pod.account)
        possible = self._possible_rooms(pending_pod, node, others)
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
