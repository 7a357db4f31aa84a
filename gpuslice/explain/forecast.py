"""The fleet as it would be after some pods had come or gone."""

import dataclasses
from collections import Counter
from collections.abc import Container, Iterable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from msgspec.structs import replace

from gpuslice.allocations.assignment import Assignment
from gpuslice.allocations.disruption import Budget
from gpuslice.allocations.overview import OTHERS, NodeView, Occupant
from gpuslice.explain import changes
from gpuslice.explain.causes import causes_of, fitting_nodes, no_such_gpu
from gpuslice.explain.explanation import SHOWN, Blocker, Explanation, Steps
from gpuslice.explain.gangs import gang_holding
from gpuslice.explain.inquiry import FIRST, Fleet, Inquiry
from gpuslice.explain.obstacles import remedy_for
from gpuslice.explain.quotas import Admission, NamespaceQuotas, usage_of
from gpuslice.explain.remedies import Proposal, Remedies, on_nodes, placing_alone, proposals
from gpuslice.explain.trial import Trial, priority_as_newcomer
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

_MOST_TRIES = 24
# Comparing a whole fleet for each of a thousand replicas would take seconds.
_NODES_AT_ONCE = 64


class Subject(NamedTuple):
    """A pod that is judged."""

    pod: Pod
    wanted: Wanted

    @property
    def needs_room(self) -> bool:
        """A member of a gang does even with no GPU, since the others wait for it."""
        is_member = bool(gang_holding(self.pod))
        return (self.needs_gpu or is_member) and not self.wanted.missing

    @property
    def needs_gpu(self) -> bool:
        return bool(self.wanted.request or self.wanted.node)

    def inquiries(self, fleet: Fleet) -> list[Inquiry]:
        """Returns one for each request that would do."""
        priority = priority_as_newcomer(self.pod)
        return [self._inquiry(request, fleet, priority) for request in self.wanted.requests]

    def alternatives(self, inquiry: Inquiry) -> list[tuple[Sequence[str], Inquiry]]:
        """Returns the request as a new pod would have it, and then without its selectors."""
        wider = (
            []
            if inquiry.roomy[FIRST:]
            else changes.wider(inquiry.request, changes.Spelling(self.pod))
        )
        return [
            (texts, self._inquiry(request, inquiry.fleet, self.pod.spec.priority))
            for texts, request in [changes.Widening((), inquiry.request), *wider]
        ]

    def _inquiry(self, request: Request, fleet: Fleet, priority: int | None) -> Inquiry:
        fleet = fleet.only([self.wanted.node]) if self.wanted.node else fleet
        return fleet.inquiry(self.pod, request, self.wanted.mode, priority)


@dataclass
class Forecast:
    """A transaction for pods of one namespace, with what the engine does not keep track of.

    It judges only subjects that need room.
    """

    state: Placer
    cluster: Transaction
    fleet: Fleet
    quotas: NamespaceQuotas
    admission: Admission
    # Those that the reader may know of.
    budgets: Sequence[Budget]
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
            created=self.created.copy(),
            claims=self.claims.copy(),
        )

    def trial(self, subject: Subject) -> Trial:
        return Trial(self.cluster, *subject)

    def place(self, placements: Iterable[tuple[Member, Assignment]]) -> None:
        nodes = set()
        for member, assignment in placements:
            self.cluster.place(member, assignment)
            nodes.add(assignment.node)
        self._update_views(nodes)

    def remove(self, pods: Sequence[PodDetails]) -> None:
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
        self._update_views({pod.spec.node_name for pod in pods})

    def explain(self, subject: Subject) -> Steps[Explanation]:
        """Names the causes, and the remedies that have been tried."""
        found, inquiry = yield from self.causes(subject)
        if not (found.fits_on or found.changes or self._joined(subject)):
            trial, request = self.trial(subject), inquiry.request if inquiry else None
            remedies = Remedies(trial, request, self.admission, placing_alone(trial))
            yield from remedies.try_all((yield from self.proposals(subject, inquiry)), _MOST_TRIES)
            found.changes = remedies.texts
            found.waits_for = found.waits_for or ("" if found.changes else "a node that suits it")
        return found

    def causes(self, subject: Subject) -> Steps[tuple[Explanation, Inquiry | None]]:
        """Goes by the first request that fits, or else by the nearest, and returns that one too."""
        trial = self.trial(subject)
        if not subject.needs_gpu:
            return (yield from _explain_without_gpu(trial)), None
        if node := self._joined(subject):
            return _explain_on(node, trial), None
        inquiries = subject.inquiries(self.fleet)
        for inquiry in inquiries:
            if nodes := (yield from fitting_nodes(inquiry, trial)):
                return Explanation(nodes), inquiry
        inquiry = min(inquiries, key=lambda i: i.on(i.nearest[0]).distance if i.nearest else 1e9)
        if inquiry.nearest:
            return (yield from causes_of(inquiry, trial)), inquiry
        # Its other causes are those that it would have without its selectors.
        found, (_, widest) = Explanation(), subject.alternatives(inquiry)[-1]
        if not (yield from fitting_nodes(widest, trial)):
            found = yield from causes_of(widest, trial)
        return Explanation(obstacles=[no_such_gpu(inquiry), *found.obstacles]), inquiry

    def proposals(
        self, subject: Subject, inquiry: Inquiry | None, parts: int = 1
    ) -> Steps[list[Proposal]]:
        trial, found = self.trial(subject), []
        if not inquiry:
            nodes = sorted(self.cluster.facts.limits)
            return (yield from on_nodes(nodes, None, trial, self.admission, parts))
        for widened, alternative in subject.alternatives(inquiry):
            found += yield from proposals(alternative, widened, trial, self.admission, parts)
        return found

    def add(self, subject: Subject, most: int, *, tightly: bool = False) -> int:
        """Places replicas until that many are, or no more fits. Gives their number."""
        (pod, wanted), count = subject, 0
        usage = usage_of(pod) | dict(wanted.claims_usage)
        most = min(most, self.quotas.room_to_create(pod, usage, self.created)[0])
        for inquiry in subject.inquiries(self.fleet):
            count += self._add_on(inquiry.roomy, subject, inquiry.request, most - count, tightly)
        nodes = [self._joined(subject)] if subject.needs_gpu else sorted(self.cluster.facts.limits)
        count += self._add_on(nodes, subject, None, most - count, tightly)
        self.created.append((pod, {key: amount * count for key, amount in usage.items()}))
        return count

    def _add_on(
        self, nodes: list[str], subject: Subject, request: Request | None, most: int, tightly: bool
    ) -> int:
        (pod, wanted), first, used = subject, self.trial(subject), list[str]()
        if pod.spec.topology_spread_constraints:
            # Each replica may open any other node to the next one.
            nodes, at_once = list(filter(first.could_open, nodes)), len(nodes)
        else:
            nodes, at_once = list(filter(first.is_open, nodes)), _NODES_AT_ONCE
        while nodes and len(used) < most and not (request and self._joined(subject)):
            about = replace(pod.metadata, uid=f"replica {len(self.cluster.unbound)}")
            trial = Trial(self.cluster, replace(pod, metadata=about), wanted)
            if not (assignment := trial.assignment(request, nodes[:at_once], tightly=tightly)):
                del nodes[:at_once]
                continue
            used.append(assignment.node)
            self.cluster.place(trial.member, assignment)
            if wanted.is_shared and wanted.claims:
                self.claims[wanted.claims] = assignment.node
        self._update_views(set(used))
        return len(used)

    def _joined(self, subject: Subject) -> str:
        """Returns the node to which its claims tie it, if they leave nothing to allocate."""
        wanted = subject.wanted
        if not wanted.request:
            return wanted.node
        return self.claims.get(wanted.claims, "") if wanted.is_shared else ""

    def _update_views(self, nodes: set[str]) -> None:
        ledger, views = self.cluster.ledger, []
        for node in nodes & self.fleet.views.keys() & ledger.states().keys():
            view, state = self.fleet.views[node], ledger.states()[node]
            gpus = tuple(
                replace(
                    gpu,
                    occupants=(Occupant.of(OTHERS, "", load),),
                    is_overlapped=False,
                    spare_mib=gpu.spare_mib and unused.spare_mib,
                )
                for gpu, load, unused in zip(
                    view.gpus, state.promised, ledger.unused_on(node), strict=True
                )
            )
            has, taken = state.allocatable.ram_mib, state.requested.ram_mib
            views.append(replace(view, gpus=gpus, free_ram_mib=has - taken if has else None))
        self.fleet = self.fleet.with_views(views) if views else self.fleet


def without_holds(view: NodeView, namespace: str, pending: Container[str]) -> NodeView:
    """Leaves out the room that the extender keeps for those pods."""

    def stays(occupant: Occupant) -> bool:
        return occupant.name not in pending or occupant.namespace != namespace or occupant.is_claim

    if all(stays(occupant) for gpu in view.gpus for occupant in gpu.occupants):
        return view
    return view.with_gpus(
        replace(g, occupants=tuple(filter(stays, g.occupants))) for g in view.gpus
    )


def _explain_on(node: str, trial: Trial) -> Explanation:
    if not trial.knows(node):
        return Explanation.of("claim", f"its claim's node {node} is gone")
    if not (found := trial.obstacles(node)):
        return Explanation([node])
    obstacles = [Blocker(o.kind, f"{o.text} keeps it off its claim's node") for o in found]
    return Explanation(obstacles=obstacles, changes=[remedy_for(found)])


def _explain_without_gpu(trial: Trial) -> Steps[Explanation]:
    counts, open_to_it = Counter[tuple[str, str]](), list[str]()
    for node in filter(trial.knows, sorted(trial.cluster.facts.limits)):
        counts.update(obstacle[:2] for obstacle in trial.obstacles(node))
        open_to_it += [node] if trial.is_open(node) else []
        if len(open_to_it) == SHOWN:
            break
        yield
    blockers = [
        Blocker(kind, f"{text} keeps it off {counted(count, 'node')}")
        for (kind, text), count in counts.most_common(SHOWN)
    ]
    return Explanation(open_to_it, [] if open_to_it else blockers)
