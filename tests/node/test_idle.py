"""The idle timeout, with the whole agent."""

import json

import pytest

from gpuslice.kube import paths
from gpuslice.objects import names
from nodeagent.limiter.formats import FAIR_QUEUE_BYTES
from tests.cluster.environment import grants
from tests.debian import debian_source
from tests.node.amdgpu import strix_halo_with_hip
from tests.node.gpu_programs import HIP
from tests.node.workload import Workload
from tests.waiting import eventually

ASKS = {"gpumem": 4000, "idle_timeout": "1h"}


async def test_only_the_idle_pod_goes_and_its_clock_outlives_the_agent(env):
    async def set_timeout(text):
        change = {"metadata": {"annotations": {names.IDLE_TIMEOUT: text}}}
        await env.api.patch(paths.named(paths.NAMESPACES, env.namespace), change)

    async def is_idle_for(least):
        async def reached():
            return await env.agent_metric("pod_idle_seconds", pod="idle") >= least

        await eventually(reached)

    env.host.install_nvidia()
    gpus = [env.host.add_nvidia(load=load)[0] for load in (60, 0, 0)]
    await env.start_agent(gpus=3)
    await set_timeout("1h")
    pods = {}
    for name, gpu in zip(("busy", "idle", "unread"), gpus, strict=True):
        pods[name] = await Workload.in_pod(env, name, gpumem=4000, gpu_id=gpu.id)
        assert await pods[name].ask("plain 100") == "0"
        assert grants(await env.get(name))[0]["gpu"] == gpu.id
    await is_idle_for(2)

    env.node.stop("agent")
    gpus[2].hides_processes = 1
    file = env.host.root / "state/idle.json"
    saved = json.loads(file.read_text())
    assert saved[(await env.get("idle"))["metadata"]["uid"]]["seconds"] >= 1
    # As if all three had been idle for long.
    assert len(saved) == 3
    file.write_text(json.dumps({uid: each | {"seconds": 1000} for uid, each in saved.items()}))
    await env.restart_agent()
    await eventually(env.agent_is_ready)
    await is_idle_for(1001)

    await set_timeout("2s")
    assert "its namespace's gpuslice.io/idle-timeout is 2s" in await pods["idle"].event("GPUIdle")
    await pods["idle"].event("GPUIdleEvicted")
    await eventually(pods["idle"].is_gone)
    assert await env.agent_metric("idle_evictions_total", result="evicted") == 1
    for name in ("busy", "unread"):
        assert await env.agent_metric("pod_idle_timeout_seconds", pod=name) == 2
        assert "deletionTimestamp" not in (await env.get(name))["metadata"]
        assert await env.events(name, "GPUIdle") == []


async def is_idle(env, name):
    return await env.agent_metric("pod_idle_seconds", pod=name) >= 2


async def test_requests_too_short_for_the_driver_to_show_are_use(env):
    env.host.install_nvidia()
    env.host.add_nvidia()
    await env.start_agent(gpus=1)
    server, idle = [await Workload.in_pod(env, n, **ASKS) for n in ("server", "idle")]
    assert [await pod.ask("plain 100") for pod in (server, idle)] == ["0", "0"]
    # The agent finds the shared file blank, as if a neighbour kept wiping it.
    (seats,) = env.host.root.glob("state/limiter/seats-*")
    seats.unlink()
    seats.write_bytes(bytes(FAIR_QUEUE_BYTES))

    async def serve_until_the_other_is_idle():
        await server.ask("time_launches 1")
        return await is_idle(env, "idle")

    await eventually(serve_until_the_other_is_idle)
    assert not await is_idle(env, "server")
    await eventually(lambda: is_idle(env, "server"))


@pytest.mark.skipif(not debian_source(), reason="needs Debian's packages")
async def test_on_strix_halo_a_pod_is_measured_and_idle_beside_a_busy_one(env):
    rocm = await strix_halo_with_hip(env, gpu_busy_percent=80)
    await env.start_agent(gpus=1, procDir=f"{env.host.root}/proc")
    busy, idle = [await Workload.in_pod(env, n, HIP, rocm, **ASKS) for n in ("busy", "idle")]
    assert await idle.ask("launch") == "0"
    busy.tell("launches")

    async def are_told_apart():
        load = await env.agent_metric("container_utilization_ratio", pod="busy")
        return load == 0.8 and await is_idle(env, "idle")

    await eventually(are_told_apart)
    assert not await is_idle(env, "busy")
