"""Builds the engine's state outside the extender, from whatever a user may read."""

import contextlib
from collections import defaultdict
from collections.abc import Iterable, Mapping

from msgspec.structs import replace

from gpuslice.allocations.assignment import Assignment, inventory_of
from gpuslice.allocations.claims import ResourceClaim
from gpuslice.allocations.disruption import allocated_pod_of
from gpuslice.allocations.overview import BORROWERS, OTHERS, GpuView, NodeView, Occupant
from gpuslice.gpus.allocation import IDLE, Load
from gpuslice.gpus.inventory import GPUNode, Inventory
from gpuslice.gpus.request import RequestError
from gpuslice.gpus.unified_memory import ram_held_by
from gpuslice.objects import names
from gpuslice.objects.node import Node
from gpuslice.objects.pod import Metadata, Pod, PodSpec
from gpuslice.objects.resources import CPU, MEMORY, PODS
from gpuslice.objects.units import MIB
from gpuslice.requests.gangs import GangName, Terms
from gpuslice.scheduling.placer import Placer
from gpuslice.scheduling.state.cluster_state import Rules
from gpuslice.scheduling.state.pending import PendingPod
from gpuslice.scheduling.state.presences import Presence
from gpuslice.teams.accounts import account_of
from gpuslice.teams.entitlements import Entitlement, by_namespace
from gpuslice.teams.guarantees import Guarantee
from gpuslice.teams.quota import ResourceQuota

# A pod that could not be read is taken to be more important than any other.
_UNKNOWN_PRIORITY = 1 << 32
_BORROWS_ALL = Entitlement({"": Guarantee(0, 0)})


def state_of(
    pods: Iterable[Pod],
    nodes: Iterable[Node] = (),
    gpu_nodes: Iterable[GPUNode] = (),
    claims: Iterable[ResourceClaim] = (),
    *,
    own_namespace: str = "",
) -> Placer:
    """Returns what an extender in that namespace would make of those objects."""
    placer = Placer(Rules())
    placer.own_namespace = own_namespace
    for gpu_node in gpu_nodes:
        placer.ledger.set_inventory(gpu_node.metadata.name, inventory_of(gpu_node))
    for node in nodes:
        placer.facts.put_node(node, 0)
    for claim in claims:
        placer.ledger.set_claim(claim.metadata.uid, claim)
    for pod in pods:
        placer.observe(pod)
    return placer


def add_quotas(
    placer: Placer, quotas: Iterable[ResourceQuota], aliases: Mapping[str, str] = {}
) -> None:
    for namespace, own in by_namespace(quotas).items():
        placer.ledger.teams.set_quotas(namespace, own, aliases)


def enqueue(placer: Placer, unbound: Iterable[Pod]) -> None:
    """Lines up the pods as if the scheduler had asked about each, and nothing had fitted."""
    for pod in sorted(unbound, key=lambda pod: pod.metadata.creation_timestamp or ""):
        if pod.metadata.deletion_timestamp or pod.spec.scheduling_gates:
            continue
        with contextlib.suppress(RequestError):
            if pod.has_slot and (request := placer.request_of(pod)):
                gang = placer.gangs.waiting_gang_of(pod.metadata.uid)
                position = gang.position if gang else placer.queue.position_of(pod)
                nodes = placer.queue.node_numbers.set_of(())
                pending_pod = PendingPod(pod, request, account_of(pod), 0, nodes, position=position)
                placer.records.refuse(pending_pod)


def stand_in_uid(node: str, namespace: str, name: str, *, is_claim: bool) -> str:
    return f"{node}/{namespace}/{'claims' if is_claim else 'pods'}/{name}"


def add_overview(placer: Placer, fleet: Iterable[NodeView], priority: int | None = None) -> None:
    """Adds the GPUs, and a stand-in for each occupant that the state does not know yet.

    Only the nodes whose Node it knows take pods. Of the others, it adds what a gang or a guarantee
    depends on. The GPUs that are reserved against a new pod of that priority are closed.
    """
    ledger, tree = placer.ledger, placer.ledger.teams.tree
    counts_all, lenders = bool(tree.guaranteed or tree.departments), {*tree.lenders, BORROWERS}
    known = {(pod.namespace, pod.name) for pod in placer.allocated_pods.by_uid.values()}
    for view in fleet:
        is_read = view.name in placer.facts.limits
        occupants: dict[str, Occupant] = {}
        loads: dict[str, dict[str, Load]] = defaultdict(dict)
        pairs = [(gpu, occupant) for gpu in view.gpus for occupant in gpu.occupants]
        for gpu, occupant in pairs:
            namespace, name, is_claim = occupant.namespace, occupant.name, occupant.is_claim
            if namespace == BORROWERS and is_read:
                ledger.teams.set_entitlement(BORROWERS, _BORROWS_ALL)
            if occupant.gang:
                # A pod that was read does not tell the size in its PodGroup.
                placer.gangs.set_group(
                    GangName(namespace, occupant.gang), Terms(occupant.gang_size)
                )
            if not (is_read or occupant.gang or counts_all):
                continue
            if (namespace, name) in known and not is_claim:
                continue
            # One stand-in does for all of a namespace's pods there that cannot be victims.
            could_go = occupant.gang or (is_read and namespace in lenders)
            is_apart = could_go or is_claim or occupant.is_reserved
            uid = stand_in_uid(view.name, namespace, name if is_apart else "", is_claim=is_claim)
            occupants[uid] = occupant
            loads[uid][gpu.id] = loads[uid].get(gpu.id, IDLE) + occupant.load
        for uid, occupant in occupants.items():
            _add_stand_in(placer, uid, occupant, Assignment(view.name, loads[uid]))
        if is_read:
            _add_other_requests(placer, view)
            ledger.set_inventory(view.name, _inventory_of(placer, view, priority))
        elif counts_all or ledger.assignments_on(view.name):
            # A limit depends on the GPUs' type, or on the size of the fleet.
            unread = Inventory(gpus=view.gpus, mode=view.mode, problem="it was not read")
            ledger.set_inventory(view.name, unread)


def add_holds(placer: Placer, fleet: Iterable[NodeView]) -> None:
    """Adds only the room that the extender keeps and the GPUs that it has reserved."""
    known = {(pod.namespace, pod.name) for pod in placer.allocated_pods.by_uid.values()}
    known |= {(move.namespace, move.name) for move in placer.entries_without_a_pod().values()}
    for view in fleet:
        for gpu in view.gpus:
            if gpu.reserved_at is not None:
                placer.ledger.reserve_gpus(view.name, [gpu.id], 1)
            for held in (one for one in gpu.occupants if one.is_held or one.is_reserved):
                if not held.spare_mib and (held.namespace, held.name) not in known:
                    uid = stand_in_uid(view.name, held.namespace, held.name, is_claim=False)
                    room = Assignment(view.name, {gpu.id: held.load})
                    placer.ledger.allocate(f"{uid}/{gpu.id}", room)


def _add_stand_in(placer: Placer, uid: str, occupant: Occupant, assignment: Assignment) -> None:
    if occupant.is_claim or occupant.is_reserved or occupant.namespace == OTHERS:
        placer.ledger.allocate(uid, assignment)
        return
    about = Metadata(occupant.name, occupant.namespace, uid)
    if occupant.gang:
        about.annotations = {names.GANG: occupant.gang, names.GANG_SIZE: str(occupant.gang_size)}
    pod = Pod(PodSpec(node_name=assignment.node, priority=_UNKNOWN_PRIORITY), metadata=about)
    placer.ledger.allocate(uid, replace(assignment, account=account_of(pod)))
    placer.allocated_pods.put(allocated_pod_of(pod))
    placer.gangs.observe(pod)
    placer.facts.pods.put(uid, Presence(assignment.node, {PODS: 1, names.SLOT: 1}))


def _add_other_requests(placer: Placer, view: NodeView) -> None:
    """Makes the node's pods request in all what the view says that they do."""
    allocatable, free = placer.facts.limits[view.name].allocatable, placer.facts.free_on(view.name)
    if view.requested is not None:
        left = {name: has - view.requested.get(name, 0) for name, has in allocatable.items()}
    else:
        # The extender has not seen the Node yet.
        amounts = (CPU, view.free_cpu_milli, 1), (MEMORY, view.free_ram_mib, MIB)
        left = {name: amount * unit for name, amount, unit in amounts if amount is not None}
    others = {name: free[name] - left[name] for name in left.keys() & free.keys()}
    placer.facts.pods.put(view.name, Presence(view.name, others))


def _inventory_of(placer: Placer, view: NodeView, priority: int | None) -> Inventory:
    """Gives the node as much CPU and RAM as is free beside the requests that the ledger knows."""
    free = placer.facts.free_on(view.name)
    assignments = placer.ledger.assignments_on(view.name).values()
    cpu = ram = 0
    if CPU in free:
        cpu = max(free[CPU] + sum(taken.footprint.cpu_milli for taken in assignments), 1)
    if view.free_ram_mib is not None and any(gpu.unified for gpu in view.gpus):
        held = (
            a.footprint.ram_mib + ram_held_by(a.loads, view.gpus, a.footprint) for a in assignments
        )
        ram = max(view.free_ram_mib + sum(held), 1)
    gpus = tuple(
        replace(gpu, cordoned=True) if gpu.is_reserved_against(priority) else gpu
        for gpu in view.gpus
    )
    expected = {
        gpu.id: _expected_mib(gpu, placer.ledger.assignments_on(view.name))
        for gpu in view.gpus
        if gpu.spare_mib is not None
    }
    return Inventory(
        gpus=gpus,
        mode=view.mode,
        problem=view.problem,
        cpu_milli=cpu,
        ram_mib=ram,
        expected_mib=expected,
    )


def _expected_mib(gpu: GpuView, assignments: Mapping[str, Assignment]) -> dict[str, int]:
    """A view has only the sum, so one pod stands for the use of all."""
    spare = sum(room.spare_loads.get(gpu.id, IDLE).memory_mib for room in assignments.values())
    used = gpu.memory_mib - gpu.outside_mib - (gpu.spare_mib or 0) - spare
    owners = [uid for uid, room in assignments.items() if gpu.id in room.loads]
    return dict.fromkeys(owners, 0) | dict.fromkeys(owners[:1], used)
