"""gpuslice selftest, with real pods on stand-in GPUs."""

import asyncio
import json
import signal
import sys

import pytest

from gpuslice.kube import paths
from nodeagent.host.files import write_atomically
from tests.debian import debian_source
from tests.limiter.container import build
from tests.node import python_image
from tests.node.amdgpu import strix_halo_with_hip
from tests.node.workload import Workload
from tests.running import run
from tests.standins.rocm import hip_library
from tests.waiting import eventually

MEMORY = ("start", "limit", "allocation", "refusal", "pools", "graphs", "measurement")
ALL_PASS = dict.fromkeys((*MEMORY, "compute"), "passed")
IMAGE = f"--image={python_image.NAME}"


@pytest.fixture(scope="module", autouse=True)
async def with_python(node):
    if not debian_source():
        pytest.skip("HIP's header and the pods' network come from Debian")
    (archive := node.folder / "python.tar").write_bytes(python_image.build(node.busybox))
    await node.load_image(archive)


def command(env, *words):
    kubeconfig = f"--kubeconfig={env.cluster.kubeconfig}"
    return sys.executable, "-P", "-m", "gpuslice_cli", *words, kubeconfig, "-n", env.namespace


async def printed(env, *words, stderr=None):
    process = await asyncio.create_subprocess_exec(
        *command(env, *words), stdout=asyncio.subprocess.PIPE, stderr=stderr
    )
    return (await process.communicate())[0].decode(), process.returncode


async def selftest(env, *words, status):
    """The result, and each check's outcome."""
    text, ended_with = await printed(env, "selftest", "-ojson", "--seconds=8", *words)
    assert ended_with == status, text
    (result,) = json.loads(text)["results"]
    return result, {each["check"]: each["outcome"] for each in result["checks"]}


async def doctor(env):
    found = json.loads((await printed(env, "doctor", "-ojson"))[0])
    return found["selftests"], [each for each in found["findings"] if each["check"] == "selftest"]


async def leftovers(env):
    query = {"labelSelector": "app.kubernetes.io/name=gpuslice-selftest"}
    kinds = paths.PODS, paths.CLAIMS, paths.PRIORITY_CLASSES
    return [each for kind in kinds for each in (await env.api.get(kind, dict, query))["items"]]


async def h100(env, **settings):
    env.host.install_nvidia()
    (gpu,) = env.host.add_nvidia(81559, "NVIDIA H100", multiprocessors=132)
    await env.start_agent(gpus=1, **settings)
    return gpu


async def test_it_passes_on_nvidia_under_the_strictest_pod_security(env):
    gpu = await h100(env)
    level = {"metadata": {"labels": {"pod-security.kubernetes.io/enforce": "restricted"}}}
    await env.api.patch(f"/api/v1/namespaces/{env.namespace}", level)
    assert await doctor(env) == ({"real": "not run"}, [])
    result, outcomes = await selftest(env, IMAGE, status=0)
    assert outcomes == ALL_PASS
    assert (result["gpu"], result["driverVersion"]) == (gpu.id, "580.82.07")
    assert await leftovers(env) == []
    assert await doctor(env) == ({"real": "passed"}, [])
    text, _ = await printed(env, "doctor", stderr=asyncio.subprocess.STDOUT)
    assert "gpuslice selftest: passed on 1 node" in text

    # One that cannot run leaves the last result in place.
    skipped, _ = await selftest(env, "real", status=3)
    assert "--image" in skipped["checks"][0]["remedy"]
    assert await selftest(env, "--last", status=0) == (result, outcomes)
    text, _ = await printed(env, "selftest", "--last")
    assert f"real  NVIDIA H100, {gpu.id}, driver 580.82.07" in text
    assert "✓ limit        sees 1536 of 1536 MiB; sees 2048 of 2048 MiB" in text
    assert "no GPU node 'reel'" in await run(*command(env, "selftest", "reel"), status=1)


@pytest.mark.slow
async def test_it_fails_when_the_limiter_neither_refuses_nor_paces(env):
    await h100(env)
    broken = build(without=("plain.c", "launches.c")).read_bytes()
    write_atomically(env.host.root / "state/limiter/libgpuslice.so", broken, 0o755)
    _, outcomes = await selftest(env, IMAGE, status=1)
    assert outcomes == ALL_PASS | dict.fromkeys(("refusal", "graphs", "compute"), "failed")
    selftests, (finding,) = await doctor(env)
    assert (selftests, finding["subjects"]) == ({"real": "failed"}, ["node/real"])
    assert finding["problem"].endswith("NVIDIA H100: refusal, graphs, compute")
    assert await leftovers(env) == []


@pytest.mark.slow
async def test_beside_a_pod_it_checks_memory_only_and_names_a_missing_limiter(env):
    await h100(env, limiter="off")
    program = await Workload.in_pod(env, "tenant", gpumem=70000, gpucores=90)
    assert await program.ask("plain 69000") == "0"
    result, outcomes = await selftest(env, IMAGE, status=1)
    failed = dict.fromkeys(("limit", "refusal", "pools", "graphs"), "failed")
    assert outcomes == ALL_PASS | failed | {"compute": "skipped"}
    assert "The limiter is not in the container" in result["checks"][1]["remedy"]
    assert all(not each.done for each in env.host.nvidia.processes().values())
    assert [await program.ask("free"), await program.stays()] == ["0", True]


@pytest.mark.slow
async def test_it_passes_on_amd_with_the_node_s_rocm(env):
    rocm = await strix_halo_with_hip(env)
    await env.start_agent(gpus=1, procDir=f"{env.host.root}/proc")
    result, _ = await selftest(env, IMAGE, status=3)
    assert result["checks"][0]["detail"] == "neither the image nor the node has HIP"

    # The pod mounts ROCm read-only, but a mount beneath that stays writable.
    opt = env.host.root / "opt"
    mounts = {opt / "rocm-6.3.3": hip_library().parents[1], opt / python_image.KFD_FOLDER: rocm}
    for target, source in mounts.items():
        target.mkdir(parents=True)
        assert await env.node.spawn("mount", "mount", "--bind", source, target).wait() == 0
    result, outcomes = await selftest(env, IMAGE, f"--rocm-dir={opt}", status=0)
    assert (result["vendor"], outcomes) == ("amd", ALL_PASS)
    assert await env.node.spawn("mount", "umount", *mounts).wait() == 0


@pytest.mark.slow
async def test_in_the_mode_dra_the_pods_share_a_claim(env):
    await h100(env, mode="dra")
    _, outcomes = await selftest(env, IMAGE, status=0)
    assert outcomes == ALL_PASS | {"compute": "skipped"}
    assert await leftovers(env) == []


@pytest.mark.slow
async def test_a_pod_that_cannot_start_fails_with_the_kubelet_s_words(env):
    await h100(env)
    result, _ = await selftest(env, "--image=NO/such", "--timeout=20", status=1)
    assert "NO/such" in result["checks"][0]["detail"]
    assert await leftovers(env) == []


@pytest.mark.slow
async def test_ctrl_c_leaves_nothing_behind(env):
    await h100(env)
    words = command(env, "selftest", IMAGE, "--seconds=30")
    process = await asyncio.create_subprocess_exec(*words)
    await eventually(lambda: len(env.host.nvidia.processes()) == 2)
    assert {pod["spec"]["preemptionPolicy"] for pod in await env.all()} == {"Never"}
    process.send_signal(signal.SIGINT)
    assert (await process.wait(), await leftovers(env)) == (130, [])
