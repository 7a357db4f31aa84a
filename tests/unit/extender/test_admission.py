"""Admission gives one answer, however often it is called and whatever comes in between."""

import copy
import json

import msgspec
from hypothesis import given, settings
from hypothesis import strategies as st

from extender.admission.rules.pods import admit
from extender.admission.rules.request import Context
from gpuslice.gpus.request import RequestError
from gpuslice.objects import names
from gpuslice.objects.pod import Pod
from gpuslice.requests.limit_ranges import LimitRange, Ranges, entries_of
from gpuslice.requests.parsing import read_request, slots_of
from tests.builders import container, manifest
from tests.seeds import examples
from tests.unit.extender.admitting import patched

MEMORY, CORES, COUNT = "nvidia.com/gpumem", "nvidia.com/gpucores", "nvidia.com/gpu"

limits = st.fixed_dictionaries(
    {},
    optional={
        COUNT: st.sampled_from([0, 1, 2]),
        MEMORY: st.sampled_from([2000, 8000]),
        names.GPUCORES: st.just(30),
    },
)
apps = st.dictionaries(
    st.sampled_from(["istio-proxy", "app", "worker"]), st.just({}) | limits, min_size=1
)
annotations = st.fixed_dictionaries(
    {}, optional={names.GPUMEM: st.just(8000), names.MODEL: st.just("A10")}
)
defaults = st.fixed_dictionaries(
    {}, optional={MEMORY: st.just("2000"), CORES: st.just("10"), COUNT: st.sampled_from("01")}
)
injected = st.builds(container, st.just("mesh"), st.sampled_from([{}, {names.GPUMEM: 500}]))


def managed_fields(pod):
    containers = {
        f'k:{{"name":"{each["name"]}"}}': {
            "f:resources": {
                "f:limits": {f"f:{key}": {} for key in each.get("resources", {}).get("limits", ())}
            }
        }
        for each in pod["spec"]["containers"]
    }
    return msgspec.Raw(json.dumps([{"fieldsV1": {"f:spec": {"f:containers": containers}}}]))


def after(steps, written, default, sidecar):
    """The request once the API server has taken these steps, or None if it refuses the pod."""
    item = {"type": "Container", "default": default, "defaultRequest": default}
    ranges = Ranges(entries_of(msgspec.convert({"spec": {"limits": [item]}}, LimitRange), {}))
    context, pod = (
        Context(ranges=ranges, managed_fields=managed_fields(written)),
        copy.deepcopy(written),
    )
    for step in steps.split():
        containers = pod["spec"]["containers"]
        if step == "inject":
            containers.insert(0, copy.deepcopy(sidecar))
        elif step == "default":
            for each in containers:
                own = each.setdefault("resources", {})
                own["limits"] = own["requests"] = default | own.get("limits", {})
        else:
            decoded = msgspec.convert(pod, Pod)
            try:
                done = admit(decoded, manage_whole_gpus=True, context=context)
            except RequestError:
                return None
            assert step == "admit" or done.patch == []
            pod = patched(pod, done.patch)
    admitted = msgspec.convert(pod, Pod)
    request = read_request(admitted, manage_whole_gpus=True)
    asking = request.containers if request else ()
    assert [each.name for each in asking] == slots_of(admitted)
    return asking


@settings(max_examples=examples(400))
@given(apps, annotations, defaults, injected)
def test_the_order_of_webhooks_does_not_matter(apps, annotations, default, sidecar):
    containers = [container(name, own) for name, own in apps.items()]
    written = manifest(annotations=annotations, spec={"containers": containers})
    orders = (
        "default inject admit default admit again",
        "default admit inject default admit again",
    )
    before, later = (after(steps, written, default, sidecar) for steps in orders)
    assert before == later
    mesh = [(each.memory.mib, each.gpus) for each in before or () if each.name == "mesh"]
    assert mesh == [(500, 1)] * bool(before and "resources" in sidecar)
