"""Judges the victims that kube-scheduler has chosen for CPU or RAM, before it evicts them."""

from collections.abc import Generator, Mapping, Sequence

from gpuslice.scheduling.plan import Plan, Workload
from gpuslice.scheduling.solver import Solver
from gpuslice.scheduling.team_rules import FirmGuaranteeRule, guarantee_rules
from gpuslice.scheduling.transaction import Snapshot
from gpuslice.scheduling.victim_rules import PriorityRule
from gpuslice.scheduling.victim_search import VictimSearch


def makes_its_own_room(cluster: Snapshot, workload: Workload) -> Generator[None, None, bool]:
    """Tells whether only GPUs are short on some node, so that the cycle will clear those."""
    solver = Solver(cluster, workload)
    for rule in (*guarantee_rules(cluster, workload, FirmGuaranteeRule), PriorityRule):
        if (yield from solver.with_victims(rule, 1)):
            return True
    return False


def plans_after(
    cluster: Snapshot, workload: Workload, victims: Mapping[str, Sequence[str]]
) -> Generator[Plan | None, None, None]:
    """Yields for each node how the pod would get its GPUs once those victims have gone."""
    rule, (member,) = PriorityRule(cluster, workload), workload.members
    search = VictimSearch(cluster, member, workload.position, rule, {})
    for node, uids in victims.items():
        pods = [pod for pod in map(cluster.victim, uids) if pod and pod.uid not in cluster.leaving]
        splits_a_gang = len(rule.with_gang_members(pods)) > len(pods)
        is_fair = not splits_a_gang and rule.keeps_guarantees(pods)
        yield search.on_node(node, uids) if is_fair else None
