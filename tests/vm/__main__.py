"""Runs tests/node on cgroup v2, in a virtual machine unless this machine's kernel suits."""

import argparse
import asyncio
import os
import platform
import shlex
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from tests.debian import debian_source
from tests.node import cgroups, selinux
from tests.node.realnode import download
from tests.vm import guest, qemu

ROOT = Path(__file__).parents[2]
RESULTS = ROOT / "build/vm"
_EMULATED_DEADLINE_FACTOR = "5"
# pyproject.toml's limit for one test.
_TEST_SECONDS = 600


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, epilog="Other arguments go to pytest.", allow_abbrev=False
    )
    parser.add_argument("--selinux", action="store_true", help="with SELinux enforcing too")
    options, arguments = parser.parse_known_args()
    names_tests = any(each.startswith("tests/") for each in arguments)
    pytest = [sys.executable, "-m", "pytest", *["tests/node"] * (not names_tests), *arguments]
    # A node that cannot start is then a failure, not a reason to skip.
    os.environ["CI"] = "true"
    if cgroups.is_unified() and (selinux.is_enforcing() or not options.selinux):
        return subprocess.run(pytest, cwd=ROOT).returncode
    if os.geteuid() != 0 or platform.machine() != "x86_64" or not debian_source():
        return "the virtual machine needs root on Debian for x86-64"
    if not qemu.has_kvm():
        factor = os.environ.setdefault("GPUSLICE_DEADLINE_FACTOR", _EMULATED_DEADLINE_FACTOR)
        pytest.append(f"--timeout={_TEST_SECONDS * float(factor)}")
    return _in_a_virtual_machine(pytest, options.selinux)


def _in_a_virtual_machine(command, with_selinux):
    shutil.rmtree(RESULTS, ignore_errors=True)
    RESULTS.mkdir(parents=True)
    passed_on = "PATH", "HOME", "XDG_CACHE_HOME", "CI", "GPUSLICE_"
    variables = [f"{key}={value}" for key, value in os.environ.items() if key.startswith(passed_on)]
    script = shlex.join(["exec", "env", f"--chdir={ROOT}", *variables, *command])
    asyncio.run(download())
    with tempfile.TemporaryDirectory() as name:
        initramfs = guest.initramfs(Path(name), script, with_selinux)
        qemu.run(guest.kernel(), initramfs, RESULTS, with_selinux)
    print(f"The logs of the node and of the kernel are in {RESULTS}")
    if not (status := RESULTS / "status").exists():
        return "the virtual machine stopped before the tests had ended"
    return int(status.read_text())


sys.exit(main())
