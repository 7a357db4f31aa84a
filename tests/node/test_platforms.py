"""The machines that gpuslice must fit."""

import shutil
import sys
from pathlib import Path

from gpuslice.kube import paths
from tests.node.environment import STAY, gpu_container
from tests.node.realnode import NODE
from tests.standins.host import MI300X, MIB, STRIX_HALO
from tests.waiting import eventually

HAMI_LIMITS = {"nvidia.com/gpu": 1, "nvidia.com/gpumem": 4000, "nvidia.com/gpucores": 30}


async def test_a_gke_node_that_had_the_vendors_plugin(env):
    env.host.install_nvidia("home/kubernetes/bin/nvidia/lib64")
    (gpu,) = env.host.add_nvidia(15360, "Tesla T4", reserved_mib=448)
    await env.start_agent(gpus=0)
    assert "(setting nvidiaDriverRoot)" in (await env.inventory())["problem"]
    await eventually(env.agent_is_ready)

    vendor_plugin = Path(__file__).with_name("vendor_plugin.py")
    env.node.spawn(
        "vendor-plugin", sys.executable, "-P", vendor_plugin, "nvidia.com/gpu", f"nvidia{gpu.minor}"
    )
    await env.has_slots(1, "nvidia.com/gpu")
    root = f"{env.host.root}/home/kubernetes/bin/nvidia"
    pool = {"labels": {"gpu": "on"}, "nvidiaDriverRoot": root}
    env.write_settings(overrides={"gke": pool})
    await env.api.patch(paths.named(paths.NODES, NODE), {"metadata": {"labels": {"gpu": "on"}}})
    spec = await env.offers(1)
    assert "another device plugin advertises the same GPUs as nvidia.com/gpu" in spec["problem"]
    assert spec["cards"][0]["memoryMiB"] == 14912
    await env.node_event("GPUsUnavailable", "another device plugin")
    await env.create("acceptance", limits=HAMI_LIMITS)
    await env.refusal("acceptance")

    env.node.stop("vendor-plugin")
    seen = await env.report("acceptance")
    assert (seen.env["GPUSLICE_MEMORY_MIB"], seen.env["GPUSLICE_CORES"]) == ("4000", "30")
    node = await env.api.get(paths.named(paths.NODES, NODE), dict)
    assert node["status"]["allocatable"]["nvidia.com/gpu"] == "0"


async def test_gb10(env):
    env.host.write("proc/meminfo", "MemTotal: 127600748 kB")
    env.host.install_nvidia()
    env.host.add_nvidia(0, "NVIDIA GB10", unified=1)
    await env.start_agent(gpus=1, procDir=f"{env.host.root}/proc")
    assert (await env.inventory())["cards"][0]["memoryMiB"] == 124610 - 8192
    for name in ("a", "b"):
        await env.create(name, gpumem=40000)
    for name in ("a", "b"):
        assert (await env.report(name)).env["GPUSLICE_MEMORY_MIB"] == "40000"


async def test_strix_halo(env):
    env.host.write("proc/meminfo", f"MemTotal: {125000 << 10} kB")
    env.host.add_amd(STRIX_HALO, bank=120000 * MIB, mem_info_gtt_total=120000 * MIB)
    await env.start_agent(gpus=1, procDir=f"{env.host.root}/proc")
    assert (await env.inventory())["cards"][0]["memoryMiB"] == 125000 - 8192

    opens = "true <>/dev/kfd <>/dev/dri/renderD128 && export OPENED=$(id -u)"
    server = gpu_container(securityContext={"runAsUser": 1000})
    server["command"][2] = f"{opens}; {server['command'][2]}"
    await env.create("server", gpumem=60000, spec={"containers": [server]})
    values = {"metadata": {"name": "own"}, "data": {"HSA_XNACK": "0"}}
    await env.api.call("POST", paths.namespaced(env.namespace, "configmaps"), values)
    own = gpu_container(
        env=[{"name": "HSA_OVERRIDE_GFX_VERSION", "value": "11.0.0"}],
        envFrom=[{"configMapRef": {"name": "own"}}],
    )
    await env.create("own", gpumem=20000, spec={"containers": [own]})

    seen = await env.report("server")
    assert seen.devices == {"/dev/kfd", "/dev/dri/renderD128"}
    wanted = {"OPENED": "1000", "HSA_OVERRIDE_GFX_VERSION": "11.5.1", "HSA_XNACK": "1"}
    assert wanted.items() <= seen.env.items()
    seen = await env.report("own")
    assert (seen.env["HSA_OVERRIDE_GFX_VERSION"], seen.env["HSA_XNACK"]) == ("11.0.0", "0")

    hungry = gpu_container(resources={"requests": {"memory": "60Gi"}})
    await env.create("cpu", spec={"containers": [hungry]})
    await env.refusal("cpu", "Insufficient memory")
    await env.delete("server")
    await env.report("cpu")


async def test_both_vendors_in_one_node(env):
    env.host.install_nvidia()
    (gpu,) = env.host.add_nvidia()
    env.host.add_amd(STRIX_HALO)
    env.host.add_amd(MI300X, bus=5, partitions=8)
    await env.start_agent(gpus=10)
    await env.create("nvidia", vendor="nvidia", gpumem=1000)
    await env.create("halo", model="strix halo", gpumem=1000)
    await env.create("partition", gpu_id="amd-0000:05:00.0-p3", gpumem=1000)

    nvidia, halo, partition = [await env.report(each) for each in ("nvidia", "halo", "partition")]
    assert (nvidia.devices, len(nvidia.libraries)) == ({f"/dev/nvidia{gpu.minor}"}, 1)
    assert (halo.devices, halo.libraries) == ({"/dev/kfd", "/dev/dri/renderD128"}, set())
    assert partition.devices == {"/dev/kfd", "/dev/dri/renderD132"}
    overrides = [each.env.get("HSA_OVERRIDE_GFX_VERSION") for each in (nvidia, halo, partition)]
    assert overrides == [None, "11.5.1", None]


if shutil.which("nvidia-ctk"):

    async def test_a_spec_from_the_vendors_own_tool(env):
        env.host.install_nvidia("driver/usr/lib64")
        gpus = env.host.add_nvidia(count=2)
        root = f"{env.host.root}/driver"
        await env.start_agent(gpus=2, vendorCdiDirs=[], nvidiaDriverRoot=root)
        script = f"echo REPORT $(ls /dev/nvidia* /usr/lib64/libcuda*); {STAY}"
        listing = {"containers": [gpu_container(command=["sh", "-c", script])]}
        await env.create("pod", gpu_id=gpus[1].id, gpumem=4000, spec=listing)
        seen = await env.report("pod")
        assert seen.devices == {"/dev/nvidiactl", "/dev/nvidia-uvm", f"/dev/nvidia{gpus[1].minor}"}
        assert "/usr/lib64/libcuda.so.1" in seen.libraries


async def test_a_steered_pod_runs_and_the_node_s_cpu_is_published(env):
    app = gpu_container(resources={"requests": {"cpu": "100m"}})
    await env.create("pod", spec={"containers": [app], "schedulerName": "gpuslice"})
    await env.report("pod")
    assert (
        "gpuslice.io/steered"
        in (await env.get("pod"))["spec"]["containers"][0]["resources"]["limits"]
    )
    env.host.add_amd(STRIX_HALO)
    await env.start_agent(gpus=1)
    node = await env.api.get(paths.named(paths.NODES, "real"), dict)
    assert (await env.inventory())["cpuMilli"] == int(node["status"]["allocatable"]["cpu"]) * 1000
