"""Sharing the user's cache between test processes."""

import contextlib
import fcntl
import functools
import hashlib
import os
import platform
import subprocess
import tempfile
from pathlib import Path

from gpuslice_cli.localcluster.programs import cache_folder

CC = os.environ.get("CC", "cc")


def digest(*contents):
    """For the name of what is made from them."""
    return hashlib.sha256(b"".join(contents)).hexdigest()[:16]


@contextlib.contextmanager
def locked(name):
    cache_folder().mkdir(parents=True, exist_ok=True)
    with (cache_folder() / f"{name}.lock").open("w") as file:
        fcntl.flock(file, fcntl.LOCK_EX)
        yield


def compiled(name, arguments, sources, folder=None):
    """The compiler's output. It is kept until the arguments, a source or the compiler changes.

    sources: the files that it reads, with the headers. folder: where it runs.
    """
    described = repr((_toolchain(), name, list(map(str, arguments)))).encode()
    key = digest(described, *(file.read_bytes() for file in sorted(sources)))
    output = cache_folder() / "compiled" / key / name
    if not output.exists():
        output.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=output.parent) as work:
            run_compiler(*arguments, "-o", Path(work, name), folder=folder)
            Path(work, name).replace(output)
    return output


def run_compiler(*arguments, folder=None):
    done = subprocess.run([CC, *arguments], cwd=folder, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


@functools.cache
def _toolchain():
    return subprocess.check_output([CC, "--version"]), platform.machine(), platform.libc_ver()
