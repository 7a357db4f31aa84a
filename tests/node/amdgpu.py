"""A Strix Halo whose kernel shows what the real HIP has taken from the stand-in for its driver."""

import asyncio
import contextlib
import shutil
from pathlib import Path

from gpuslice.runtime.program import running
from tests.cluster.environment import in_a_task_of_its_own
from tests.standins.host import STRIX_HALO
from tests.standins.rocm import install_kfd

KFD_PROCESSES = "sys/class/kfd/kfd/proc"


async def simulate_amdgpu(host, machine, pci):
    """Shows the stand-in's processes as the kernel would."""
    while True:
        holders = machine.processes()
        for gone in {path.name for path in host.root.glob("proc/[0-9]*")} - set(map(str, holders)):
            shutil.rmtree(host.root / "proc" / gone)
            shutil.rmtree(host.root / KFD_PROCESSES / gone)
        for pid, holder in holders.items():
            with contextlib.suppress(FileNotFoundError, ProcessLookupError):
                cgroups = Path(f"/proc/{pid}/cgroup").read_text()
                host.write(f"{KFD_PROCESSES}/{pid}/vram_4001", 0)
                host.add_drm_client(pid, cgroups, gtt=holder.bytes[0])
        host.write(f"{pci}/mem_info_gtt_used", int(machine.held_mib()) << 20)
        await asyncio.sleep(0.05)


async def strix_halo_with_hip(env, **files):
    """Gives the folder with the kernel driver."""
    host = env.host
    host.write("proc/meminfo", f"MemTotal: {128 << 20} kB")
    pci = host.add_amd(STRIX_HALO, bank=128 << 30, mem_info_gtt_total=128 << 30, **files)
    rocm, machine = install_kfd(host, 128 << 10)
    kernel = in_a_task_of_its_own(running(simulate_amdgpu(host, machine, pci)))
    await env.stack.enter_async_context(kernel)
    return rocm
