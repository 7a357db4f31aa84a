"""The ledger as people see it."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from msgspec.structs import replace

from gpuslice.allocations.assignment import loads_by_gpu
from gpuslice.allocations.disruption import AllocatedPod
from gpuslice.allocations.overview import NodeView, Occupant, node_view
from gpuslice.allocations.unused_memory import spare_mib_on
from gpuslice.objects.pod import Metadata
from gpuslice.scheduling.placer import Placer
from gpuslice.scheduling.plan import Cause


def overview_later(placer: Placer, tolerated: Sequence[str] = ()) -> Callable[[], list[NodeView]]:
    """Copies what it needs at once. The slow part can then run beside the scheduler's calls.

    tolerated: the keys of the taints for which admission gives every GPU pod a toleration.
    """
    nodes = sorted(placer.ledger.states())
    unbound = {uid: record.pod for uid, record in placer.records.by_uid.items()}
    unbound |= placer.entries_without_a_pod()
    allocated = dict(placer.allocated_pods.by_uid)
    view = _views(placer, nodes, tolerated, lambda uid: allocated.get(uid) or unbound.get(uid))
    return lambda: list(map(view, nodes))


def node_view_now(placer: Placer, tolerated: Sequence[str], node: str) -> NodeView | None:
    if node not in placer.ledger.states():
        return None
    return _views(placer, [node], tolerated, placer.name_of)(node)


def _views(
    placer: Placer,
    nodes: Sequence[str],
    tolerated: Sequence[str],
    name_of: Callable[[str], AllocatedPod | Metadata | None],
) -> Callable[[str], NodeView]:
    ledger, facts, every_state = placer.ledger, placer.facts, placer.ledger.states()
    states = {node: every_state[node] for node in nodes}
    inventories = {node: ledger.inventories[node] for node in nodes}
    assignments = {node: ledger.assignments_on(node) for node in nodes}
    claims = {node: list(ledger.claims[node].values()) for node in nodes if node in ledger.claims}
    limits = {node: facts.limits.get(node) for node in nodes}
    pods = {node: facts.pods.on(node) for node in nodes}
    details = _details(placer, (uid for uids in assignments.values() for uid in uids))
    reserved = {
        node: {gpu: placer.queue.pods[n].pod.spec.priority for gpu, n in numbers.items()}
        for node in nodes
        if (numbers := ledger.reserved_gpus.get(node))
    }

    def view(node: str) -> NodeView:
        state, by_gpu = states[node], defaultdict(list)
        for uid, assignment in assignments[node].items():
            if pod := name_of(uid):
                for gpu, load in loads_by_gpu(assignment, state.gpus).items():
                    occupant = Occupant.of(pod.namespace, pod.name, load)
                    by_gpu[gpu].append(replace(occupant, **details.get(uid, {})))
                for gpu, load in assignment.spare_loads.items():
                    spare = Occupant(pod.namespace, pod.name, 0, 0, 0, spare_mib=load.memory_mib)
                    by_gpu[gpu].append(replace(spare, **details.get(uid, {})))
        for claim in claims.get(node, ()):
            for gpu, occupant in claim.occupants(state.gpus):
                by_gpu[gpu].append(occupant)
        fault = state.closed if state.unreadable else ""
        inventory, is_open = inventories[node], not state.closed
        left = spare_mib_on(inventory, state.promised, assignments[node], is_open=is_open)
        found = node_view(node, inventory, by_gpu, state.requested, fault, left)
        if priorities := reserved.get(node):
            gpus = (replace(device, reserved_at=priorities.get(device.id)) for device in found.gpus)
            found = replace(found, gpus=tuple(gpus))
        return found.with_limits(limits[node], (p.requests for p in pods[node].values()), tolerated)

    return view


def _details(placer: Placer, uids: Iterable[str]) -> dict[str, dict[str, Any]]:
    """Returns by uid the further fields of those occupants that have any."""
    details: dict[str, dict[str, Any]] = {}
    holds, gangs = placer.holds.by_key, placer.gangs.of_pod
    for uid in uids if holds or gangs else ():
        if hold := holds.get(uid):
            awaited = hold.awaited if hold.cause in (Cause.RECLAIM, Cause.FAIR_SHARE) else ()
            left = sum(pod.uid in placer.ledger.uids for pod in awaited)
            is_pod = uid == hold.owner.uid
            details[uid] = {"is_held": is_pod, "is_reserved": not is_pod, "awaits_borrowers": left}
        elif gang := gangs.get(uid):
            details[uid] = {"gang": gang.name.name, "gang_size": gang.size or len(gang.bound)}
    return details
