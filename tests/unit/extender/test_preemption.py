"""The search for victims, against trying every set of victims."""

import itertools
import random

import msgspec
import pytest

from gpuslice.allocations.disruption import Budget
from gpuslice.gpus.allocation import Allocation, Grant
from tests.builders import inventory, pod
from tests.seeds import seeds
from tests.unit.extender.cluster import Cluster, victims_for

SIZE = 24000


def settle(cluster, gpu, memory, cores, priority, labels):
    record = Allocation(1, {"app": [Grant(f"gpu-{gpu}", memory, cores)]}).encode()
    allocated_pod = pod(
        gpumem=memory, allocation=record, spec={"nodeName": "a", "priority": priority}
    )
    allocated_pod.metadata.labels, allocated_pod.status.phase = labels, "Running"
    cluster.placer.observe(allocated_pod)
    return allocated_pod.metadata.uid


def budget_of(allowed):
    content = {
        "metadata": {"name": "budget", "namespace": "test", "uid": "budget"},
        "spec": {"selector": {"matchLabels": {"guarded": "yes"}}},
        "status": {"disruptionsAllowed": allowed},
    }
    return msgspec.convert(content, Budget)


@pytest.mark.parametrize("seed", seeds(10, quick=10))
def test_the_victims_are_the_best_set_that_makes_room(seed):
    chance, evictions = random.Random(seed), 0
    for _ in range(30):
        cluster, allocated_pods = Cluster(a=inventory(SIZE, SIZE)), {}
        for gpu in (0, 1):
            for memory in chance.choice([[4000] * 6, [12000, 8000, 4000], [2000, 6000, 8000]]):
                cores, priority = chance.choice([0, 15]), chance.choice([0, 0, 5, 10, 20])
                is_guarded = chance.random() < 0.3
                labels = {"guarded": "yes"} if is_guarded else {}
                uid = settle(cluster, gpu, memory, cores, priority, labels)
                allocated_pods[uid] = gpu, memory, cores, priority, is_guarded
        asks = chance.choice([4000, 10000, 16000, 23000]), chance.choice([0, 40, 90])
        allowed = chance.randrange(3)
        cluster.placer.evictions.budgets["budget"] = budget_of(allowed)
        plan = victims_for(cluster, pod(gpumem=asks[0], gpucores=asks[1], spec={"priority": 10}))

        best = min(
            (harm(allocated_pods, each) for each in ways(allocated_pods, asks, allowed)),
            default=None,
        )
        victims = plan and {victim.uid for victim in plan.victims}
        assert (plan and harm(allocated_pods, victims)) == best
        assert not plan or victims in ways(allocated_pods, asks, allowed)
        evictions += bool(victims)
    assert evictions


def ways(allocated_pods, asks, allowed):
    for gpu in (0, 1):
        here = {uid for uid, pod in allocated_pods.items() if pod[0] == gpu}
        lower = [uid for uid in here if allocated_pods[uid][3] < 10]
        for size in range(len(lower) + 1):
            for victims in map(set, itertools.combinations(lower, size)):
                memory, cores = (
                    sum(allocated_pods[uid][n] for uid in here - victims) for n in (1, 2)
                )
                fits = memory + asks[0] <= SIZE and cores + asks[1] <= 100
                if fits and sum(allocated_pods[uid][4] for uid in victims) <= allowed:
                    yield victims


def harm(allocated_pods, victims):
    priorities = [allocated_pods[uid][3] for uid in victims]
    return max(priorities, default=-1), len(priorities), sum(priorities)
