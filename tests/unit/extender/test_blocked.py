"""Why a workload has no plan."""

import msgspec
import pytest

from gpuslice.allocations.disruption import Budget
from gpuslice.objects.resources import NOTHING
from gpuslice.scheduling.blocked import Restriction, most_that_fit, why_blocked
from gpuslice.scheduling.plan import Cause, Workload
from gpuslice.scheduling.state.gangs import Member
from gpuslice.scheduling.state.pending import QueuePosition
from gpuslice.scheduling.steps import result_of
from gpuslice.scheduling.transaction import Snapshot
from tests.builders import inventory, pod
from tests.unit.extender.cluster import ServedCluster
from tests.unit.extender.teams import guaranteed

BUDGETS, POLICY, GUARANTEE = Restriction


def workload(cluster, count=1, priority=0, **asks):
    pods, nodes = [pod(**asks) for _ in range(count)], frozenset(cluster.nodes)
    members = [Member(one, cluster.placer.request_of(one), NOTHING, nodes=nodes) for one in pods]
    return Workload(members, count, QueuePosition(-priority))


def full_cluster(*, is_protected):
    cluster, theirs = ServedCluster(a=inventory(24000)), pod(gpus=1)
    theirs.metadata.namespace, theirs.status.phase = "other", "Running"
    assert cluster.run(theirs)
    if is_protected:
        content = {"metadata": {"namespace": "other"}, "spec": {"selector": {}}}
        cluster.placer.evictions.budgets[""] = msgspec.convert(content, Budget)
    return cluster


@pytest.mark.parametrize(
    "restrictions",
    [set(), {BUDGETS}, {POLICY}, {GUARANTEE}, {BUDGETS, GUARANTEE}, set(Restriction)],
)
def test_exactly_the_restrictions_that_keep_a_pod_from_reclaiming_are_named(restrictions):
    cluster = full_cluster(is_protected=BUDGETS in restrictions)
    ledger = cluster.placer.ledger
    ledger.teams.set_entitlement("other", guaranteed(0))
    ledger.teams.set_entitlement("test", guaranteed(1000 if GUARANTEE in restrictions else 24000))
    spec = {"preemptionPolicy": "Never"} if POLICY in restrictions else {}
    blocked = result_of(why_blocked(Snapshot(cluster.placer), workload(cluster, gpus=1, spec=spec)))
    assert set(blocked.restrictions if blocked else ()) == restrictions


def test_a_budget_is_to_blame_only_if_the_pod_could_preempt_without_it():
    cluster = full_cluster(is_protected=True)
    snapshot = Snapshot(cluster.placer)
    blocked = result_of(why_blocked(snapshot, workload(cluster, priority=1, gpus=1)))
    assert (set(blocked.restrictions), blocked.cause) == ({BUDGETS}, Cause.PREEMPTION)
    assert result_of(why_blocked(snapshot, workload(cluster, gpus=1))) is None
    assert result_of(why_blocked(snapshot, workload(cluster, priority=1, gpus=2))) is None


@pytest.mark.parametrize(("ports", "fitting"), [([], 6), ([{"hostPort": 80}], 2)])
def test_as_many_members_are_placed_as_fit_together(ports, fitting):
    cluster = ServedCluster(a=inventory(24000), b=inventory(24000))
    spec = {"containers": [{"name": "app", "ports": ports}]}
    gang = workload(cluster, 9, gpumem=8000, spec=spec)
    assert len(result_of(most_that_fit(Snapshot(cluster.placer), gang))) == fitting
