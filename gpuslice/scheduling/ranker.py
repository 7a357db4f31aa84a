"""Ranks nodes for a request, by its policy."""

import itertools
import math
from collections.abc import Container, Iterator, Sequence, Set

from gpuslice.allocations.assignment import Assignment
from gpuslice.gpus.request import Request
from gpuslice.objects.pod import Pod
from gpuslice.objects.resources import NOTHING, Footprint
from gpuslice.scheduling.placement.node_check import NodeCheck, Surroundings
from gpuslice.scheduling.placement.node_ranking import STEPS_PER_NODE, NodeRanking, SearchBudget
from gpuslice.scheduling.placement.packed.policy import Packed
from gpuslice.scheduling.placement.policies import (
    Binpack,
    ByNode,
    FillsDomains,
    Policy,
    Spread,
    Steering,
)
from gpuslice.scheduling.state.cluster_state import ClusterState, Rules
from gpuslice.scheduling.state.ledger import Ledger
from gpuslice.scheduling.state.pending import PendingPod, QueuePosition
from gpuslice.scheduling.state.queue_scan import QueueScan
from gpuslice.teams.accounts import Account


class Ranker(ClusterState):
    def __init__(self, rules: Rules) -> None:
        super().__init__(rules)
        self.packed = Packed()
        self.policies: dict[str, Policy] = {
            "binpack": Binpack(),
            "spread": Spread(),
            "packed": self.packed,
        }
        self.steering: Steering = self.packed
        self._misfits: dict[int, str] = {}

    def rank_nodes(
        self,
        request: Request,
        nodes: Sequence[str],
        footprint: Footprint = NOTHING,
        account: Account | None = None,
        position: QueuePosition | None = None,
        budget: SearchBudget | None = None,
        *,
        ledger: Ledger | None = None,
    ) -> NodeRanking:
        """With a position, the GPUs that are reserved for pods ahead of it do not count."""
        ledger = ledger or self.ledger
        policy = self.policies[request.policy or self.rules.default_policy]
        if request.node_policy:
            policy = ByNode(request.node_policy, policy)
        elif policy.keeps_pod_together and ledger.has_domains:
            policy = FillsDomains(policy)
        allowance = ledger.teams.allowance(account, is_spare=request.is_spare)
        ahead = self.queue.ahead_of(position) if position and ledger.reserved_gpus else None
        budget = budget or self.search_budget()
        return NodeRanking(ledger, request, nodes, policy, footprint, allowance, ahead, budget)

    def rank_nodes_for(
        self, pending_pod: PendingPod, nodes: Sequence[str], budget: SearchBudget | None = None
    ) -> NodeRanking:
        request, footprint = pending_pod.request, pending_pod.footprint
        return self.rank_nodes(
            request, nodes, footprint, pending_pod.account, pending_pod.position, budget
        )

    def search_budget(self, steps: int = STEPS_PER_NODE) -> SearchBudget:
        return SearchBudget(steps, self._misfits)

    def has_room_for(self, pending_pod: PendingPod, nodes: Sequence[str]) -> bool:
        with self.ledger.set_aside(pending_pod.pod.metadata.uid):
            return bool(self.rank_nodes_for(pending_pod, nodes).best(1))

    def has_cpu_and_ram(self, node: str, footprint: Footprint) -> bool:
        state = self.ledger.states().get(node)
        amounts = zip(state.allocatable, state.requested, footprint, strict=True) if state else ()
        return all(used + asked <= has for has, used, asked in amounts if has and asked)

    def crowded_nodes(self, pod: Pod, footprint: Footprint, offered: Set[str]) -> Set[str]:
        """Returns the other nodes that lack the CPU or RAM for the pod.

        When such a node gains room, the scheduler would give it to the pod that it tries first,
        whatever the teams' shares are. And it offers no node whose CPU the borrowers or the spare
        pods have taken.
        """
        teams, about = self.ledger.teams, pod.metadata
        has_rivals = self.rules.is_fair and not teams.own.by_holder.keys() <= {about.namespace}
        may_take = about.namespace in teams.tree.owners or self.ledger.spare_uids
        if not (any(footprint) and (has_rivals or may_take)):
            return frozenset()
        # With a nomination, the scheduler is making room by itself.
        if about.uid in self.misjudged or pod.status.nominated_node_name or pod.uses_claims:
            return frozenset()
        gpus = self.ledger.gpu_arrays()
        is_short = (gpus.free_cpu < footprint.cpu_milli) | (gpus.free_ram < footprint.ram_mib)
        rows = (
            (is_short & (gpus.is_open > 0) & (gpus.cpu >= footprint.cpu_milli))
            .nonzero()[0]
            .tolist()
        )
        return self.queue.node_numbers.set_of([gpus.names[row] for row in rows]) - offered

    def check(
        self,
        pod: Pod,
        gone: Container[str] = (),
        *,
        is_offered: bool = True,
        but_for: Container[str] = (),
    ) -> NodeCheck:
        """Judges nodes for the pod, with the holds that the scheduler cannot see."""
        around = Surroundings(
            self.facts, self.ledger, self.facts.pods, self.holds.coming, self.gangs.of_pod, gone
        )
        return NodeCheck(around, pod, is_offered=is_offered, but_for=but_for)

    def in_its_domain(self, pod: Pod, nodes: Sequence[str]) -> Sequence[str]:
        """Leaves out the nodes outside the domain to which the pod's gang must keep."""
        gang = self.gangs.of_pod.get(pod.metadata.uid)
        if not (gang and gang.within):
            return nodes
        return list(filter(self.check(pod).is_in_domain, nodes))

    def skip_equivalent_pods(self, scan: QueueScan, failed: PendingPod) -> None:
        """That pod got nothing, and so will those that are like it and ask for no less."""
        spec = failed.pod.spec
        is_member = failed.pod.metadata.uid in self.gangs.of_pod
        states_rules = (spec.affinity or spec.topology_spread_constraints) and not is_member
        # Another pod's anti-affinity may select this one and not its likes.
        if states_rules or not self.check(failed.pod).has_rules_about_pods:
            barred = self.facts.tainted_or_cordoned_since(failed.since)
            scan.skip_equivalent_pods(min(barred.values(), default=math.inf))

    def refresh_policy(self) -> Iterator[None]:
        """Yields the steps that bring the packed policy up to date, if that is due."""
        self.ledger.states()
        if self.packed.is_due(len(self.ledger.kinds)):
            yield from self.packed.refresh(self.ledger.gpu_arrays())

    def place(
        self,
        uid: str,
        request: Request,
        footprint: Footprint,
        nodes: Sequence[str],
        most: int | None,
        account: Account | None = None,
    ) -> tuple[list[str], NodeRanking]:
        """Allocates the pod on the best node, if there is one, and gives the best nodes."""
        self.packed.history.see(uid, request, footprint)
        ranking = self.rank_nodes(request, nodes, footprint, account)
        if best := list(ranking.best(most)):
            gpus = ranking.allocation(best[0])
            self.ledger.allocate(
                uid, Assignment.planned(best[0], gpus, request, footprint, account)
            )
        return best, ranking

    def steer(
        self, uid: str, footprint: Footprint, nodes: Sequence[str], most: int | None
    ) -> list[str]:
        """Places a pod with no GPU, and returns the best nodes. Those with no GPUs come first."""
        gpus = self.ledger.gpu_arrays(nodes)
        best = list(itertools.filterfalse(gpus.table.rows.__contains__, nodes))
        if len(best) < len(nodes) and not (best and most):
            if not best:
                self.packed.history.see(uid, None, footprint)
            costs = self.steering.rank_without_gpu(gpus, footprint)
            ranked = gpus.cheapest(gpus.is_open > 0, costs, most, footprint)
            best += map(gpus.names.__getitem__, ranked.tolist())
        if best:
            self.ledger.allocate(uid, Assignment(best[0], {}, "", footprint))
        return best
