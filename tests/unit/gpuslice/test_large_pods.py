"""The work for a pod grows no faster than the pod, and input past a limit is refused."""

import sys
import tracemalloc

import msgspec
import pytest
from hypothesis import given
from hypothesis import strategies as st

from extender.admission.rules.pods import admit
from extender.watches.claims import gpu_claims_of
from gpuslice.allocations.assignment import assignment_of
from gpuslice.allocations.claims import Claimed, portions
from gpuslice.gpus.allocation import Allocation, Grant, peak_loads, pod_loads
from gpuslice.gpus.request import RequestError, Selector, model_words
from gpuslice.objects.pod_details import PodDetails
from gpuslice.objects.resources import footprint_of
from gpuslice.requests.parsing import read_request
from tests.builders import container, inventory, manifest, on_claim, pod, sidecar
from tests.large_pods import with_long_selectors, with_many_annotations, with_many_containers

RECORD = '{"version":1,"containers":{"app":[{"gpu":"gpu-0","memoryMiB":1,"cores":0}]}}'


def decoded(content):
    return msgspec.convert(content, PodDetails)


def admitted(content):
    return admit(decoded(content), manage_whole_gpus=False)


def cost_of(work):
    """Calls and peak memory, which unlike time are the same on a busy machine."""
    calls = []
    tracemalloc.start()
    sys.setprofile(lambda *_: calls.append(None))
    try:
        work()
    finally:
        sys.setprofile(None)
        _, peak = tracemalloc.get_traced_memory()
        tracemalloc.stop()
    return len(calls), peak


def of_claim(large):
    return list(portions("c", Claimed("r", "gpu-0", 24000, 0, 24000), [large]))


@pytest.mark.parametrize("work", [read_request, footprint_of, assignment_of, of_claim])
def test_four_times_the_containers_cost_about_four_times_as_much(work):
    def cost(each):
        asks = {"gpuslice.io/gpumem": 4000, "gpuslice.io/allocation": RECORD}
        content = with_many_containers(each, asks, resourceClaims=on_claim("c")["resourceClaims"])
        for app in content["spec"]["containers"]:
            app["resources"] = app.get("resources", {}) | {"claims": [{"name": "c"}]}
        large = decoded(content)
        return cost_of(lambda: work(large))

    assert all(large < 7 * small for small, large in zip(cost(100), cost(400), strict=True))


def test_containers_and_replicas_share_one_selector_that_remembers():
    first, second = (read_request(decoded(with_long_selectors())) for _ in range(2))
    (selector,) = {
        id(c.selector): c.selector for c in first.containers + second.containers
    }.values()
    gpus = inventory(24000, 24000).gpus

    def ask():
        assert list(map(selector.allows, gpus)) == [True, False]
        assert not selector.allows_model("nvidia", "Tesla T4")
        assert str(selector).startswith("vendor nvidia or amd and model a10 or y0")

    ask()
    assert cost_of(ask)[0] < 60


@given(st.lists(st.text("aA1 -_,ß", max_size=5), max_size=3), st.text("aA1 -_ß", max_size=8))
def test_a_model_matches_if_it_has_all_the_words_of_an_entry(entries, model):
    matches = any(model_words(entry) <= model_words(model) for entry in entries)
    assert Selector(excluded_models=tuple(entries)).allows_model("amd", model) != matches


@given(st.lists(st.tuples(st.sampled_from("sia"), st.sampled_from("xy"), st.integers(0, 9))))
def test_the_peak_in_one_pass_is_that_of_the_phases(containers):
    spec, grants = {"initContainers": [], "containers": []}, {}
    for number, (role, gpu, memory) in enumerate(containers):
        made = (sidecar if role == "s" else container)(f"c{number}")
        spec["containers" if role == "a" else "initContainers"].append(made)
        grants |= {f"c{number}": [Grant(gpu, memory, memory)]} if memory else {}
    own, allocation = pod(spec=spec), Allocation(1, grants)
    expected = peak_loads(allocation, own.phases())
    assert pod_loads(allocation, own) == peak_loads(allocation, own.phases(grants)) == expected
    on_x = {name: grant.memory_mib for name, (grant,) in grants.items() if grant.gpu == "x"}
    assert own.peak(on_x) == (expected["x"].memory_mib if on_x else 0)


def test_warnings_are_few():
    assert len(admitted(with_many_annotations()).warnings) == 32


def test_input_past_a_limit_is_refused():
    def naming(count):
        apps = [container(f"c{n}", {"nvidia.com/gpu": 0}) for n in range(count)]
        return manifest(gpumem=4000, spec={"containers": apps})

    assert admitted(naming(256)).gpu_containers == ("c0",)
    assert admitted(manifest(model="a" * 16_384)).gpu_containers
    for content, words in (
        (naming(257), "257 containers name a GPU resource; the most in one pod is 256"),
        (with_long_selectors(3000), "ask for a GPU; the most in one pod is 64"),
        (manifest(model="a" * 16_385), "longer than 16384 characters"),
    ):
        with pytest.raises(RequestError, match=words):
            admitted(content)


async def test_too_many_claims_are_refused_before_any_is_read():
    claims = on_claim(*(f"c{n}" for n in range(65)))
    with pytest.raises(RequestError, match="65 resourceClaims; the most is 64"):
        await gpu_claims_of(None, "test", decoded(manifest(spec=claims)), {})
