"""A resize reaches the limit that a running process meets."""

import pytest

from tests.debian import debian_source
from tests.node.amdgpu import strix_halo_with_hip
from tests.node.environment import gpu_container
from tests.node.gpu_programs import HIP
from tests.node.workload import Workload
from tests.waiting import eventually

OK, REFUSED = "0", "2"
needs_debian = pytest.mark.skipif(not debian_source(), reason="needs Debian's packages")


@pytest.mark.parametrize("vendor", ["nvidia", pytest.param("amd", marks=needs_debian)])
async def test_a_process_gets_more_and_then_less_with_no_restart(env, vendor):
    program, settings = (), {"graceSeconds": 0.5}
    if vendor == "nvidia":
        env.host.install_nvidia()
        env.host.add_nvidia()
    else:
        program = HIP, await strix_halo_with_hip(env)
        settings["procDir"] = f"{env.host.root}/proc"
    await env.start_agent(gpus=1, **settings)
    size = (await env.inventory())["cards"][0]["memoryMiB"]
    pod = await Workload.in_pod(env, "pod", *program, gpumem=4000)
    assert await pod.ask("plain 6000") == REFUSED

    await env.answer("resize", "pod", "--gpumem=8000")

    async def gets_it():
        return await pod.ask("plain 6000") == OK

    await eventually(gets_it)
    await env.create("neighbour", gpumem=size - 3000)
    await env.refusal("neighbour")
    await pod.uses(6000)

    await env.gpuslice(
        "resize", "pod", "--gpumem=3000", "--timeout=0.1", "-n", env.namespace, status=1
    )
    assert await pod.stays()
    assert (await pod.ask("sizes")).startswith("2000 ")
    await env.refusal("neighbour")

    assert await pod.ask("free") == OK
    await env.bound("neighbour")
    # The room was freed only after the limit had fallen.
    assert await pod.ask("plain 6000") == REFUSED
    assert await pod.ask("plain 3000") == OK
    await env.report("neighbour")
    assert (await env.get("pod"))["status"]["containerStatuses"][0]["restartCount"] == 0


async def test_a_container_that_restarts_is_told_its_new_size(env, route):
    env.host.install_nvidia()
    env.host.add_nvidia()
    await env.start_agent(gpus=1)
    await env.create("looping", gpumem=4000, spec={"containers": [gpu_container(then="exit 1")]})
    await env.report("looping")
    await env.answer("resize", "looping", "--gpumem=8000")
    runs = (await env.get("looping"))["status"]["containerStatuses"][0]["restartCount"]
    assert (await env.report("looping", run=runs + 2)).env["GPUSLICE_MEMORY_MIB"] == "8000"
