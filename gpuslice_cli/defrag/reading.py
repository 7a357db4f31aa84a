"""Reads the cluster for a plan, and judges which pods may be moved."""

import asyncio
import time
from collections import defaultdict
from typing import NamedTuple

from gpuslice.allocations.assignment import assignment_of, inventory_of, loads_by_gpu
from gpuslice.allocations.disruption import Budget, Budgets, allocated_pod_of
from gpuslice.allocations.moves import (
    PROTECTED,
    RESTING,
    Progress,
    lasting_obstacle,
    request_as_allocated,
    stated_movable,
)
from gpuslice.gpus.inventory import GPUNode, Inventory
from gpuslice.gpus.mig import is_placement
from gpuslice.kube import paths
from gpuslice.kube.client import Api
from gpuslice.kube.watch import FROM_CACHE, list_all
from gpuslice.objects.affinity_terms import AffinityTerms
from gpuslice.objects.node import Node
from gpuslice.objects.node_rules import (
    NodeConstraints,
    PodWithRules,
    node_requests_of,
    required_terms,
)
from gpuslice.objects.pod import Object
from gpuslice.objects.resources import Quantities, requests_of, total_of
from gpuslice_cli.defrag.room import FleetNode, Occupant, Place


class Snapshot(NamedTuple):
    nodes: list[FleetNode]
    occupants: list[Occupant]
    # By uid.
    pods: dict[str, PodWithRules]
    # By uid, why a pod that has opted in cannot be moved.
    obstacles: dict[str, str]


async def read_snapshot(api: Api, progress: Progress, only_namespace: str) -> Snapshot:
    pods, gpu_nodes, nodes, namespaces, budgets = await asyncio.gather(
        list_all(
            api, paths.PODS, PodWithRules, {"fieldSelector": f"spec.nodeName!=,{paths.UNFINISHED}"}
        ),
        list_all(api, paths.GPU_NODES, GPUNode, FROM_CACHE),
        list_all(api, paths.NODES, Node, FROM_CACHE),
        list_all(api, paths.NAMESPACES, Object, FROM_CACHE),
        list_all(api, paths.DISRUPTION_BUDGETS, Budget),
    )
    movable = {each.metadata.name for each in namespaces if stated_movable(each.metadata)}
    inventories = {each.metadata.name: inventory_of(each) for each in gpu_nodes}
    assignments = {pod.metadata.uid: assignment_of(pod) for pod in pods}
    unreadable = {each.node for each in assignments.values() if each and each.fault}
    requests: dict[str, list[Quantities]] = defaultdict(list)
    repelling = AffinityTerms()
    for pod in pods:
        requests[pod.spec.node_name].append(requests_of(pod))
        repelling.put(pod, required_terms(pod, "podAntiAffinity"))
    fleet = {}
    for node in sorted(nodes, key=lambda each: each.metadata.name):
        name, found = node.metadata.name, inventories.get(node.metadata.name)
        if (
            isinstance(found, Inventory)
            and found.slots
            and not found.problem
            and name not in unreadable
        ):
            requested = total_of(requests[name])
            # MIG placements overlap, which a plan does not know.
            if gpus := tuple(gpu for gpu in found.cards if not gpu.parent):
                fleet[name] = FleetNode(name, gpus, node.metadata.labels, node.limits(), requested)

    snapshot, protected = Snapshot([*fleet.values()], [], {}, {}), Budgets(budgets)
    resting = {uid for uid, until in progress.resting.items() if until > time.time()}
    moving = {move.uid for move in progress.active}
    for pod in pods:
        about, assignment = pod.metadata, assignments[pod.metadata.uid]
        if not (assignment and assignment.loads and (own := fleet.get(assignment.node))):
            continue
        occupant = Occupant(about.uid, Place(own.name, loads_by_gpu(assignment, own.gpus)))
        occupant.is_leaving = bool(about.deletion_timestamp) or about.uid in moving
        snapshot.occupants.append(occupant)
        snapshot.pods[about.uid], stated = pod, stated_movable(about)
        has_opted_in = about.namespace in movable if stated is None else stated
        if not has_opted_in or occupant.is_leaving or only_namespace not in ("", about.namespace):
            continue
        request = request_as_allocated(pod, own.gpus)
        if obstacle := (
            lasting_obstacle(pod)
            or RESTING * (about.uid in resting)
            or "it has a dynamic MIG instance" * any(map(is_placement, assignment.loads))
            or "its request has been edited" * (not request)
            or PROTECTED * (not protected.allow([allocated_pod_of(pod)]))
        ):
            snapshot.obstacles[about.uid] = obstacle
        else:
            occupant.request, occupant.constraints = request, NodeConstraints.of(pod)
            occupant.node_requests = node_requests_of(pod)
            occupant.stays_on_its_node = pod.has_other_rules or repelling.may_select(pod)
    snapshot.occupants.extend(
        Occupant("", Place(move.node, move.loads)) for move in progress.active if move.node in fleet
    )
    return snapshot
