"""The agent's discovery and the real nvidia-smi, over NVIDIA's own mock of NVML."""

import json
import os
import subprocess
from pathlib import Path

import pytest
import yaml

from nodeagent.host.limiter_files import built_library
from tests.debian import debian_source, unpack_from_debian
from tests.limiter.container import Container

MODELS = ["t4", "a100", "l40s", "h100", "b200", "gb200", "gb300"]


@pytest.fixture
def mock(host, tmp_path, monkeypatch):
    """Installs it with the profile of a model, and those changes to all of its GPUs."""
    folder = Path(os.environ.get("MOCK_NVML", "")).absolute()
    if not (folder / "libnvidia-ml.so.1").is_file():
        pytest.exit("set MOCK_NVML to the folder in which NVIDIA's mock was built", returncode=1)
    (host.root / "usr/lib64").mkdir(parents=True)
    (host.root / "usr/lib64/libnvidia-ml.so.1").write_bytes(
        (folder / "libnvidia-ml.so.1").read_bytes()
    )
    files = [f"nvidia{minor}" for minor in range(8)]
    for name in (*files, "nvidia-uvm"):
        host.device_file(name)
    edits = {name: {"deviceNodes": [{"path": f"/dev/{name}"}]} for name in (*files, "nvidia-uvm")}
    devices = [{"name": name, "containerEdits": edits[name]} for name in files]
    spec = {"kind": "nvidia.com/gpu", "devices": devices, "containerEdits": edits["nvidia-uvm"]}
    host.write("etc/cdi/nvidia.json", json.dumps(spec | {"cdiVersion": "0.5.0"}))
    monkeypatch.setenv("MOCK_NVML_CONFIG", str(tmp_path / "mock.yaml"))

    def install(model="h100", **changes):
        profile = yaml.safe_load((folder / f"configs/mock-nvml-config-{model}.yaml").read_text())
        profile["device_defaults"] |= changes
        (tmp_path / "mock.yaml").write_text(json.dumps(profile))
        return profile

    return install


def nvidia_smi(host, *words, **variables):
    root = unpack_from_debian(debian_source(), "nvidia-smi", suite="bookworm", component="non-free")
    program = root / "usr/lib/nvidia/current/nvidia-smi"
    environment = os.environ | {"LD_LIBRARY_PATH": str(host.root / "usr/lib64")} | variables
    return subprocess.check_output([program, *words], env=environment, text=True)


@pytest.mark.parametrize("model", MODELS)
async def test_the_agent_sees_what_nvidia_smi_sees(host, mock, discover, model):
    count = len(mock(model)["devices"])
    fields = "--query-gpu=uuid,name,memory.total,memory.reserved"
    rows = nvidia_smi(host, fields, "--format=csv,noheader,nounits").splitlines()
    wanted = {
        (uuid, name, int(total) - int(reserved), "")
        for uuid, name, total, reserved in (row.split(", ") for row in rows)
    }
    gpus = (await discover()).inventory.gpus
    assert {(gpu.id, gpu.model, gpu.memory_mib, gpu.problem) for gpu in gpus} == wanted
    assert [model in gpu.model.lower() for gpu in gpus] == [True] * count


@pytest.mark.parametrize(
    ("changes", "problem"),
    [
        ({"remapped_rows": {"failure_occurred": True}}, "could not be remapped"),
        ({"fabric": {"state": "in_progress"}}, "fabric is not ready"),
        ({"fabric": {"state": "not_started"}}, "fabric is not ready"),
        ({"failure": {"mode": "lost"}}, "GPU is lost"),
        ({"failure": {"mode": "ecc_uncorrectable"}}, "uncorrectable ECC"),
        ({"compute_mode": "prohibited"}, "PROHIBITED"),
    ],
    ids=str,
)
async def test_a_fault_makes_a_gpu_unhealthy(mock, discover, changes, problem):
    mock(**changes)
    gpus = (await discover()).inventory.gpus
    assert {(gpu.healthy, problem in gpu.problem) for gpu in gpus} == {(False, True)}, gpus[0]


def test_nvidia_smi_shows_the_limit_in_each_of_its_forms(host, mock, tmp_path):
    uuid = mock()["devices"][0]["uuid"]
    limited = Container(tmp_path, built_library(), [uuid], 4321).environment
    for words in ((), ("--query-gpu=memory.total", "--format=csv"), ("-q", "-d", "MEMORY")):
        assert nvidia_smi(host, *words, **limited).count("4321") in (1, 2), words
        assert "4321" not in nvidia_smi(host, *words)
