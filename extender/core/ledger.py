"""Who holds what on which card."""

from collections.abc import KeysView, Sequence
from typing import NamedTuple

import msgspec

from extender.core.table import Cards, Kind, Table
from gpuslice.model import reasons
from gpuslice.model.allocation import (
    IDLE,
    Load,
    UnreadableAllocation,
    peak_loads,
    read_allocation,
)
from gpuslice.model.footprint import NOTHING, Footprint, footprint_of
from gpuslice.model.inventory import Card, GPUNode, Inventory, UnreadableInventory
from gpuslice.model.pod import Pod
from gpuslice.model.units import ALL_CORES


class Booking(msgspec.Struct, frozen=True, gc=False):
    """One pod's claim on one node."""

    node: str
    loads: dict[str, Load]
    # Set if the pod's record cannot be read. It might hold anything, so it blocks the node.
    fault: str = ""
    footprint: Footprint = NOTHING


class NodeState(NamedTuple):
    cards: Sequence[Card]
    loads: Sequence[Load]
    # Why the node takes no pods, if it does not.
    closed: str
    unreadable: bool
    allocatable: Footprint = NOTHING
    requested: Footprint = NOTHING


def booking_of(pod: Pod) -> Booking | None:
    """What a bound pod's own record says that it holds."""
    try:
        allocation = read_allocation(pod)
    except UnreadableAllocation as cause:
        fault = reasons.unreadable_allocation(pod.full_name, str(cause))
        return Booking(pod.spec.node_name, {}, fault)
    loads, footprint = peak_loads(allocation, pod.phases()) if allocation else {}, footprint_of(pod)
    return Booking(pod.spec.node_name, loads, "", footprint) if loads or any(footprint) else None


def inventory_of(gpu_node: GPUNode) -> Inventory | str:
    """The node's inventory, or the reason why it cannot be used."""
    try:
        return gpu_node.inventory()
    except UnreadableInventory as cause:
        return reasons.unreadable_inventory(str(cause))


class Ledger:
    """A node's totals are always summed anew from its bookings, so they cannot drift."""

    def __init__(self) -> None:
        self._inventories: dict[str, Inventory | str] = {}
        self._bookings: dict[str, Booking] = {}
        self._bookings_by_node: dict[str, dict[str, Booking]] = {}
        self._states: dict[str, NodeState] = {}
        # Only ever added to, so that a kind keeps its number.
        self.kinds: dict[Kind, int] = {}
        self._table = Table(self.kinds)
        self._stale: set[str] = set()
        self._roomier: set[str] = set()

    @property
    def uids(self) -> KeysView[str]:
        return self._bookings.keys()

    def booking(self, uid: str) -> Booking | None:
        return self._bookings.get(uid)

    def book(self, uid: str, booking: Booking | None) -> None:
        """Replaces whatever the pod held."""
        if booking == self._bookings.get(uid):
            return
        self.release(uid)
        if booking:
            self._bookings[uid] = booking
            self._bookings_by_node.setdefault(booking.node, {})[uid] = booking
            self._stale.add(booking.node)

    def release(self, uid: str) -> None:
        if booking := self._bookings.pop(uid, None):
            neighbours = self._bookings_by_node[booking.node]
            del neighbours[uid]
            if not neighbours:
                del self._bookings_by_node[booking.node]
            self._stale.add(booking.node)
            if booking.loads or booking.fault:
                self._roomier.add(booking.node)

    def set_inventory(self, node: str, inventory: Inventory | str | None) -> None:
        """Bookings outlive this: a card that comes back is as full as it was."""
        if inventory == self._inventories.get(node):
            return
        if inventory is None:
            del self._inventories[node]
        else:
            self._inventories[node] = inventory
        self._stale.add(node)
        self._roomier.add(node)

    def is_sound(self, booking: Booking) -> bool:
        """Whether the cards of a booking that is in the ledger are healthy and not overbooked."""
        state = self.states().get(booking.node)
        if not state or state.closed:
            return False
        sound = {
            card.id
            for card, load in zip(state.cards, state.loads, strict=True)
            if card.healthy
            and load.memory_mib <= card.memory_mib - card.outside_mib
            and load.cores <= ALL_CORES
            and load.containers <= (1 if load.exclusive else card.max_containers)
        }
        return sound >= booking.loads.keys()

    def take_roomier_nodes(self) -> list[str]:
        """The nodes that may have gained room since the last call."""
        nodes, self._roomier = self._roomier, set()
        return sorted(nodes)

    def states(self) -> dict[str, NodeState]:
        self._refresh()
        return self._states

    def cards(self, nodes: Sequence[str] | None = None) -> Cards:
        """The cards of those nodes that take pods."""
        self._refresh()
        return self._table.cards(nodes)

    def _refresh(self) -> None:
        if self._table.mostly_abandoned:
            self._table = Table(self.kinds)
            self._stale.update(self._inventories)
        while self._stale:
            node = self._stale.pop()
            if node not in self._inventories:
                self._states.pop(node, None)
                self._table.remove(node)
                continue
            state = self._states[node] = self._sum_up(node)
            if state.closed:
                self._table.remove(node)
            else:
                self._table.put(node, state.cards, state.loads, state.allocatable, state.requested)

    def _sum_up(self, node: str) -> NodeState:
        inventory = self._inventories[node]
        if isinstance(inventory, str):
            return NodeState((), (), inventory, unreadable=True)
        totals: dict[str, Load] = {}
        faults = []
        cpu = ram = 0
        for booking in self._bookings_by_node.get(node, {}).values():
            cpu += booking.footprint.cpu_milli
            ram += booking.footprint.ram_mib
            if booking.fault:
                faults.append(booking.fault)
            for gpu, load in booking.loads.items():
                totals[gpu] = totals[gpu] + load if gpu in totals else load
        loads = [totals.get(card.id, IDLE) for card in inventory.cards]
        closed = min(faults) if faults else _why_closed(inventory)
        allocatable = Footprint(inventory.cpu_milli, inventory.ram_mib)
        return NodeState(
            inventory.cards, loads, closed, bool(faults), allocatable, Footprint(cpu, ram)
        )


def _why_closed(inventory: Inventory) -> str:
    if inventory.mode != "shares":
        return reasons.DRA_MODE
    if inventory.problem:
        return reasons.node_problem(inventory.problem)
    return "" if inventory.cards else reasons.NO_INVENTORY
