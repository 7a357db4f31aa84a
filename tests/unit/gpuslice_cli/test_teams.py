"""What quota and doctor make of a namespace's ResourceQuotas."""

import json

import pytest

from gpuslice.allocations.assignment import Assignment
from gpuslice.gpus.allocation import Load
from gpuslice.scheduling.loading import add_quotas, state_of
from gpuslice.scheduling.standings import demand_of, for_namespace, standings_of
from gpuslice.teams.accounts import plain_account
from gpuslice.teams.demand import Demand
from gpuslice.teams.standing import Amounts
from gpuslice_cli.doctor.guarantees import fleet_findings, namespace_findings
from gpuslice_cli.doctor.scheduler import ConfigMap, setting_findings
from gpuslice_cli.localcluster.manifests import DEPLOY, load
from tests.builders import container, inventory, pod, quota

MEMORY = "limits.gpuslice.io/gpumem"


def state_with(quotas, fleet=(), **loads):
    """Each other keyword is a namespace, with what it holds of the first GPU."""
    state = state_of(())
    for number, gpus in enumerate(fleet):
        state.ledger.set_inventory(f"n{number}", gpus)
    add_quotas(state, quotas)
    for name, (mib, cores) in loads.items():
        held = {"gpu-0": Load(mib, cores, 1)}
        state.ledger.allocate(name, Assignment("n0", held, account=plain_account(name)))
    return state


def team_of(quotas, use):
    (team,) = standings_of(state_with(quotas, team=use), ()).teams
    return team


def findings_of(quotas, fleet, namespace="", **loads):
    return list(fleet_findings(state_with(quotas, fleet, **loads).ledger.teams, namespace))


def test_the_smallest_guarantee_and_ceiling_count_and_narrower_limits_are_listed():
    quotas = [
        quota(name="a", hard={MEMORY: "64Gi", "limits.amd.com/gpumem": "1Gi"}, gpumem="16Gi"),
        quota(name="b", hard={MEMORY: "32Gi"}, gpumem="8Gi", gpucores="100"),
        quota(name="c", hard={MEMORY: "2Gi"}, scopes=["Terminating"]),
    ]
    team = team_of(quotas, (10240, 50))
    assert (team.guarantee, team.ceiling) == (Amounts(8192, 100), Amounts(32768, None))
    assert team.borrowed == Amounts(2048, 0)
    assert [(each.quota, each.most) for each in team.other_limits] == [("a", 1024), ("c", 2048)]


def test_a_guarantee_of_zero_borrows_everything_and_an_unreadable_one_nothing():
    assert team_of([quota(gpumem="0")], (4000, 30)).borrowed == Amounts(4000, 30)
    quotas = [quota(gpumem="0"), quota(name="bad", gpucores="many")]
    team = team_of(quotas, (4000, 30))
    assert team.guarantee == team.borrowed == Amounts()
    assert (
        "no guarantee, since the ResourceQuota bad has gpuslice.io/guaranteed-gpuc" in team.problem
    )


def test_pending_demand_keeps_parts_of_gpus_apart_from_sizes():
    with_init = {"initContainers": [container("fetch")]}
    pods = [
        pod(gpumem=4000, gpucores=30, gpus=2),
        pod(annotations={"gpuslice.io/gpumem.fetch": "3000"}, gpumem=1000, spec=with_init),
        pod(gpumem="50%"),
        pod(gpus=2),
        pod(gpumem="lots"),
        pod(),
    ]
    assert Demand.total(demand_of(state_of(()), asking) for asking in pods) == Demand(
        pods=4, memory_mib=11000, memory_gpus=2.5, cores=260, unclear_pods=1
    )


def test_guarantees_are_held_against_the_gpus_that_take_shares():
    fleet = [inventory(24000, 24000), inventory(24000, mode="dra")]
    fair = [quota("a", gpumem="24000", gpucores="200"), quota("b", gpumem="24000")]
    assert findings_of([*fair, quota("c", gpumem="1", gpucores="?")], fleet) == []

    too_many = [*fair, quota("c", gpumem="30000", gpucores="1"), quota("d", gpumem="0")]
    assert [(each.problem, each.subjects) for each in findings_of(too_many, fleet)] == [
        (
            "the guarantees add up to 78000Mi, but the fleet has 48000Mi",
            ["namespace/c", "namespace/a", "namespace/b"],
        ),
        (
            "the guarantees add up to 201 cores, but the fleet has 200 cores",
            ["namespace/a", "namespace/c"],
        ),
    ]
    assert [len(findings_of(too_many, fleet, name)) for name in "abd"] == [2, 1, 0]


@pytest.mark.parametrize(
    ("quotas", "checks"),
    [
        ([quota(gpumem="8Gi", hard={MEMORY: "8Gi"})], []),
        ([quota(gpumem="8Gi", hard={MEMORY: "1Gi"}, scopes=["Terminating"])], []),
        ([quota(gpumem="50%")], ["unreadable-guarantee"]),
        ([quota(gpumem="8Gi"), quota(hard={MEMORY: "4Gi"})], ["guarantee-above-ceiling"]),
        ([quota(weight="2,5")], ["unreadable-weight"]),
        ([quota(parent="Not a name")], ["unreadable-parent"]),
        ([quota(parent="a"), quota(name="more", parent="b")], ["unreadable-parent"]),
        ([quota(parent="team")], ["bad-parent"]),
        (
            [quota(parent="a"), quota("a", parent="team"), quota("b", parent="a")],
            ["bad-parent"] * 2,
        ),
        ([quota(parent="gone")], ["bad-parent"]),
        ([quota(parent=" Other ", weight=" 0.5")], []),
        ([quota(gpumem="8Gi"), quota("other", hard={MEMORY: "4Gi"})], []),
    ],
)
def test_a_namespaces_own_faults(quotas, checks):
    existing = {"team", "other", "a", "b"}
    assert [each.check for each in namespace_findings(quotas, {}, existing)] == checks


def test_doctor_names_the_namespaces_that_hold_guaranteed_room():
    quotas, fleet = [quota(gpumem="18000"), quota("lender", weight="1")], [inventory(24000)]
    assert findings_of(quotas, fleet, small=(1000, 0), large=(5000, 0), lender=(9000, 0)) == []
    (found,) = findings_of(quotas, fleet, small=(1000, 0), large=(9000, 0), lender=(9000, 0))
    assert found.subjects == ["namespace/large", "namespace/small"]
    assert "hold 4000Mi of the room that others are guaranteed" in found.problem


def test_a_department_is_shown_above_its_teams_with_their_sum():
    quotas = [quota("a", parent="z"), quota("b"), quota("c", parent="z"), quota("z", weight="3")]
    state = state_with(quotas, [inventory(24000)], a=(6000, 0), b=(6000, 0), c=(12000, 0))
    standings = standings_of(state, [("a", Demand(1, 500)), ("c", Demand(1, 700))])
    assert [
        (team.namespace, team.depth, team.allocated.memory_mib, team.pending.memory_mib)
        for team in standings.teams
    ] == [("b", 0, 6000, 0), ("z", 0, 18000, 1200), ("a", 1, 6000, 500), ("c", 1, 12000, 700)]
    (own,) = for_namespace(standings, state.ledger.teams, "a").teams
    assert (own.namespace, own.parent, own.fair_share.memory_mib) == ("a", "z", 6000)


@pytest.mark.parametrize(
    ("timeout", "is_enough"),
    [("30s", True), ("1m", True), ("0.5m", True), ("29s", False), ("900ms", False), (None, False)],
)
def test_the_scheduler_must_wait_as_long_as_a_gangs_bind(timeout, is_enough):
    (config,) = load(DEPLOY / "scheduler-config.yaml")
    del config["extenders"][0]["httpTimeout"]
    config["extenders"][0] |= {"httpTimeout": timeout} if timeout else {}
    found = list(setting_findings([ConfigMap({"config": json.dumps(config)})]))
    assert ["httpTimeout: 30s" in each.problem for each in found] == [True] * (not is_enough)
