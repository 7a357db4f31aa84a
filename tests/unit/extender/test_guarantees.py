"""A namespace can always get its guarantee, and lends it while it does not use it."""

import random
from collections import Counter

import msgspec
import pytest

from benchmarks.recount import count
from gpuslice.scheduling.state.cluster_state import Rules
from gpuslice.teams.accounts import Use
from gpuslice.teams.entitlements import entitlement_in
from gpuslice.teams.guarantees import Guarantee
from tests.builders import inventory, quota
from tests.seeds import seeds
from tests.unit.extender.teams import TeamCluster, bound


@pytest.mark.parametrize(
    ("text", "mib"),
    [("0", 0), ("0Gi", 0), (" 160 GiB ", 163840), ("4000000", 4000000), ("400Ti", 400 << 20)],
)
def test_memory_as_people_write_it(text, mib):
    assert entitlement_in([quota(gpumem=text)]).guarantees == {"": Guarantee(mib)}


@pytest.mark.parametrize("key", ["gpumem", "gpucores", "gpumem_h100", "weight"])
@pytest.mark.parametrize("text", ["", "-1", "1,5", "lots", "nan", "9" * 5000])
def test_an_unreadable_value_names_its_key(key, text):
    guarantees, weight, _, (slip,) = entitlement_in([quota(**{key: text})])
    assert (guarantees, weight) == ({}, None)
    assert key.replace("_", ".") in slip.cause


def test_no_pod_that_can_be_spared_is_covered_once_it_has_gone():
    chance = random.Random(1)
    spared = 0
    for _ in range(5000):
        guarantee = Guarantee(*chance.choice([(2, 2), (2, None), (None, 2), (0, 2), (0, None)]))
        left, victim = (Use(chance.randrange(n, 4), chance.randrange(4)) for n in (0, 1))
        spared += guarantee.can_spare(left, victim)
        assert not (guarantee.can_spare(left, victim) and guarantee.covers(left, victim))
    assert 0 < spared < 5000


def full_of(*pods, **guarantees):
    """One GPU on each node, with one of those pods on it."""
    cluster = TeamCluster(**{f"n{n}": inventory(10000) for n in range(len(pods))})
    running = [cluster.add(namespace, priority, gpus=1) for namespace, priority in pods]
    cluster.schedule()
    cluster.guarantee(**guarantees)
    return cluster, running


def victims_of(cluster, *arguments, **asks):
    cluster.add(*arguments, **{"gpus": 1} | asks)
    cluster.schedule()
    victims = cluster.preempt()
    cluster.schedule()
    return victims


def test_borrowers_go_by_priority_and_then_the_youngest_until_they_are_down_to_their_guarantee():
    pods = [("b", 9), ("b", 7), ("b", 7), ("b", 8), ("outside", 0)]
    cluster, running = full_of(*pods, a=50000, b=10000)
    order = [victims_of(cluster, "a") for _ in range(4)]
    assert order == [[running[2]], [running[1]], [running[3]], []]


@pytest.mark.parametrize(
    ("guarantees", "asks", "evicts"),
    [
        ({"a": 10000, "b": 0}, {}, True),
        ({"a": 9999, "b": 0}, {}, False),
        ({"a": 4999, "b": 0}, {"gpumem": "50%"}, False),
        ({"a": 10000, "b": 10001}, {}, False),
        ({"a": 10000, "c": 0}, {}, False),
        ({"b": 0, "c": 10000}, {}, False),
        ({"a": 0, "b": 0}, {"gpumem": 1}, False),
    ],
)
def test_who_reclaims_from_whom(guarantees, asks, evicts):
    cluster, _ = full_of(("b", 100), ("b", 100), **guarantees)
    assert len(victims_of(cluster, "a", **asks)) == evicts


def test_a_higher_priority_takes_only_what_another_namespace_borrows():
    cluster, running = full_of(("a", 0), ("a", 0), a=10000)
    assert [len(victims_of(cluster, "outside", 100)) for _ in range(2)] == [1, 0]
    assert victims_of(cluster, "a", 1)[0] in running


def test_a_gang_reclaims_only_if_all_of_it_is_within_the_guarantee():
    cluster, _ = full_of(*[("b", 0)] * 3, a=20000, b=0)
    too_large = cluster.gang("large", 3, namespace="a", gpus=1)
    members = cluster.gang("g", 2, namespace="a", gpus=1)
    cluster.schedule()
    assert len(cluster.preempt()) == 2
    cluster.schedule()
    assert (bound(too_large), bound(members), cluster.preempt()) == (0, 2, [])


def test_a_gang_that_borrows_only_in_part_goes_whole_and_does_not_reclaim_in_its_turn():
    cluster = TeamCluster(n=inventory(10000, 10000))
    cluster.guarantee(a=10000, b=10000)
    cluster.gang("g", 2, namespace="b", gpus=1)
    cluster.schedule()
    owner = cluster.add("a", gpus=1)
    cluster.schedule()
    assert len(cluster.preempt(replace=True)) == 2
    cluster.schedule()
    assert (bound([owner]), cluster.preempt()) == (1, [])


def test_what_is_wholly_borrowed_goes_before_what_is_borrowed_in_part():
    cluster = TeamCluster(n=inventory(10000, 10000), m=inventory(10000))
    cluster.guarantee(a=10000, b=10000, c=0)
    cluster.add("b", gpus=2)
    urgent = cluster.add("c", 100, gpus=1)
    cluster.schedule()
    assert victims_of(cluster, "a") == [urgent]
    cluster.guarantee(a=20000)
    assert len(victims_of(cluster, "a")) == 1


GUARANTEES = {"a": 30000, "b": 20000, "c": 0}


def memory_by_namespace(cluster):
    used = Counter()
    for each in cluster.pods.values():
        content = msgspec.to_builtins(each)
        used[each.metadata.namespace] += count([], [content]).memory.total()
    return used


def check_gangs(cluster):
    members = {}
    for uid, each in cluster.pods.items():
        if name := cluster.asks[uid].get("gang"):
            members.setdefault(name, []).append(each)
    assert all(bound(own) in (0, len(own)) for own in members.values())


@pytest.mark.parametrize("seed", seeds(12, quick=4))
def test_teams_and_gangs_come_to_rest_with_nothing_overbooked_leaked_or_split(seed):
    chance = random.Random(seed)
    nodes = {name: inventory(10000, 10000, cpu_milli=8000, ram_mib=1000) for name in "xyz"}
    gpu_nodes = [
        {"metadata": {"name": n}, "spec": msgspec.to_builtins(i)} for n, i in nodes.items()
    ]
    # A long reservation can leave a seed with no eviction to check. The simulation has both.
    cluster = TeamCluster(rules=Rules(reserve_after_seconds=0), **nodes)
    cluster.guarantee(**GUARANTEES)
    for step in range(100):
        if step >= 25 and cluster.evicted:
            break
        owner = {
            "namespace": chance.choice([*GUARANTEES, "outside"]),
            "priority": chance.choice([0, 0, 5]),
        }
        size = chance.choice([1, 1, 2, 3, 5])
        for number in range(size):
            gang = {"gang": f"g{step}", "gang_size": size} if size > 1 else {}
            asks = {"gpumem": chance.choice([2500, 5000, 10000])} if number or size < 3 else {}
            cluster.add(cpus=chance.choice([0, 1, 2]), **owner, **gang, **asks)
        if chance.random() < 0.5:
            chosen = cluster.asks[chance.choice(list(cluster.pods))]
            same = (
                uid
                for uid, own in cluster.asks.items()
                if own is chosen or own.get("gang", 0) == chosen.get("gang")
            )
            cluster.delete(*[cluster.pods[uid] for uid in same if uid in cluster.pods])

        for _ in range(30):
            cluster.schedule(chance.shuffle)
            cluster.pass_time(100)
            cluster.schedule(chance.shuffle)
            before = memory_by_namespace(cluster)
            if not (victims := cluster.preempt(replace=True)):
                break
            (taker,) = {
                each.account.namespace
                for each in cluster.placer.waiting.values()
                if each.pod.metadata.uid in cluster.placer.clearings
            }
            after = memory_by_namespace(cluster)
            for namespace in {each.metadata.namespace for each in victims} - {taker}:
                guarantee = GUARANTEES.get(namespace, 0)
                assert before[namespace] > guarantee or before[namespace] == after[namespace]
                # Only a guarantee takes what is borrowed in part.
                is_reclaim = before[taker] < GUARANTEES.get(taker, 0)
                assert is_reclaim or after[namespace] >= min(guarantee, before[namespace])
            assert all(
                each.spec.priority < 5 for each in victims if each.metadata.namespace == "outside"
            )
        else:
            pytest.fail("the evictions never end")
        check_gangs(cluster)
        assert cluster.held() == set()
        assert count(gpu_nodes, map(msgspec.to_builtins, cluster.pods.values())).overbooked() == []
    assert cluster.evicted
    cluster.delete(*cluster.pods.values())
    assert (set(cluster.placer.ledger.uids), cluster.placer.gangs.by_name) == (set(), {})
