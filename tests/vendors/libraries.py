"""The vendors' real libraries, which load with no GPU."""

import subprocess

from gpuslice_cli.localcluster.programs import fetch
from tests.debian import debian_source, unpack_from_debian
from tests.standins.compiler import PACKAGES
from tests.standins.rocm import hip_library

# By NVIDIA's driver, conda-forge's package of its libcuda.
_COMPAT = {"595": "13.2.0", "575": "12.9.1"}
DRIVERS = (*_COMPAT, "535")


def _from_debian(name):
    packages = "libcuda1", "libnvidia-ml1"
    root = unpack_from_debian(debian_source(), *packages, suite="bookworm", component="non-free")
    return next(root.rglob(f"{name}.so.1")).resolve()


async def libcuda(driver=DRIVERS[0]):
    if driver not in _COMPAT:
        return _from_debian("libcuda")
    prefix = await fetch(f"libcuda-{driver}", [f"cuda-compat {_COMPAT[driver]}.*"], print)
    return prefix / "cuda-compat/libcuda.so.1"


def nvml():
    return _from_debian("libnvidia-ml")


async def hip():
    return hip_library()


def libcudart():
    return next((PACKAGES / "nvidia").glob("*/lib/libcudart.so.*"))


def exports(library):
    """Less the names of HIP's versions."""
    listing = subprocess.check_output(["nm", "-Dj", "--defined-only", library], text=True)
    return {name.partition("@")[0] for name in listing.split() if not name.startswith("hip_")}
