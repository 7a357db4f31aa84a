"""Tries one pod on the nodes of a snapshot."""

from collections.abc import Iterable

from msgspec.structs import replace

from gpuslice.allocations.arrangement import Options, arrange, largest_first
from gpuslice.allocations.assignment import Assignment
from gpuslice.explain.obstacles import Obstacle, lasting_obstacles, passing_obstacles
from gpuslice.explain.wanted import Wanted
from gpuslice.gpus.allocation import peak_loads
from gpuslice.gpus.fit import free_beside, need_by_claim
from gpuslice.gpus.request import Request
from gpuslice.objects import names
from gpuslice.objects.node_rules import node_requests_of
from gpuslice.objects.pod import Pod
from gpuslice.objects.pod_details import PodDetails
from gpuslice.objects.resources import footprint_of
from gpuslice.requests import reasons
from gpuslice.scheduling.plan import Workload
from gpuslice.scheduling.solver import Solver
from gpuslice.scheduling.state.gangs import Member
from gpuslice.scheduling.state.nodeset import NodeNumbers
from gpuslice.scheduling.state.pending import QueuePosition
from gpuslice.scheduling.steps import result_of
from gpuslice.scheduling.transaction import Snapshot
from gpuslice.teams.accounts import account_of

_STEPS = 1000
_NEWEST = 1 << 62
_FIRST = QueuePosition(-(1 << 40))


def priority_as_newcomer(pod: Pod) -> int | None:
    """Returns None if the pod is in the queue, where it may be ahead of any reservation."""
    # Only the extender knows which pods are ahead, and it has told the scheduler.
    is_behind = isinstance(pod, PodDetails) and reasons.RESERVED in pod.refusal
    return None if pod.is_unschedulable and not is_behind else pod.spec.priority


class Trial:
    """Valid until the snapshot or transaction changes."""

    def __init__(self, cluster: Snapshot, pod: Pod, wanted: Wanted) -> None:
        self.cluster, self.pod, self.wanted = cluster, pod, wanted
        self.member = Member(pod, None, footprint_of(pod))
        is_new = priority_as_newcomer(pod) is not None
        self._position = QueuePosition(-pod.spec.priority, _NEWEST) if is_new else _FIRST
        self._check = cluster.check(self.member, can_wait=False)
        self._requests = node_requests_of(pod)
        self._obstacles: dict[str, list[Obstacle]] = {}
        if wanted.request and wanted.mode == "shares":
            # It may not have been through admission, which gives it these.
            slots = pod.peak({container.name: 1 for container in wanted.request.containers})
            self._requests = {names.SLOT: slots, **self._requests}

    def obstacles(self, node: str) -> list[Obstacle]:
        """Returns what keeps the pod off a known node, other than its GPUs."""
        if node not in self._obstacles:
            lasting = lasting_obstacles(self.pod, node, self.cluster.facts)
            passing = passing_obstacles(self._requests, node, self.cluster, self._check)
            self._obstacles[node] = [*lasting, *passing]
        return self._obstacles[node]

    def knows(self, node: str) -> bool:
        return node in self.cluster.facts.limits

    def is_open(self, node: str) -> bool:
        return self.knows(node) and not self.obstacles(node)

    def could_open(self, node: str) -> bool:
        """Tells whether the pod could go there if the node's pods ended."""
        return self.knows(node) and not any(lasting_obstacles(self.pod, node, self.cluster.facts))

    def workload(self, request: Request | None, nodes: Iterable[str]) -> Workload:
        # This kind of set keeps the order, so that ties are broken alike in every run.
        offer = NodeNumbers().set_of(list(nodes))
        member = Member(self.pod, request, self.member.footprint, nodes=offer)
        return Workload([member], 1, QueuePosition(-self.pod.spec.priority))

    def gpus_on(self, request: Request, node: str) -> Assignment | None:
        """Returns what the GPUs and quotas allow the pod there, whatever else is in its way."""
        if self.wanted.mode == "dra":
            return self._by_claim(request, node, tightly=False)
        footprint, account = self.member.footprint, account_of(self.pod)
        ranking = self.cluster.ranker(request, footprint, account, self._position)([node])
        if not ranking.best(1):
            return None
        return Assignment.planned(node, ranking.allocation(node), request, footprint, account)

    def assignment(
        self, request: Request | None, nodes: Iterable[str], *, tightly: bool = False
    ) -> Assignment | None:
        """Finds free room on one of those open nodes.

        The emptiest GPUs take the most replicas, and the fullest leave room for other pods.
        """
        if request and self.wanted.mode == "dra":
            admitted = filter(self._check.admits, nodes)
            return next(filter(None, (self._by_claim(request, n, tightly) for n in admitted)), None)
        if request:
            request = replace(request, policy="binpack" if tightly else "spread", node_policy="")
        workload = self.workload(request, nodes)._replace(position=self._position)
        plan = result_of(Solver(self.cluster, workload).on_free_room())
        return plan.placements[0].assignment if plan else None

    def _by_claim(self, request: Request, node: str, tightly: bool) -> Assignment | None:
        """kube-scheduler allocates claims, so the solver knows nothing of their rules."""
        if not (state := self.cluster.ledger.states().get(node)):
            return None
        gpus, free = state.gpus, list(map(free_beside, state.promised, state.gpus))
        usable = (index for index, gpu in enumerate(gpus) if gpu.is_open)
        order = sorted(usable, key=free.__getitem__, reverse=not tightly)
        options: dict[str, Options] = {
            container.name: {index: need_by_claim(container, gpus[index]) for index in order}
            for container in largest_first(request)
        }
        found = arrange(request, gpus, options, free, _STEPS, together=tightly).outcome
        if isinstance(found, str):
            return None
        return Assignment(node, peak_loads(found, request.phases), "", self.member.footprint)
