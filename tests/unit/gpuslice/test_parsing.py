import pytest

from gpuslice.gpus.request import RequestError, Selector
from gpuslice.objects.units import WHOLE_GPU, Memory
from gpuslice.requests.parsing import read_request
from gpuslice.requests.syntax import wants_limiter
from tests.builders import container, pod, sidecar

NVIDIA, AMD = Selector(vendors=("nvidia",)), Selector(vendors=("amd",))


def read(asking):
    warnings = []
    return read_request(asking, manage_whole_gpus=True, warn=warnings.append), warnings


@pytest.mark.parametrize(
    "asking",
    [
        pod(gpumem=4000, gpucores=30),
        pod(annotations={"gpumem": "4k", "gpucores": "30%"}),
        pod(annotations={"nvidia.com/gpumem": 4000, "nvidia.com/gpucores": 30}),
        pod(annotations={"gpuslice.io/gpumem.app": "4000Mi", "gpuslice.io/gpucores.app": 30}),
        pod(limits={"nvidia.com/gpu": 1, "nvidia.com/gpumem": "4k", "nvidia.com/gpucores": 30}),
        pod(limits={"amd.com/gpumem": 4000, "amd.com/gpucores": 30}),
        pod(gpumem="4000Mi", limits={"nvidia.com/gpumem": "4k", "nvidia.com/gpucores": 30}),
    ],
)
def test_every_spelling_means_the_same(asking):
    request, warnings = read(asking)
    (app,) = request.containers
    assert (app.name, app.gpus, app.memory, app.cores) == ("app", 1, Memory(mib=4000), 30)
    assert warnings == []


@pytest.mark.parametrize(
    ("limits", "gpus", "memory", "cores", "selector"),
    [
        ({"nvidia.com/gpu": 2}, 2, WHOLE_GPU, None, NVIDIA),
        ({"nvidia.com/gpumem": 0}, 1, WHOLE_GPU, None, NVIDIA),
        ({"nvidia.com/gpumem": "4Gi"}, 1, Memory(mib=4096), None, NVIDIA),
        ({"nvidia.com/gpumem-percentage": 50}, 1, Memory(millionths=500_000), None, NVIDIA),
        (
            {"nvidia.com/gpumem-percentage": 50, "nvidia.com/gpumem": 3000},
            *(1, Memory(mib=3000), None, NVIDIA),
        ),
        ({"nvidia.com/gpucores": 150}, 1, WHOLE_GPU, 100, NVIDIA),
        ({"amd.com/gpu": 2, "amd.com/gpumem": 3000}, 2, Memory(mib=3000), None, AMD),
        ({"amd.com/gpu": 1, "nvidia.com/gpu": 0}, 1, WHOLE_GPU, None, AMD),
        ({"gpuslice.io/share": 1}, 1, WHOLE_GPU, None, Selector()),
    ],
)
def test_resource_limits(limits, gpus, memory, cores, selector):
    (app,) = read(pod(limits=limits))[0].containers
    assert (app.gpus, app.memory, app.cores, app.selector) == (gpus, memory, cores, selector)


@pytest.mark.parametrize(
    "asking",
    [pod(), pod(limits={"nvidia.com/gpu": 0, "nvidia.com/gpumem": 4000}), pod(policy="spread")],
)
def test_pods_that_ask_for_nothing(asking):
    assert read(asking)[0] is None


def test_a_whole_gpu_pod_is_ours_only_by_setting_or_if_it_addresses_us():
    limits = {"nvidia.com/gpu": 1}
    assert read_request(pod(limits=limits)) is None
    assert read_request(pod(limits=limits), manage_whole_gpus=True)
    assert read_request(pod(limits=limits, model="T4"))


def test_containers_and_their_phases():
    spec = {
        "initContainers": [
            container("early"),
            sidecar("side"),
            container("late"),
            container("cpu"),
        ],
        "containers": [container("app"), container("helper"), container("logs")],
    }
    asks = {f"gpuslice.io/gpumem.{name}": 1000 for name in ("early", "side", "late", "helper")}
    request, _ = read(pod(annotations=asks, gpumem=2000, gpumem_limit="50%", spec=spec))
    assert [each.name for each in request.containers] == ["early", "side", "late", "app", "helper"]
    assert request.phases == ({"early"}, {"side", "late"}, {"side", "app", "helper"})
    limited = {each.name: each.memory_limit for each in request.containers if each.memory_limit}
    assert limited == {"app": Memory(millionths=500_000)}


@pytest.mark.parametrize(
    ("asking", "words"),
    [
        (pod(gpumem="4000m"), ['gpuslice.io/gpumem: "4000m"', "thousandths", '"4Gi"']),
        (pod(annotations={"gpucores": "0.5"}), ['gpucores: "0.5"', '"30"']),
        (pod(gpumemory=4000), ['gpuslice.io/gpumemory: "4000"', "mean gpuslice.io/gpumem:"]),
        (pod(annotations={"GPUSlice.io/gpumem": 1}), ["mean gpuslice.io/gpumem:"]),
        (pod(annotations={"gpuslice.io/gpumem.ap": 1}), ["no such container", "gpumem.app"]),
        (pod(annotations={"gpuslice.io/model.app": "T4"}), ["whole pod"]),
        (pod(gpumem=4000, annotations={"gpumem": "4Gi"}), ['"4000"', '"4Gi"', "disagree"]),
        (pod(gpus=2, limits={"nvidia.com/gpu": 1}), ["nvidia.com/gpu", "disagree"]),
        (pod(vendor="amd", limits={"nvidia.com/gpu": 1}), ["gpuslice.io/vendor", "disagree"]),
        (pod(limits={"amd.com/gpu": 1, "nvidia.com/gpu": 1}), ["two vendors"]),
        (pod(limits={"nvidia.com/gpumem-percentage": 101}), ['"101"', "whole GPU"]),
        (pod(limits={"amd.com/gpucores": 101}), ['"101"', "100"]),
        (pod(gpus=0), ["at least 1"]),
        (pod(gpus=257), ["at most 256"]),
        (pod(gpumem="8Gi", gpumem_limit="4Gi"), ["less than the share"]),
        (pod(gpumem_limit="4Gi"), ["less than the share", "whole GPU"]),
        (pod(gpumem=4000, vendor="intel"), ['"intel"', '"nvidia"']),
        (pod(gpumem=4000, model="A100|H100"), ["commas"]),
        (pod(gpumem=4000, model="*"), ["no letter or digit"]),
        (pod(gpumem=4000, policy="tight"), ['"tight"', '"binpack"']),
        (pod(gpumem=4000, moved_limits="[]"), ["moved-limits", "Remove it"]),
        (
            pod(spec={"containers": [container(f"c{n}", {"amd.com/gpu": 1}) for n in range(65)]}),
            ["65 containers", "64"],
        ),
    ],
)
def test_refusals_name_the_key_the_value_and_the_cure(asking, words):
    with pytest.raises(RequestError) as refusal:
        read(asking)
    assert [word for word in words if word not in str(refusal.value)] == []


@pytest.mark.parametrize(
    ("asking", "words"),
    [
        (pod(gpumem=4), 'means 4 MiB. For GiB, write "4Gi"'),
        (pod(gpucores=30), "allocates the whole GPU's memory"),
        (pod(model="T4"), "allocates a whole GPU"),
    ],
)
def test_likely_slips_are_admitted_with_a_warning(asking, words):
    request, (warning,) = read(asking)
    assert request
    assert words in warning


@pytest.mark.parametrize(
    ("asks", "model", "allowed"),
    [
        ({"model": "A10"}, "NVIDIA A10", True),
        ({"model": "A10"}, "NVIDIA A100-SXM4-80GB", False),
        ({"model": " h100 , a100 ,"}, "NVIDIA A100-SXM4-80GB", True),
        ({"model": "A100 80GB"}, "NVIDIA A100-SXM4-80GB", True),
        ({"model": "A100 80GB"}, "NVIDIA A100-SXM4-40GB", False),
        ({"exclude_model": "a10"}, "NVIDIA A100", True),
        ({"model": "NVIDIA", "exclude_model": "a100"}, "NVIDIA A100", False),
        ({"vendor": "NVIDIA, AMD"}, "NVIDIA A100", True),
        ({"vendor": "AMD"}, "NVIDIA A100", False),
    ],
)
def test_selectors(asks, model, allowed):
    (app,) = read(pod(gpumem=4000, **asks))[0].containers
    assert app.selector.allows_model("nvidia", model) == allowed


@pytest.mark.parametrize(
    ("text", "wanted"), [(" Off", False), ("false", False), ("on", True), ("", True)]
)
def test_opting_out_of_the_limiter(text, wanted):
    asking = pod(gpumem=4000, limiter=text)
    assert read_request(asking)
    assert wants_limiter(asking.metadata.annotations) == wanted


def test_an_unclear_opt_out_is_refused():
    with pytest.raises(RequestError, match='limiter: "of": neither on nor off'):
        read_request(pod(gpumem=4000, limiter="of"))
