"""Each vendor's processes and cgroup limits, through the agent's real child process."""

import itertools
import shutil

import pytest

from nodeagent.core.device import Process
from nodeagent.core.usage import attribute
from nodeagent.devices.protocol import Cap
from nodeagent.host.cgroups import Cgroups
from tests.limiter.container import Program
from tests.standins.compiler import cuda_caller
from tests.standins.host import GIB, MI300X, MIB, RX_7900_XTX, STRIX_HALO
from tests.unit.nodeagent.shares import share
from tests.unit.nodeagent.test_usage import ID, SLICE, UID, A
from tests.waiting import eventually

CGROUP = f"sys/fs/cgroup/{SLICE}/cri-containerd-{ID}.scope"


def device(discovery, index=0):
    return list(discovery.devices.values())[index]


async def shows(discovery, wanted, index=0):
    def matches():
        found = device(discovery, index).gauges.processes
        return wanted == (found and {pid: each.memory for pid, each in found.items()})

    await eventually(matches)


async def test_nvidia_s_processes(host, discover):
    host.install_nvidia()
    (gpu,) = host.add_nvidia(load=80)
    discovery = await discover()
    await shows(discovery, {})
    program = Program([cuda_caller()], {"LD_LIBRARY_PATH": host.libraries})
    program.ask("plain 1024")
    await shows(discovery, {program.process.pid: GIB})
    await eventually(lambda: [*device(discovery).gauges.processes.values()] == [Process(GIB, 0.8)])
    gpu.load = 0
    await eventually(lambda: [*device(discovery).gauges.processes.values()] == [Process(GIB, 0)])
    gpu.hides_processes = 1
    await shows(discovery, None)
    assert not device(discovery).problem
    program.kill()


def busy_pods(discovery):
    (gpu,) = discovery.inventory.gpus
    return attribute(gpu, device(discovery).gauges, [share("a"), share("b")], lambda _: A, 0).busy


@pytest.mark.parametrize("engine", ["encoder_load", "decoder_load"])
async def test_a_pod_that_only_codes_video_on_nvidia_is_busy(host, discover, engine):
    host.install_nvidia()
    host.add_nvidia(**{engine: 5})
    discovery = await discover()
    # It could be anyone's, until a process shows.
    assert busy_pods(discovery) == {"a": True, "b": True}
    program = Program([cuda_caller()], {"LD_LIBRARY_PATH": host.libraries})
    program.ask("plain 2")
    await eventually(lambda: busy_pods(discovery) == {"a": True, "b": False})
    assert [each.load for each in device(discovery).gauges.processes.values()] == [0]
    program.kill()


@pytest.mark.parametrize("engine", ["enc_1", "dec", "jpeg"])
async def test_a_pod_that_only_codes_video_on_amd_is_busy(host, discover, engine):
    host.add_amd(RX_7900_XTX, gpu_busy_percent=0)
    host.add_drm_client(10, vram=GIB)
    discovery, clock = await discover(), itertools.count(1)
    await eventually(lambda: busy_pods(discovery) == {"a": False, "b": False})

    def works():
        lines = "drm-client-id:\t10", f"drm-engine-{engine}:\t{next(clock)} ns"
        host.write("proc/10/fdinfo/128", "\n".join(lines))
        return busy_pods(discovery) == {"a": True, "b": False}

    await eventually(works)


async def test_a_rocm_pod_on_a_radeon_that_does_nothing_is_idle(host, discover):
    host.add_amd(RX_7900_XTX, gpu_busy_percent=0)
    host.write("sys/class/kfd/kfd/proc/30/vram_4001", GIB)
    assert busy_pods(await discover()) == {"a": False, "b": False}


async def test_on_an_apu_gtt_counts_and_a_forked_client_counts_once(host, discover):
    pci = host.add_amd(STRIX_HALO, mem_info_gtt_used=5 * GIB)
    for pid in (10, 11):
        host.add_drm_client(pid, client=7, gtt=5 * GIB, vram=1 << 20)
    discovery = await discover()
    await shows(discovery, {10: 5 * GIB})
    # A Vulkan program, which KFD does not list.
    host.add_drm_client(20, gtt=GIB)
    host.write(f"{pci}/mem_info_gtt_used", 6 * GIB)
    await shows(discovery, {10: 5 * GIB, 20: GIB})
    shutil.rmtree(host.root / "proc/10")
    await shows(discovery, {11: 5 * GIB, 20: GIB})
    host.write("proc/20/fdinfo/128", "drm-client-id:\t20\ndrm-memory-gtt:\t2048 MiB")
    await shows(discovery, {11: 5 * GIB, 20: 2 * GIB})
    host.write("proc/20/fdinfo/128", "drm-client-id:\t20")
    await shows(discovery, {11: 5 * GIB, 20: None})


@pytest.mark.parametrize(
    ("processes", "mib"),
    [
        ([(3100, 3000, None), (3200, 3000, None)], 3300),
        ([(3100, 3000, 3100), (3200, 3000, 200)], 3300),
        ([(3100, 3000, 3100), (3200, 3000, 3200)], 6300),
        ([(3100, 0, None), (3200, 0, None)], 6300),
        ([(100, 3000, None), (3200, 3000, None)], 3200),
        ([(20000, 20000, None)] * 4, 20000),
    ],
    ids=["Vulkan", "ROCm", "each exports its own", "private", "not resident", "more than the GPU"],
)
async def test_a_shared_buffer_counts_once_in_a_container(host, discover, dropped, processes, mib):
    """Each process has its resident and its shared MiB, and what KFD counts for it."""
    host.add_amd(RX_7900_XTX)
    for pid, (resident, shared, counted) in enumerate(processes, 10):
        host.add_drm_client(pid, vram=resident * MIB, shared_vram=shared * MIB)
        if counted:
            host.write(f"sys/class/kfd/kfd/proc/{pid}/vram_4001", counted * MIB)
    discovery = await discover()
    (gpu,) = discovery.inventory.gpus
    usage = attribute(gpu, device(discovery).gauges, [share("a")], lambda _: A, 0)
    assert (usage.uses[0].memory, usage.free) == (mib * MIB, (gpu.memory_mib - mib) * MIB)
    assert not dropped


async def test_partitions_have_their_own_processes(host, discover):
    host.add_amd(MI300X, partitions=8)
    host.add_drm_client(1, render=128, vram=GIB)
    discovery = await discover()
    host.write("sys/class/kfd/kfd/proc/30/stats_4004/cu_occupancy", 19)
    host.write("sys/class/kfd/kfd/proc/30/vram_4001", 0)
    host.write("sys/class/kfd/kfd/proc/30/vram_4004", 3 * GIB)
    wanted = Process(3 * GIB, 0.5, allocated=3 * GIB)
    await eventually(lambda: device(discovery, 3).gauges.processes == {30: wanted})
    await shows(discovery, {1: GIB})
    assert device(discovery, 3).runtime_name == "0000:c4:00.3"


async def test_nvml_s_limit_needs_a_driver_that_has_it_and_cgroup_v2(host, discover):
    host.install_nvidia()
    gpus = [*host.add_nvidia(takes_limits=1), *host.add_nvidia(), *host.add_nvidia(takes_limits=2)]
    assert {each.cgroup_limit for each in (await discover()).devices.values()} == {""}
    host.write("sys/fs/cgroup/cgroup.controllers", "memory")
    host.write(f"{CGROUP}/cgroup.procs", "")
    discovery = await discover()
    assert [each.cgroup_limit for each in discovery.devices.values()] == ["driver", "", "driver"]
    discovery.set_caps([Cap(gpu.id, UID, ID, 4 * GIB) for gpu in gpus])
    # The third refuses the call.
    await eventually(lambda: not device(discovery, 2).cgroup_limit and gpus[0].hard_limit)
    assert [(gpu.soft_limit, gpu.hard_limit) for gpu in gpus] == [(0, 4 * GIB), (0, 0), (0, 0)]
    assert gpus[0].limited_cgroup.decode() == str(host.root / CGROUP)


async def test_dmem_serves_only_a_gpu_whose_memory_is_its_region(host, discover):
    host.add_amd(RX_7900_XTX, bus=3)
    host.add_amd(RX_7900_XTX, bus=4)
    host.add_amd(STRIX_HALO)
    regions = "drm/0000:03:00.0/vram 25753026560\ndrm/0000:c4:00.0/vram 536870912"
    host.write("sys/fs/cgroup/dmem.capacity", regions)
    cgroup = host.write(f"{CGROUP}/cgroup.procs", "").parent
    discovery = await discover()
    assert [each.cgroup_limit for each in discovery.devices.values()] == ["dmem", "", ""]
    discovery.set_caps([Cap(gpu, UID, ID, 4 * GIB) for gpu in discovery.devices])
    await eventually(lambda: (cgroup / "dmem.max").exists() and (cgroup / "dmem.max").read_text())
    assert (cgroup / "dmem.max").read_text() == f"drm/0000:03:00.0/vram {4 * GIB}"
    assert [file.read_text() for file in host.root.rglob("cgroup.subtree_control")] == ["+dmem"] * 4


@pytest.mark.parametrize(
    "own",
    [f"kubepods/pod{UID}/{ID}", f"{SLICE}/crio-{ID}.scope", f"{SLICE}/crio-{ID}.scope/container"],
)
def test_the_container_s_own_cgroup(host, own):
    for cgroup in (f"{SLICE}/crio-conmon-{ID}.scope", own):
        host.write(f"sys/fs/cgroup/{cgroup}/cgroup.procs", "")
    cgroups = Cgroups(host.root / "sys")
    assert cgroups.of_container(UID, ID) == cgroups.root / own
    assert cgroups.of_container(UID, "e" * 64) is None
