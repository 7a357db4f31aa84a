"""The fleet as the pods' own records give it."""

from collections import defaultdict
from collections.abc import Iterable

from gpuslice.allocations.assignment import Assignment, assignment_of, inventory_of, loads_by_gpu
from gpuslice.allocations.claims import ResourceClaim
from gpuslice.allocations.overview import NodeView, Occupant, node_view
from gpuslice.gpus.inventory import GPUNode
from gpuslice.objects.footprint import Footprint
from gpuslice.objects.node import Node
from gpuslice.objects.pod import Metadata, Pod
from gpuslice.objects.resources import Quantities, requests_of


def recount(
    gpu_nodes: Iterable[GPUNode],
    pods: Iterable[Pod],
    claims: Iterable[ResourceClaim],
    nodes: Iterable[Node] = (),
) -> list[NodeView]:
    assignments: dict[str, list[tuple[Metadata, Assignment]]] = defaultdict(list)
    requests: dict[str, list[Quantities]] = defaultdict(list)
    limits = {each.metadata.name: each.limits() for each in nodes}
    for pod in pods:
        requests[pod.spec.node_name].append(requests_of(pod))
        if pod.spec.node_name and (assignment := assignment_of(pod)):
            assignments[assignment.node].append((pod.metadata, assignment))
    claims_on: dict[str, list[ResourceClaim]] = defaultdict(list)
    for claim in claims:
        for result in claim.results[:1]:
            claims_on[result.pool].append(claim)

    def view(gpu_node: GPUNode) -> NodeView:
        name, inventory = gpu_node.metadata.name, inventory_of(gpu_node)
        gpus = () if isinstance(inventory, str) else inventory.cards
        by_gpu = defaultdict(list)
        for pod, assignment in assignments[name]:
            for gpu, load in loads_by_gpu(assignment, gpus).items():
                by_gpu[gpu].append(Occupant.of(pod.namespace, pod.name, load))
        for claim in claims_on[name]:
            for gpu, occupant in claim.occupants(gpus):
                by_gpu[gpu].append(occupant)
        own = [assignment for _, assignment in assignments[name]]
        requested = Footprint(*map(sum, zip(*(each.footprint for each in own), strict=True)))
        fault = min((each.fault for each in own if each.fault), default="")
        found = node_view(name, inventory, by_gpu, requested, fault)
        return found.with_limits(limits.get(name), requests[name])

    return sorted(map(view, gpu_nodes), key=lambda each: each.name)
