"""The fault run's check of the placeholders can fail."""

import pytest

from benchmarks.faults.pools import placeholder_findings


def pod(node="", *, is_placeholder=False):
    about = {"annotations": {"gpuslice.io/gpumem": "1"}}
    spec = {"nodeSelector": {"pool": "node"}} | ({"nodeName": node} if node else {})
    about = {"labels": {"gpuslice.io/placeholder": "true"}} if is_placeholder else about
    return {"metadata": about, "spec": spec, "status": {"phase": "Pending"}}


KEEPING, ASKING = pod("node-0", is_placeholder=True), pod(is_placeholder=True)


@pytest.mark.parametrize(
    ("pods", "findings"),
    [
        ([pod("node-0"), KEEPING, pod(), ASKING, ASKING], set()),
        ([pod("node-0")], {"node-0 has shares and no placeholder"}),
        ([KEEPING], {"node-0 has a stray placeholder"}),
        ([pod("node-0"), KEEPING, KEEPING], {"node-0 has a stray placeholder"}),
        ([ASKING], {"node has a stray request"}),
        ([pod(), ASKING, ASKING, ASKING], {"node has a stray request"}),
    ],
)
def test_findings(pods, findings):
    assert placeholder_findings(pods) == findings
