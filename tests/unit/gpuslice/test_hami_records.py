import pytest

from gpuslice.gpus.allocation import UnreadableAllocation
from gpuslice.hami.allocation import read_within_limits
from gpuslice.objects.vendors import AMD, NVIDIA
from tests.builders import container, pod

ONE_GPU = {"containers": [container(limits={"nvidia.com/gpu": 1})]}
SPEC = {
    "initContainers": [container("init")],
    "containers": [
        container("proxy"),
        container("app", {"nvidia.com/gpu": 2, "nvidia.com/gpucores": 30}),
    ],
}
TWO_GPUS = "GPU-a,NVIDIA,3000,30:GPU-b,NVIDIA,3000,30:;"


def read(key, record, spec):
    containers = read_within_limits(pod(annotations={key: record}, spec=spec)).allocation.containers
    return {name: [(g.gpu, g.memory_mib, g.cores) for g in got] for name, got in containers.items()}


@pytest.mark.parametrize("empty_entries", [";;", ";", ""])
def test_each_releases_record_finds_its_container(empty_entries):
    grants = [("GPU-a", 3000, 30), ("GPU-b", 3000, 30)]
    assert read(NVIDIA.record, empty_entries + TWO_GPUS, SPEC) == {"app": grants}


def test_a_mig_slice_counts_on_its_gpu():
    assert read(NVIDIA.record, "GPU-a[1-2],NVIDIA,10240,0:;", ONE_GPU) == {
        "app": [("GPU-a", 10240, 0)]
    }


@pytest.mark.parametrize(("limits", "cores"), [({"amd.com/gpucores": 25}, 25), ({}, 100)])
def test_amds_compute_units_are_not_taken_for_percent(limits, cores):
    spec = {"containers": [container(limits={"amd.com/gpu": 1} | limits)]}
    assert read(AMD.record, "n-0,MI300X,8000,76:;", spec) == {"app": [("n-0", 8000, cores)]}


@pytest.mark.parametrize("record", ["GPU-a", "GPU-a,NVIDIA,-1,0:;", "GPU-a,NVIDIA,4Gi,0:;", "{}"])
def test_what_is_not_a_record_never_counts_as_nothing(record):
    with pytest.raises(UnreadableAllocation):
        read(NVIDIA.record, record, ONE_GPU)
