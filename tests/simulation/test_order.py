"""Room goes to the pending pods in the order of service."""

import itertools

from tests.simulation.manifests import never_preempting
from tests.simulation.store import key_of


def test_freed_room_goes_by_priority_and_then_by_age(cluster, pods):
    cluster.add_nodes()
    pods.run("first", gpus=1)
    for name, size in (("old", 14000), ("middle", 9000), ("young", 10000)):
        pods.create_pending(name, gpumem=size)
    pods.create_pending("important", gpumem=11000, priority=10, rules=[never_preempting])
    # The scheduler retries in the order of its last tries, which this upsets.
    cluster.store.patch("pods", key_of(pods["old"]), {"metadata": {"labels": {"tried": "again"}}})

    for gone, next_in_turn in itertools.pairwise(["first", "important", "old", "middle", "young"]):
        pods.release(gone)
        cluster.wait_until(lambda: pods.bound)
        assert pods.bound == {next_in_turn}


def test_many_preemptors_of_different_sizes_are_served_the_most_important_first(cluster, pods):
    cluster.add_nodes(2, gpus=8)
    for number in range(16):
        pods.run(f"low-{number}", gpus=1)
    for number in range(32):
        pods.create(f"p{number}", gpumem=9000 + number, priority=(10, 20)[number % 2])
    cluster.wait(20)
    assert len(pods.leaving) == 16

    pods.release(*pods.leaving)
    cluster.wait(20)

    assert (pods.bound, len(cluster.evicted)) == ({f"p{n}" for n in range(1, 32, 2)}, 16)
