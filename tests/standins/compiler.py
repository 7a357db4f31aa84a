"""Builds the stand-ins."""

import functools
import os
import subprocess
import sysconfig
import tempfile
from pathlib import Path

HERE = Path(__file__).parent
PACKAGES = Path(sysconfig.get_path("purelib"))
NVIDIA_HEADERS = PACKAGES / "nvidia/cu13/include"
_folder = tempfile.TemporaryDirectory(prefix="gpuslice-standins-")


def compile_c(output, *arguments):
    strict = ("-O2", "-g", "-Wall", "-Werror", "-Wno-deprecated-declarations")
    command = [os.environ.get("CC", "cc"), *strict, f"-I{NVIDIA_HEADERS}", "-o", output, *arguments]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return output


@functools.cache
def library(source, soname):
    # -Bsymbolic, as the real ones: their own calls and pointers are not interposed.
    shared = ("-shared", "-fPIC", f"-Wl,-soname,{soname},-Bsymbolic")
    return compile_c(Path(_folder.name) / soname, *shared, HERE / source, "-ldl", "-lpthread")


@functools.cache
def cuda_caller(*flags):
    output = Path(tempfile.mkdtemp(dir=_folder.name)) / "cuda_caller"
    driver = library("cuda.c", "libcuda.so.1")
    return compile_c(output, HERE / "cuda_caller.c", driver, "-ldl", "-lpthread", *flags)


@functools.cache
def hip_library(headers):
    shared = "-shared", "-fPIC", f"-Wl,-soname,libamdhip64.so.6,--version-script={HERE}/hip.map"
    return compile_c(
        Path(_folder.name) / "libamdhip64.so.6", *shared, f"-I{headers}", HERE / "hip.c"
    )


@functools.cache
def hip_caller(headers, *flags):
    output = Path(tempfile.mkdtemp(dir=_folder.name)) / "hip_caller"
    sources = f"-I{headers}", HERE / "hip_caller.c", hip_library(headers)
    return compile_c(output, *sources, "-ldl", "-lpthread", *flags)
