"""The fault run notices evictions in vain, and pods that are placed against their rules."""

import json

import pytest

from benchmarks.faults.racks import HOST, NODES, WITH_A_PORT, ZONE, rule
from benchmarks.faults.rules import broken_rules, evictions_in_vain


def pod(name, node=None, gpu=0, spec=None, **about):
    about |= {"name": name, "labels": {"role": name.partition("-")[0]}, "annotations": {}}
    spec = {"containers": [{"name": "app"}], **(spec or {})}
    if node is not None:
        spec["nodeName"] = f"racks-{node}"
        record = {"containers": {"app": [{"gpu": f"gpu-{gpu}"}]}}
        about["annotations"]["gpuslice.io/allocation"] = json.dumps(record)
    return {"metadata": about, "spec": spec}


STAYS, VICTIM = pod("filler-0", 0), pod("filler-1", 0, gpu=1)
IN_VAIN = {"filler-1 was evicted in vain"}


@pytest.mark.parametrize(
    ("after", "findings"),
    [
        ([VICTIM, pod("worker")], set()),
        ([pod("worker", 0, gpu=1)], set()),
        ([pod("worker")], IN_VAIN),
        ([pod("worker", 1, gpu=1)], IN_VAIN),
        ([pod("filler-1", 0, gpu=1, deletionTimestamp="soon"), pod("worker")], IN_VAIN),
    ],
)
def test_a_victims_gpu_must_go_to_another_pod(after, findings):
    assert evictions_in_vain([STAYS, VICTIM], [STAYS, *after]) == findings


@pytest.mark.parametrize(
    ("spec", "right", "wrong", "finding"),
    [
        (WITH_A_PORT, 1, 0, "shares a host port"),
        (rule("podAntiAffinity", HOST), 1, 0, "is beside a pod that it must avoid"),
        (rule("podAntiAffinity", ZONE), 2, 1, "is beside a pod that it must avoid"),
        (rule("podAffinity", ZONE), 1, 2, "is away from a pod that it must be near"),
    ],
)
def test_each_rule_is_checked(spec, right, wrong, finding):
    others = [STAYS, pod("worker-0", 0, spec=spec), pod("worker-2", spec=spec)]
    assert broken_rules([*others, pod("worker-1", right, spec=spec)], NODES) == set()
    assert broken_rules([*others, pod("worker-1", wrong, spec=spec)], NODES) == {
        f"worker-0 {finding}",
        f"worker-1 {finding}",
    }
