"""Builds the stand-ins."""

import functools
import sysconfig
from pathlib import Path

from tests import cache

HERE = Path(__file__).parent
PACKAGES = Path(sysconfig.get_path("purelib"))
NVIDIA_HEADERS = PACKAGES / "nvidia/cu13/include"
_FLAGS = "-O2", "-g", "-Wall", "-Werror", "-Wno-deprecated-declarations", f"-I{NVIDIA_HEADERS}"


def compile_c(output, *arguments):
    cache.run_compiler(*_FLAGS, "-o", output, *arguments)
    return output


def stand_in(name, *arguments):
    """Compiled from the sources in this folder. The file is in the cache, so do not change it."""
    sources = *HERE.glob("*.[ch]"), *NVIDIA_HEADERS.glob("*.h")
    return cache.compiled(name, (*_FLAGS, *arguments), sources)


@functools.cache
def library(source, soname):
    # -Bsymbolic, as the real ones: their own calls and pointers are not interposed.
    shared = ("-shared", "-fPIC", f"-Wl,-soname,{soname},-Bsymbolic")
    return stand_in(soname, *shared, f"-I{HERE}", HERE / source, "-ldl", "-lpthread")


@functools.cache
def cuda_caller(*flags):
    driver = library("cuda.c", "libcuda.so.1")
    return stand_in("cuda_caller", HERE / "cuda_caller.c", driver, "-ldl", "-lpthread", *flags)
