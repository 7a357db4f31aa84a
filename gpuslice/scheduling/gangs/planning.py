"""Finds room for all the members that a gang needs, or for none."""

import math
from collections import Counter
from collections.abc import Generator, Iterator, Sequence, Set
from typing import Generic, NamedTuple, TypeVar

import msgspec
import numpy as np

from gpuslice.allocations.arrangement import largest_first
from gpuslice.allocations.assignment import Assignment
from gpuslice.gpus.allocation import Allocation
from gpuslice.gpus.request import Request
from gpuslice.objects.footprint import Footprint
from gpuslice.objects.node_rules import needs_a_node_of_its_own
from gpuslice.objects.resources import CPU, MEMORY
from gpuslice.objects.units import MIB
from gpuslice.scheduling.placement.fit import Fit, Limits
from gpuslice.scheduling.placer import Placer
from gpuslice.scheduling.state.gangs import Gang, Member
from gpuslice.scheduling.state.pending import PendingPod, assignment_for
from gpuslice.scheduling.state.records import Record, Stage
from gpuslice.teams.accounts import account_of

T = TypeVar("T")

# A larger gang of a few kinds of member is first counted, which is quicker than planning it.
_COUNTED_FROM = 8
_MOST_KINDS = 16


class Spot(NamedTuple):
    member: Member
    assignment: Assignment
    # None: it needs no GPU.
    allocation: Allocation | None = None


class Counted(Generic[T]):
    """The steps of a search. Afterwards it has their number and the result."""

    def __init__(self, search: Generator[None, None, T | None]) -> None:
        self._search = search
        self.steps = 0
        self.result: T | None = None

    def __iter__(self) -> Iterator[None]:
        for _ in self._run():
            self.steps += 1
            yield

    def _run(self) -> Iterator[None]:
        self.result = yield from self._search


class Trial:
    """Changes the ledger for a while, and requeues no pod for that. Other work may go on."""

    def __init__(self, placer: Placer, gang: Gang, avoided: Set[str] = frozenset()) -> None:
        self._placer, self._gang, self._avoided = placer, gang, avoided
        self._earlier: dict[str, tuple[Record | None, Assignment | None]] = {}
        self._ours: dict[str, Assignment | None] = {}
        self._lists: dict[tuple[int, bool], list[str]] = {}
        self._guess = next((m.nodes for m in gang.pending.values() if m.nodes and m.request), None)
        self._all_nodes: Set[str] | None = None

    def __enter__(self) -> "Trial":
        return self

    def __exit__(self, *_: object) -> None:
        ledger, records = self._placer.ledger, self._placer.records.by_uid
        for uid, (record, assignment) in self._earlier.items():
            if ledger.assignment(uid) is self._ours[uid]:
                ledger.substitute(uid, assignment if records.get(uid) is record else None)

    def put(self, uid: str, assignment: Assignment | None) -> None:
        ledger = self._placer.ledger
        self._earlier.setdefault(
            uid, (self._placer.records.by_uid.get(uid), ledger.assignment(uid))
        )
        ledger.substitute(uid, assignment)
        self._ours[uid] = assignment

    def offer_to(self, member: Member) -> Set[str]:
        """For a member that the scheduler has not asked about, that is a guess."""
        attempt = self._gang.attempt
        offer = member.nodes
        if attempt:
            offer = attempt.chosen.get(member.uid) or attempt.offers.get(member.uid, offer)
        if offer is None and member.request:
            offer = self._guess
        if offer is None:
            if self._all_nodes is None:
                known = {*self._placer.facts.limits, *self._placer.ledger.inventories}
                self._all_nodes = self._placer.queue.node_numbers.set_of(sorted(known))
            offer = self._all_nodes
        return offer

    def nodes_for(self, member: Member) -> list[str]:
        offer, placer = self.offer_to(member), self._placer
        barred = placer.facts.barred_since(member.asked_at) if member.asked_at else {}
        if (key := (hash(offer), bool(barred))) not in self._lists:
            nodes = [node for node in offer if node not in self._avoided and node not in barred]
            self._lists[key] = nodes
        nodes = self._lists[key]
        if not needs_a_node_of_its_own(member.pod):
            return nodes
        others = (uid for uid in self._gang.pending if uid != member.uid)
        used = {each.node for each in map(placer.ledger.assignment, others) if each}
        return [node for node in nodes if node not in used]

    def place(self, member: Member, policy: str = "") -> Spot | None:
        """On free room, or on what was kept for it."""
        self.put(member.uid, None)
        nodes = self.nodes_for(member)
        if member.request:
            spot = self._with_gpus(member, member.request, nodes, policy)
        else:
            spot = self._without_gpus(member, nodes)
        if spot:
            self.put(member.uid, spot.assignment)
        return spot

    def _with_gpus(
        self, member: Member, request: Request, nodes: Sequence[str], policy: str
    ) -> Spot | None:
        if policy:
            request = msgspec.structs.replace(request, policy=policy)
        asking = pending_pod_of(self._gang, member, request, frozenset())
        ranking = self._placer.rank_nodes_for(asking, nodes)
        for node in ranking.best(1, checks_cpu_and_ram=True):
            allocation = ranking.allocation(node)
            assignment = assignment_for(asking, node, allocation, is_reserved=True)
            return Spot(member, assignment, allocation)
        return None

    def _without_gpus(self, member: Member, nodes: Sequence[str]) -> Spot | None:
        """Nodes that offer no GPUs come first, as they do for any steered pod."""
        with_gpus = self._placer.ledger.inventories
        for node in sorted(nodes, key=with_gpus.__contains__):
            if has_cpu_and_ram(self._placer, node, member.footprint):
                return Spot(member, Assignment(node, {}, "", member.footprint))
        return None


def has_cpu_and_ram(
    placer: Placer, node: str, footprint: Footprint, leaving: Set[str] = frozenset()
) -> bool:
    """Of any node, with or without GPUs."""
    if limits := placer.facts.limits.get(node):
        has = limits.allocatable.get(CPU, 0), limits.allocatable.get(MEMORY, 0) // MIB
    else:
        state = placer.ledger.states().get(node)
        has = state.allocatable if state else (0, 0)
    on_it = placer.ledger.assignments_on(node).items()
    taken = (each.footprint for uid, each in on_it if uid not in leaving)
    totals = map(sum, zip(footprint, *taken, strict=True))
    return all(
        total <= most
        for total, most, own in zip(totals, has, footprint, strict=True)
        if most and own
    )


def pending_pod_of(gang: Gang, member: Member, request: Request, nodes: Set[str]) -> PendingPod:
    pod = member.pod
    return PendingPod(
        pod, request, account_of(pod), member.asked_at, nodes, member.footprint, gang.position
    )


def candidates_of(placer: Placer, gang: Gang) -> list[Member]:
    """Those that room may be kept for, the hardest to place first."""
    records = placer.records
    members = [
        each
        for each in gang.pending.values()
        if not each.is_absent
        and each.uid not in records.denied_until
        and records.stage_of(each.uid) is not Stage.BINDING
    ]
    return sorted(members, key=_hardest_first)


def plan(
    placer: Placer, gang: Gang, members: list[Member], count: int
) -> Generator[None, None, list[Spot] | None]:
    """For that many of those members. It pauses after each, and leaves the ledger as it was."""
    if len(members) < count or not _could_fit(placer, gang, members, count):
        return None
    # What the policy likes best may leave no room for the last member.
    ways: list[tuple[list[Member], str, Set[str]]] = [(members, "", frozenset())]
    if gang.avoided and not gang.attempt:
        ways.insert(0, (members, "", gang.avoided))
    if len({each.request for each in members}) > 1 or any(any(m.footprint) for m in members):
        ways.append((members, "binpack", frozenset()))
    if len(members) > count:
        ways.append((members[len(members) - count :], "binpack", frozenset()))
    for order, policy, avoided in ways:
        with Trial(placer, gang, avoided) as trial:
            spots: list[Spot] = []
            for tried, member in enumerate(order, start=1):
                if member.uid in gang.pending and (spot := trial.place(member, policy)):
                    spots.append(spot)
                if len(spots) == count:
                    return spots
                if len(spots) + len(order) - tried < count:
                    break
                yield
        if avoided:
            gang.avoided = set()
    return None


def _hardest_first(member: Member) -> tuple[float, ...]:
    if not member.request:
        return math.inf, -member.footprint.cpu_milli
    largest = largest_first(member.request)[0]
    size = -largest.gpus, -largest.memory.millionths, -largest.memory.mib, -(largest.cores or 0)
    # A member that was offered a few nodes only must choose before the others fill them.
    few = len(member.nodes) if member.nodes and len(member.nodes) <= 2 else 3
    return few, *size, -member.footprint.cpu_milli


def _could_fit(placer: Placer, gang: Gang, members: list[Member], count: int) -> bool:
    if count < _COUNTED_FROM or any(placer.ledger.assignment(each.uid) for each in members):
        return True
    trial = Trial(placer, gang)
    kinds = Counter((each.request, each.footprint, trial.offer_to(each)) for each in members)
    return len(kinds) > _MOST_KINDS or sum(_most_of_each(placer, kinds)) >= count


def _most_of_each(
    placer: Placer, kinds: Counter[tuple[Request | None, Footprint, Set[str]]]
) -> Iterator[int]:
    """An upper bound, as if each kind of member had the nodes to itself."""
    for (request, footprint, offer), count in kinds.items():
        gpus = placer.ledger.gpu_arrays(list(offer))
        if not request or not len(gpus.starts):
            yield 0 if request else count
            continue
        container = largest_first(request)[0]
        fit = Fit(gpus, container, (), Limits(gpus))
        on_gpu = _times(
            (gpus.free_memory, gpus.free_cores, gpus.free_slots), (fit.memory, fit.cores, fit.slots)
        )
        by_gpus = np.add.reduceat(on_gpu * fit.on_gpu, gpus.starts) // container.gpus
        by_node = np.minimum(by_gpus, _times((gpus.free_cpu, gpus.free_ram), footprint))
        yield min(count, int(by_node[gpus.positions >= 0].sum()))


def _times(rooms: Sequence[np.ndarray], needs: Sequence[np.ndarray | int]) -> np.ndarray:
    """How often the needs fit."""
    each = (
        np.where(need > 0, room.clip(0) // np.maximum(need, 1), 1 << 20)
        for room, need in zip(rooms, needs, strict=True)
    )
    return np.asarray(np.minimum.reduce(list(each)), np.int64)
