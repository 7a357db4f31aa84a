import pytest

from gpuslice.gpus.allocation import (
    Allocation,
    Grant,
    Load,
    UnreadableAllocation,
    peak_loads,
    read_allocation,
)
from tests.builders import container, pod, sidecar

STORED = '{"version":1,"containers":{"app":[{"gpu":"GPU-1","memoryMiB":4000,"cores":30}]}}'


def test_the_stored_format():
    allocation = Allocation(1, {"app": [Grant("GPU-1", 4000, 30)]})
    assert allocation.encode() == STORED
    assert read_allocation(pod(allocation=STORED)) == allocation


@pytest.mark.parametrize(
    ("record", "cause"),
    [
        ("", "truncated"),
        (STORED.replace('"version":1', '"version":2'), "version"),
        (STORED.replace("4000", "-4000"), "memoryMiB"),
        (STORED.replace(',"cores":30', ""), "cores"),
        (STORED.replace("app", "other"), "container"),
        ('{"version":1,"containers":{}}', "no GPU"),
    ],
)
def test_unreadable_records(record, cause):
    with pytest.raises(UnreadableAllocation, match=cause):
        read_allocation(pod(allocation=record))


def test_a_sidecar_counts_beside_later_init_containers_only():
    spec = {"initContainers": [container("early"), sidecar("side"), container("late")]}
    grants = {
        "early": [Grant("a", 7000, 0)],
        "side": [Grant("a", 2000, 10)],
        "late": [Grant("a", 6000, 0), Grant("b", 6000, 0)],
        "app": [Grant("a", 1000, 20)],
    }
    assert peak_loads(Allocation(1, grants), pod(spec=spec).phases()) == {
        "a": Load(8000, 30, 2),
        "b": Load(6000, 0, 1),
    }
