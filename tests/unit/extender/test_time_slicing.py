"""--time-slicing turns a count of GPUs into a part of each."""

import pytest
import typer

from extender.admission.rules.request import Context
from extender.options import Options
from gpuslice.objects import names
from gpuslice.runtime.options import parse_conventions
from tests.builders import container, manifest
from tests.unit.extender.admitting import admitted
from tests.unit.extender.test_kai import sizes, within

GPU, SHARED = "nvidia.com/gpu", "nvidia.com/gpu.shared"


def slicing(*items):
    return Context(parse_conventions(time_slicing=items))


@pytest.mark.parametrize("resource", [GPU, SHARED, "amd.com/gpu"])
@pytest.mark.parametrize(
    ("size", "mib"), [("4", 6000), (" 3 ", 7999), ("1", 24000), ("4Gi", 4096), ("10%", 2400)]
)
def test_a_count_of_one_is_one_slice(resource, size, mib):
    stored, warnings = admitted(manifest(limits={resource: 1}), slicing(f"{resource}={size}"))
    assert (sizes(stored), warnings) == ({"app": [mib]}, [])


def test_a_renamed_resource_leaves_the_plain_one_whole():
    spec = {"containers": [container("a", {SHARED: 1}), container("b", {GPU: 1})]}
    stored, _ = admitted(manifest(spec=spec), slicing(f"{SHARED}=4"))
    assert sizes(stored) == {"a": [6000], "b": [24000]}


@pytest.mark.parametrize(
    ("written", "expected"),
    [
        (manifest(limits={GPU: 1}, gpumem="100%"), {"app": [24000]}),
        (manifest(limits={GPU: 1, "nvidia.com/gpumem": 900}), {"app": [900]}),
        (manifest(limits={GPU: 1}, gpucores=100), {"app": [24000]}),
        (manifest(limits={GPU: 1}, gpucores=30), {"app": [6000]}),
        (manifest(limits={GPU: 1}, gpumem_limit="100%"), {"app": [6000]}),
        (manifest(limits={GPU: 0}), {}),
        (manifest(gpus=1), {"app": [24000]}),
    ],
)
def test_what_the_pod_states_comes_first(written, expected):
    stored, warnings = admitted(written, slicing(f"{GPU}=4"))
    assert (sizes(stored), warnings) == (expected, [])


def test_a_namespace_s_default_comes_before_the_slice():
    ranges = within(default={names.GPUMEM: "1000"}).ranges
    stored, _ = admitted(manifest(limits={GPU: 1}), slicing(f"{GPU}=4")._replace(ranges=ranges))
    assert sizes(stored) == {"app": [1000]}


def test_a_larger_count_is_a_slice_of_each_gpu_with_a_warning():
    stored, (warning,) = admitted(manifest(limits={GPU: 2}), slicing(f"{GPU}=4"))
    assert (sizes(stored), "25% of each of 2" in warning) == ({"app": [6000, 6000]}, True)


@pytest.mark.parametrize("later", [(), (f"{GPU}=2",)])
def test_an_admitted_pod_keeps_its_size_when_the_setting_changes(later):
    stored, _ = admitted(manifest(limits={GPU: 1}), slicing(f"{GPU}=4"))
    assert admitted(stored, slicing(*later))[0] == stored


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        *(({"time_slicing": [f"{GPU}={n}"]}, "replicas") for n in ("", "0", "4000", "0.25", "4m")),
        ({"time_slicing": ["4"]}, "replicas"),
        ({"time_slicing": ["nvidia.com/gpumem=4"]}, "is not one of"),
        ({"time_slicing": [f"{GPU}=4"], "manage_whole_gpu_pods": False}, "vendor's plugin"),
    ],
)
def test_an_unclear_setting_is_refused(options, cause):
    with pytest.raises(typer.BadParameter, match=cause):
        Options(**options)
