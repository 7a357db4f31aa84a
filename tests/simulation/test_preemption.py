"""Important pods take the shares of less important ones."""

from tests.simulation.manifests import HOST, never_preempting, on_nodes

URGENT = 100


def test_the_victims_are_the_least_important_and_then_the_fewest(cluster, pods):
    cluster.add_nodes(gpus=2)
    pods.run("middling", gpus=1, priority=10)
    pods.run("large", gpumem=7500)
    for number in range(3):
        pods.run(f"small-{number}", gpumem=2500)

    pods.create("high", gpumem=8000, priority=URGENT)
    cluster.wait(30)
    assert cluster.evicted == ["large"]

    pods.release("large")
    pods.wait_until_bound("high")
    cluster.wait(30)
    assert cluster.evicted == ["large"]


def test_nobody_is_evicted_in_vain_or_for_a_pod_that_may_not_preempt(cluster, pods):
    cluster.add_nodes()
    pods.run("low", gpumem=8000)
    pods.run("equal", gpumem=8000, priority=URGENT)

    pods.create_pending("polite", gpumem=4000, priority=200, rules=[never_preempting])
    pods.create_pending("too-large", gpumem=9000, priority=URGENT)
    pods.create_pending("elsewhere", gpumem=4000, priority=URGENT, rules=[on_nodes({"zone": "b"})])
    cluster.wait(60)

    assert (pods.leaving, pods.bound) == (set(), {"low", "equal"})


def test_the_room_is_freed_when_the_preemptor_is_deleted(cluster, pods):
    cluster.add_nodes()
    pods.run("low", gpumem=8000)
    pods.create("high", gpus=1, priority=URGENT)
    cluster.wait_until(lambda: cluster.evicted)
    pods.create_pending("next", gpumem=8000)

    cluster.delete(pods["high"])

    pods.wait_until_bound("next")


def test_the_room_is_freed_when_the_preemptor_came_and_went_unseen(cluster, pods):
    cluster.add_nodes()
    pods.run("low", gpus=1)
    cluster.wait(1)
    cluster.disturb_watches(stall=20, status=410)
    pods.create("high", gpus=1, priority=URGENT)
    cluster.wait_until(lambda: cluster.evicted, within=15)

    cluster.delete(pods["high"])
    pods.release("low")
    cluster.wait(20)
    pods.create("next", gpus=1)

    pods.wait_until_bound("next")


def test_a_new_leader_waits_for_the_same_victims(cluster, pods):
    cluster.add_nodes(gpus=2)
    for name in ("one", "two"):
        pods.run(name, gpus=1)
    pods.create("high", gpus=1, priority=URGENT)
    cluster.wait_until(lambda: cluster.evicted)
    (victim,) = cluster.evicted

    cluster.crash()
    cluster.wait(30)

    assert (cluster.leader.metric("reservations"), pods.leaving) == (1, {victim})
    pods.release(victim)
    pods.wait_until_bound("high")


def test_cleared_room_is_kept_while_the_scheduler_still_counts_the_victims_cpu(cluster):
    first, second = ([on_nodes({HOST: node})] for node in cluster.add_nodes(2, cpu=10))
    cluster.run("low", gpus=1, cpu=4, grace=20, rules=first)
    cluster.run("middle", gpus=1, priority=10, rules=second)
    urgent = cluster.deploy("urgent", gpus=1, cpu=4, priority=100)
    cluster.wait_until(lambda: cluster.evicted)

    cluster.run("no-gpu", cpu=4, rules=first)
    cluster.settle()

    assert (cluster.evicted, len(urgent.running)) == (["low-0"], 1)


def test_a_plan_that_counts_on_anothers_victim_evicts_nobody_before_that_one_has_gone(cluster):
    cluster.add_nodes()
    cluster.run("small", gpumem=4000)
    cluster.run("large", gpumem=12000)
    cluster.network.planned_faults["large-0", "eviction"] = "lost"
    cluster.deploy("first", gpumem=8000, priority=100)
    cluster.deploy("second", gpumem=8000, priority=100)
    cluster.wait(60)
    assert cluster.evicted == ["large-0", "small-0"]


def test_cleared_room_is_kept_while_a_leaving_pod_has_its_cpu(cluster, pods):
    (node,) = cluster.add_nodes(gpus=2, cpu=4)
    here = {"rules": [on_nodes({HOST: node}), never_preempting], "priority": 200}
    pods.run("victim", gpus=1)
    pods.run("leaver", namespace="others", gpumem=1000, cpu=2, **here)
    cluster.add_nodes()
    pods.run("spared", gpus=1, priority=1)
    pods.create("urgent", gpus=1, cpu=2, priority=100)
    cluster.wait_until(lambda: cluster.evicted)
    cluster.delete(pods["leaver"])
    cluster.wait(1)

    cluster.scheduler.pause(2)
    pods.release("victim")
    pods.create("newcomer", namespace="others", gpumem=1000, cpu=2, **here)
    cluster.wait(10)
    pods.release("leaver")

    pods.wait_until_bound("urgent", "newcomer")
    assert cluster.evicted == ["victim"]


def test_a_lost_eviction_is_not_sent_again_once_its_pod_has_gone(cluster, pods):
    cluster.add_nodes()
    pods.run("low", gpus=1)
    cluster.network.planned_faults["low", "eviction"] = "lost"
    pods.create("urgent", gpus=1, priority=100)
    cluster.wait_until(lambda: not cluster.network.planned_faults)
    pods.release("urgent")
    cluster.wait(60)
    assert cluster.evicted == []


def test_a_more_important_newcomer_takes_only_the_cleared_room_that_it_needs(cluster, pods):
    slow, here, there = ([on_nodes({HOST: node})] for node in cluster.add_nodes(3))
    pods.run("slow", gpus=1, priority=-1, rules=slow)
    pods.run("low-here", gpus=1, rules=here)
    pods.run("low-there", gpus=1, rules=there)
    for name, rules in (("first", []), ("stays", here), ("yields", there)):
        pods.create_pending(name, gpus=1, priority=10, rules=rules)
    cluster.wait_until(lambda: len(cluster.evicted) == 3)
    cluster.wait(5)

    cluster.scheduler.pause(2)
    pods.create("top", gpus=1, priority=100, rules=there)
    cluster.wait(1)
    pods.release("low-here", "low-there")
    cluster.wait(20)
    assert pods.bound == {"slow", "stays", "top"}
