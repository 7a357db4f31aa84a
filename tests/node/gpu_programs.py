"""The GPU programs in the test image, with their C libraries."""

import platform
import re
import subprocess
from pathlib import Path

from nodeagent.host.limiter_files import built_library
from tests.debian import debian_source, unpack_from_debian
from tests.standins.compiler import HERE, cuda_caller, stand_in
from tests.standins.rocm import hip_caller, libraries_for_hip

CUDA, HIP = "/bin/cuda_caller", "/bin/hip_caller"
# Unlike busybox, it loads what /etc/ld.so.preload lists.
ENV = "/usr/bin/env"
# It has the stand-in driver inside, and finds the GPUs in the folder that it lies in.
MUSL = "/usr/lib/musl_caller"


def files():
    """By their paths in the image. HIP's and musl's come from Debian."""
    needed = subprocess.check_output(["ldd", cuda_caller(), built_library(), ENV], text=True)
    found = {path: Path(path) for path in re.findall(r"(/\S+) \(0x", needed)}
    found[CUDA], found[ENV] = cuda_caller(), Path(ENV)
    if source := debian_source():
        found[HIP] = hip_caller()
        found |= {path: Path(path) for path in libraries_for_hip()}
        found |= _with_musl(unpack_from_debian(source, "musl", "musl-dev"))
    return {path.lstrip("/"): file.read_bytes() for path, file in found.items()}


def _with_musl(root):
    triplet, loader = f"{platform.machine()}-linux-musl", f"/lib/ld-musl-{platform.machine()}.so.1"
    libraries = root / "usr/lib" / triplet
    program = stand_in(
        "musl_caller",
        *("-nostdinc", f"-isystem{root}/usr/include/{triplet}", "-nostdlib", "-fPIE", "-pie"),
        *(libraries / "Scrt1.o", HERE / "cuda_caller.c", HERE / "cuda.c"),
        *(f"-L{libraries}", "-lc", "-lgcc", f"-Wl,-dynamic-linker,{loader}"),
    )
    return {MUSL: program, loader: libraries / "libc.so"}
