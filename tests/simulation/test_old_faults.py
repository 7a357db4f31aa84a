"""The mix finds each of these faults, which the product once had, when it is put back."""

import pytest

from gpuslice.allocations.moves import MovesConfigMap
from gpuslice.objects.pod import Pod
from gpuslice.scheduling.placement.node_check import NodeCheck
from gpuslice.scheduling.ranker import Ranker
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
        "evicted in vain|still waits",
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
    "a guarantee frees no CPU": (
        (Ranker, "crowded_nodes", lambda *_: frozenset()),
        ["guarantees", "cpu"],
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
    monkeypatch.setattr(*planted)
    failures = (run_mix(seed, 20, features).failure for seed in range(150))
    failure = next(filter(None, failures), None)
    assert failure
    with pytest.raises(AssertionError, match=finding):
        raise failure
