"""Which nodes are asked for, as time passes."""

import itertools
import math
import random

import msgspec
import pytest

from extender.autoscaling.planning.placeholders import changes_for
from extender.autoscaling.planning.pool_nodes import SETTLE_SECONDS, STARTUP_SECONDS
from extender.autoscaling.planning.scale_up import PATIENCE_SECONDS, ScaleUp
from extender.autoscaling.planning.setbacks import ANSWER_SECONDS, PAUSE_SECONDS
from gpuslice.autoscaling.pools import Pools
from gpuslice.objects.pod import Pod
from gpuslice.scheduling.steps import result_of
from gpuslice.teams.quota import MEMORY, Limit
from tests.seeds import seeds
from tests.unit.extender.pools import ClusterWithNodes, stored

REQUIRED = "requiredDuringSchedulingIgnoredDuringExecution"


def pool(name="p", size=10000, count=1, **fields):
    gpus = [{"vendor": "nvidia", "model": "NVIDIA A10", "memoryMiB": size, "count": count}]
    return {name: {"nodeSelector": {"pool": name}, "gpus": gpus, **fields}}


class Scaling(ClusterWithNodes):
    def __init__(self, pools=None):
        super().__init__()
        self.pools, self.scale_up = Pools({"pools": pools or pool()}), ScaleUp(self.placer)
        self.unbound = []

    def submit(self, count=1, **asks):
        pods = [stored(**asks) for _ in range(count)]
        for each in pods:
            self.placer.observe(each)
        self.unbound += pods
        return pods

    def plan(self, after=0, landed=()):
        self.now += after
        unbound = [each for each in self.unbound if not each.spec.node_name]
        return result_of(self.scale_up.plan(self.pools, unbound, landed, self.now, self.now))

    def reasons(self, after=0):
        return sorted(each.reason for each in self.plan(after).refusals.values())

    def specs(self):
        return [each["spec"] for each in changes_for(self.plan(), self.pools, [], ()).created]


def affinity(*terms):
    written = [
        {
            "matchExpressions": [
                dict(zip(("key", "operator", "values"), each, strict=False)) for each in term
            ]
        }
        for term in terms
    ]
    return {"affinity": {"nodeAffinity": {REQUIRED: {"nodeSelectorTerms": written}}}}


def test_a_placeholders_amounts_follow_a_burst_and_an_unanswered_request_but_nothing_else():
    scaling, present = Scaling(), []

    def cpu_asked(after):
        changes = changes_for(scaling.plan(after), scaling.pools, present, ())
        present[:] = [each for each in present if each not in changes.withdrawn]
        present.extend(msgspec.convert(changes.created, list[Pod]))
        return [each.spec.containers[0].resources.requests["cpu"] for each in present]

    assert cpu_asked(0) == []
    for _ in range(2):
        scaling.submit(owner="job", gpumem=2000, cpu=1)
        cpu_asked(1)
    assert [cpu_asked(1), cpu_asked(1)] == [["1000m"], ["2000m"]]
    scaling.submit(owner="job", gpumem=2000, cpu=1)
    assert [cpu_asked(20), cpu_asked(20)] == [["2000m"]] * 2
    assert [cpu_asked(ANSWER_SECONDS), cpu_asked(1)] == [["2000m"], ["1000m"]]


def test_the_largest_go_first_where_that_saves_a_node():
    scaling = Scaling()
    for size in (3000, 3000, 7000, 7000):
        scaling.submit(gpumem=size)
    assert len(scaling.plan().wanted) == 2


def test_unified_memory_counts_against_a_new_nodes_ram():
    pools = pool(memory="9000Mi")
    pools["p"]["gpus"][0]["unified"] = True
    scaling = Scaling(pools)
    scaling.submit(2, gpumem=5000)
    scaling.submit(gpumem=9500)
    requests = [spec["containers"][0]["resources"]["requests"] for spec in scaling.specs()]
    assert ([each["memory"] for each in requests], scaling.reasons()) == (
        ["5000Mi"] * 2,
        ["NoPool"],
    )


def test_a_new_pod_waits_a_moment_unless_the_leader_is_new():
    scaling = Scaling()
    scaling.submit(gpumem=10000)
    assert len(scaling.plan().wanted) == 1
    scaling.submit(gpumem=10000)
    assert [len(scaling.plan(after).wanted) for after in (0, PATIENCE_SECONDS)] == [1, 2]


def test_cpu_and_pods_that_keep_apart_take_more_nodes():
    scaling = Scaling(pool(cpu="8"))
    scaling.submit(4, gpumem=1000, cpu=3)
    scaling.submit(gpumem=1000, cpu=9)
    assert [node.requests["cpu"] for node in scaling.plan().wanted] == [6000, 6000]
    assert scaling.reasons() == ["NoPool"]

    scaling = Scaling()
    term = {"topologyKey": "kubernetes.io/hostname", "labelSelector": {"matchLabels": {"app": "a"}}}
    scaling.submit(
        3, gpumem=1000, owner="a", spec={"affinity": {"podAntiAffinity": {REQUIRED: [term]}}}
    )
    assert len(scaling.plan().wanted) == 3


@pytest.mark.parametrize(
    ("spec", "chosen"),
    [
        ({}, "small"),
        ({"nodeSelector": {"tier": "big"}}, "big"),
        ({"nodeSelector": {"zone": "a"}}, "small"),
        ({"nodeSelector": {"kubernetes.io/hostname": "n"}}, None),
        (affinity([("tier", "In", ["big"])]), "big"),
        (affinity([("pool", "NotIn", ["small"])]), "big"),
        (affinity([("kubernetes.io/hostname", "In", ["n"])]), None),
        (affinity([("kubernetes.io/hostname", "NotIn", ["n"])]), "small"),
        ({"nodeSelector": {"pool": "tainted", "tier": "t"}}, None),
        ({"nodeSelector": {"pool": "tainted"}, "tolerations": [{"operator": "Exists"}]}, "tainted"),
        ({"priority": -11}, None),
    ],
)
def test_the_smallest_pool_that_suits_is_chosen(spec, chosen):
    tainted = pool("tainted", 5000, taints=[{"key": "t", "effect": "NoSchedule"}])
    scaling = Scaling(pool("big", 80000, nodeSelector={"tier": "big"}) | pool("small") | tainted)
    scaling.submit(gpumem=4000, spec=spec)
    assert [node.pool for node in scaling.plan().wanted] == [chosen] * bool(chosen)
    # Karpenter ignores a pod that names a host in its node affinity.
    assert all(
        "hostname" not in str(each["affinity"].get("nodeAffinity")) for each in scaling.specs()
    )


def test_one_pods_impossible_selector_holds_back_no_other():
    scaling = Scaling(pool(maxNodes=1))
    (odd,) = scaling.submit(gpumem=10000, spec={"nodeSelector": {"zone": "moon"}})
    (plain,) = scaling.submit(gpumem=1000, namespace="other")
    assert scaling.plan().pools.keys() == {odd.metadata.uid}
    scaling.plan(ANSWER_SECONDS)
    assert scaling.plan().pools.keys() == {plain.metadata.uid}


def test_a_pod_does_not_share_a_placeholder_that_requires_more_than_it_does():
    scaling = Scaling()
    scaling.submit(gpumem=1000, spec={"nodeSelector": {"zone": "moon"}})
    scaling.submit(gpumem=1000, namespace="other")
    assert {"pool": "p"} in [each["nodeSelector"] for each in scaling.specs()]


def test_with_no_answer_it_asks_for_less_and_then_another_pool():
    scaling = Scaling(pool() | pool("q", 20000))
    scaling.submit(4, gpumem=2500, cpu=4, owner="a")

    def asked(after):
        scaling.plan(after)
        return [(node.pool, node.requests["cpu"]) for node in scaling.plan().wanted]

    assert [asked(after) for after in (0, ANSWER_SECONDS, ANSWER_SECONDS)] == [
        [("p", 16000)],
        [("q", 4000)],
        [("p", 4000)],
    ]


def test_a_node_that_is_starting_is_not_asked_for_twice():
    scaling = Scaling(pool(maxNodes=1))
    (pod,) = scaling.submit(gpumem=4000)
    scaling.add_node("n")
    # The autoscaler counts it against the placeholder, which must therefore stay.
    assert len(scaling.plan(60).wanted) == 1
    plan = scaling.plan(landed={"n"})
    assert (plan.wanted, plan.kept) == ([], {"n"})
    assert scaling.plan(STARTUP_SECONDS - 1).wanted == []
    scaling.add_node("n", 10000)
    assert scaling.plan().ready == {pod.metadata.uid: "n"}
    scaling.run(pod)
    assert scaling.plan(SETTLE_SECONDS * 2).kept == {"n"}
    scaling.end(pod)
    assert scaling.plan().kept == set()


@pytest.mark.parametrize("gpus", [(), (5000,), (10000,)])
def test_nodes_that_never_help_come_ever_more_seldom(gpus):
    """No agent, a smaller GPU than the pool promises, or something else that is in the way."""
    scaling, launched = Scaling(), []
    scaling.submit(8, gpumem=6000, owner="a")
    for _ in range(6 * 3600 // 30):
        plan, landed = scaling.plan(30), set()
        for name in scaling.scale_up.nodes.by_name.keys() - plan.kept:
            scaling.remove_node(name)
        for _ in plan.wanted:
            landed.add(name := f"n{len(launched)}")
            launched.append(scaling.now)
            scaling.add_node(name, *gpus)
        scaling.plan(landed=landed)
    times = sorted(set(launched))
    assert len(launched) == 8 * len(times)
    assert all(b - a >= PAUSE_SECONDS * 2**n for n, (a, b) in enumerate(itertools.pairwise(times)))
    assert 2 < len(times) <= 7


def test_a_gang_asks_for_what_the_fleet_lacks_or_for_nothing():
    scaling = Scaling(pool(maxNodes=3))
    scaling.add_node("fixed", 10000, labels={})
    members = scaling.submit(8, gpumem=5000, gang="g", gang_size=8)
    assert len(scaling.plan().wanted) == 3
    scaling.remove_node("fixed")
    (single,) = scaling.submit(gpumem=1000)
    scaling.plan()
    plan = scaling.plan(PATIENCE_SECONDS)
    assert plan.pools.keys() == {single.metadata.uid}
    assert [plan.refusals[each.metadata.uid].reason for each in members] == ["PoolFull"] * 8


def test_a_gang_keeps_its_first_node_while_the_others_start():
    scaling = Scaling()
    scaling.submit(2, gpumem=10000, gang="g", gang_size=2)
    scaling.add_node("first", 10000)
    for _ in range(20):
        plan = scaling.plan(10)
        assert (len(plan.wanted), plan.kept, plan.refusals) == (1, {"first"}, {})


def test_placeholders_that_are_still_right_stay():
    scaling = Scaling()
    pods = scaling.submit(3, gpumem=10000)
    created = changes_for(scaling.plan(), scaling.pools, [], ()).created
    present = msgspec.convert(created, list[Pod])
    assert changes_for(scaling.plan(), scaling.pools, present, ()) == ([], [], [])
    present[0].spec.node_name = "n"
    scaling.add_node("n", 10000)
    scaling.run(pods[0])
    withdrawn, (keeping,), released = changes_for(scaling.plan(), scaling.pools, present, ())
    assert (withdrawn, keeping["spec"]["nodeName"], released) == ([], "n", present[:1])
    assert changes_for(scaling.plan(), scaling.pools, [], {"p"}).created == [keeping]


@pytest.mark.parametrize("seed", seeds(20, quick=20))
def test_no_plan_exceeds_a_gpu_a_quota_or_the_cap(seed):
    chance = random.Random(seed)
    count, cap, quota = chance.choice([1, 2, 8]), chance.randint(1, 12), chance.randrange(60000)
    scaling = Scaling(pool(count=count, maxNodes=cap))
    scaling.placer.ledger.teams.set_limits("team", [Limit("q", "gpumem", "", MEMORY, quota, ())])
    sizes = {}
    for _ in range(40):
        size, namespace = chance.randrange(500, 10001), chance.choice(["team", "test"])
        (pod,) = scaling.submit(gpumem=size, namespace=namespace)
        sizes[pod.metadata.uid] = size
    plan = scaling.plan()
    pods = [each for node in plan.wanted for each in node.pods]
    assert sorted([*(each.uid for each in pods), *plan.refusals]) == sorted(sizes)
    assert sum(sizes[each.uid] for each in pods if each.account.namespace == "team") <= quota
    assert len(plan.wanted) <= cap
    for node in plan.wanted:
        taken = sum(sizes[each.uid] for each in node.pods)
        assert math.ceil(taken / 10000) <= node.gpus_used <= count
        assert min(min(room) for room in node.free) >= 0
