"""The fleet as it would be after some pods had come or gone."""

import dataclasses
from collections import Counter
from collections.abc import Container, Iterable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from msgspec.structs import replace

from gpuslice.allocations.assignment import Assignment
from gpuslice.allocations.overview import OTHERS, NodeView, Occupant
from gpuslice.explain.explanation import Blocker, Explanation, Inquiry, nearest_explanation
from gpuslice.explain.gangs import gang_holding
from gpuslice.explain.obstacles import remedy_for
from gpuslice.explain.trial import Trial
from gpuslice.explain.wanted import Wanted
from gpuslice.gpus.request import Request
from gpuslice.objects.pod import Pod
from gpuslice.objects.pod_details import PodDetails
from gpuslice.objects.resources import Quantities
from gpuslice.objects.words import counted
from gpuslice.scheduling.loading import stand_in_uid
from gpuslice.scheduling.placer import Placer
from gpuslice.scheduling.state.gangs import Member
from gpuslice.scheduling.transaction import Transaction
from gpuslice.teams.quota import Limit
from gpuslice_cli.fleet.quotas import NamespaceQuotas, usage_of

_SHOWN = 3
# Comparing a whole fleet for each of a thousand replicas would take seconds.
_NODES_AT_ONCE = 64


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

    def inquiries(self, fleet: Iterable[NodeView]) -> list[Inquiry]:
        pod, wanted = self
        views = [view for view in fleet if wanted.node in ("", view.name)]
        return [Inquiry(pod, request, wanted.mode, views) for request in wanted.requests]


@dataclass
class Forecast:
    """A transaction for pods of one namespace, with what the engine does not keep track of."""

    state: Placer
    cluster: Transaction
    views: dict[str, NodeView]
    quotas: NamespaceQuotas
    # What could not be taken into account.
    remarks: Sequence[str] = ()
    lacks_budgets: bool = False
    left_to_outsiders: Sequence[tuple[Limit, int]] = ()
    # For Kubernetes' own quotas, the pods that have come and what they count.
    created: list[tuple[Pod, Quantities]] = field(default_factory=list)
    # The node to which each claim has gone.
    claims: dict[tuple[str, ...], str] = field(default_factory=dict)

    def copy(self) -> "Forecast":
        return dataclasses.replace(
            self,
            cluster=self.cluster.fork(),
            views=self.views.copy(),
            created=self.created.copy(),
            claims=self.claims.copy(),
        )

    def trial(self, subject: Subject) -> Trial:
        return Trial(self.cluster, *subject)

    def place(self, member: Member, assignment: Assignment) -> None:
        self.cluster.place(member, assignment)
        self._update_view(assignment.node)

    def remove(self, pods: Iterable[PodDetails]) -> None:
        """Takes bound pods away, with the claims that were made for them."""
        cluster = self.cluster
        cluster.bound = cluster.bound.copy()
        for pod in pods:
            about, node = pod.metadata, pod.spec.node_name
            cluster.ledger.release(about.uid)
            cluster.bound.remove(about.uid)
            for status in pod.status.resource_claim_statuses:
                name = status.resource_claim_name or ""
                cluster.ledger.release(stand_in_uid(node, about.namespace, name, is_claim=True))
            self._update_view(node)

    def explain(self, subject: Subject, inquiries: Sequence[Inquiry] = ()) -> Explanation:
        trial = self.trial(subject)
        if missing := subject.wanted.missing:
            return Explanation(obstacles=[Blocker("claim", text) for text in missing])
        if not subject.needs_gpu:
            return _explain_without_gpu(trial)
        if node := self._joined(subject):
            return _explain_on(node, trial)
        return nearest_explanation(inquiries or subject.inquiries(self.views.values()), trial)

    def add(self, subject: Subject, most: int, *, tightly: bool = False) -> int:
        """Places replicas until that many are, or no more fits. Gives their number."""
        (pod, wanted), count = subject, 0
        if wanted.missing:
            return 0
        usage = usage_of(pod) | dict(wanted.claims_usage)
        most = min(most, self.quotas.room_to_create(pod, usage, self.created)[0])
        for inquiry in subject.inquiries(self.views.values()):
            count += self._add_on(inquiry.roomy, subject, inquiry.request, most - count, tightly)
        nodes = [self._joined(subject)] if subject.needs_gpu else sorted(self.cluster.facts.limits)
        count += self._add_on(nodes, subject, None, most - count, tightly)
        self.created.append((pod, {key: amount * count for key, amount in usage.items()}))
        return count

    def _add_on(
        self, nodes: list[str], subject: Subject, request: Request | None, most: int, tightly: bool
    ) -> int:
        (pod, wanted), first, count = subject, self.trial(subject), 0
        if pod.spec.topology_spread_constraints:
            # Each replica may open any other node to the next one.
            nodes, at_once = list(filter(first.could_open, nodes)), len(nodes)
        else:
            nodes, at_once = list(filter(first.is_open, nodes)), _NODES_AT_ONCE
        while nodes and count < most and not (request and self._joined(subject)):
            about = replace(pod.metadata, uid=f"replica {len(self.cluster.unbound)}")
            trial = Trial(self.cluster, replace(pod, metadata=about), wanted)
            if not (assignment := trial.assignment(request, nodes[:at_once], tightly=tightly)):
                del nodes[:at_once]
                continue
            count += 1
            self.place(trial.member, assignment)
            if wanted.is_shared and wanted.claims:
                self.claims[wanted.claims] = assignment.node
        return count

    def _joined(self, subject: Subject) -> str:
        """The node to which its claims tie it, if they leave nothing to allocate."""
        wanted = subject.wanted
        if not wanted.request:
            return wanted.node
        return self.claims.get(wanted.claims, "") if wanted.is_shared else ""

    def _update_view(self, node: str) -> None:
        if node in self.views and (state := self.cluster.ledger.states().get(node)):
            view = self.views[node]
            gpus = tuple(
                replace(gpu, tenants=(Occupant.of(OTHERS, "", load),), is_overlapped=False)
                for gpu, load in zip(view.cards, state.promised, strict=True)
            )
            has, taken = state.allocatable.ram_mib, state.requested.ram_mib
            self.views[node] = replace(view, cards=gpus, free_ram_mib=has - taken if has else None)


def without_holds(view: NodeView, namespace: str, pending: Container[str]) -> NodeView:
    """Leaves out the room that the extender keeps for those pods."""

    def stays(occupant: Occupant) -> bool:
        return occupant.name not in pending or occupant.namespace != namespace or occupant.is_claim

    if all(stays(occupant) for gpu in view.cards for occupant in gpu.tenants):
        return view
    return view.with_gpus(replace(g, tenants=tuple(filter(stays, g.tenants))) for g in view.cards)


def _explain_on(node: str, trial: Trial) -> Explanation:
    if not trial.knows(node):
        return Explanation.of("claim", f"its claim's node {node} is gone")
    if not (found := trial.obstacles(node)):
        return Explanation([node])
    obstacles = [Blocker(o.kind, f"{o.text} keeps it off its claim's node") for o in found]
    return Explanation(obstacles=obstacles, changes=[remedy_for(found)])


def _explain_without_gpu(trial: Trial) -> Explanation:
    found = {node: trial.obstacles(node) for node in sorted(trial.cluster.facts.limits)}
    if open_to_it := [node for node in found if not found[node]]:
        return Explanation(open_to_it[:_SHOWN])
    counts = Counter(obstacle[:2] for obstacles in found.values() for obstacle in obstacles)
    blockers = [
        Blocker(kind, f"{text} keeps it off {counted(count, 'node')}")
        for (kind, text), count in counts.most_common(_SHOWN)
    ]
    nearest = sorted(found.values(), key=len)[:1]
    return Explanation(obstacles=blockers, changes=list(map(remedy_for, nearest)))
