"""A call that a new driver brings must be wrapped, or be reviewed in unwrapped.toml."""

import re
import tomllib
from pathlib import Path

import pytest

from nodeagent.host.limiter_files import built_library
from tests.standins.compiler import NVIDIA_HEADERS
from tests.vendors.libraries import DRIVERS, exports, hip, libcuda, nvml

CALL = re.compile(r"(cu[A-Z]|hip[A-Z]|_Z\d+hip).*|nvml.*MemoryInfo.*")
HINTS = re.compile(
    "Alloc|Malloc|Launch|Create|Load|Import|Instantiate|Upload|MemFree|MemPool$|MemGetInfo"
    "|TotalMem|MemoryInfo|ProcAddress|PrimaryCtxRe|CtxDestroy|Reset"
)
# ROCm 7 has these, and the tests have only HIP 6.3.
LATER = {"hipLaunchKernelExC", "hipDrvLaunchKernelEx"}
REVIEWED = {
    name
    for names in tomllib.loads(Path(__file__).with_name("unwrapped.toml").read_text()).values()
    for name in names.split()
}


@pytest.fixture(scope="module")
async def names():
    libraries = [*[await libcuda(each) for each in DRIVERS], await hip(), nvml()]
    # The header is newer than any of those drivers.
    declared = re.findall(r"CUDAAPI\s+(cu\w+)", (NVIDIA_HEADERS / "cuda.h").read_text())
    return set(filter(CALL.fullmatch, set(declared).union(*map(exports, libraries))))


def unreviewed(names):
    wrapped = exports(built_library())
    stems = {name.partition("_")[0] for name in wrapped if name[0] != "_"}
    return {
        name
        for name in names - wrapped
        if (HINTS.search(name) or name.partition("_")[0] in stems)
        and re.sub("_(ptsz|spt)$", "", name) not in REVIEWED
    }


def test_every_call_that_allocates_or_launches_is_wrapped_or_reviewed(names):
    assert unreviewed(names) == set()


def test_new_calls_and_new_versions_of_wrapped_ones_would_be_noticed():
    new = {"cuMemAllocHuge", "cuLaunchKernel_v2", "cuMemUnmap_v2", "hipFree_spt"}
    assert unreviewed(new | {"cuDeviceGetColour"}) == new


def test_every_wrapped_or_reviewed_name_is_a_vendor_s(names):
    wrapped = set(filter(CALL.fullmatch, exports(built_library())))
    assert (wrapped | REVIEWED) - names == LATER
    assert wrapped & REVIEWED == set()
