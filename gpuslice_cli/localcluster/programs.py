"""Finds etcd and the Kubernetes programs, fetching them from conda-forge on first use."""

import asyncio
import contextlib
import fcntl
import os
import re
import shutil
import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from subprocess import PIPE

from gpuslice.runtime.errors import Failure
from gpuslice_cli.localcluster.processes import Process, python_module

VERSION_VARIABLE = "GPUSLICE_KUBERNETES"
_CHOSEN = os.environ.get(VERSION_VARIABLE, "").strip().removeprefix("v")
KUBERNETES = _CHOSEN or "1.34"
SERVERS = ("etcd", "kube-apiserver", "kube-controller-manager", "kube-scheduler")
FOLDER_VARIABLE = "GPUSLICE_BIN_DIR"

Progress = Callable[[str], None]


def cache_folder() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "gpuslice"


async def find_programs(folder: Path | None, progress: Progress) -> dict[str, str]:
    """Returns by name the path of each server and, if there is one, of kubectl."""
    folder = folder or (Path(named) if (named := os.environ.get(FOLDER_VARIABLE)) else None)
    if not folder and (_CHOSEN or not all(map(shutil.which, SERVERS))):
        folder = await fetch_kubernetes(KUBERNETES, progress)
    search = folder and str(folder.absolute())
    found = {
        name: path for name in (*SERVERS, "kubectl") if (path := shutil.which(name, path=search))
    }
    if missing := [name for name in SERVERS if name not in found]:
        raise Failure(f"{folder} lacks {', '.join(missing)}")
    return found


async def fetch_kubernetes(version: str, progress: Progress) -> Path:
    if not re.fullmatch(r"1\.[0-9]{2}(\.[0-9]+)?", version):
        raise Failure(f"{VERSION_VARIABLE} is {version[:40]!r}; write a version such as 1.34")
    packages = f"kubernetes-server {version}.*", f"kubernetes-client {version}.*", "etcd"
    return await fetch(f"kubernetes-{version}", packages, progress) / "bin"


async def fetch(
    name: str, packages: Sequence[str], progress: Progress, programs: Sequence[str] = SERVERS
) -> Path:
    prefix = cache_folder() / name
    complete = prefix / ".complete"
    if complete.exists():
        return prefix
    progress(f"Fetching {', '.join(packages)} from conda-forge into {prefix} (once)")
    try:
        prefix.parent.mkdir(parents=True, exist_ok=True)
        lock = prefix.with_name(f"{name}.lock").open("w")
    except OSError as error:
        raise Failure(f"cannot write to {prefix.parent}: {error.strerror}") from None
    with lock:
        while not try_lock(lock.fileno()):
            await asyncio.sleep(0.5)
        if not complete.exists():
            # In a process of its own, so that Ctrl-C ends the download at once.
            command = python_module(__name__, prefix, *packages)
            async with Process(
                "the download", command, prefix.with_name(f"{name}.log")
            ) as download:
                if await download.wait():
                    raise Failure(
                        f"{download.last_words()}\nWith no access to conda-forge, put "
                        f"{', '.join(programs)} on PATH or in a folder named by {FOLDER_VARIABLE}"
                    )
            complete.touch()
    return prefix


async def minor_version(program: str) -> int:
    """0 if it does not say. Starting it will then show what is wrong."""
    with contextlib.suppress(OSError):
        asked = await asyncio.create_subprocess_exec(program, "--version", stdout=PIPE, stderr=PIPE)
        if found := re.search(rb"v1\.([0-9]+)", (await asked.communicate())[0]):
            return int(found[1])
    return 0


def try_lock(descriptor: int) -> bool:
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True


async def _install(prefix: str, packages: Sequence[str]) -> None:
    import rattler

    cache = cache_folder() / "packages"
    records = await rattler.solve(
        ["conda-forge"],
        packages,
        gateway=rattler.Gateway(cache_dir=cache / "index"),
        virtual_packages=rattler.VirtualPackage.detect(),
    )
    await rattler.install(records, prefix, cache_dir=cache, show_progress=False)


if __name__ == "__main__":
    try:
        asyncio.run(_install(sys.argv[1], sys.argv[2:]))
    except Exception as error:
        sys.exit(str(error))
    # rattler's threads can crash an interpreter that is shutting down.
    os._exit(0)
