"""A gang is bound whole or holds nothing."""

import pytest

from gpuslice.objects.names import GPUMEM
from gpuslice.requests import reasons
from gpuslice.requests.gangs import (
    KUEUE_COUNT,
    KUEUE_GROUP,
    MAX_GANG_SIZE,
    GangName,
    Terms,
)
from gpuslice.requests.pod_groups import COSCHEDULING_LABEL
from tests.builders import inventory
from tests.unit.extender.teams import TeamCluster, bound
from tests.unit.extender.test_quota import limits


def two_nodes(gpus=4, **fields):
    return TeamCluster(**{name: inventory(*[10000] * gpus, **fields) for name in "ab"})


def test_an_incomplete_gang_holds_nothing_until_its_last_member_comes():
    cluster = two_nodes()
    members = cluster.gang("g", 6, count=5, gpus=1)
    cluster.schedule()
    assert cluster.try_pod(members[0]) == {reasons.gang_is_incomplete(6)}
    assert (bound(members), cluster.held()) == (0, set())
    members += cluster.gang("g", 6, count=1, gpus=1)
    cluster.schedule()
    assert bound(members) == 6


@pytest.mark.parametrize("asks", [{"gpus": 1}, {"gpumem": 100, "cpus": 2}], ids=["GPUs", "CPU"])
def test_of_two_gangs_the_older_is_bound_and_the_other_follows_it(asks):
    cluster = two_nodes(cpu_milli=8000, ram_mib=1000)
    members = [cluster.add(gang=name, gang_size=6, **asks) for _ in range(6) for name in "xy"]
    cluster.schedule()
    assert (bound(members[::2]), bound(members[1::2]), cluster.held()) == (6, 0, set())
    cluster.delete(*members[::2])
    cluster.schedule()
    assert bound(members[1::2]) == 6


def test_a_quota_counts_the_whole_gang():
    cluster = two_nodes()
    cluster.placer.ledger.teams.set_limits("test", limits({f"limits.{GPUMEM}": "25000"}))
    members = cluster.gang("g", 3, gpus=1)
    cluster.schedule()
    assert (cluster.try_pod(members[0]), cluster.held()) == ({reasons.GANG_HAS_NO_ROOM}, set())
    cluster.placer.ledger.teams.set_limits("test", [])
    assert len(cluster.granted()) == 3


def test_members_of_any_size_and_one_with_no_gpu_fill_the_gpus_exactly():
    cluster = TeamCluster(a=inventory(10000, 10000))
    sizes = 3000, 3000, 4000, 7000, 3000
    members = [cluster.add(gang="g", gang_size=6, gpumem=size) for size in sizes]
    members.append(cluster.add(gang="g", gang_size=6))
    cluster.schedule()
    assert bound(members) == 6


def test_a_member_that_the_scheduler_refuses_frees_all_room_and_is_not_waited_for_again():
    cluster = two_nodes()
    members = [*cluster.gang("g", 4, count=3, gpus=1), cluster.add(gang="g", gang_size=4, on=[])]
    cluster.schedule()
    assert (bound(members), len(cluster.assumed)) == (0, 3)
    for _ in range(3):
        cluster.pass_time(100)
        cluster.schedule()
        assert (bound(members), cluster.held()) == (0, set())
    cluster.only_on.clear()
    cluster.schedule()
    assert bound(members) == 4


def test_members_change_places_when_the_scheduler_offers_other_nodes_than_were_guessed():
    cluster = two_nodes(gpus=2)
    members = [cluster.add(gang="g", gang_size=4, gpus=1, on=on) for on in ("ab", "ab", "b", "a")]
    for _ in range(3):
        cluster.schedule()
        cluster.pass_time(100)
    assert bound(members) == 4


def test_further_members_and_a_replacement_go_one_by_one():
    cluster = two_nodes(gpus=2)
    members = cluster.gang("g", 3, count=6, gpus=1)
    cluster.schedule()
    assert bound(members) == 4
    cluster.delete(*cluster.unbound())
    older = cluster.add(gpus=1)
    running = [each for each in members if each.spec.node_name]
    cluster.delete(running[0])
    cluster.schedule()
    waiting, replacement = cluster.add(gpus=1), cluster.add(gang="g", gang_size=3, gpus=1)
    cluster.schedule()
    cluster.delete(running[1])
    cluster.schedule()
    assert [bound([each]) for each in (older, waiting, replacement)] == [1, 0, 1]


def test_a_gang_takes_its_turn_as_one():
    cluster = TeamCluster(a=inventory(10000, 10000, 10000))
    first = cluster.add(gpus=3)
    cluster.schedule()
    older, members, younger = cluster.add(gpus=1), cluster.gang("g", 2, gpus=1), cluster.add(gpus=1)
    cluster.schedule()
    cluster.delete(first)
    cluster.schedule(list.reverse)
    assert [bound([older]), bound(members), bound([younger])] == [1, 2, 0]


def test_gpus_are_reserved_for_a_gang_that_has_waited_long_but_not_for_one_that_is_too_large():
    cluster = two_nodes(gpus=2)
    small = [cluster.add(gpumem=6000) for _ in range(4)]
    cluster.schedule()
    cluster.gang("too-large", 5, gpus=1), cluster.gang("incomplete", 3, count=2, gpus=1)
    members = cluster.gang("g", 6, gpumem=5000)
    cluster.schedule()
    (notice,) = cluster.wait(1000)
    assert (notice.pending_pod.pod in members, len(cluster.reserved())) == (True, 3)
    for each in small:
        cluster.delete(each)
        cluster.add(gpumem=6000)
        cluster.schedule()
    assert (bound(members), cluster.reserved()) == (6, set())


def test_it_preempts_only_if_all_of_it_then_fits():
    cluster = two_nodes(gpus=2)
    low = [cluster.add(gpus=1, priority=priority) for priority in (0, 0, 0, 9)]
    cluster.schedule()
    too_large = cluster.gang("large", 4, gpus=1, priority=5)
    cluster.schedule()
    assert (cluster.preempt(), cluster.held()) == ([], set())
    members = cluster.gang("g", 3, gpus=1, priority=5)
    cluster.schedule()
    assert sorted(v.metadata.uid for v in cluster.preempt()) == sorted(
        v.metadata.uid for v in low[:3]
    )
    cluster.schedule()
    assert (bound(members), bound(too_large)) == (3, 0)


@pytest.mark.parametrize(
    ("size", "single", "launcher", "victims"),
    [(4, 9, 0, 4), (4, 0, 0, 1), (3, 9, 0, 1), (4, 9, 9, 0)],
    ids=["whole", "a single pod is cheaper", "one to spare", "one member is more important"],
)
def test_a_gang_is_evicted_whole(size, single, launcher, victims):
    cluster = two_nodes(gpus=2)
    alone = cluster.add(gpus=1, priority=single)
    cluster.gang("g", size, count=3, gpus=1)
    cluster.add(gang="g", gang_size=size, priority=launcher)
    cluster.schedule()
    cluster.add(gpus=1, priority=5)
    cluster.schedule()
    evicted = cluster.preempt()
    assert (len(evicted), alone in evicted) == (victims, not single)


def test_kueue_s_marks_and_a_pod_group_mean_the_same():
    cluster = two_nodes()
    of_kueue = [cluster.add(gpus=1, annotations={KUEUE_GROUP: "k", KUEUE_COUNT: 2})]
    of_group = [cluster.add(gpus=1) for _ in range(2)]
    for each in of_group:
        each.metadata.labels = {COSCHEDULING_LABEL: "p"}
    assert cluster.try_pod(of_kueue[0]) == {reasons.gang_is_incomplete(2)}
    assert cluster.try_pod(of_group[0]) == {reasons.no_pod_group("p")}
    cluster.placer.gangs.set_group(GangName("test", "p"), Terms(MAX_GANG_SIZE + 1))
    assert cluster.try_pod(of_group[0]) == {reasons.gang_is_too_large(MAX_GANG_SIZE)}
    cluster.placer.gangs.set_group(GangName("test", "p"), Terms(2))
    cluster.schedule()
    assert (bound(of_kueue), bound(of_group)) == (0, 2)


def test_the_group_that_kueue_makes_of_a_stateful_set_is_no_gang():
    cluster = two_nodes()
    marks = {KUEUE_GROUP: "k", KUEUE_COUNT: 2, "kueue.x-k8s.io/pod-group-fast-admission": "true"}
    first = cluster.add(gpus=1, annotations=marks)
    cluster.schedule()
    assert bound([first]) == 1


def test_the_largest_gang_is_planned_once_and_one_that_cannot_fit_not_at_all():
    cluster = TeamCluster(**{f"n{n}": inventory(*[10000] * 8) for n in range(32)})
    other = cluster.add(gpumem=2500)
    cluster.try_pod(other)
    members = cluster.gang("g", MAX_GANG_SIZE, gpumem=2500)
    cluster.try_pod(members[0])
    cluster.placer.ledger.note_room("n0")
    assert (cluster.serve(), cluster.held()) == (1, set())
    cluster.delete(other)
    assert MAX_GANG_SIZE <= cluster.serve() < 2 * MAX_GANG_SIZE
    assert len(cluster.held()) == MAX_GANG_SIZE


def test_no_replacement_joins_the_members_that_a_plan_evicts_before_the_watch_shows_that():
    cluster = TeamCluster(a=inventory(10000, 10000), b=inventory(10000))
    cluster.gang("g", 2, gpus=1, on=["a"])
    cluster.schedule()
    cluster.add(priority=100, gpus=2)
    cluster.schedule()
    assert len(cluster.next_plan().victims) == 2

    replacement = cluster.gang("g", 2, count=1, gpus=1)
    cluster.schedule()

    assert bound(replacement) == 0
