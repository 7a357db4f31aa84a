"""make test-hardware, as far as it goes on a stand-in GPU with no framework."""

import os
import re
import subprocess
import sys
import venv

import pytest

from tests.limiter.container import ROOT
from tests.standins.compiler import PACKAGES
from tests.standins.host import StandInHost

SMI = f"""#!{sys.executable}
import sys
from pynvml import *
nvmlInit()
card = nvmlDeviceGetHandleByIndex(0)
memory = nvmlDeviceGetMemoryInfo(card, nvmlMemory_v2)
facts = dict(
    uuid=nvmlDeviceGetUUID(card), name=nvmlDeviceGetName(card),
    driver_version=nvmlSystemGetDriverVersion(), bus_id=nvmlDeviceGetPciInfo(card).busId,
    total=memory.total >> 20, used=memory.used >> 20, reserved=memory.reserved >> 20, gpu=40,
)
print(*(facts[each.split(".")[-1]] for each in sys.argv[1].split("=")[1].split(",")), sep=", ")
"""
HUNG = """
import pytest

@pytest.mark.deadline(1)
def test_a_program_that_hangs(container):
    container(4000).start("sleep", "inf").answer()
"""
PYTEST = ("pytest", "_pytest", "pluggy", "iniconfig", "packaging", "pygments", "py.py")


@pytest.fixture
def make(tmp_path):
    """With a Python that has only those packages, and a driver in a folder of its own."""
    host = StandInHost(tmp_path / "host")
    host.install_nvidia("usr/local/nvidia/lib64")
    host.add_nvidia(81559, "NVIDIA H100", multiprocessors=132, celsius=40)
    (smi := host.write("usr/local/nvidia/bin/nvidia-smi", SMI)).chmod(0o755)
    venv.create(tmp_path / "python")
    (installed,) = (tmp_path / "python/lib").glob("*/site-packages")
    environment = {"PATH": f"{smi.parent}:{os.environ['PATH']}", "LD_LIBRARY_PATH": host.libraries}

    def run(arguments, *packages):
        about = (each.name for each in PACKAGES.glob("pluggy-*"))
        for each in (*PYTEST, *about, *packages):
            (installed / each).symlink_to(PACKAGES / each)
        options = f"PYTHON={tmp_path}/python/bin/python", f"ARGS=-p no:cacheprovider {arguments}"
        command = ["make", "test-hardware", f"HARDWARE_PACKAGES={tmp_path}/packages", *options]
        return subprocess.run(command, cwd=ROOT, env=environment, capture_output=True, text=True)

    return run


@pytest.mark.slow
def test_discovery_and_the_self_test_s_checks_pass(make):
    done = make("-k 'test_selftest or nvidia_smi'", "msgspec", "pynvml.py")
    assert (done.returncode, " 3 passed" in done.stdout) == (0, True), done.stdout
    assert "NVIDIA H100, driver 580.82.07" in done.stdout


@pytest.mark.slow
def test_the_checks_of_allocations_pass(make):
    bindings = (each.name for each in PACKAGES.glob("cuda*"))
    done = make("-k 'test_allocations and not runtime'", *bindings)
    assert (done.returncode, " 19 passed" in done.stdout) == (0, True), done.stdout


@pytest.mark.slow
def test_the_check_of_compute_priority_reaches_its_figures(make):
    """Whether they meet their targets depends on this machine's CPUs, so that is not asserted."""
    done = make("-k test_priority")
    assert re.search(r"The p99 is [\d.]+ times that alone\nThe job gets \d", done.stdout), (
        done.stdout
    )


def test_a_missing_package_fails_the_run_and_is_named(make):
    done = make("-k 'discovery or training'")
    assert done.returncode
    assert "needs the Python package msgspec" in done.stdout
    assert "needs torch" in done.stdout


def test_a_check_that_hangs_ends_at_its_deadline(make, tmp_path):
    fixtures = "from tests.hardware.conftest import *"
    (file := tmp_path / "test_hung.py").write_text(fixtures + HUNG)
    assert "not done in 1 s" in make(f"-c pyproject.toml {file} -k hangs").stdout
