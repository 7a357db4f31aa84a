"""What becomes of a gang that loses a member."""

import pytest

from gpuslice.scheduling.state.vacancies import VACANCY_SECONDS
from tests.simulation.store import key_of, name_of

MEMBER = {"gang": "job", "gang_size": 3, "gpus": 1}
MEMBERS = "one", "two", "three"


def start(cluster, pods, **more):
    cluster.add_nodes(gpus=3)
    for name in MEMBERS:
        pods.create(name, **MEMBER | more)
    pods.wait_until_bound(*MEMBERS)
    cluster.wait(2)


@pytest.mark.parametrize("is_graceful", [True, False])
def test_a_lost_members_room_is_kept_for_its_replacement(cluster, pods, is_graceful):
    start(cluster, pods)
    pods.create_pending("other", gpus=1)
    cluster.delete(pods["one"]) if is_graceful else pods.release("one")
    pods.release("two")
    cluster.wait(20)
    pods.create("first", **MEMBER)
    cluster.wait(20)
    pods.create("second", **MEMBER)
    pods.wait_until_bound("first", "second")
    assert "other" not in pods.bound


def test_the_room_is_kept_only_for_a_while(cluster, pods):
    start(cluster, pods)
    pods.create_pending("other", gpus=1)
    pods.release("one")
    cluster.wait(VACANCY_SECONDS - 2)
    assert "other" not in pods.bound
    pods.wait_until_bound("other")
    cluster.settle()


def test_no_room_is_kept_once_the_whole_gang_has_gone(cluster, pods):
    start(cluster, pods)
    pods.create_pending("other", gpus=3)
    for name in MEMBERS:
        pods.release(name)
        cluster.wait(1)
    pods.wait_until_bound("other", within=5)


def test_a_more_important_pod_takes_the_kept_room_and_evicts_nobody(cluster, pods):
    start(cluster, pods)
    pods.release("one")
    cluster.wait(2)
    pods.create("urgent", gpus=1, priority=100)
    pods.wait_until_bound("urgent", within=5)
    assert cluster.evicted == []


def test_a_member_that_has_succeeded_frees_its_room_and_still_counts(cluster, pods):
    start(cluster, pods)
    pods.create_pending("other", gpus=1)
    cluster.store.patch("pods", key_of(pods["one"]), {"status": {"phase": "Succeeded"}})
    pods.wait_until_bound("other", within=5)
    pods.release("one", "two")
    pods.create("replacement", **MEMBER)
    pods.wait_until_bound("replacement")


@pytest.mark.parametrize("crashes", [False, True])
def test_a_gang_that_has_opted_in_gives_up_the_rest(cluster, pods, crashes):
    start(cluster, pods, gang_timeout="2m")
    pods.release("one")
    pods.create("too-large", **MEMBER | {"gpus": 8, "gang_timeout": "2m"})
    cluster.wait(115)
    assert cluster.evicted == []

    cluster.wait_until(lambda: cluster.evicted, within=10)
    if crashes:
        cluster.crash()
    cluster.wait(20)
    assert (sorted(cluster.evicted), pods.bound) == (["three", "two"], set())
    assert crashes or {name_of(e.pod) for e in cluster.events("GangTimedOut")} == {"two", "three"}


def test_a_gang_stays_unless_every_member_has_opted_in(cluster, pods):
    start(cluster, pods)
    pods.release("one")
    pods.create("too-large", **MEMBER | {"gpus": 8, "gang_timeout": "1s"})
    cluster.wait(300)
    assert cluster.evicted == []


def test_a_budget_keeps_all_of_a_gang_that_has_timed_out(cluster):
    cluster.add_nodes(gpus=3)
    job = cluster.run("job", 3, gang=True, gpus=1, gang_timeout="5s", budget=1)
    job.scale(2)
    cluster.wait(100)
    assert cluster.evicted == []
