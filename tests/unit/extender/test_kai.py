"""KAI Scheduler's annotations as requests."""

import copy

import msgspec
import pytest

from extender.admission.rules.edits import judge_edit
from extender.admission.rules.request import NO_CONTEXT, Context
from gpuslice.explain.changes import Spelling
from gpuslice.gpus.request import RequestError
from gpuslice.objects import names
from gpuslice.objects.pod import Pod
from gpuslice.objects.pod_details import PodDetails
from gpuslice.requests.conventions import Conventions
from gpuslice.requests.limit_ranges import LimitRange, Ranges
from gpuslice.requests.parsing import read_request
from tests.builders import container, manifest
from tests.unit.extender.admitting import admitted

HALF = {"gpu-fraction": "0.5"}
OF_KAI = {"schedulerName": "kai-scheduler"}
TAKEN_OVER = Context(Conventions(taken_over_schedulers=["kai-*"]))


def sizes(stored):
    """By container, the MiB on each GPU of 24000."""
    request = read_request(msgspec.convert(stored, Pod))
    return {c.name: [c.memory.on(24000)] * c.gpus for c in request.containers} if request else {}


def within(**item):
    limit_range = {"spec": {"limits": [{"type": "Container", **item}]}}
    return Context(ranges=Ranges.of([msgspec.convert(limit_range, LimitRange)], {}))


@pytest.mark.parametrize(
    ("annotations", "mib"),
    [
        *(({"gpu-fraction": text}, [12000]) for text in ("0.5", ".5", " 0.50 ", "5e-1", "50%")),
        ({"gpu-fraction": "0.07"}, [1680]),
        ({"gpu-fraction": "0.3333333333"}, [7999]),
        ({"gpu-memory": "2000"}, [2000]),
        ({"gpu-memory": "2Gi"}, [2048]),
        ({"gpu-memory": "2000000"}, [2_000_000]),
        (HALF | {"gpu-fraction-num-devices": "2"}, [12000, 12000]),
        ({"gpu-memory": "2000", "gpu-fraction-num-devices": "3"}, [2000] * 3),
    ],
)
def test_the_size_is_that_of_kai(annotations, mib):
    written = manifest(annotations=annotations)
    stored, warnings = admitted(written)
    assert (sizes(stored), sizes(written), warnings) == ({"app": mib}, {"app": mib}, [])
    assert stored["spec"]["schedulerName"] == "gpuslice"


@pytest.mark.parametrize(
    ("annotations", "limits", "cause"),
    [
        *(
            ({"gpu-fraction": text}, None, "below 1")
            for text in ("0", "1", "1.5", "0,5", "", "NaN")
        ),
        *(({"gpu-memory": text}, None, r"\(MiB\)") for text in ("0", "-1", "0.5", "")),
        (HALF | {"gpu-fraction-num-devices": "0"}, None, "at least 1"),
        (HALF | {"gpu-memory": "2000"}, None, "needs one of"),
        ({"gpu-fraction-num-devices": "2"}, None, "needs one of"),
        (HALF, {"nvidia.com/gpu": 1}, "no nvidia.com/gpu"),
        (HALF | {"gpu-fraction-container-name": "ap"}, None, "container-name.*Write one of app"),
    ],
)
def test_what_kai_refuses_is_refused(annotations, limits, cause):
    with pytest.raises(RequestError, match=cause):
        admitted(manifest(annotations=annotations, limits=limits))


@pytest.mark.parametrize("named", [None, "second", "setup"])
def test_the_share_goes_to_the_named_container_or_the_first(named):
    spec = {
        "initContainers": [container("setup")],
        "containers": [container("first"), container("second")],
    }
    annotations = HALF | ({"gpu-fraction-container-name": named} if named else {})
    assert sizes(admitted(manifest(annotations=annotations, spec=spec))[0]) == {
        named or "first": [12000]
    }


def test_a_pod_of_kai_s_scheduler_is_ours_only_if_that_is_taken_over():
    written = manifest(annotations=HALF, spec=OF_KAI)
    assert (admitted(written)[0], sizes(written)) == (written, {})
    stored, warnings = admitted(written, TAKEN_OVER)
    assert (sizes(stored), warnings) == ({"app": [12000]}, [])
    assert stored["spec"]["schedulerName"] == "gpuslice"


@pytest.mark.parametrize(("more", "vendors"), [({}, ("nvidia",)), ({"vendor": "amd"}, ("amd",))])
def test_the_gpu_is_nvidia_s_unless_the_pod_says_otherwise(more, vendors):
    stored, _ = admitted(manifest(annotations=HALF, gpucores=30, **more))
    (request,) = read_request(msgspec.convert(stored, Pod)).containers
    assert (request.selector.vendors, request.cores) == (vendors, 30)


def test_a_pod_that_also_states_a_gpumem_gets_that():
    stored, (warning,) = admitted(manifest(annotations={"gpu-memory": "plenty"}, gpumem=4000))
    assert (sizes(stored), warning[:21]) == ({"app": [4000]}, "gpu-memory is ignored")


def test_a_pod_that_was_admitted_without_them_keeps_its_request():
    stored, _ = admitted(manifest(limits={"nvidia.com/gpu": 1}))
    stored["metadata"]["annotations"] |= HALF
    assert sizes(stored) == {"app": [24000]}


def test_a_backup_of_a_resized_pod_keeps_the_size_and_the_count():
    stored, _ = admitted(manifest(annotations=HALF | {"gpu-fraction-num-devices": "2"}))
    stored["metadata"]["annotations"][names.GPUMEM] = "4000"
    assert sizes(admitted(stored)[0]) == {"app": [4000, 4000]}


def test_a_limit_range_bounds_them_and_its_default_does_not_replace_them():
    default = {names.GPUMEM: "1000"}
    written = manifest(annotations={"gpu-memory": "2000"}, limits=default)
    stored, warnings = admitted(written, within(default=default))
    assert (sizes(stored), warnings) == ({"app": [2000]}, [])

    edited = copy.deepcopy(stored)
    edited["metadata"]["annotations"]["gpu-memory"] = "9000"
    pods = [msgspec.convert(each, PodDetails) for each in (edited, stored)]
    assert (judge_edit(*pods, NO_CONTEXT), sizes(edited)) == ([], {"app": [9000]})
    with pytest.raises(RequestError, match="asks for 9000 MiB"):
        judge_edit(*pods, within(max={names.GPUMEM: "8000"}))


@pytest.mark.parametrize(
    ("annotations", "amount", "advice"),
    [
        ({"gpu-memory": "9000"}, names.GPUMEM, 'gpu-memory: "3"'),
        (HALF, names.GPUMEM, 'gpu-memory: "3" in place of gpu-fraction'),
        (HALF | {"gpu-fraction-num-devices": "4"}, names.GPUS, 'gpu-fraction-num-devices: "3"'),
    ],
)
def test_advice_is_in_kai_s_words(annotations, amount, advice):
    pod = msgspec.convert(admitted(manifest(annotations=annotations))[0], Pod)
    assert Spelling(pod).of_amount("app", amount, 3) == advice
