"""What quota and doctor make of a namespace's ResourceQuotas."""

import json

import msgspec
import pytest

from gpuslice.teams.guarantees import Use
from gpuslice.teams.quota import ResourceQuota
from gpuslice.teams.standing import Amounts, Demand
from gpuslice_cli.doctor.guarantees import fleet_findings, namespace_findings
from gpuslice_cli.doctor.scheduler import ConfigMap, setting_findings
from gpuslice_cli.fleet.teams import demand_of, team_of
from gpuslice_cli.localcluster.manifests import DEPLOY, load
from tests.builders import container, inventory, pod

MEMORY = "limits.gpuslice.io/gpumem"


def quota(namespace="team", name="gpus", hard=None, scopes=(), **guaranteed):
    annotations = {f"gpuslice.io/guaranteed-{key}": text for key, text in guaranteed.items()}
    about = {"namespace": namespace, "name": name, "annotations": annotations}
    spec = {"hard": hard or {}, "scopes": list(scopes)}
    return msgspec.convert({"metadata": about, "spec": spec}, ResourceQuota)


def test_the_smallest_guarantee_and_ceiling_count_and_narrower_limits_are_listed():
    quotas = [
        quota(name="a", hard={MEMORY: "64Gi", "limits.amd.com/gpumem": "1Gi"}, gpumem="16Gi"),
        quota(name="b", hard={MEMORY: "32Gi"}, gpumem="8Gi", gpucores="100"),
        quota(name="c", hard={MEMORY: "2Gi"}, scopes=["Terminating"]),
    ]
    team = team_of("team", quotas, Use(10240, 50), None)
    assert (team.guarantee, team.ceiling) == (Amounts(8192, 100), Amounts(32768, None))
    assert team.borrowed == Amounts(2048, 0)
    assert [(each.quota, each.most) for each in team.other_limits] == [("a", 1024), ("c", 2048)]


def test_a_guarantee_of_zero_borrows_everything_and_an_unreadable_one_nothing():
    assert team_of("team", [quota(gpumem="0")], Use(4000, 30), None).borrowed == Amounts(4000, 30)
    quotas = [quota(gpumem="0"), quota(name="bad", gpucores="many")]
    team = team_of("team", quotas, Use(4000, 30), None)
    assert team.guarantee == team.borrowed == Amounts()
    assert team.problem.startswith("the ResourceQuota bad has gpuslice.io/guaranteed-gpucores")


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
    assert demand_of(pods) == Demand(
        pods=4, memory_mib=11000, memory_gpus=2.5, cores=260, unclear_pods=1
    )


def test_guarantees_are_held_against_the_gpus_that_take_shares():
    fleet = [inventory(24000, 24000), inventory(24000, mode="dra")]
    fair = [quota("a", gpumem="24000", gpucores="200"), quota("b", gpumem="24000")]
    assert list(fleet_findings([*fair, quota("c", gpumem="1", gpucores="?")], fleet)) == []

    too_many = [*fair, quota("c", gpumem="30000", gpucores="1"), quota("d", gpumem="0")]
    assert [(each.problem, each.subjects) for each in fleet_findings(too_many, fleet)] == [
        (
            "the guarantees add up to 78000Mi, but the fleet has 48000Mi",
            ["namespace/c", "namespace/a", "namespace/b"],
        ),
        (
            "the guarantees add up to 201 cores, but the fleet has 200 cores",
            ["namespace/a", "namespace/c"],
        ),
    ]
    assert [len(list(fleet_findings(too_many, fleet, name))) for name in "abd"] == [2, 1, 0]


@pytest.mark.parametrize(
    ("quotas", "checks"),
    [
        ([quota(gpumem="8Gi", hard={MEMORY: "8Gi"})], []),
        ([quota(gpumem="8Gi", hard={MEMORY: "1Gi"}, scopes=["Terminating"])], []),
        ([quota(gpumem="50%")], ["unreadable-guarantee"]),
        ([quota(gpumem="8Gi"), quota(hard={MEMORY: "4Gi"})], ["guarantee-above-ceiling"]),
        ([quota(gpumem="8Gi"), quota("other", hard={MEMORY: "4Gi"})], []),
    ],
)
def test_a_namespaces_own_faults(quotas, checks):
    assert [each.check for each in namespace_findings(quotas)] == checks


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
