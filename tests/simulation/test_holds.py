"""Room that was cleared for a pod stays that pod's."""

from tests.simulation.manifests import HOST, never_preempting, on_nodes

URGENT = 100


def test_the_next_leader_keeps_the_cleared_room_from_an_older_pod(cluster):
    cluster.add_nodes()
    cluster.run("low", gpus=1, grace=5)
    cluster.deploy("polite", gpus=1, priority=URGENT, rules=[never_preempting])
    cluster.wait(2)

    urgent = cluster.deploy("urgent", gpus=1, priority=URGENT)
    cluster.wait_until(lambda: cluster.evicted)
    cluster.crash()
    cluster.wait(60)

    assert (len(cluster.evicted), len(urgent.running)) == (1, 1)


def test_nobody_is_moved_for_a_pod_that_need_only_wait(cluster):
    first, second, _ = ([on_nodes({HOST: node})] for node in cluster.add_nodes(3))
    leaving = cluster.run("leaving", gpus=1, grace=20, rules=first)
    cluster.run("fixed", gpumem=2000, rules=second)
    cluster.run("movable", gpumem=2000, movable="true", policy="spread")
    leaving.scale(0)
    cluster.wait(1)

    whole = cluster.deploy("whole", gpus=1)
    cluster.wait(60)

    assert (cluster.evicted, len(whole.running)) == ([], 1)
