"""The check before a container starts, and the kubelet's record that it begins with."""

import json

import pytest

from gpuslice.runtime.errors import Failure
from nodeagent.core.startcheck import Refusal, check_room, grants_of
from nodeagent.kubelet.checkpoint import FILE, read_holders
from tests.builders import container, inventory, make_gpu, pod

GPUS = inventory(make_gpu(10000, max_containers=3), 10000).gpus


def holding(memory, cores=0, gpu="gpu-0", init=None):
    shares = {"app": [{"gpu": gpu, "memoryMiB": memory, "cores": cores}]}
    if init:
        shares["first"] = [{"gpu": gpu, "memoryMiB": init, "cores": 0}]
    record = json.dumps({"version": 1, "containers": shares})
    return pod(allocation=record, spec={"initContainers": [container("first")]})


@pytest.mark.parametrize(
    ("started", "cause"),
    [
        ([holding(6001)], "10001 of 10000 MiB"),
        ([holding(1, init=7000)], "11000 of 10000 MiB"),
        ([holding(1, cores=71)], "101% of its cores"),
        ([holding(1)] * 3, "4 containers, where it takes 3"),
        ([pod(allocation="{")], "cannot be read"),
    ],
)
def test_no_room(started, cause):
    with pytest.raises(Refusal, match=cause):
        check_room(holding(4000, 30), started, GPUS)


def test_an_exclusive_gpu_is_full_and_an_exact_fit_is_not():
    check_room(holding(4000, 30), [holding(6000, 70, init=6000), holding(1, gpu="gpu-1")], GPUS)
    with pytest.raises(Refusal, match="2 containers, where it takes 1"):
        check_room(holding(1), [holding(1, cores=100)], GPUS)


def test_a_container_that_the_record_leaves_out():
    with pytest.raises(Refusal, match="no share for container first"):
        grants_of(holding(1), "first", GPUS)


@pytest.mark.parametrize(
    "content",
    [
        '{"Data": {"Entries": []}}',
        '{"Data": {"PodDeviceEntries": [{"PodUID": "u", "DeviceIDs": ["slot-0"]}]}}',
        "",
    ],
)
def test_a_checkpoint_of_an_unknown_shape(tmp_path, content):
    (tmp_path / FILE).write_text(content)
    with pytest.raises(Failure, match="whose format may have changed"):
        read_holders(tmp_path)
