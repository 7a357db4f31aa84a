"""Who holds what on which GPU."""

import contextlib
import copy
import dataclasses
import math
from collections.abc import Container, Iterable, Iterator, KeysView, Mapping, Sequence
from typing import NamedTuple

from msgspec.structs import replace

from gpuslice.allocations.assignment import Assignment, loads_by_gpu
from gpuslice.allocations.claims import ResourceClaim
from gpuslice.allocations.unused_memory import Unused, unused_on
from gpuslice.gpus.allocation import (
    IDLE,
    Load,
)
from gpuslice.gpus.fit import capacity, fits, taken_by
from gpuslice.gpus.inventory import Gpu, Inventory
from gpuslice.gpus.mig import has_placements, layout, with_overlaps
from gpuslice.gpus.sizing import GpuKind
from gpuslice.gpus.unified_memory import ram_held_by
from gpuslice.objects.resources import NOTHING, Footprint
from gpuslice.requests import reasons
from gpuslice.scheduling.state.table import GpuArrays, Table
from gpuslice.teams.accounts import Charges, Use, charges_of
from gpuslice.teams.registry import Teams


class NodeState(NamedTuple):
    gpus: Sequence[Gpu]
    loads: Sequence[Load]
    # Why the node takes no pods, if it does not.
    closed: str
    unreadable: bool
    allocatable: Footprint = NOTHING
    requested: Footprint = NOTHING
    # The loads with the reservations.
    promised: Sequence[Load] = ()
    # With dynamic MIG, the loads also have what overlaps take. These are by id, and do not.
    allocated: Mapping[str, Load] | None = None

    def laid_out(self) -> Iterable[tuple[Gpu, Load]]:
        """Returns the GPUs and their loads as they are to be shown or added up."""
        if (loads := self.allocated) is None:
            return zip(self.gpus, self.loads, strict=True)
        return ((gpu, loads.get(gpu.id, IDLE)) for gpu in layout(self.gpus, loads))


class Growth(Assignment, frozen=True):
    """The room that is kept for a running pod to grow into."""

    held_ram_mib: int = 0


class Ledger:
    """A node's totals are always summed anew from its assignments, so they cannot drift."""

    def __init__(self) -> None:
        self.inventories: dict[str, Inventory | str] = {}
        # Those that offer shares, and take no pod with a ticket.
        self.nodes_without_tickets: set[str] = set()
        self._agents_away: set[str] = set()
        # The number of each node's narrowest domain, if it is in one.
        self._domains: dict[str, int] = {}
        # Those with a GPU whose memory is the node's RAM.
        self.unified_nodes: set[str] = set()
        self._assignments: dict[str, Assignment] = {}
        # A node's entry is replaced and never edited, so that copies can share it.
        self._assignments_by_node: dict[str, dict[str, Assignment]] = {}
        # By node and then by uid, what ResourceClaims have. They count in either mode.
        self.claims: dict[str, dict[str, ResourceClaim]] = {}
        self._claims_nodes: dict[str, str] = {}
        self._states: dict[str, NodeState] = {}
        # Only ever added to, so that a kind keeps its number.
        self.kinds: dict[GpuKind, int] = {}
        self._table = Table(self.kinds)
        self._stale: set[str] = set()
        self._roomier: set[str] = set()
        # The nodes whose unused memory is worked out when it is next asked for.
        self._unmeasured: set[str] = set()
        # The nodes whose agents have told of other use since the queue last looked.
        self.remeasured: set[str] = set()
        self.spare_uids: set[str] = set()
        # By node, the pods that its agent lets go for a pending pod.
        self.idle: dict[str, Sequence[str]] = {}
        self.teams = Teams()
        # By node and then by GPU id, the number of the pending pod for which it is reserved.
        self.reserved_gpus: dict[str, dict[str, int]] = {}

    def copy(self) -> "Ledger":
        self._refresh()
        other = copy.copy(self)
        parts = vars(self).items()
        vars(other).update({name: part.copy() for name, part in parts if type(part) in (dict, set)})
        other.kinds, other._table = self.kinds, self._table.copy()
        other.teams = self.teams.copy()
        other.claims = {node: claims.copy() for node, claims in self.claims.items()}
        other.reserved_gpus = {node: gpus.copy() for node, gpus in self.reserved_gpus.items()}
        return other

    @property
    def uids(self) -> KeysView[str]:
        return self._assignments.keys()

    @property
    def has_domains(self) -> bool:
        return bool(self._domains)

    def assignment(self, uid: str) -> Assignment | None:
        return self._assignments.get(uid)

    def assignments_on(self, node: str) -> Mapping[str, Assignment]:
        return self._assignments_by_node.get(node, {})

    def held_ram(self, node: str) -> dict[str, int]:
        """Returns by uid the MiB of RAM that the node's shares take beyond their pods' requests."""
        inventory = self.inventories[node] if node in self.unified_nodes else None
        if not isinstance(inventory, Inventory):
            return {}
        gpus = inventory.gpus
        held = {
            uid: assignment.held_ram_mib
            if isinstance(assignment, Growth)
            else ram_held_by(loads_by_gpu(assignment, gpus), gpus, assignment.footprint)
            for uid, assignment in self.assignments_on(node).items()
        }
        return {uid: mib for uid, mib in held.items() if mib}

    def free_ram(self, node: str, without: Container[str] = ()) -> float:
        """Returns the MiB that would be free without those pods. Infinite if that is unknown."""
        if not (allocatable := self.states()[node].allocatable.ram_mib):
            return math.inf
        held, assignments = self.held_ram(node), self.assignments_on(node)
        staying = (uid for uid in assignments if uid not in without)
        return allocatable - sum(assignments[u].footprint.ram_mib + held.get(u, 0) for u in staying)

    def allocate(self, uid: str, assignment: Assignment | None) -> None:
        """Replaces whatever the pod held."""
        if assignment == self._assignments.get(uid):
            return
        self.release(uid)
        if assignment:
            self._assignments[uid] = assignment
            neighbours = self.assignments_on(assignment.node)
            self._assignments_by_node[assignment.node] = {**neighbours, uid: assignment}
            self._stale.add(assignment.node)
            self._charge(assignment, 1)
            if assignment.is_spare:
                self.spare_uids.add(uid)

    def release(self, uid: str) -> None:
        if assignment := self._remove(uid):
            self.note_room(assignment.node)
            self._ease(assignment)

    @contextlib.contextmanager
    def set_aside(self, uid: str) -> Iterator[None]:
        """Leaves out a pod's own hold while it is judged. The block must not pause."""
        assignment = self._remove(uid)
        try:
            yield
        finally:
            self.allocate(uid, assignment)

    def set_claim(self, uid: str, claim: ResourceClaim | None) -> None:
        if node := self._claims_nodes.pop(uid, None):
            del self.claims[node][uid]
            if not self.claims[node]:
                del self.claims[node]
            self._stale.add(node)
            self.note_room(node)
        if claim and (results := claim.results):
            node = self._claims_nodes[uid] = results[0].pool
            self.claims.setdefault(node, {})[uid] = claim
            self._stale.add(node)

    def reserve_gpus(self, node: str, gpus: Iterable[str], number: int) -> None:
        self.reserved_gpus.setdefault(node, {}).update(dict.fromkeys(gpus, number))
        self._stale.add(node)

    def reopen_gpus(self, node: str, gpus: Iterable[str]) -> None:
        for gpu in gpus:
            del self.reserved_gpus[node][gpu]
        if not self.reserved_gpus[node]:
            del self.reserved_gpus[node]
        self._stale.add(node)
        self.note_room(node)

    def charges_of(self, assignment: Assignment) -> Charges:
        return assignment.from_plugin or charges_of(assignment.loads, self.gpus_on(assignment.node))

    def spare_charges_of(self, assignment: Assignment) -> Charges:
        return charges_of(assignment.beyond_share, self.gpus_on(assignment.node))

    def gpus_on(self, node: str) -> Sequence[Gpu]:
        inventory = self.inventories.get(node)
        return inventory.gpus if isinstance(inventory, Inventory) else ()

    def use_by(self, uid: str, model: str = "") -> Use:
        assignment = self._assignments.get(uid)
        return Use.charged(self.charges_of(assignment), model) if assignment else Use()

    def set_inventory(self, node: str, inventory: Inventory | str | None) -> None:
        """Assignments outlive this: a GPU that comes back is as full as it was."""
        if inventory == (before := self.inventories.get(node)):
            return
        if isinstance(inventory, Inventory) and isinstance(before, Inventory):
            remeasured = replace(before, expected_mib=inventory.expected_mib)
            if remeasured == inventory:
                # No share's place depends on that.
                self.inventories[node] = remeasured
                self._unmeasured.add(node)
                self.remeasured.add(node)
                return
        self.idle.pop(node, None)
        if isinstance(inventory, Inventory) and inventory.idle:
            self.idle[node] = inventory.idle
        # A charge depends on the GPU's type.
        for assignment in self.assignments_on(node).values():
            self._charge(assignment, -1)
        for counted, times in ((before, -1), (inventory, 1)):
            if isinstance(counted, Inventory) and counted.mode == "shares":
                self.teams.count_gpus(counted.gpus, times)
        if inventory is None:
            del self.inventories[node]
        else:
            self.inventories[node] = inventory
        if isinstance(inventory, Inventory) and inventory.slots and not inventory.tickets:
            self.nodes_without_tickets.add(node)
        else:
            self.nodes_without_tickets.discard(node)
        if isinstance(inventory, Inventory) and any(gpu.unified for gpu in inventory.gpus):
            self.unified_nodes.add(node)
        else:
            self.unified_nodes.discard(node)
        for assignment in self.assignments_on(node).values():
            self._charge(assignment, 1)
            self._ease(assignment)
        self._stale.add(node)
        self.note_room(node)

    def set_agent_away(self, node: str, is_away: bool) -> None:
        if is_away != (node in self._agents_away):
            self._agents_away ^= {node}
            self._stale.add(node)
            self.note_room(node)

    def set_domain(self, node: str, number: int) -> None:
        if number != self._domains.pop(node, 0):
            self._stale.add(node)
            self.note_room(node)
        if number:
            self._domains[node] = number

    def is_valid(self, assignment: Assignment) -> bool:
        """Tells whether it is a share in the ledger that is on open GPUs, and overdraws nothing."""
        if assignment.is_spare:
            return False
        limits = self.teams.allowance(assignment.account).limits
        if any(left < 0 and limit.part_of(self.charges_of(assignment)) for limit, left in limits):
            return False
        state = self.states().get(assignment.node)
        if not state or state.closed:
            return False
        sound = {
            gpu.id
            for gpu, load in zip(state.gpus, state.loads, strict=True)
            if gpu.id in assignment.loads
            and gpu.is_open
            and fits(taken_by(load, gpu), capacity(gpu))
        }
        return sound >= assignment.loads.keys()

    def note_room(self, node: str) -> None:
        self._roomier.add(node)

    def pop_nodes_with_more_room(self) -> list[str]:
        """Returns the nodes that may have gained room since the last call."""
        nodes, self._roomier = self._roomier, set()
        return sorted(nodes)

    def states(self) -> dict[str, NodeState]:
        self._refresh()
        return self._states

    def gpu_arrays(self, nodes: Sequence[str] | None = None) -> GpuArrays:
        """Returns the GPUs of those nodes that take pods."""
        self._refresh()
        return self._table.gpu_arrays(nodes)

    def measured_arrays(self, nodes: Sequence[str] | None = None) -> GpuArrays:
        """The same, with what is unused."""
        self._refresh()
        while self._unmeasured:
            if (node := self._unmeasured.pop()) in self._table.rows:
                self._table.put_unused(node, self.unused_on(node))
        return self._table.gpu_arrays(nodes)

    def spare_arrays(self, nodes: Sequence[str] | None = None) -> GpuArrays:
        """Returns the GPUs as spare pods see them. A reservation closes no GPU to those."""
        gpus = self.measured_arrays(nodes)
        (memory, slots, _), nobody = gpus.unused, 0 * gpus.reserved_for
        return dataclasses.replace(gpus, free_memory=memory, free_slots=slots, reserved_for=nobody)

    def unused_on(self, node: str) -> list[Unused]:
        inventory, state = self.inventories[node], self.states()[node]
        if isinstance(inventory, str):
            return []
        assignments = self.assignments_on(node)
        return unused_on(inventory, state.promised, assignments, is_open=not state.closed)

    def spare_mib(self) -> int:
        """Returns what more spare pods could have in all."""
        gpus = self.spare_arrays()
        return int(gpus.free_memory[(gpus.is_open > 0).take(gpus.node)].sum(dtype="int64"))

    def idle_mib(self) -> int:
        """Returns the memory of the usable GPUs that have no pod."""
        gpus = self.gpu_arrays()
        is_usable = (gpus.healthy > 0) & (gpus.is_open > 0).take(gpus.node)
        return int(gpus.size[is_usable & (gpus.free_memory == gpus.size)].sum(dtype="int64"))

    def _ease(self, assignment: Assignment) -> None:
        if assignment.account:
            self.teams.ease(assignment.account)

    def _remove(self, uid: str) -> Assignment | None:
        if assignment := self._assignments.pop(uid, None):
            neighbours = self._assignments_by_node.pop(assignment.node).copy()
            del neighbours[uid]
            self.spare_uids.discard(uid)
            if neighbours:
                self._assignments_by_node[assignment.node] = neighbours
            self._stale.add(assignment.node)
            self._charge(assignment, -1)
        return assignment

    def _charge(self, assignment: Assignment, times: int) -> None:
        if assignment.account and assignment.is_spare:
            account, charges = assignment.account, self.spare_charges_of(assignment)
            self.teams.spare.add(account.namespace, account, charges, times)
        elif assignment.account:
            self.teams.charge(assignment.account, self.charges_of(assignment), times)

    def _refresh(self) -> None:
        if self._table.mostly_abandoned:
            self._table = Table(self.kinds)
            self._stale.update(self.inventories)
        while self._stale:
            node = self._stale.pop()
            if node not in self.inventories:
                self._states.pop(node, None)
                self._table.remove(node)
                continue
            state = self._states[node] = self._sum_up(node)
            self._unmeasured.add(node)
            if state.closed:
                self._table.remove(node)
            else:
                gpus, loads, numbers = state.gpus, state.promised, self.reserved_gpus.get(node)
                reserved = [numbers.get(gpu.id, 0) for gpu in gpus] if numbers else ()
                self._table.put(node, gpus, loads, state.allocatable, state.requested, reserved)
                self._table.set_domain(node, self._domains.get(node, 0))

    def _sum_up(self, node: str) -> NodeState:
        inventory = self.inventories[node]
        if isinstance(inventory, str):
            return NodeState((), (), inventory, unreadable=True)
        totals: dict[str, Load] = {}
        reserved: dict[str, Load] = {}
        faults = []
        cpu, ram = 0, sum(self.held_ram(node).values()) if node in self.unified_nodes else 0
        for assignment in self.assignments_on(node).values():
            cpu += assignment.footprint.cpu_milli
            ram += assignment.footprint.ram_mib
            if assignment.fault:
                faults.append(assignment.fault)
            sums = reserved if assignment.is_reserved else totals
            for gpu, load in loads_by_gpu(assignment, inventory.gpus).items():
                sums[gpu] = sums[gpu] + load if gpu in sums else load
        for claim in self.claims.get(node, {}).values():
            for claimed in filter(None, (each.on(inventory.gpus) for each in claim.results)):
                totals[claimed.gpu] = totals.get(claimed.gpu, IDLE) + claimed.load
        allocated = totals if has_placements(inventory.gpus) else None
        if allocated is not None:
            totals = dict(with_overlaps(totals, inventory.gpus))
            reserved = dict(with_overlaps(reserved, inventory.gpus))
        promised = loads = [totals.get(device.id, IDLE) for device in inventory.gpus]
        if reserved:
            promised = [totals.get(c.id, IDLE) + reserved.get(c.id, IDLE) for c in inventory.gpus]
        closed = min(faults) if faults else _why_closed(inventory, node in self._agents_away)
        allocatable = Footprint(inventory.cpu_milli, inventory.ram_mib)
        return NodeState(
            inventory.gpus,
            loads,
            closed,
            bool(faults),
            allocatable,
            Footprint(cpu, ram),
            promised,
            allocated,
        )


def _why_closed(inventory: Inventory, is_agent_away: bool) -> str:
    if inventory.mode != "shares":
        return reasons.DRA_MODE
    if inventory.problem:
        return reasons.node_problem(inventory.problem)
    if is_agent_away and any(gpu.healthy for gpu in inventory.gpus):
        return reasons.node_problem(reasons.AGENT_IS_AWAY)
    return "" if inventory.gpus else reasons.NO_INVENTORY
