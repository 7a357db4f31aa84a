import pytest

from gpuslice.model.footprint import footprint_in, footprint_of
from tests.builders import container, pod, sidecar


@pytest.mark.parametrize(
    ("cpu", "memory", "wanted"),
    [
        ("250m", "1Gi", (250, 1024)),
        (2, "2G", (2000, 1908)),
        ("0.1", "131072Ki", (100, 128)),
        ("1e1", "1610612736000m", (10000, 1536)),
        ("many", "8Ei", (0, 1 << 30)),
    ],
)
def test_quantities(cpu, memory, wanted):
    assert footprint_in({"cpu": cpu, "memory": memory}) == wanted


def test_a_pod_s_peak_and_overhead():
    def cpu(amount):
        return {"resources": {"requests": {"cpu": amount}}}

    spec = {
        "initContainers": [sidecar("side", **cpu(1)), container("init", **cpu(6))],
        "containers": [container("a", **cpu(2)), container("b", **cpu(2))],
        "overhead": {"cpu": "250m"},
    }
    assert footprint_of(pod(spec=spec)).cpu_milli == 7250
    assert footprint_of(pod(spec=spec | cpu(10))).cpu_milli == 10250
