"""gpuslice nodes, pods and top."""

import asyncio
import os
import pty
import signal
import sys
from pathlib import Path

import pytest

from nodeagent.simulation.usage import HOLDS
from tests.builders import container, on_claim
from tests.cluster.environment import gpus
from tests.running import run
from tests.waiting import eventually

MARKUP = "[red]<b>A10</b>\x1b[2J"


@pytest.fixture
async def busy(env):
    await env.add_nodes(
        a=gpus(2, model=MARKUP), cut=gpus(2, 9984, "H100 MIG 1g.10gb", isolation="mig")
    )
    await env.add_nodes("dra", b=gpus())
    await env.running(
        "borrower",
        {HOLDS: 5000},
        gpumem=4000,
        gpumem_limit=8000,
        gpucores=40,
        gpu_id="gpu-0",
        model="A10",
    )
    await env.running(
        "within", {HOLDS: 1000}, gpumem=6000, gpucores=60, gpu_id="gpu-0", model="A10"
    )
    await env.running("isolated", {HOLDS: 100}, gpumem=1000, isolation="required")
    await env.claim("part", memory="8000Mi")
    await env.running("claimant", {HOLDS: 700}, gpumem=3000, spec=on_claim("part"))
    await env.create("waiting", gpumem=50000)
    await env.refusal("waiting")
    await env.run("plain")
    await env.metric_reaches(8000 << 20, "gpu_memory_allocated_bytes", node="b")
    return env


async def test_shares_claims_and_instances_with_the_extender_up_and_down(busy):
    async def everything():
        return [(await busy.answer(command))["items"] for command in ("nodes", "pods", "top")]

    # The agent has then published that the first pod counts with its limit.
    await busy.metric_reaches(10000 << 20, "gpu_memory_spare_bytes", node="a", gpu="gpu-0")
    nodes, pods, top = before = await everything()
    gpus = {(node["name"], gpu["id"]): gpu for node in nodes for gpu in node["cards"]}
    amounts = {
        key: (c["bookedMiB"], c["usedMiB"], c["freeMiB"], *c["fits"].values())
        for key, c in gpus.items()
    }
    assert amounts == {
        ("a", "gpu-0"): (10000, 6000, 14000, 14000, 0),
        ("a", "gpu-1"): (0, 0, 24000, 24000, 100),
        ("b", "gpu-0"): (8000, 700, 16000, 0, 0),
        ("cut", "gpu-0"): (9984, 100, 0, 0, 0),
        ("cut", "gpu-1"): (0, 0, 9984, 9984, 100),
    }
    assert gpus["b", "gpu-0"]["fitsByClaim"] == {"memoryMiB": 16000, "cores": 100}
    assert [each["pod"] for each in gpus["a", "gpu-0"]["tenants"]] == ["borrower", "within"]
    assert gpus["b", "gpu-0"]["tenants"][0]["claim"] == "part"
    assert {
        pod["name"]: [(c["memoryMiB"], c["usedMiB"]) for c in pod["cards"]] for pod in pods
    } == {
        "borrower": [(4000, 5000)],
        "within": [(6000, 1000)],
        "isolated": [(9984, 100)],
        "claimant": [(3000, 700)],
        "waiting": [],
    }
    assert [(each["pod"], each["borrowing"], each["throttled"]) for each in top] == [
        ("borrower", True, True),
        ("claimant", False, False),
        ("within", False, True),
        ("isolated", False, False),
    ]

    await busy.stop_extender()
    assert await everything() == before
    for command in ("nodes", "pods"):
        shown = await busy.gpuslice("-A", command)
        assert "[red]<b>A10</b>\N{REPLACEMENT CHARACTER}[2J" in shown
        assert "\x1b" not in shown
    assert "bursting, throttled" in await busy.gpuslice("top", "-A")
    assert "borrower" in await busy.gpuslice("top", "-A", "node/a")
    assert (await busy.gpuslice("ui", status=1)).startswith("error: no extender serves the page")


async def test_a_user_of_one_namespace_sees_their_own_pods(busy):
    user = await busy.user()
    rows = [line.split() for line in (await busy.gpuslice("pods", kubeconfig=user)).splitlines()]
    assert ["within", "Running", "a", "gpu-0"] in [row[:4] for row in rows]
    assert ["6000Mi", "1000Mi", "60%"] in [row[-3:] for row in rows]
    assert ["waiting", "Waiting", "-", "-", "-", "-", "-", "-"] in rows
    for command in ("nodes", "top", "ui"):
        refusal = await busy.gpuslice(command, "-n", "default", kubeconfig=user, status=1)
        assert (
            refusal == "error: you may not see the whole fleet; that takes the ClusterRole "
            "gpuslice-viewer\n"
        )
    assert (await busy.gpuslice("pods", "-A", kubeconfig=user, status=1)).count("\n") == 1
    viewer = await busy.user("gpuslice-viewer")
    assert "borrower,within" in await busy.gpuslice("nodes", "a", kubeconfig=viewer)
    assert "no GPU node 'z'" in await busy.gpuslice("nodes", "z", status=1)


async def test_the_container_is_named_in_a_pod_that_has_several(env):
    await env.add_nodes(a=gpus())
    await env.add_nodes("dra", b=gpus())
    both = {"containers": [container("logs"), container("model"), container("embed")]}
    sizes = {"gpuslice.io/gpumem.model": 6000, "gpuslice.io/gpumem.embed": 2000}
    await env.running("both", sizes | {HOLDS: 500}, spec=both)
    await env.claim("part", memory="8000Mi")
    claiming = on_claim("part", app=container("serve"))
    claiming["containers"].append(container("logs"))
    await env.running("claimant", {HOLDS: 700}, gpumem=3000, spec=claiming)
    await env.create("waiting", {"gpuslice.io/gpumem.embed": 50000}, spec=both)
    await env.refusal("waiting")

    pods = {pod["name"]: pod for pod in (await env.answer("pods"))["items"]}
    assert {
        name: {
            c["name"]: (c["memoryMiB"], c["usedMiB"]) for g in pod["cards"] for c in g["containers"]
        }
        for name, pod in pods.items()
    } == {
        "both": {"model": (6000, 500), "embed": (2000, 500)},
        "claimant": {"serve": (3000, 700)},
        "waiting": {},
    }
    assert (pods["both"]["cards"][0]["memoryMiB"], pods["waiting"]["containers"]) == (
        8000,
        ["embed"],
    )

    async def rows(*arguments):
        shown = await env.gpuslice(*arguments, "-n", env.namespace)
        return [line.split() for line in shown.splitlines()]

    running = {("both", "model"), ("both", "embed"), ("claimant", "serve")}
    assert {tuple(row[:2]) for row in (await rows("top"))[1:]} == running
    assert {tuple(row[:2]) for row in (await rows("pods"))[1:]} == running | {("waiting", "embed")}
    assert {(row[0], row[4]) for row in (await rows("why", "both"))[3:]} == {
        ("model", "6000Mi"),
        ("embed", "2000Mi"),
    }
    assert ["embed:", "50000Mi"] in await rows("why", "waiting")


async def test_top_keeps_drawing_on_a_terminal(env):
    await env.add_nodes(a=gpus())
    await env.running("pod", {HOLDS: 1111}, gpumem=4000)
    ours, its = pty.openpty()
    os.set_blocking(ours, False)
    environment = {"KUBECONFIG": str(env.cluster.kubeconfig), "TERM": "xterm", "COLUMNS": "150"}
    command = "-P", "-m", "gpuslice_cli", "top", "-A", "--interval=0.1"
    process = await asyncio.create_subprocess_exec(
        sys.executable, *command, stdout=its, env=environment
    )
    screen = bytearray()
    asyncio.get_running_loop().add_reader(ours, lambda: screen.extend(os.read(ours, 1 << 16)))
    try:
        await eventually(lambda: b"1111Mi" in screen)
        await env.api.patch(f"{env.pods}/pod", {"metadata": {"annotations": {HOLDS: "4444"}}})
        await eventually(lambda: b"\x1b[31mover its limit" in screen)
    finally:
        process.send_signal(signal.SIGINT)
        status = await process.wait()
        asyncio.get_running_loop().remove_reader(ours)
        os.close(ours)
        os.close(its)
    assert status == 130


async def test_as_a_plugin_of_kubectl_with_completion(env):
    await env.add_nodes(a=gpus())
    await env.run("trainer", gpumem=4000)
    path = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])
    environment = {"KUBECONFIG": str(env.cluster.kubeconfig), "PATH": path}

    def kubectl(*words, status=0):
        return run(env.cluster.programs["kubectl"], *words, environment=environment, status=status)

    assert "trainer" in await kubectl("gpuslice", "-n", env.namespace, "pods")
    assert (await kubectl("__complete", "gpuslice", "unc")).split()[0] == "uncordon"

    async def completes_the_name():
        """Completion offers nothing if the API server is slow."""
        offered = await kubectl("__complete", "gpuslice", "why", "-n", env.namespace, "tr")
        return offered.split()[0] == "trainer"

    await eventually(completes_the_name)
    refusal = await kubectl("gpuslice", "nodes", "--context=nowhere", status=1)
    assert (refusal.count("\n"), "nowhere" in refusal) == (1, True)
