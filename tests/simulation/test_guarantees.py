"""A team gets its guarantee back soon, and with the fewest evictions."""

import pytest

from tests.simulation.api_server import BUDGETS
from tests.simulation.manifests import GPU_MIB, HOST, on_nodes
from tests.simulation.nodes import A10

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
    cluster.add_nodes(gpus=3)
    cluster.cordon(*cluster.add_nodes(gpus=2))
    other = cluster.run("other", namespace="others", gpus=3)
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


def test_a_namespace_that_states_nothing_starts_no_pod_in_guaranteed_room(cluster):
    cluster.add_nodes(gpus=4)
    other = cluster.deploy("other", 4, namespace="others", gpus=1)
    cluster.wait(20)
    assert len(other.running) == 2

    cluster.run("owner", 2, namespace="owners", gpus=1)
    cluster.add_nodes()
    cluster.wait(5)
    assert (len(other.running), cluster.evicted) == (3, [])


@pytest.mark.parametrize("changes_leader", [False, True])
def test_a_budget_delays_a_reclaim_only_for_so_long(cluster, changes_leader):
    cluster.configure(reclaim_past_budgets_after_seconds=100)
    cluster.add_nodes(gpus=4)
    cluster.add_team("borrowers", guarantee=0)
    cluster.run("borrower", 4, namespace="borrowers", gpus=1, budget=4)
    owner = cluster.deploy("owner", 3, namespace="owners", gpus=1)
    cluster.wait(50)
    if changes_leader:
        cluster.fail_over()
    cluster.wait(48)
    assert cluster.evicted == []

    cluster.wait(12)
    assert (len(cluster.evicted), len(owner.running)) == (2, 2)
    cluster.settle()


def test_with_no_delay_stated_a_budget_holds_for_ever(cluster):
    cluster.configure(reclaim_past_budgets_after_seconds=0)
    cluster.add_nodes()
    cluster.add_team("borrowers", guarantee=0)
    cluster.run("borrower", namespace="borrowers", gpus=1, budget=1)
    cluster.deploy("owner", namespace="owners", gpus=1)
    cluster.wait(700)
    assert cluster.evicted == []


@pytest.mark.parametrize("theirs", [0, 2 * GPU_MIB])
def test_a_guarantee_on_one_model_holds_whatever_the_team_has_of_others(cluster, theirs):
    cluster.add_nodes(gpus=2, gpu=A10 | {"model": "NVIDIA A100-SXM4"})
    cluster.add_nodes(2, gpus=8, gpu=A10 | {"model": "NVIDIA L4"})
    cluster.add_team("vision", guarantee=GPU_MIB, model="a100-sxm4")
    cluster.add_team("borrowers", guarantee=theirs)
    cluster.run("borrower", 2, namespace="borrowers", gpus=1, model="a100")
    cluster.run("spare", 8, namespace="vision", gpus=1, model="l4")

    wanted = cluster.deploy("wanted", 2, namespace="vision", gpus=1, model="a100")
    cluster.wait(120)

    assert (len(cluster.evicted), len(wanted.running)) == (1, 1)


def test_a_ceiling_on_one_model_leaves_the_others_open(cluster):
    (dear,) = cluster.add_nodes(gpus=4, gpu=A10 | {"model": "NVIDIA A100"})
    cluster.add_nodes(gpus=2)
    cluster.add_team("vision", quota=GPU_MIB, model="a100", weight=1)
    workload = cluster.deploy("any", 6, namespace="vision", gpus=1)
    cluster.wait(20)
    nodes = [pod["spec"]["nodeName"] for pod in workload.running]
    assert (len(nodes), nodes.count(dear)) == (3, 1)


@pytest.mark.parametrize("gang", [{}, {"gang": True}], ids=["pods", "gang"])
def test_an_owner_reclaims_the_cpu_too(cluster, gang):
    cluster.add_nodes(gpus=4, cpu=32)
    cluster.add_nodes(gpus=4, cpu=32, taint="dedicated")
    cluster.add_team("borrowers", guarantee=0)
    cluster.run("borrower", 4, namespace="borrowers", gpus=1, cpu=7)

    cluster.run("owner", 2, namespace="owners", gpus=1, cpu=7, **gang)

    cluster.settle()
    assert len(cluster.evicted) == 2


def test_an_owner_reclaims_the_cpu_beside_a_free_gpu(cluster):
    cluster.add_nodes(gpus=4, cpu=32)
    cluster.add_team("borrowers", guarantee=0)
    cluster.run("borrower", 2, namespace="borrowers", gpus=1, cpu=15)
    cluster.run("owner", namespace="owners", gpus=1, cpu=7)
    assert len(cluster.evicted) == 1


def test_an_owner_evicts_only_once_if_the_scheduler_refuses_for_a_rule_that_is_unknown(cluster):
    cluster.add_nodes(gpus=2, cpu=16)
    cluster.add_team("borrowers", guarantee=0)
    borrower = cluster.run("borrower", 2, namespace="borrowers", gpus=1, cpu=7)
    cluster.scheduler.refused_apps.add("owner")
    cluster.deploy("owner", namespace="owners", gpus=1, cpu=7)
    cluster.wait(400)
    assert (len(cluster.evicted), len(borrower.running)) == (1, 2)


def test_a_gang_that_is_borrowed_in_part_goes_whole(cluster):
    cluster.add_nodes(gpus=8)
    cluster.add_team("small", guarantee=GPU_MIB)
    cluster.run("gang", 8, namespace="small", gpus=1, gang=True)
    cluster.run("owner", 2, namespace="owners", gpus=1)
    cluster.settle()
    assert len(cluster.evicted) == 8


@pytest.mark.parametrize(("mib", "evicted"), [(12000, ["borrower-0"]), (15000, [])])
def test_a_pod_grows_within_its_guarantee_at_a_borrowers_cost(cluster, mib, evicted):
    cluster.add_nodes()
    cluster.add_team("growers", guarantee=14000)
    cluster.add_team("borrowers", guarantee=0)
    growing = cluster.run("growing", namespace="growers", gpumem=6000)
    cluster.run("borrower", namespace="borrowers", gpumem=8000, grace=10)
    cluster.deploy("older", namespace="borrowers", gpumem=8000)
    cluster.wait(5)

    cluster.resize(growing.running[0], gpumem=mib)
    cluster.settle()

    assert (cluster.evicted, len(cluster.events("GPUResized"))) == (evicted, len(evicted))


def test_a_departments_guarantee_covers_its_teams(cluster):
    cluster.add_nodes(gpus=4)
    cluster.add_team("vision", parent="owners")
    cluster.add_team("speech", parent="owners")
    cluster.add_team("borrowers", weight=1)
    cluster.run("borrower", 4, namespace="borrowers", gpus=1)
    vision = cluster.run("vision", namespace="vision", gpus=1)
    speech = cluster.deploy("speech", 3, namespace="speech", gpus=1)
    cluster.settle()
    assert (len(vision.running), len(speech.running), len(cluster.evicted)) == (1, 1, 2)


def test_an_owner_reclaims_from_a_sibling_that_has_filled_their_departments_ceiling(cluster):
    cluster.add_nodes(3, gpus=2)
    cluster.add_team("research", quota=4 * GPU_MIB)
    for team in ("vision", "speech"):
        cluster.add_team(team, guarantee=2 * GPU_MIB, parent="research")
    sibling = cluster.deploy("sibling", 16, namespace="speech", gpumem=GPU_MIB // 2)
    cluster.wait(10)
    assert len(sibling.running) == 8

    cluster.run("owner", namespace="vision", gpus=2)
    cluster.settle()
    assert (len(sibling.running), len(cluster.evicted)) == (4, 4)


@pytest.mark.parametrize(("gpus", "evicted"), [(2, 1), (3, 0)])
def test_outsiders_preempt_one_another_within_the_room_that_is_left_to_them(cluster, gpus, evicted):
    cluster.add_nodes(gpus=4)
    cluster.store.remove("resourcequotas", ("owners", "gpus"))
    cluster.run("low", gpus, namespace="others", gpus=1)
    cluster.add_team("owners", guarantee=2 * GPU_MIB)
    urgent = cluster.deploy("urgent", namespace="more", gpus=1, priority=100)
    cluster.settle()
    assert len(cluster.evicted) == len(urgent.running) == evicted


def test_a_pool_grows_for_an_outsider_if_all_free_room_is_guaranteed(cluster):
    pool = {"gpus": [A10 | {"count": 2}], "cpu": "24", "memory": "512Gi", "maxNodes": 3}
    cluster.configure(pools={"grown": pool | {"nodeSelector": {"pool": "grown"}}})
    cluster.add_nodes(gpus=2)
    cluster.run("other", namespace="others", gpus=1)
    assert len(cluster.store.all("nodes")) == 2
