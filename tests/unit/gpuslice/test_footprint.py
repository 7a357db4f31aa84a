import msgspec
import pytest

from gpuslice.objects.pod import Pod
from gpuslice.objects.pod_details import PodDetails
from gpuslice.objects.resources import footprint_in, footprint_of, requests_of
from tests.builders import container, manifest, pod, sidecar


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


@pytest.mark.parametrize("kind", [Pod, PodDetails])
@pytest.mark.parametrize("level", ["container", "sidecar", "pod"])
@pytest.mark.parametrize(
    ("asked", "allocated", "applied", "pending", "wanted"),
    [
        (1, 1, 8, "", 8),
        (1, 8, 1, "", 8),
        (8, 1, 1, "Deferred", 8),
        (900, 2, 1, "Infeasible", 2),
        (1, 1, 1, "", 1),
    ],
)
def test_a_resize_counts_as_the_scheduler_counts_it(
    kind, level, asked, allocated, applied, pending, wanted
):
    """As PodRequests of k8s.io/component-helpers does with UseStatusResources."""
    requests = {"resources": {"requests": {"memory": f"{asked}Gi"}}}
    reported = {
        "allocatedResources": {"memory": f"{allocated}Gi"},
        "resources": {"requests": {"memory": f"{applied}Gi"}},
    }
    spec, status = {
        "container": (
            {"containers": [container(**requests)]},
            {"containerStatuses": [{"name": "app", **reported}]},
        ),
        "sidecar": (
            {"initContainers": [sidecar("side", **requests)]},
            {"initContainerStatuses": [{"name": "side", **reported}]},
        ),
        "pod": (requests, {"containerStatuses": [{"name": "app"}], **reported}),
    }[level]
    if pending:
        status["conditions"] = [{"type": "PodResizePending", "status": "True", "reason": pending}]
    resized = msgspec.convert(manifest(spec=spec) | {"status": status}, kind)
    assert footprint_of(resized).ram_mib == wanted << 10
    assert requests_of(resized)["memory"] == wanted << 30
