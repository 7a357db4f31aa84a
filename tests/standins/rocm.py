"""AMD's real HIP and ROCr, over the stand-in for its kernel driver."""

import asyncio
import functools
import re
import shutil
import subprocess
from concurrent.futures import ThreadPoolExecutor

from gpuslice_cli.localcluster.programs import fetch
from tests import cache
from tests.debian import hip_headers
from tests.standins.compiler import HERE, library, stand_in
from tests.standins.machine import Machine

KFD = "libkfd.so"


@functools.cache
def hip_library():
    # In a thread, since the caller may have an event loop running.
    with cache.locked("hip"), ThreadPoolExecutor() as thread:
        fetching = fetch("hip-6.3", ["hip-runtime-amd 6.3.3.*"], print)
        return thread.submit(asyncio.run, fetching).result() / "lib/libamdhip64.so.6"


def libraries_for_hip():
    """Returns the paths of those that it takes from the machine."""
    paths = re.findall(r"(/\S+) \(0x", subprocess.check_output(["ldd", hip_library()], text=True))
    return [path for path in paths if not path.startswith(str(hip_library().parent))]


@functools.cache
def hip_caller(*flags):
    """It finds HIP in the cache, and the kernel driver wherever libraries are looked for."""
    linked = "-Wl,--no-as-needed", library("kfd.c", KFD), hip_library(), "-ldl", "-lpthread"
    options = f"-I{hip_headers()}", f"-Wl,-rpath,{hip_library().parent}", *flags
    return stand_in("hip_caller", HERE / "hip_caller.c", *linked, *options)


def install_kfd(host, *sizes_mib):
    """Gives a folder with the kernel driver for the host's AMD GPUs, and its count of memory."""
    (folder := host.root / "rocm").mkdir()
    shutil.copy(library("kfd.c", KFD), folder)
    shutil.copytree(host.root / "sys/class/kfd/kfd/topology", folder / "topology")
    machine = Machine.beside(folder)
    for mib in sizes_mib:
        machine.add(mib)
    return folder, machine
