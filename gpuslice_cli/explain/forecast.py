"""The fleet as it would be after some pods had come or gone."""

import itertools
from collections import Counter
from collections.abc import Callable, Container, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from msgspec.structs import replace

from gpuslice.allocations.assignment import assignment_of, loads_by_gpu
from gpuslice.allocations.overview import NodeView, Occupant
from gpuslice.explain.explanation import Blocker, Explanation, Inquiry, nearest_explanation
from gpuslice.explain.gangs import gang_holding
from gpuslice.explain.obstacles import NodeRules
from gpuslice.explain.wanted import Wanted
from gpuslice.gpus.allocation import Load
from gpuslice.gpus.request import Request
from gpuslice.gpus.unified_memory import ram_held_by
from gpuslice.objects.footprint import footprint_of
from gpuslice.objects.node import Node
from gpuslice.objects.pod import Pod
from gpuslice.objects.pod_details import PodDetails
from gpuslice.objects.resources import MEMORY, Quantities, requests_of, total_of
from gpuslice.objects.units import MIB
from gpuslice.objects.words import counted
from gpuslice.teams.accounts import account_of, charges_of
from gpuslice.teams.quota import UNLIMITED
from gpuslice_cli.fleet.quotas import Charged, NamespaceQuotas, usage_of

_SHOWN = 3


class Subject(NamedTuple):
    """A pod that is judged."""

    pod: PodDetails
    wanted: Wanted

    @property
    def needs_room(self) -> bool:
        """A member of a gang does even with no GPU, since the others wait for it."""
        is_member = bool(gang_holding(self.pod))
        return (self.needs_gpu or is_member) and not self.wanted.missing

    @property
    def needs_gpu(self) -> bool:
        return bool(self.wanted.request or self.wanted.node)


@dataclass
class Forecast:
    """For pods of one namespace."""

    views: dict[str, NodeView]
    nodes: Mapping[str, Node]
    quotas: NamespaceQuotas
    # For the quotas: the pods that have gone, and what those that have come are charged.
    gone: frozenset[str] = frozenset()
    charged: list[Charged] = field(default_factory=list)
    created: list[tuple[Pod, Quantities]] = field(default_factory=list)
    # The node to which each claim has gone.
    claims: dict[tuple[str, ...], str] = field(default_factory=dict)

    def copy(self, only: Iterable[str] | None = None) -> "Forecast":
        views = {name: self.views[name] for name in (self.views if only is None else only)}
        come = list(self.charged), list(self.created), dict(self.claims)
        return Forecast(views, self.nodes, self.quotas, self.gone, *come)

    def remove(self, pods: Iterable[PodDetails], namespace: str = "") -> None:
        """namespace: the quotas', if they are to count without those pods."""
        for pod in pods:
            about = pod.metadata
            if about.namespace == namespace:
                self.gone |= {about.name}
            if view := self.views.get(pod.spec.node_name):
                assignment = assignment_of(pod)
                loads = loads_by_gpu(assignment, view.cards) if assignment else {}
                view = _with_requests(view, pod, requests_of(pod), loads, -1)
                self.views[view.name] = without_share(view, pod)

    def inquiries(self, subject: Subject) -> list[Inquiry]:
        return [self._inquiry(subject, each) for each in subject.wanted.requests]

    def explain(self, subject: Subject, inquiries: Sequence[Inquiry] = ()) -> Explanation:
        if missing := subject.wanted.missing:
            return Explanation(obstacles=[Blocker("claim", text) for text in missing])
        if not subject.needs_gpu:
            return self._explain_without_gpu(subject.pod)
        if node := self._joined(subject):
            return self._explain_on(node, subject.pod)
        return nearest_explanation(inquiries or self.inquiries(subject), self.nodes)

    def has_room_for(self, subject: Subject) -> bool:
        return any(each.count_replicas(self.nodes, 1) for each in self.inquiries(subject))

    def add(self, subject: Subject, most: int, *, tightly: bool = False) -> int:
        """Places replicas until that many are, or no more fits. Gives their number."""
        (pod, wanted), count = subject, 0
        if wanted.missing:
            return 0
        usage = usage_of(pod) | dict(wanted.claims_usage)
        most = min(most, self.quotas.room_to_create(pod, usage, self.created)[0])
        shares_claims = wanted.is_shared and wanted.claims
        for request in wanted.requests:
            if count == most or self._joined(subject):
                break
            inquiry = self._inquiry(subject, request)
            placements = inquiry.placements(self.nodes, tightly=tightly)
            for view, loads in itertools.islice(placements, 1 if shares_claims else most - count):
                count += 1
                self._place(pod, view.name, loads, inquiry.rules.requests)
                if shares_claims:
                    self.claims[wanted.claims] = view.name
                elif wanted.mode == "shares":
                    self.charged.append((account_of(pod), charges_of(loads, view.cards)))
        rules = NodeRules(pod)
        for node in self._nodes_with_nothing_to_allocate(subject):
            for _ in range(min(rules.room_on(self.nodes[node], self.views[node]), most - count)):
                count += 1
                self._place(pod, node, {}, rules.requests)
        self.created.append((pod, {key: amount * count for key, amount in usage.items()}))
        return count

    def _nodes_with_nothing_to_allocate(self, subject: Subject) -> list[str]:
        """Its claim's node; or for a pod with no GPU any node, those without GPUs first."""
        known = self.views.keys() & self.nodes.keys()
        if subject.needs_gpu:
            return list(known & {self._joined(subject)})
        return sorted(known, key=lambda name: (bool(self.views[name].cards), name))

    def _joined(self, subject: Subject) -> str:
        """The node to which its claims tie it, if they leave nothing to allocate."""
        wanted = subject.wanted
        if not wanted.request:
            return wanted.node
        return self.claims.get(wanted.claims, "") if wanted.is_shared else ""

    def _explain_on(self, node: str, pod: PodDetails) -> Explanation:
        if node not in self.nodes or node not in self.views:
            return Explanation(obstacles=[Blocker("claim", f"its claim's node {node} is gone")])
        if not (found := list(NodeRules(pod).obstacles(self.nodes[node], self.views[node]))):
            return Explanation([node])
        return Explanation(
            obstacles=[Blocker(o.kind, f"{o.text} keeps it off its claim's node") for o in found],
            changes=[", and ".join(dict.fromkeys(each.remedy for each in found))],
        )

    def _explain_without_gpu(self, pod: PodDetails) -> Explanation:
        rules, known = NodeRules(pod), sorted(self.views.keys() & self.nodes.keys())
        found = {name: list(rules.obstacles(self.nodes[name], self.views[name])) for name in known}
        if open_to_it := [name for name in known if not found[name]]:
            return Explanation(open_to_it[:_SHOWN])
        counts = Counter(each[:2] for own in found.values() for each in own)
        obstacles = [
            Blocker(kind, f"{text} keeps it off {counted(count, 'node')}")
            for (kind, text), count in counts.most_common(_SHOWN)
        ]
        nearest = sorted(found.values(), key=len)[:1]
        remedies = [", and ".join(dict.fromkeys(o.remedy for o in own)) for own in nearest]
        return Explanation(obstacles=obstacles, changes=remedies)

    def _inquiry(self, subject: Subject, request: Request) -> Inquiry:
        pod, wanted = subject
        allowance = UNLIMITED
        if wanted.mode == "shares":
            allowance = self.quotas.allowance(account_of(pod), self.gone, self.charged)
        views = [each for each in self.views.values() if wanted.node in ("", each.name)]
        return Inquiry(pod, request, wanted.mode, views, allowance)

    def _place(self, pod: Pod, node: str, loads: Mapping[str, Load], requests: Quantities) -> None:
        view, about = self.views[node], pod.metadata
        gpus = (
            replace(gpu, tenants=(*gpu.tenants, Occupant.of(about.namespace, "", loads[gpu.id])))
            if gpu.id in loads
            else gpu
            for gpu in view.cards
        )
        self.views[node] = _with_requests(view.with_gpus(gpus), pod, requests, loads, 1)


def without_share(view: NodeView, pod: PodDetails) -> NodeView:
    """Nor the claims that were made for the pod, and end with it."""
    made = (each.resource_claim_name for each in pod.status.resource_claim_statuses)
    own = {(pod.metadata.name, False), *((name, True) for name in made if pod.spec.node_name)}

    def is_other(each: Occupant) -> bool:
        is_beside = each.namespace == pod.metadata.namespace
        return not is_beside or (each.name, each.is_claim) not in own

    return _keeping(view, is_other)


def without_holds(view: NodeView, namespace: str, pending: Container[str]) -> NodeView:
    """Without the room that the extender keeps for those pods. The same object if it keeps none."""

    def is_other(each: Occupant) -> bool:
        return each.is_claim or each.namespace != namespace or each.name not in pending

    return _keeping(view, is_other)


def _keeping(view: NodeView, stays: Callable[[Occupant], bool]) -> NodeView:
    if all(stays(each) for gpu in view.cards for each in gpu.tenants):
        return view
    gpus = (replace(gpu, tenants=tuple(filter(stays, gpu.tenants))) for gpu in view.cards)
    return view.with_gpus(gpus)


def _with_requests(
    view: NodeView, pod: Pod, requests: Quantities, loads: Mapping[str, Load], times: int
) -> NodeView:
    own = footprint_of(pod)
    held = ram_held_by(loads, view.cards, own) if view.mode == "shares" else 0
    if view.requested is not None:
        taken = total_of([requests, {MEMORY: held * MIB}])
        added = {name: times * amount for name, amount in taken.items()}
        view = replace(view, requested=total_of([view.requested, added]))
    cpu, ram = (
        None if free is None else free - times * amount
        for free, amount in (
            (view.free_cpu_milli, own.cpu_milli),
            (view.free_ram_mib, own.ram_mib + held),
        )
    )
    return replace(view, free_cpu_milli=cpu, free_ram_mib=ram)
