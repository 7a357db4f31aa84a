"""The mix finds each of these faults when it is planted."""

import pytest

from gpuslice.allocations.moves import MovesConfigMap
from gpuslice.objects.pod import Pod
from gpuslice.scheduling.actions.reclaim import Reclaimer
from gpuslice.scheduling.placement.node_check import NodeCheck
from gpuslice.scheduling.victim_rules import VictimRule
from tests.simulation.mix import run_mix

pytestmark = pytest.mark.slow

FAULTS = {
    "plans ignore host ports": (
        (Pod, "host_ports", ()),
        ["priorities", "gangs", "rules"],
        "evicted in vain|still waits",
    ),
    "plans ignore affinity and spread": (
        (NodeCheck, "has_rules_about_pods", False),
        ["priorities", "gangs", "rules"],
        "evicted in vain|still waits|no end to evictions",
    ),
    "plans ignore the CPU of other plans": (
        (NodeCheck, "lacking", lambda *_: set()),
        ["priorities", "cpu"],
        "evicted in vain",
    ),
    "the next leader knows no plan": (
        (MovesConfigMap, "plans", []),
        ["priorities", "gangs", "crashes"],
        "split gang|evicted in vain",
    ),
    "a guarantee reclaims nothing": (
        (Reclaimer, "rules_for", lambda *_: ()),
        ["guarantees"],
        "waits within its guarantee",
    ),
    "a victim goes without its gang": (
        (VictimRule, "with_gang_members", lambda _, victims: list(victims)),
        ["priorities", "gangs"],
        "split gang",
    ),
}


@pytest.mark.parametrize(("planted", "features", "finding"), FAULTS.values(), ids=FAULTS)
def test_the_mix_finds_it(monkeypatch, planted, features, finding):
    with monkeypatch.context() as patch:
        patch.setattr(*planted)
        failures = ((seed, run_mix(seed, 20, features).failure) for seed in range(150))
        seed, failure = next((each for each in failures if each[1]), (None, None))
    assert failure
    with pytest.raises(AssertionError, match=finding):
        raise failure
    assert not run_mix(seed, 20, features).failure
