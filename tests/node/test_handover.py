"""Each container starts with the GPU that it was allocated, and with no other."""

import asyncio

import pytest

from gpuslice.kube import paths
from tests.cluster.environment import grants
from tests.node.environment import gpu_container
from tests.waiting import eventually


async def prove(env, name, container="app", run=0):
    """What the container saw from inside is what its pod's record says."""
    seen = await env.report(name, container, run)
    allocated = grants(await env.get(name), container)
    minors = {gpu.id: gpu.minor for gpu in env.host.nvidia.gpus}
    assert seen.devices == {f"/dev/nvidia{minors[grant['gpu']]}" for grant in allocated}
    for variable, field in (("GPUS", "gpu"), ("MEMORY_MIB", "memoryMiB"), ("CORES", "cores")):
        assert seen.env[f"GPUSLICE_{variable}"] == ",".join(str(each[field]) for each in allocated)
    assert seen.env["NVIDIA_VISIBLE_DEVICES"] == "void"
    assert seen.libraries == {"/usr/lib/libcuda.so.1"}
    return seen


@pytest.mark.parametrize("pods", [8, pytest.param(32, marks=pytest.mark.slow)])
async def test_a_burst_across_an_agent_kill_and_a_kubelet_restart(env, route, pods):
    env.host.install_nvidia()
    env.host.add_nvidia(143000, "NVIDIA H200", count=8)
    await env.start_agent(gpus=8)
    assert {gpu["memoryMiB"] for gpu in (await env.inventory())["cards"]} == {143000}

    containers = {}

    def create(number):
        name, memory = f"p{number}", 30000 + number
        spec, more = {}, {}
        if number % 8 == 1:
            spec = {
                "containers": [gpu_container(), gpu_container("second"), gpu_container("plain")]
            }
            more = {"gpuslice.io/gpumem.second": 1000 + number}
        elif number % 8 == 2:
            spec = {"initContainers": [gpu_container("first", then="true")]}
            more = {"gpuslice.io/gpumem.first": 2000 + number}
        elif number % 16 == 3:
            spec = {"containers": [gpu_container(then="exit 1")]}
        elif number % 8 == 4:
            memory, more = 3000 + number, {"gpuslice.io/gpus": 2}
        containers[name] = ["app", *(key.rpartition(".")[2] for key in more if "gpumem" in key)]
        return env.create(name, more, gpumem=memory, gpucores=number % 7, spec=spec)

    await asyncio.gather(*map(create, range(pods)))
    await env.settled(bound=pods, waiting=0)
    # Once the kubelet has admitted a pod, it no longer needs the agent in order to keep it.
    await env.admitted()
    env.node.stop("agent")
    await env.restart_agent()
    for name, names in containers.items():
        for container in names:
            await prove(env, name, container)
    plain = await env.report("p1", "plain")
    assert (plain.devices, plain.libraries, "GPUSLICE_GPUS" in plain.env) == (set(), set(), False)

    # A new agent needs the API server, which is paused while the kubelet starts.
    await eventually(env.agent_is_ready)
    before = {pod["metadata"]["name"]: pod["status"] for pod in await env.all()}
    await env.restart_kubelet()
    await env.has_slots(256)
    runs = before["p3"]["containerStatuses"][0]["restartCount"]
    await prove(env, "p3", run=runs + 3)
    await env.create("late", gpumem=500)
    await prove(env, "late")
    for pod in await env.all():
        assert pod["status"]["phase"] != "Failed", pod["status"]
    assert len(env.specs()) == sum(map(len, containers.values())) + 1

    await env.api.call("DELETE", env.pods)
    await eventually(lambda: not env.specs(), 120)


async def test_pods_that_arrive_in_reverse_bind_order(env):
    await env.give_pods_a_controller()
    env.host.install_nvidia()
    env.host.add_nvidia(31000, count=2)
    await env.start_agent(gpus=2)
    # A kubelet that starts admits its pods in the order of their creation.
    gated = {"schedulingGates": [{"name": "test"}], "containers": [gpu_container(then="exit 1")]}
    large = await env.create("a-large", gpumem=30480, spec=gated)

    async def small_is_younger():
        made = await env.create("b-small", gpumem=1024)
        if made["metadata"]["creationTimestamp"] > large["metadata"]["creationTimestamp"]:
            return True
        return await env.delete("b-small")

    async with env.hung_kubelet():
        await eventually(small_is_younger)
        await env.bound("b-small")
        await env.api.patch(paths.named(env.pods, "a-large"), {"spec": {"schedulingGates": None}})
        await env.bound("a-large")

    small, large = await prove(env, "b-small"), await prove(env, "a-large", run=1)
    assert (small.env["GPUSLICE_MEMORY_MIB"], large.env["GPUSLICE_MEMORY_MIB"]) == ("1024", "30480")
    assert small.devices != large.devices


async def test_a_container_with_a_bad_allocation_does_not_start(env):
    await env.give_pods_a_controller()
    env.host.install_nvidia()
    (gpu,) = env.host.add_nvidia(10000)
    await env.start_agent(gpus=1)
    await env.create("honest", gpumem=6000, spec={"containers": [gpu_container(then="exit 1")]})
    await prove(env, "honest")
    await env.restart_agent()
    await eventually(env.agent_is_ready)

    await env.bind_by_hand("missing")
    await env.bind_by_hand("foreign", {"gpu": "GPU-elsewhere", "memoryMiB": 1, "cores": 0})
    await env.bind_by_hand("greedy", {"gpu": gpu.id, "memoryMiB": 4001, "cores": 0})
    await env.waits_because("missing", "has no gpuslice.io/allocation")
    await env.waits_because("foreign", "GPU-elsewhere is not one of this node's GPUs")
    await env.waits_because("greedy", "would be overbooked: 10001 of 10000 MiB")
    assert await env.agent_metric("handover_refusals_total") >= 3

    runs = (await env.get("honest"))["status"]["containerStatuses"][0]["restartCount"]
    await prove(env, "honest", run=runs + 2)
    for name in ("missing", "foreign", "honest"):
        await env.delete(name)
    await prove(env, "greedy")


async def test_a_node_that_shrinks_keeps_a_slot_only_while_its_pod_is_there(env):
    await env.give_pods_a_controller()
    env.host.install_nvidia()
    env.host.add_nvidia()
    await env.start_agent(gpus=1, containersPerCard=2)
    for name in "ab":
        await env.create(name, gpumem=1000)
    for name in "ab":
        await env.report(name)

    env.node.stop("agent")
    await env.has_slots(0)
    env.write_settings(containersPerCard=1)
    await env.restart_agent()
    await env.has_slots(2)
    for name in "ab":
        await env.delete(name)
    await env.has_slots(1)


async def test_specs_are_written_again_for_a_new_driver(env, route):
    driver = env.host.install_nvidia()
    env.host.add_nvidia()
    await env.start_agent(gpus=1)
    await env.create("looping", gpumem=4000, spec={"containers": [gpu_container(then="exit 1")]})
    await prove(env, "looping")

    driver.error = 9
    await env.offers(0)
    # The kubelet asks the agent about a ticket only once, so the runtime misses the spec.
    causes = {"plugin": "cannot be used: Driver Not Loaded", "ticket": "unresolvable CDI devices"}
    await env.waits_because("looping", causes[route])
    env.host.install_nvidia(version="595.45.04")
    env.host.write_nvidia_spec()
    runs = (await env.get("looping"))["status"]["containerStatuses"][0]["restartCount"]
    driver.error = 0
    await prove(env, "looping", run=runs + 1)
    written = env.node.file("/run/cdi/gpuslice-driver.json").read_text()
    assert "595.45.04" in written
    assert "580.82.07" not in written
