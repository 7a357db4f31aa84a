"""The fault run's checker excuses a pod only for reserved GPUs, and keeps those to their cap."""

import contextlib

import pytest
from aiohttp import web

from benchmarks.faults.checker import Checker
from gpuslice.kube import paths
from gpuslice.runtime.serving import Address, serve
from tests.builders import manifest

GPU_NODES = [
    {
        "metadata": {"name": node},
        "spec": {"cards": [{"id": f"gpu-{n}", "memoryMiB": 24000} for n in range(10)]},
    }
    for node in "ab"
]


def pending(name, second, priority=0, **asks):
    pod = manifest(name, spec={"priority": priority}, **asks) | {"status": {"phase": "Pending"}}
    pod["metadata"] |= {"namespace": "test", "creationTimestamp": f"2026-01-01T00:00:0{second}Z"}
    return pod


def small(second=1, priority=0):
    """It fits only on gpu-0 of a."""
    pod = pending("small", second, priority, gpumem=1000, gpu_id="gpu-0")
    pod["spec"]["nodeSelector"] = {"kubernetes.io/hostname": "a"}
    return pod


LARGE = pending("large", 1, gpumem=24001)


class StubApi:
    def __init__(self, pods):
        self._lists = {paths.PODS: pods, paths.GPU_NODES: GPU_NODES}

    async def get(self, path, kind):
        return {"items": self._lists[path]}


@contextlib.asynccontextmanager
async def checker_of(pods, reserved, leads=1):
    async def metrics(_):
        lines = [f'gpuslice_gpu_reserved{{node="{n}",gpu="gpu-{gpu}"}} 1' for n, gpu in reserved]
        return web.Response(text="\n".join([f"gpuslice_leader {leads}", *lines]))

    application = web.Application()
    application.add_routes([web.get("/", metrics)])
    async with serve(application, Address("127.0.0.1", 0)) as address:
        checker = Checker(StubApi(pods), GPU_NODES, [], [f"http://{address}"])
        checker._check(pods)
        yield checker


@pytest.mark.parametrize(
    ("pod", "reserved", "leads", "is_excused"),
    [
        (small(second=2), ["a0"], 1, True),
        (small(second=1), ["a0"], 1, True),
        (small(second=2), ["a1", "b0"], 1, False),
        (small(second=2), ["a0"], 0, False),
        (small(second=0), ["a0"], 1, False),
        (small(second=2, priority=1), ["a0"], 1, False),
    ],
    ids=["later", "as-old", "other-gpus", "standby", "older", "higher-priority"],
)
async def test_a_pod_that_fits(pod, reserved, leads, is_excused):
    async with checker_of([LARGE, pod], reserved, leads) as checker:
        await checker.await_placement(0)
    assert checker.findings == (set() if is_excused else {"pod small fits, but was left waiting"})


@pytest.mark.parametrize(
    ("gpus", "reserved", "is_allowed"),
    [
        (1, ["a0", "b0"], True),
        (1, ["a0", "a1", "a2"], False),
        (3, ["a0", "a1", "a2"], True),
        (3, ["a0", "a1", "b0"], False),
    ],
)
async def test_a_tenth_of_the_gpus_or_one_pods(gpus, reserved, is_allowed):
    async with checker_of([pending("large", 1, gpumem=24001, gpus=gpus)], reserved) as checker:
        await checker.await_placement(0)
    assert checker.findings == (set() if is_allowed else {"3 of 20 GPUs were reserved at once"})


async def test_a_reservation_that_outlives_its_pod():
    async with checker_of([], ["a0"]) as checker:
        await checker.await_no_reservation(0)
    assert checker.findings == {"gpu-0 of a stayed reserved for no pod"}
