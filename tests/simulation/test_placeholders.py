"""A node that comes ends one request, and leaves the others as they are."""

import pytest

from tests.simulation.nodes import A10
from tests.simulation.store import labels_of, node_of, uid_of

IN_POOL = {"pool": "a10"}


def asking(cluster):
    own = [pod for pod in cluster.store.all("pods") if "gpuslice.io/pool" in labels_of(pod)]
    return {uid_of(pod) for pod in own if not node_of(pod)}


def ask_for_three_nodes(cluster):
    cluster.configure(pools={"a10": {"nodeSelector": IN_POOL, "gpus": [A10]}}, has_autoscaler=False)
    shares = cluster.deploy("share", 10, gpumem="25%")
    cluster.wait_until(lambda: len(asking(cluster)) == 3)
    cluster.wait(3)
    return shares, asking(cluster)


@pytest.mark.parametrize("seconds", [0, 0.3, 1, 3])
def test_no_placeholder_is_made_again_however_long_its_binding_takes(cluster, seconds):
    shares, asked = ask_for_three_nodes(cluster)
    cluster.scheduler.own_binding_seconds = seconds

    cluster.add_nodes(labels=IN_POOL, resources={"nvidia.com/gpu": "1"})

    assert not cluster.wait(6, until=lambda: asking(cluster) - asked)
    assert (len(asking(cluster)), len(shares.running)) == (2, 4)


def test_a_placeholder_that_the_new_node_cannot_take_is_withdrawn_at_once(cluster):
    _, asked = ask_for_three_nodes(cluster)

    cluster.add_nodes(labels=IN_POOL)
    cluster.wait(1)

    assert len(asking(cluster) & asked) == len(asking(cluster)) == 2


def test_a_placeholder_that_no_scheduler_binds_is_withdrawn_in_the_end(cluster):
    _, asked = ask_for_three_nodes(cluster)
    cluster.scheduler.pause(60)

    (node,) = cluster.add_nodes(labels=IN_POOL, resources={"nvidia.com/gpu": "1"})

    def is_kept():
        return any(node_of(pod) == node for pod in cluster.store.all("pods"))

    assert not cluster.wait(5, until=is_kept)
    cluster.wait_until(is_kept, within=10)
    assert asking(cluster) < asked
