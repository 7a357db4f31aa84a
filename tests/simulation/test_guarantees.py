"""A team gets its guarantee back soon, and with the fewest evictions."""

import pytest

from tests.simulation.api_server import BUDGETS
from tests.simulation.manifests import GPU_MIB, HOST, on_nodes

DAY = 86400


@pytest.fixture(autouse=True)
def teams(cluster):
    cluster.add_team("owners", guarantee=2 * GPU_MIB)


def test_the_replacement_of_an_urgent_borrower_does_not_reserve_the_reclaimed_gpu(cluster):
    # Just before the borrower has gone.
    cluster.configure(reserve_after_seconds=38)
    cluster.add_nodes()
    cluster.add_team("borrowers", guarantee=0)
    cluster.run("borrower", namespace="borrowers", gpus=1, priority=100, grace=40)

    owner = cluster.deploy("owner", namespace="owners", gpus=1)
    cluster.wait(200)

    assert (len(cluster.evicted), len(owner.running)) == (1, 1)


def test_an_owner_reclaims_at_once_from_a_node_that_a_borrower_has_reserved(cluster):
    cluster.configure(reserve_after_seconds=120)
    cluster.add_nodes(gpus=2)
    cluster.add_team("borrowers", guarantee=0)
    cluster.run("small", 2, namespace="borrowers", gpus=1)
    cluster.deploy("large", namespace="borrowers", gpus=2)
    cluster.wait_until(lambda: cluster.events("GPUReserved"), within=130)

    owner = cluster.deploy("owner", namespace="owners", gpus=1)
    cluster.wait(15)

    assert (len(cluster.evicted), len(owner.running)) == (1, 1)


def test_an_owner_reclaims_a_pod_that_its_siblings_growth_has_made_a_borrower(cluster):
    first, second = ([on_nodes({HOST: node})] for node in cluster.add_nodes(2))
    cluster.add_team("borrowers", guarantee=12000)
    growing = cluster.run("growing", namespace="borrowers", gpumem=8000, rules=first)
    cluster.run("sibling", namespace="borrowers", gpumem=8000, rules=second)
    owner = cluster.deploy("owner", namespace="owners", gpus=1, rules=second)
    cluster.resize(growing.running[0], gpumem=9000)
    cluster.wait(30)
    assert cluster.evicted == []

    cluster.resize(growing.running[0], gpumem=12000)
    cluster.wait(30)

    assert (cluster.evicted, len(owner.running)) == (["sibling-0"], 1)


def test_an_owner_does_not_wait_a_day_for_one_borrower_if_another_can_go_at_once(cluster):
    cluster.add_nodes(gpus=2)
    cluster.add_team("borrowers", guarantee=0)
    slow = cluster.run("slow", namespace="borrowers", gpus=1, grace=DAY)
    cluster.run("quick", namespace="borrowers", gpus=1)
    slow.scale(0)

    owner = cluster.deploy("owner", namespace="owners", gpus=1)
    cluster.wait(60)

    assert (cluster.evicted, len(owner.running)) == (["quick-0"], 1)


def test_a_namespace_is_evicted_from_only_once_it_has_opted_in_and_its_budget_allows(cluster):
    cluster.add_nodes()
    other = cluster.run("other", namespace="others", gpus=1)
    cluster.deploy("owner", namespace="owners", gpus=1)
    cluster.wait(60)
    assert cluster.evicted == []

    cluster.controllers.add_budget(other, 1)
    cluster.add_team("others", guarantee=0)
    cluster.wait(60)
    assert cluster.evicted == []

    cluster.store.remove(BUDGETS, ("others", "other"))
    cluster.wait(30)
    assert cluster.evicted == ["other-0"]
