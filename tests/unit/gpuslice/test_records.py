"""The one reader of allocations, and that all of its callers agree."""

import msgspec
import pytest

from gpuslice.allocations.assignment import assignment_of, loads_by_gpu
from gpuslice.allocations.holdings import holdings
from gpuslice.allocations.records import Unreadable, record_of
from gpuslice.objects.pod_details import PodDetails
from gpuslice.objects.vendors import AMD, NVIDIA
from nodeagent.core.shares import shares_of
from nodeagent.core.startcheck import Refusal, check_room, has_started
from nodeagent.loops.pod_cache import PodCache
from tests.builders import container, inventory, make_gpu, manifest, sidecar

GPUS = inventory(24000, 24000, make_gpu(vendor="amd"), make_gpu(vendor="amd")).gpus
SHARE = {"nvidia.com/gpu": 1, "nvidia.com/gpumem": 4000}
AMD_SHARE = {"amd.com/gpu": 1, "amd.com/gpumem": 4000, "amd.com/gpucores": 25}
WHOLE = "gpu-0,NVIDIA,24000,100:;"


def bound(annotations, limits=None, **spec):
    spec = {"nodeName": "a", "schedulerName": "hami-scheduler"} | spec
    return msgspec.convert(manifest("p", annotations, limits=limits, spec=spec), PodDetails)


def nvidia(record, limits=None, **spec):
    return bound({NVIDIA.record: record}, limits, **spec)


def ours(gpu, memory):
    grant = f'{{"gpu":"{gpu}","memoryMiB":{memory},"cores":0}}'
    return bound({"gpuslice.io/allocation": f'{{"version":1,"containers":{{"app":[{grant}]}}}}'})


def counted(pod):
    """By GPU, memory and cores, which the extender, the commands and the agent must agree on."""
    assignment = assignment_of(pod)
    assert not (assignment and assignment.fault)
    loads = loads_by_gpu(assignment, GPUS) if assignment else {}
    assert {each.gpu: each.load for each in holdings([pod], [], {"a": GPUS})} == loads
    if not isinstance(record_of(pod), Unreadable):
        shares = {each.gpu: each.pod_memory >> 20 for each in shares_of(pod, GPUS)}
        assert shares == {gpu: load.memory_mib for gpu, load in loads.items()}
    assert has_started(pod, [each.name for each in pod.all_containers]) == bool(loads)
    for gpu in (each.id for each in GPUS):
        if gpu in loads:
            with pytest.raises(Refusal, match="overbooked"):
                check_room(ours(gpu, 24001 - loads[gpu].memory_mib), [pod], GPUS)
        else:
            check_room(ours(gpu, 24000), [pod], GPUS)
    return {gpu: (load.memory_mib, load.cores) for gpu, load in loads.items()}


@pytest.mark.parametrize(
    "pod",
    [
        nvidia(WHOLE),
        nvidia("nonsense"),
        nvidia(WHOLE, {"nvidia.com/gpu": 0, "nvidia.com/gpumem": 4000}),
        nvidia(WHOLE, {"nvidia.com/priority": 1}),
        nvidia(WHOLE, AMD_SHARE),
        bound({AMD.record: "nonsense"}, SHARE),
        nvidia(WHOLE, SHARE, schedulerName="gpuslice"),
        nvidia(WHOLE, SHARE | {"gpuslice.io/share": 1}),
        nvidia(WHOLE, {"nvidia.com/gpu": 1}, schedulerName="default-scheduler"),
    ],
)
def test_pods_that_hami_cannot_have_placed(pod):
    assert record_of(pod) is None
    assert counted(pod) == {}


@pytest.mark.parametrize(
    ("record", "limits", "memory", "cores"),
    [
        ("gpu-0,NVIDIA,4000,0:;", SHARE, 4000, 0),
        (WHOLE, {"nvidia.com/gpu": 1}, 24000, 100),
        (WHOLE, {"nvidia.com/vgpu": 1}, 24000, 100),
        # With defaultCores, and with memoryFactor.
        ("gpu-0,NVIDIA,4000,30:;", SHARE, 4000, 30),
        ("gpu-0,NVIDIA,4096,0:;", {"nvidia.com/gpumem": 4}, 4096, 0),
        ("gpu-0,NVIDIA,12288,0:;", {"nvidia.com/gpumem-percentage": 50}, 12288, 0),
        # More than HAMi could have written.
        (WHOLE, {"nvidia.com/gpumem": 1000}, 1000, 0),
        ("gpu-0,NVIDIA,4000,90:;", SHARE | {"nvidia.com/gpucores": 10}, 4000, 10),
        ("gpu-0,NVIDIA,24000,0:;", {"nvidia.com/gpumem-percentage": 10}, 2400, 0),
        ("gpu-0,NVIDIA,9999999,0:;", {"nvidia.com/gpu": 1}, 24000, 0),
        ("gpu-0,NVIDIA,4000,0:gpu-1,NVIDIA,4000,0:;", SHARE, 4000, 0),
        ("gpu-0,NVIDIA,4000,0:;" * 5, SHARE, 4000, 0),
        ("gpu-0,NVIDIA,4000,0:" * 2, SHARE | {"nvidia.com/gpu": 2}, 4000, 0),
        ("nonsense", SHARE, 4000, 0),
        ("nonsense", {"nvidia.com/gpu": 1}, 24000, 100),
    ],
)
def test_a_record_counts_as_far_as_the_limits_allow(record, limits, memory, cores):
    assert counted(nvidia(record, limits)) == {"gpu-0": (memory, cores)}


@pytest.mark.parametrize("empty", [";;", ";", "", ",,0,0:;", ",,0,0:;,,0,0:;"])
def test_each_releases_entries_for_containers_with_no_gpu(empty):
    apps = [container("proxy"), container("app", SHARE)]
    pod = nvidia(f"{empty}gpu-1,NVIDIA,4000,0:;", containers=apps, initContainers=[container("i")])
    assert counted(pod) == {"gpu-1": (4000, 0)}


def test_init_containers_count_by_their_peak():
    inits = [sidecar("side", SHARE), container("init", SHARE | {"nvidia.com/gpumem": 9000})]
    record = "".join(f"gpu-0,NVIDIA,{memory},0:;" for memory in (4000, 9000, 4000))
    assert counted(nvidia(record, SHARE, initContainers=inits)) == {"gpu-0": (13000, 0)}


@pytest.mark.parametrize(
    ("record", "gpus"),
    [("gpu-3,MI300X,4000,76:;", ["gpu-3"]), ("node-0,MI300X,4000,76:;", ["gpu-2", "gpu-3"]),
     ("gpu-0,MI300X,4000,76:;", ["gpu-2", "gpu-3"]), ("nonsense", ["gpu-2"])],
)  # fmt: skip
def test_amd_ids(record, gpus):
    assert counted(bound({AMD.record: record}, AMD_SHARE)) == dict.fromkeys(gpus, (4000, 25))


def test_our_own_unreadable_record_is_empty_for_nobody():
    pod, pod_cache = bound({"gpuslice.io/allocation": "{"}, {"gpuslice.io/share": 1}), PodCache()
    assert "cannot be read" in assignment_of(pod).fault
    assert [each.gpu for each in holdings([pod], [], {"a": GPUS})] == [each.id for each in GPUS]
    assert has_started(pod, ["app"])
    pod_cache.changed(pod)
    assert pod_cache.with_gpus() == pod_cache.with_shares() == [pod]
