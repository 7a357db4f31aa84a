"""What a container sees of its GPU, and what it can take."""

from tests.cluster.environment import grants
from tests.node.environment import gpu_container
from tests.node.workload import Workload
from tests.standins.host import RX_7900_XTX, STRIX_HALO
from tests.waiting import eventually

OK, REFUSED = "0", "2"


async def test_4000_mib_is_the_gpu_s_size_and_the_neighbour_carries_on(env):
    env.host.install_nvidia()
    (gpu,) = env.host.add_nvidia(load=60)
    await env.start_agent(gpus=1)
    assert (await env.inventory())["cards"][0]["enforcement"] == "limiter"
    pod = await Workload.in_pod(env, "pod", gpumem=4000, gpucores=30)
    neighbour = await Workload.in_pod(env, "neighbour", gpumem=8000, gpumem_limit="50%")
    assert await pod.ask("sizes") == "4000 4000 4000 4000"
    assert [await pod.ask(f"plain {mib}") for mib in (3000, 1001)] == [OK, REFUSED]
    assert await neighbour.ask("sizes") == "12000 12000 12000 12000"
    assert await neighbour.ask("plain 8000") == OK
    assert neighbour.report.env["GPUSLICE_MEMORY_LIMIT_MIB"] == "12000"

    await pod.uses(3000)
    await neighbour.uses(8000)
    labels = {"node": "real", "gpu": gpu.id, "namespace": env.namespace, "container": "app"}
    for name, values in {
        "memory_share_bytes": (4000 << 20, 8000 << 20),
        "memory_limit_bytes": (4000 << 20, 12000 << 20),
        "cores_share_ratio": (0.3, 0),
        "utilization_ratio": (0.3, 0.3),
    }.items():
        for each, value in zip(("pod", "neighbour"), values, strict=True):
            assert await env.agent_metric(f"container_{name}", pod=each, **labels) == value

    # Memory that the limiter did not see being taken counts once the agent has measured it.
    assert await pod.ask("unseen 900") == OK

    async def has_100_left():
        return (await pod.ask("sizes")).startswith("100 ")

    await eventually(has_100_left)
    env.node.stop("agent")
    assert await neighbour.ask("plain 4001") == REFUSED
    await env.restart_agent()
    await env.delete("pod", {"gracePeriodSeconds": 1})
    await eventually(lambda: len(list(env.host.root.glob("state/containers/*"))) == 1)


async def test_whole_gpus_get_no_limiter(env):
    env.host.install_nvidia()
    env.host.add_nvidia(count=5)
    await env.start_agent(gpus=5)
    script = "echo REPORT PRELOAD=$(cat /etc/ld.so.preload); sleep inf"
    spec = {"containers": [gpu_container(command=["sh", "-c", script])]}
    await env.create("parallel", gpus=4, spec=spec)
    await env.create("sharing", gpumem=4000, spec=spec)
    assert (await env.report("parallel")).env["PRELOAD"] == ""
    assert (await env.report("sharing")).env["PRELOAD"] == "/.gpuslice/libgpuslice.so"


async def test_an_administrator_can_forbid_opting_out(env):
    env.host.install_nvidia()
    env.host.add_nvidia()
    await env.start_agent(gpus=1, limiter="required")
    pod = await Workload.in_pod(env, "pod", gpumem=4000, limiter="off")
    assert await pod.ask("plain 4001") == REFUSED
    assert "is ignored" in await pod.event("GPULimiterRequired")


async def test_memory_that_an_unmanaged_process_holds_is_shown_and_not_allocated(env):
    env.host.install_nvidia()
    gpus = env.host.add_nvidia(count=2)
    await env.start_agent(gpus=2)
    assert await Workload.outside(env, "outsider").ask("plain 12000") == OK

    async def outside_mib(*wanted):
        async def published():
            return tuple(gpu["outsideMiB"] for gpu in (await env.inventory())["cards"]) == wanted

        await eventually(published)

    await outside_mib(12032, 0)
    await env.metric_reaches(12032 << 20, "gpu_memory_unbookable_bytes", gpu=gpus[0].id)
    assert await env.agent_metric("gpu_memory_outside_bytes", gpu=gpus[0].id) == 12000 << 20
    first = await Workload.in_pod(env, "first", gpumem=16000)
    assert grants(await env.get("first"))[0]["gpu"] == gpus[1].id
    assert await first.ask("plain 16000") == OK
    await env.create("second", gpumem=16000)
    await env.refusal("second", "no GPU has 16000 MiB of memory free")

    env.node.stop("outsider")
    assert grants(await env.bound("second"))[0]["gpu"] == gpus[0].id
    await outside_mib(0, 0)


async def test_the_driver_s_limit_is_set_on_the_container_s_own_cgroup(env):
    env.host.install_nvidia()
    (gpu,) = env.host.add_nvidia(takes_limits=1)
    env.host.write("sys/fs/cgroup/cgroup.controllers", "memory")
    await env.start_agent(gpus=1)
    assert await env.agent_metric("gpu_enforcement_info", mechanism="driver") == 1
    await env.create("pod", gpumem=4000, gpumem_limit=6000)

    async def running():
        pod = await env.get("pod")
        statuses = pod["status"].get("containerStatuses", [])
        return (
            statuses
            and statuses[0]["ready"]
            and (pod["metadata"]["uid"], statuses[0]["containerID"])
        )

    uid, container = await eventually(running)
    cgroup = f"sys/fs/cgroup/kubepods/besteffort/pod{uid}/{container.rpartition('/')[2]}"
    env.host.write(f"{cgroup}/cgroup.procs", "")
    await eventually(lambda: gpu.hard_limit == 6000 << 20)
    assert gpu.limited_cgroup.decode() == str(env.host.root / cgroup)


async def test_amd_masks_are_disjoint_across_a_restart_of_the_agent(env):
    env.host.add_amd(RX_7900_XTX)
    env.host.add_amd(STRIX_HALO, bus=0x03)
    await env.start_agent(gpus=2)

    async def mask_of(name, cores):
        await env.create(name, gpumem=1000, gpucores=cores, model="Strix Halo")
        return (await env.report(name)).env.get("HSA_CU_MASK")

    assert [await mask_of("a", 25), await mask_of("b", 30)] == ["0:0-9", "0:10-21"]
    await env.restart_agent()
    await eventually(env.agent_is_ready)
    await env.has_slots(64)
    await env.delete("a", {"gracePeriodSeconds": 1})
    await eventually(lambda: len(list(env.host.root.glob("state/containers/*"))) == 1)
    assert [await mask_of("c", 70), await mask_of("d", 0)] == ["0:0-9,22-39", "0:0-1"]
