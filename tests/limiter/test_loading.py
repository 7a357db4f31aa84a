"""The library in programs that are old, odd, or have nothing to do with GPUs."""

import graphlib
import subprocess
import sys

from nodeagent.host.limiter_files import built_library
from tests import cache
from tests.limiter.container import OUT_OF_MEMORY, ROOT
from tests.limiter.old_glibc import old_glibc
from tests.standins.compiler import HERE, PACKAGES, compile_c

VENDORS = "cu", "hip", "_Z24hip", "hsa_", "nvml"
NEXT = """
#define _GNU_SOURCE
#include <dlfcn.h>
int cuSomething(void) {
    int (*next)(void) = dlsym(RTLD_NEXT, "cuSomething");
    return NUMBER + 10 * (next ? next() : 0);
}
"""
PROBE = """
import ctypes, os, signal
program = ctypes.CDLL(None)
print(
    [hasattr(program, name) for name in ("cuMemAlloc_v2", "hipMalloc", "cudnnCreate", "puts")],
    len(os.listdir("/proc/self/fd")),
    len(os.listdir("/proc/self/task")),
    [line for line in open("/proc/self/status") if line.startswith("SigCgt")],
)
"""


def test_a_program_with_no_gpu_notices_nothing(plain):
    def probe(environment):
        done = subprocess.run([sys.executable, "-c", PROBE], env=environment, capture_output=True)
        return done.returncode, done.stdout, done.stderr

    assert probe(plain.container().environment) == probe({})
    assert probe({})[1].startswith(b"[False, False, False, True]")


def test_other_interposers_still_find_the_next_function(plain, tmp_path):
    (source := tmp_path / "next.c").write_text(NEXT)
    container = plain.container()
    libraries = [
        str(compile_c(tmp_path / f"{number}.so", "-shared", "-fPIC", f"-DNUMBER={number}", source))
        for number in (1, 2)
    ]
    call = "import ctypes; print(ctypes.CDLL(None).cuSomething())"
    preloaded = " ".join([str(container.library), *libraries])
    assert container.start(sys.executable, "-c", call, LD_PRELOAD=preloaded).answer() == "21"


def test_another_library_that_wraps_ioctl_is_still_called(plain, tmp_path):
    (source := tmp_path / "wrapper.c").write_text("int ioctl(int file) { return file + 1; }")
    container, wrapper = plain.container(), tmp_path / "wrapper.so"
    preloaded = f"{container.library} {compile_c(wrapper, '-shared', '-fPIC', source)}"
    call = "import ctypes; print(ctypes.CDLL(None).ioctl(41, 0, 0))"
    assert container.start(sys.executable, "-c", call, LD_PRELOAD=preloaded).answer() == "42"


def test_no_files_of_it_depend_on_one_another_in_a_circle(tmp_path):
    sources = sorted(ROOT.glob("nodeagent/limiter/*.c"))
    cache.run_compiler("-c", *sources, folder=tmp_path)

    def names(source, *which):
        command = ["nm", "-gj", *which, f"{source.stem}.o"]
        return subprocess.check_output(command, cwd=tmp_path, text=True).split()

    homes = {name: source for source in sources for name in names(source, "--defined-only")}
    needs = {source: set(filter(None, map(homes.get, names(source, "-u")))) for source in sources}
    assert len(list(graphlib.TopologicalSorter(needs).static_order())) == len(sources)


def test_nvidia_s_runtime_finds_the_driver_through_it(plain):
    """It gets as far as without the limiter: to a table that only a real driver has."""
    (runtime,) = (PACKAGES / "nvidia").glob("*/lib/libcudart.so.*")
    call = f"import ctypes; print(ctypes.CDLL('{runtime}').cudaFree(None))"
    alone = subprocess.check_output([sys.executable, "-c", call], env=plain.environment, text=True)
    assert plain.container().start(sys.executable, "-c", call).answer() == alone.strip()


def test_without_its_files_it_says_so_and_limits_nothing(plain, capfd):
    container = plain.container()
    (container.folder / "ledger").write_bytes(b"")
    assert plain.start(container).ask("plain 5000") == "0"
    assert "cannot open its files" in capfd.readouterr().err


def test_it_exports_only_what_it_wraps():
    listing = subprocess.check_output(["nm", "-Dj", "--defined-only", built_library()], text=True)
    others = {name for name in listing.split() if not name.startswith(VENDORS)}
    assert others == {"dlsym", "ioctl", "__asan_default_options", "__start_hooks", "__stop_hooks"}


async def test_it_works_on_glibc_2_17(plain, tmp_path):
    old = await old_glibc()
    sources = HERE / "cuda_caller.c", old.driver(tmp_path, plain.machine), "-ldl", "-lpthread"
    caller = compile_c(tmp_path / "caller", *old.flags, *sources)
    program = plain.container().start(*old.command(caller))
    for way in ("plain", "dlsym", "proc_address"):
        assert program.numbers(f"{way} 4001") == [OUT_OF_MEMORY]
    assert program.numbers("churn 1")[0] == 0
    program.finish()
