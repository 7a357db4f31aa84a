"""The tree of teams, their fair shares and their history."""

import math
import random

import pytest

from gpuslice.teams.accounts import GpuType, Use, plain_account
from gpuslice.teams.entitlements import entitlement_in
from gpuslice.teams.fair_shares import FairShares
from gpuslice.teams.history import KEY, History, HistoryConfigMap
from gpuslice.teams.registry import Teams
from gpuslice.teams.tree import MOST_LEVELS
from tests.builders import inventory, quota

FLEET_MIB = 100_000


def teams_with(*quotas):
    teams = Teams()
    teams.count_gpus(inventory(FLEET_MIB).gpus, 1)
    for own in quotas:
        teams.set_quotas(own.metadata.namespace, [own])
    return teams


def take(teams, namespace, mib):
    teams.charge(plain_account(namespace), [(GpuType("nvidia", "A10"), (mib, 0, 1))], 1)


@pytest.mark.parametrize(
    ("text", "weight"), [("2", 2), (" 2.0 ", 2), (".5", 0.5), ("+3", 3), ("0", 0), ("2\n", 2)]
)
def test_a_weight_as_people_write_it(text, weight):
    assert entitlement_in([quota(weight=text)]).weight == weight


@pytest.mark.parametrize("model", ["h100", "H100", "h100-80gb", "80GB_h100"])
def test_a_model_is_matched_by_whole_words(model):
    teams = teams_with(quota(**{f"gpumem_{model.replace('_', '-')}": "1Gi"}))
    (words,) = teams.tree.of("team").guarantees
    assert GpuType("nvidia", "NVIDIA H100 80GB HBM3").is_model(words)
    assert not GpuType("nvidia", "NVIDIA GH100 80GB").is_model(words)


def test_a_cycle_or_a_chain_without_end_harms_only_its_own_teams():
    chain = [quota(f"t{n}", parent=f"t{n + 1}") for n in range(3 * MOST_LEVELS)]
    cycle = [quota("a", parent="b"), quota("b", parent="a"), quota("child", parent="a")]
    tree = teams_with(*chain, *cycle, quota("sound", parent="top")).tree
    assert [tree.line_of(name) for name in ("a", "b", "child", "sound")] == [
        ("a",),
        ("b",),
        ("child", "a"),
        ("sound", "top"),
    ]
    assert max(len(tree.line_of(f"t{n}")) for n in range(3 * MOST_LEVELS)) == MOST_LEVELS
    assert {"a", "b", "t0"} <= tree.cut.keys()
    assert not {"child", "sound"} & tree.cut.keys()


def test_a_team_that_moves_takes_its_use_to_its_new_department():
    teams = teams_with(quota("team", parent="old"), quota("other", parent="old"))
    take(teams, "team", 500)
    before = teams.copy()
    teams.set_quotas("team", [quota("team", parent="new")])
    assert [teams.use_of(name).memory_mib for name in ("old", "new")] == [0, 500]
    assert before.use_of("old").memory_mib == 500


def test_a_departments_guarantee_is_not_counted_twice_against_outsiders():
    teams = teams_with(
        quota("research", gpumem=30_000),
        quota("vision", parent="research", gpumem=20_000),
        quota("speech", parent="product", gpumem=10_000, gpumem_a10=4000),
    )
    limits = teams.allowance(plain_account("outsider")).limits
    assert {limit.model: left for limit, left in limits} == {"": 60_000, "a10": 96_000}


@pytest.mark.parametrize("seed", range(200))
def test_the_shares_use_the_fleet_and_keep_every_guarantee_and_ceiling(seed):
    chance, quotas, guarantees, ceilings = random.Random(seed), [], {}, {}
    for name in "abcdefgh":
        guarantees[name], ceilings[name] = chance.choice([0, 9000]), chance.choice([20_000, 10**6])
        stated = {"parent": chance.choice(["", *(own.metadata.namespace for own in quotas)])}
        stated |= {"weight": chance.choice([0, 0.5, 1, 7]), "gpumem": guarantees[name]}
        quotas.append(quota(name, hard={"limits.gpuslice.io/gpumem": ceilings[name]}, **stated))
    teams = teams_with(*quotas)
    teams.past = {name: (chance.choice([0, 50_000]), 0) for name in guarantees}
    pending = {name: Use(chance.choice([0, 5000, FLEET_MIB])) for name in guarantees}

    shares = FairShares(teams, pending, FLEET_MIB)

    fair = {name: share.fair * FLEET_MIB for name, share in shares.of_pods.items()}
    assert all(fair[name] <= pending[name].memory_mib + 1 for name in fair)
    assert sum(fair.values()) == pytest.approx(min(shares.top.wants, 1) * FLEET_MIB, abs=1)
    for name, ceiling in ceilings.items():
        share, line = shares.of(name), teams.tree.line_of(name)
        assert share.fair * FLEET_MIB <= ceiling + 1
        if all(ceilings[department] > FLEET_MIB for department in line[1:]):
            assert share.fair * FLEET_MIB >= min(guarantees[name], share.wants * FLEET_MIB) - 1


def test_the_past_fades_by_half_in_each_half_life_however_often_it_is_sampled():
    start = History().advanced(1000, 100, {"a": Use(8000, 100)})
    often = start
    for second in range(1001, 1101):
        often = often.advanced(second, 100, start.use)
    ended = start.advanced(1100, 100, {})
    assert often.past["a"] == pytest.approx(ended.past["a"]) == (4000, 50)
    assert ended.advanced(1200, 100, {}).past["a"] == (2000, 25)
    assert ended.advanced(9000, 100, {}).past == ended.advanced(1101, 0, {}).past == {}


def test_the_history_of_any_cluster_fits_its_config_map_and_the_largest_users_stay():
    use = {f"{number:063}": Use(number * 12345, number) for number in range(20_000)}
    text = History().advanced(0, 100, use).advanced(7, 100, use).encode({})
    assert len(text) < 1 << 20
    assert math.isfinite(HistoryConfigMap(data={KEY: text}).history.past[max(use)][0])
    assert HistoryConfigMap(data={KEY: text[:-9]}).history == History()
