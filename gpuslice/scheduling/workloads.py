"""Makes a workload of a gang or a growth."""

import dataclasses
import math
from collections.abc import Iterable, Set

from msgspec.structs import replace

from gpuslice.allocations.arrangement import largest_first
from gpuslice.allocations.resizing import larger_of
from gpuslice.gpus.request import ContainerRequest, Request, Selector
from gpuslice.objects.pod_terms import Term, affinity_of
from gpuslice.objects.resources import footprint_of
from gpuslice.objects.units import Memory
from gpuslice.scheduling.plan import Workload
from gpuslice.scheduling.state.cluster_state import ClusterState
from gpuslice.scheduling.state.gangs import Gang, Member
from gpuslice.scheduling.state.node_facts import NodeFacts
from gpuslice.scheduling.state.resizes import Resize


def workload_of(state: ClusterState, gang: Gang) -> Workload:
    """Takes the members that room may be kept for, each with the nodes that it may go to."""
    followers, members = _followers(gang, state.facts), []
    offered = [member for member in gang.pending.values() if member.nodes and member.request]
    every_node: Set[str] | None = None
    for uid, member in gang.pending.items():
        is_awaited = not member.is_absent or (uid in followers and not gang.bound)
        if not is_awaited or uid in state.records.denied_until or uid in state.writes:
            continue
        nodes = member.nodes if uid not in followers or gang.bound else None
        if attempt := gang.attempt:
            nodes = attempt.chosen.get(uid) or attempt.offers.get(uid, nodes)
        is_guessed = nodes is None
        if is_guessed and offered and uid not in followers and _is_like(member, offered[0]):
            nodes = offered[0].nodes
        if nodes is None:
            nodes = every_node = every_node or _every_node(state)
        members.append(dataclasses.replace(member, nodes=nodes, is_guessed=is_guessed))
    members.sort(key=lambda member: (member.uid in followers, _difficulty(member)))
    clearings = (state.clearings.get(member.uid) for member in members if member.request)
    cleared = {hold.node for hold in clearings if hold}
    return Workload(members, gang.needed, gang.position, gang, followers, cleared=cleared)


def workload_of_growth(state: ClusterState, resize: Resize) -> Workload:
    """The pod asks anew for its own GPUs, with the larger of each amount."""
    assert resize.wanted
    grown = larger_of(resize.has, resize.wanted).containers
    containers = tuple(
        ContainerRequest(
            name,
            len(grants),
            Memory(max(grant.memory_mib for grant in grants)),
            cores=max(grant.cores for grant in grants),
            selector=Selector(ids=tuple(grant.gpu.casefold() for grant in grants)),
        )
        for name, grants in grown.items()
    )
    # Its rules about other pods no longer matter.
    spec = replace(resize.pod.spec, affinity={}, topology_spread_constraints=[])
    pod, nodes = replace(resize.pod, spec=spec), state.queue.node_numbers.set_of([spec.node_name])
    request = Request(containers, tuple(pod.phases(grown)))
    member = Member(pod, request, footprint_of(pod), nodes=nodes)
    return Workload([member], 1, resize.position, growth=resize)


def on_every_node(state: ClusterState, workload: Workload) -> Workload:
    """Lets its members go wherever our own check of the nodes admits them."""
    nodes = _every_node(state)
    members = [dataclasses.replace(m, nodes=nodes, is_guessed=True) for m in workload.members]
    return workload._replace(members=members)


def is_vouched_for(workload: Workload) -> bool:
    """Tells whether the scheduler has a node for each member that it can judge alone."""
    return len(workload.members) >= workload.needed and not any(
        member.is_guessed and member.uid not in workload.followers for member in workload.smallest
    )


def _every_node(state: ClusterState) -> Set[str]:
    return state.queue.node_numbers.set_of(sorted({*state.facts.limits, *state.ledger.inventories}))


def _followers(gang: Gang, facts: NodeFacts) -> set[str]:
    """Returns the members for which the scheduler has no node until another member has one."""
    followers, is_led = set(), dict[tuple[Term, ...], bool]()
    for member in gang.pending.values():
        if (terms := affinity_of(member.pod)) and not is_selected(terms, member, facts):
            if terms not in is_led:
                is_led[terms] = any(
                    is_selected(terms, other, facts) for other in gang.pending.values()
                )
            if is_led[terms]:
                followers.add(member.uid)
    return followers


def is_selected(terms: Iterable[Term], member: Member, facts: NodeFacts) -> bool:
    about = member.pod.metadata
    return all(term.selects(about.namespace, about.labels, facts.namespaces) for term in terms)


def _is_like(member: Member, other: Member) -> bool:
    own, others = member.pod.spec, other.pod.spec
    return bool(member.request) and (own.node_selector, own.tolerations, own.affinity) == (
        others.node_selector,
        others.tolerations,
        others.affinity,
    )


def _difficulty(member: Member) -> tuple[float, ...]:
    """The hardest member to place has the lowest value."""
    if not member.request:
        return math.inf, -member.footprint.cpu_milli
    largest = largest_first(member.request)[0]
    size = -largest.gpus, -largest.memory.millionths, -largest.memory.mib, -(largest.cores or 0)
    # A member that was offered a few nodes only must choose before the others fill them.
    few = 3 if member.is_guessed else min(len(member.nodes or ()), 3)
    return few, *size, -member.footprint.cpu_milli
