import pytest

from benchmarks.faults.injection import ROUNDS_FOR_ALL
from benchmarks.faults.rounds import fault_run
from tests.cluster.conftest import needs_host_names


@pytest.mark.system
@needs_host_names
async def test_each_trouble_once(tmp_path):
    checker = await fault_run(tmp_path, seed=1, rounds=ROUNDS_FOR_ALL, pods_a_round=60)
    assert checker.findings == set()
    assert len(checker.placed) > 200
    assert checker.preempted
    assert checker.reservations
    assert checker.reclaimed
    assert checker.gangs.bound
    assert checker.moved == checker.rule_cases == ROUNDS_FOR_ALL
    assert checker.nodes_asked_for
    assert len(checker.resized) > 10
    assert len(checker.instances) > 10
