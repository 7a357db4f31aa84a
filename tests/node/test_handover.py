"""Each container starts with the card that it was booked, and with no other."""

import asyncio

from tests.cluster.scene import grants
from tests.node.stage import tenant
from tests.waiting import eventually


async def prove(stage, name, container="app", run=0):
    """What the container saw from inside is what its pod's record says."""
    seen = await stage.report(name, container, run)
    booked = grants(await stage.get(name), container)
    minors = {card.id: card.minor for card in stage.host.nvidia.cards}
    assert seen.devices == {f"/dev/nvidia{minors[grant['gpu']]}" for grant in booked}
    for variable, field in (("GPUS", "gpu"), ("MEMORY_MIB", "memoryMiB"), ("CORES", "cores")):
        assert seen.env[f"GPUSLICE_{variable}"] == ",".join(str(each[field]) for each in booked)
    assert seen.env["NVIDIA_VISIBLE_DEVICES"] == "void"
    assert seen.libraries == {"/usr/lib/libcuda.so.1"}
    return seen


async def test_a_burst_across_an_agent_kill_and_a_kubelet_restart(stage):
    stage.host.install_nvidia()
    stage.host.add_nvidia(143000, "NVIDIA H200", count=8)
    await stage.start_agent(cards=8)
    assert {card["memoryMiB"] for card in (await stage.inventory())["cards"]} == {143000}

    containers = {}

    def create(number):
        name, memory = f"p{number}", 30000 + number
        spec, more = {}, {}
        if number % 8 == 1:
            spec = {"containers": [tenant(), tenant("second"), tenant("plain")]}
            more = {"gpuslice.io/gpumem.second": 1000 + number}
        elif number % 8 == 2:
            spec = {"initContainers": [tenant("first", then="true")]}
            more = {"gpuslice.io/gpumem.first": 2000 + number}
        elif number % 16 == 3:
            spec = {"containers": [tenant(then="exit 1")]}
        elif number % 8 == 4:
            memory, more = 3000 + number, {"gpuslice.io/gpus": 2}
        containers[name] = ["app", *(key.rpartition(".")[2] for key in more if "gpumem" in key)]
        return stage.create(name, more, gpumem=memory, gpucores=number % 7, spec=spec)

    await asyncio.gather(*map(create, range(32)))
    await stage.settled(bound=32, waiting=0)
    # Once the kubelet has admitted a pod, it no longer needs the agent in order to keep it.
    await stage.admitted()
    stage.node.stop("agent")
    await stage.restart_agent()
    for name, names in containers.items():
        for container in names:
            await prove(stage, name, container)
    plain = await stage.report("p1", "plain")
    assert (plain.devices, plain.libraries, "GPUSLICE_GPUS" in plain.env) == (set(), set(), False)

    before = {pod["metadata"]["name"]: pod["status"] for pod in await stage.all()}
    await stage.node.start_kubelet()
    await stage.has_slots(256)
    runs = before["p3"]["containerStatuses"][0]["restartCount"]
    await prove(stage, "p3", run=runs + 3)
    await stage.create("late", gpumem=500)
    await prove(stage, "late")
    for pod in await stage.all():
        assert pod["status"]["phase"] != "Failed", pod["status"]
    assert len(stage.specs()) == sum(map(len, containers.values())) + 1

    await stage.api.call("DELETE", stage.pods)
    await eventually(lambda: not stage.specs(), 120)
