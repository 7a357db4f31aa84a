"""Where an NVIDIA GPU's container edits come from."""

import json
import os
import shutil

import pytest
import yaml

from nodeagent.core.cdi import DeviceNode
from tests.waiting import eventually

GKE = "home/kubernetes/bin/nvidia"

# Answers as nvidia-ctk 1.20 does: host paths start with the roots that it was given.
SCRIPTED_TOOL = """#!/bin/sh
for word; do case $word in --driver-root=*) driver=${word#*=};; --dev-root=*) dev=${word#*=};;
  --nvidia-cdi-hook-path=*) hook=${word#*=};; --device-id=GPU-00000001*) minor=3;; esac; done
[ "$minor" ] || { echo 'time="now" level=error msg="failed to get device handle"' >&2; exit 1; }
[ -e "$dev/dev/nvidia-uvm" ] && uvm='{"path": "/dev/nvidia-uvm"}'
cat <<END
{"cdiVersion": "0.7.0", "kind": "nvidia.com/gpu", "devices": [{"name": "a", "containerEdits": {
  "additionalGids": [44],
  "deviceNodes": [{"path": "/dev/nvidia3", "hostPath": "$dev/dev/nvidia3", "major": 195}]}}],
 "containerEdits": {"deviceNodes": [$uvm],
  "hooks": [{"hookName": "createContainer", "path": "$hook"}], "mounts": [
  {"hostPath": "$driver/lib64/libcuda.so.580.82.07", "containerPath": "/lib64/libcuda.so.1"}]}}
END
"""
TOOLS = ["scripted_tool", pytest.param("real_tool", marks=pytest.mark.may_skip)]


@pytest.fixture
def no_tool(monkeypatch):
    folders = os.environ["PATH"].split(os.pathsep)
    others = [each for each in folders if not shutil.which("nvidia-ctk", path=each)]
    monkeypatch.setenv("PATH", os.pathsep.join(others))


@pytest.fixture
def scripted_tool(host, monkeypatch):
    for name in ("nvidia-ctk", "nvidia-cdi-hook"):
        host.write(f"../tools/{name}", SCRIPTED_TOOL).chmod(0o755)
    monkeypatch.setenv("PATH", str(host.root / "../tools"), prepend=os.pathsep)


@pytest.fixture
def real_tool():
    if not shutil.which("nvidia-ctk") or os.geteuid():
        pytest.skip("needs nvidia-ctk on PATH, and root for the device files")


def access(discovery, gpu):
    return discovery.accesses.of(discovery.devices[gpu.id])


async def test_it_builds_on_the_nodes_yaml_spec_and_passes_over_others(host, discover, no_tool):
    host.install_nvidia()
    gpus = host.add_nvidia(count=2)
    spec = host.root / "etc/cdi/nvidia.json"
    host.write("run/cdi/nvidia.yaml", yaml.dump(json.loads(spec.read_text())))
    spec.unlink()
    host.write("run/cdi/broken.json", "{")
    host.write("run/cdi/other.yaml", "- 1")
    (host.root / "var").mkdir()
    (host.root / "var/run").symlink_to("/run")
    found = access(await discover(), gpus[1])
    assert found.gpu.device_nodes == (DeviceNode("/dev/nvidia4", "/dev/nvidia4", 0o666),)
    assert "/usr/lib64/libcuda.so.580.82.07" in [each.host_path for each in found.driver.mounts]


async def test_a_stale_spec_is_not_used(host, discover, no_tool):
    driver = host.install_nvidia()
    (gpu,) = host.add_nvidia()
    driver.version = b"595.45.04"
    discovery = await discover()
    assert "(setting vendorCdiDirs), and no nvidia-ctk" in discovery.inventory.gpus[0].problem
    host.install_nvidia(version="595.45.04")
    host.write_nvidia_spec()
    await eventually(lambda: discovery.inventory.gpus[0].healthy)
    assert all("580" not in each.host_path for each in access(discovery, gpu).driver.mounts)


def shared_files(discovery, gpu):
    return {node.path for node in access(discovery, gpu).driver.device_nodes}


async def test_a_spec_from_before_nvidia_uvm_was_loaded(host, discover, no_tool):
    host.install_nvidia()
    (host.root / "dev/nvidia-uvm").unlink()
    (gpu,) = host.add_nvidia()
    discovery = await discover()
    (offered,) = discovery.inventory.gpus
    assert not offered.healthy
    assert offered.problem.startswith("the CDI spec /etc/cdi/nvidia.json lacks /dev/nvidia-uvm")
    host.device_file("nvidia-uvm")
    host.write_nvidia_spec()
    await eventually(lambda: discovery.inventory.gpus[0].healthy)
    assert "/dev/nvidia-uvm" in shared_files(discovery, gpu)


async def test_a_spec_that_changes_is_read_again(host, discover, no_tool):
    host.install_nvidia()
    (gpu,) = host.add_nvidia()
    discovery = await discover()
    spec = json.loads((host.root / "etc/cdi/nvidia.json").read_text())
    host.device_file("nvidia-modeset")
    spec["containerEdits"]["deviceNodes"].append({"path": "/dev/nvidia-modeset"})
    host.write("etc/cdi/nvidia.json", json.dumps(spec))
    await eventually(lambda: "/dev/nvidia-modeset" in shared_files(discovery, gpu))


@pytest.mark.parametrize("tool", TOOLS)
async def test_it_generates_one_once_nvidia_uvm_is_loaded(host, discover, request, tool):
    request.getfixturevalue(tool)
    host.install_nvidia(f"{GKE}/lib64")
    (host.root / "dev/nvidia-uvm").unlink()
    (gpu,) = host.add_nvidia()
    (offered,) = (await discover(vendorCdiDirs=[])).inventory.gpus
    assert offered.problem.startswith("there is no /dev/nvidia-uvm; run nvidia-modprobe")
    discovery = await discover()
    assert "nvidia.json lacks /dev/nvidia-uvm" in discovery.inventory.gpus[0].problem
    host.device_file("nvidia-uvm")
    await eventually(lambda: discovery.inventory.gpus[0].healthy)
    assert "/dev/nvidia-uvm" in shared_files(discovery, gpu)


@pytest.mark.parametrize("tool", TOOLS)
async def test_it_generates_one_with_separate_roots(host, discover, request, tool):
    request.getfixturevalue(tool)
    host.install_nvidia(f"{GKE}/lib64")
    (gpu,) = host.add_nvidia()
    found = access(await discover(vendorCdiDirs=[], stateDir="/home/gpuslice"), gpu)
    assert found.gpu.device_nodes == (DeviceNode("/dev/nvidia3", "/dev/nvidia3", 0o666),)
    assert f"/{GKE}/lib64/libcuda.so.580.82.07" in [each.host_path for each in found.driver.mounts]
    assert {hook.path for hook in found.driver.hooks} == {"/home/gpuslice/bin/nvidia-cdi-hook"}
    assert os.access(host.root / "home/gpuslice/bin/nvidia-cdi-hook", os.X_OK)


async def test_a_gpu_that_the_tool_fails_on_is_flagged_alone(host, discover, scripted_tool):
    host.install_nvidia(f"{GKE}/lib64")
    host.add_nvidia(count=2)
    gpus = (await discover(vendorCdiDirs=[])).inventory.gpus
    failure = 'nvidia-ctk failed: "failed to get device handle"'
    assert [gpu.problem for gpu in gpus] == ["", failure]
