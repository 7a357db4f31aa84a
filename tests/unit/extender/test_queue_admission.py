"""No pod in a queue is allocated more than the example's configuration makes Kueue charge."""

import msgspec
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from extender.admission.rules.request import Context
from gpuslice.allocations.arrangement import arrange, options_of
from gpuslice.gpus.allocation import peak_loads
from gpuslice.gpus.request import RequestError
from gpuslice.objects import names
from gpuslice.objects.pod import Pod
from gpuslice.objects.resources import number_in
from gpuslice.objects.units import MIB
from gpuslice.requests.gangs import KUEUE_COUNT, KUEUE_GROUP
from gpuslice.requests.limit_ranges import LimitRange, Ranges, entries_of
from gpuslice.requests.parsing import read_request
from gpuslice.teams import kueue
from gpuslice.teams.accounts import Use
from gpuslice_cli.localcluster import manifests
from tests.builders import container, inventory, make_gpu, manifest, sidecar
from tests.seeds import examples
from tests.unit.extender.admitting import admitted

(CONFIGURATION,) = manifests.load(manifests.DEPLOY / "examples/kueue/configuration.yaml")
GPUS = inventory(*[make_gpu(8192, isolation="mig")] * 2, *[8192] * 6).gpus
SIZE = {names.GPUMEM: "4Gi"}


def of_a_job(*args, **kwargs):
    content = manifest("p", *args, **kwargs)
    content["metadata"]["labels"] = {kueue.POD_SET: "main"}
    return content


def gated(*args, **kwargs):
    content = manifest("p", *args, **kwargs)
    content["spec"]["schedulingGates"] = [{"name": kueue.GATE}]
    return content


def charged(content):
    """As Kueue's applyResourceTransformations does it."""
    pod, totals = msgspec.convert(content, Pod), {names.GPUMEM: 0, names.GPUCORES: 0}
    stated = {}
    for each in pod.all_containers:
        for key, text in each.resources.limits.items():
            stated.setdefault(key, {})[each.name] = int(number_in(text))
    sums = {key: pod.peak(amounts) for key, amounts in stated.items()}
    for rule in CONFIGURATION["resources"]["transformations"]:
        for key, factor in rule.get("outputs", {}).items():
            times = sums.get(rule["multiplyBy"], 1) * number_in(factor)
            totals[key] += sums.get(rule["input"], 0) * times
    return Use(totals[names.GPUMEM] / MIB, totals[names.GPUCORES])


def allocated(content, free=(8192,) * 8):
    """On GPUs with that many MiB free. Nothing if it does not fit."""
    if not (request := read_request(msgspec.convert(content, Pod))):
        return Use()
    options = {each.name: options_of(each, GPUS) for each in request.containers}
    rooms = [(mib, 100, GPUS[0].max_containers) for mib in free]
    outcome = arrange(request, GPUS, options, rooms, 100).outcome
    return (
        Use() if isinstance(outcome, str) else Use.of(peak_loads(outcome, request.phases).values())
    )


def optional(choices):
    values = {key: st.sampled_from(own) for key, own in choices.items()}
    return st.fixed_dictionaries({}, optional=values)


ours = {names.GPUS: [1, 2], names.GPUMEM: ["1Gi", "3Gi", "8Gi", 2000], names.GPUCORES: [0, 30, 100]}
hami = {"nvidia.com/gpu": [1, 2], "nvidia.com/gpumem": [1024, 3072], "nvidia.com/gpucores": [20]}
limits = st.one_of(
    optional(ours).map(lambda own: SIZE | own),
    optional(hami).map(lambda own: {"nvidia.com/gpumem": 2048} | own),
    optional({"nvidia.com/gpu": [2], names.GPUMEM: ["1Gi"]}),
)
annotations = st.just({}) | optional({names.GPUS: [2], names.GPUCORES: [30], names.GPUMEM: [4096]})
specs = st.fixed_dictionaries(
    {
        "containers": st.tuples(st.builds(container, st.just("app"), limits))
        | st.tuples(*(st.builds(container, st.just(name), limits) for name in ("app", "other"))),
        "initContainers": st.lists(
            st.builds(container, st.sampled_from("ab"), limits)
            | st.builds(sidecar, st.just("c"), limits),
            max_size=2,
            unique_by=lambda each: each["name"],
        ),
    }
)
free = st.lists(st.sampled_from([0, 2048, 4096, 8192, 8192]), min_size=8, max_size=8)


@settings(max_examples=examples(250))
@given(annotations, specs, free)
def test_no_pod_is_allocated_more_than_its_charge(annotations, spec, free):
    template, plain = of_a_job(annotations, spec=spec), gated(annotations, spec=spec)
    for written in (template, plain):
        try:
            stored, _ = admitted(written)
        except RequestError:
            continue
        charge, got = charged(stored if written is plain else written), allocated(stored, free)
        assert min(charge.minus(got)) >= 0
        if written is plain and got.memory_mib and not spec["initContainers"]:
            assert charge == got


@pytest.mark.parametrize(
    ("asks", "words"),
    [
        ({"gpumem": "25%"}, "for 25% of a GPU"),
        ({"limits": {"nvidia.com/gpumem-percentage": 25}}, "for 25% of a GPU"),
        ({"limits": {"nvidia.com/gpu": 1}}, "for 100% of a GPU"),
        ({"limits": {"nvidia.com/gpumem": 0}}, "for 100% of a GPU"),
        ({"limits": SIZE, "gpumem_limit": "8Gi"}, "memory above its share"),
        ({"limits": SIZE, "isolation": "required"}, "a whole MIG instance"),
    ],
)
def test_what_cannot_be_charged_is_refused_only_in_a_queue(asks, words):
    for content in (of_a_job(**asks), gated(**asks)):
        with pytest.raises(RequestError, match=words):
            admitted(content)
    assert read_request(msgspec.convert(admitted(manifest(**asks))[0], Pod))


@pytest.mark.parametrize(
    ("asks", "remedy"),
    [
        ({"gpumem": "4Gi"}, "gpus: 1, gpuslice.io/gpumem: 4096Mi}"),
        ({"limits": {names.GPUMEM: 4000}}, "gpumem: 4000Mi}"),
        ({"limits": SIZE | {"nvidia.com/gpu": 2}}, "gpus: 2, gpuslice.io/gpumem: 4096Mi}"),
        ({"limits": SIZE, "gpucores": 30}, "gpuslice.io/gpucores: 30}"),
    ],
)
def test_a_template_that_was_charged_too_little_is_told_which_limits_to_write(asks, remedy):
    with pytest.raises(RequestError, match=f"Kueue has charged.*{remedy}"):
        admitted(of_a_job(**asks))


def test_a_stateful_set_is_charged_by_its_template_and_a_deployment_by_its_pods():
    with pytest.raises(RequestError, match="Kueue has charged 0 MiB"):
        admitted(gated({kueue.PARENT: "statefulset"}, gpumem="4Gi"))
    stored, _ = admitted(gated({kueue.PARENT: "deployment"}, gpumem="4Gi"))
    assert charged(stored) == (4096, 0)


def test_rounding_and_an_init_container_that_reuses_the_gpu_cost_nothing():
    spec = {"initContainers": [container("init", {names.GPUMEM: "1Gi"})]}
    stored, _ = admitted(of_a_job(limits={names.GPUMEM: "4G"}, spec=spec))
    assert allocated(stored) == (3815, 0)


def test_a_group_s_pod_has_its_limits_before_kueue_gates_it():
    group = {KUEUE_GROUP: "a", KUEUE_COUNT: 2}
    assert charged(admitted(manifest("p", group, gpumem="4Gi"))[0]) == (4096, 0)
    assert allocated(admitted(manifest("p", group, gpumem="25%"))[0]) == (2048, 0)


def test_a_limit_range_s_count_of_0_does_not_cancel_the_charge():
    default = {names.GPUMEM: "2Gi", names.GPUS: "0"}
    item = {"type": "Container", "default": default, "defaultRequest": default}
    ranges = Ranges(entries_of(msgspec.convert({"spec": {"limits": [item]}}, LimitRange), {}))
    spec = {"containers": [container(name, default) for name in ("app", "other", "logs")]}
    asks = {names.GPUCORES: 10, f"{names.GPUMEM}.other": "1Gi"}
    stored, _ = admitted(gated(asks, spec=spec), Context(ranges=ranges))
    assert charged(stored) == allocated(stored) == (3072, 10)
    for count in (0, 1):
        with pytest.raises(RequestError, match=r"charged 0 MiB.*the LimitRange's default"):
            admitted(of_a_job(limits=SIZE | {names.GPUS: count}), Context(ranges=ranges))
