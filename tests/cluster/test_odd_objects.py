"""Whatever one tenant or node stores, both services live and other tenants are placed as before."""

import contextlib
import json
import os
import random
from collections import Counter

import aiohttp
import msgspec
import pytest

from gpuslice.kube import paths
from gpuslice.kube.client import ApiError
from gpuslice.kube.faults import REASON
from gpuslice_cli.localcluster.processes import Ports, Process, python_module
from tests.cluster.environment import ClusterEnv, gpus, grants, scrape
from tests.cluster.odd_objects import OddObjects, encoded, managed
from tests.waiting import eventually

MIB = 1 << 20
SEEDS = range(int(os.environ.get("GPUSLICE_ODD_SEEDS", "1")))


@contextlib.asynccontextmanager
async def another_tenant(env):
    async with contextlib.AsyncExitStack() as stack:
        other = ClusterEnv(env.cluster, stack)
        await other.open()
        stack.push_async_callback(other.clear)
        stack.push_async_callback(
            delete, other, paths.namespaced(other.namespace, "resourcequotas")
        )
        stack.push_async_callback(delete, other, budgets_of(other))
        yield other


def budgets_of(env):
    return paths.namespaced(env.namespace, "poddisruptionbudgets", "/apis/policy/v1")


async def delete(env, path):
    with contextlib.suppress(ApiError):
        await env.api.call("DELETE", path)


async def is_stored(env, path, content, method="POST"):
    kind = "application/json" if method == "POST" else "application/merge-patch+json"
    try:
        await env.api.call(method, path, msgspec.Raw(encoded(content)), content_type=kind)
    except ApiError as error:
        # The webhook may refuse a body that it cannot read, but it must not fail.
        has_failed = "failed calling webhook" in str(error) and "rejected" not in str(error)
        if not error.status or has_failed:
            raise
        return False
    return True


async def test_a_quota_of_310_nines_affects_nobody_else_and_gets_one_event(env):
    await env.add_nodes(a=gpus())
    async with another_tenant(env) as other:
        hard = {"limits.gpuslice.io/gpumem": "9" * 310, "limits.gpuslice.io/gpucores": "10"}
        await other.quota("long", hard)
        await eventually(lambda: other.events("long", REASON))
        await env.run("before", gpumem=1000)
        await env.restart_extender()
        await env.run("after", gpumem=1000)
        await other.run("within", gpumem=1000, gpucores=10)
        await other.create("over", gpumem=1000, gpucores=1)
        await other.refusal("over", "limits.gpuslice.io/gpucores")

        # Events go out in order, so a repeat would have come before this one.
        await other.quota("later", {"limits.gpuslice.io/gpus": "1e400"})
        await eventually(lambda: other.events("later", REASON))
        (event,) = await other.events("long", REASON)
        assert "limits.gpuslice.io/gpumem is larger than a quantity can be" in event["message"]
        assert event["involvedObject"]["kind"] == "ResourceQuota"
        assert await env.metric("object_faults_total", kind="ResourceQuota") == 2


async def test_a_pod_with_fields_too_deep_to_skip_keeps_its_share(env):
    await env.add_nodes(a=gpus())
    async with another_tenant(env) as other:
        await other.running("deep", gpumem=20000)
        path = paths.named(other.pods, "deep")
        change = {"metadata": {"managedFields": managed("v1", "@deep")}}
        assert await is_stored(other, path, change, "PATCH")
        with pytest.raises(RecursionError):
            json.loads(await other.api.call("GET", path))
        await env.restart_extender()
        assert await env.metric("gpu_memory_allocated_bytes") == 20000 * MIB
        await env.create("next", gpumem=20000)
        await env.refusal("next")
        await other.delete("deep")
        await env.bound("next")


class Agent:
    """The real one, with simulated GPUs and a folder for its host."""

    async def start(self, env, node, folder):
        await env.api.call("POST", paths.NODES, {"metadata": {"name": node}})
        env.stack.push_async_callback(env.remove_node, node)
        (folder / "settings").write_text(json.dumps({"simulatedGpus": [gpus(2)]}))
        ports = Ports()
        address = f"127.0.0.1:{ports.take()}"
        env.stack.callback(ports.close)
        command = python_module(
            "nodeagent",
            *(f"--node={node}", f"--host-root={folder}", f"--config={folder}/settings"),
            f"--kubeconfig={await env.cluster.kubeconfig_of('gpuslice-agent', node)}",
            *(f"--metrics-listen={address}", "--read-seconds=0.2", "--hami-metrics"),
            "--open-metrics",
        )
        self.url = f"http://{address}"
        self.process = Process("agent", command, folder / "log")
        await env.stack.enter_async_context(self.process)

    async def counts(self, pod):
        async def has_a_sample():
            with contextlib.suppress(aiohttp.ClientConnectionError):
                name = "gpuslice_container_memory_share_bytes"
                return await scrape(f"{self.url}/metrics", name, pod=pod)

        await self.process.until(has_a_sample)


async def store_odd_objects(other, odd, own_nodes):
    stored = Counter()
    for number in range(14):
        name = f"odd-{number}"
        for path in (paths.NODES, paths.GPU_NODES):
            other.stack.push_async_callback(delete, other, paths.named(path, name))
        for path, content in (
            (paths.NODES, odd.node(name)),
            (paths.GPU_NODES, odd.gpu_node(name)),
            (budgets_of(other), odd.budget(name)),
            (other.claims, odd.claim(name)),
        ):
            stored[path] += await is_stored(other, path, content)
        status = odd.claim_status([*own_nodes, name])
        stored["status"] += await is_stored(other, f"{other.claims}/{name}/status", status, "PATCH")
    for number in range(60):
        name = f"odd-{number}"
        pod = odd.pod(name, [*own_nodes, f"odd-{number % 14}"], ["good"])
        if await is_stored(other, other.pods, pod):
            stored["pods"] += 1
            if number % 2:
                await is_stored(other, paths.named(other.pods, name), odd.pod_change(), "PATCH")
    # Last, since they would keep the pods out.
    quotas = paths.namespaced(other.namespace, "resourcequotas")
    for number in range(14):
        stored[quotas] += await is_stored(other, quotas, odd.quota(f"odd-{number}"))
    assert min(stored.values()) >= 4, stored


async def placements(env, agent, important, turn):
    """Fills the good node, is refused, and preempts. Also has the agent count a new pod."""
    spec = {"nodeName": "real", "schedulerName": "hami-scheduler"}
    await env.create(
        f"{turn}-hami",
        {"hami.io/vgpu-devices-allocated": "gpu-0,NVIDIA,1000,0:;"},
        limits={"nvidia.com/gpumem": 1000},
        spec=spec,
        labels={"hami.io/webhook": "ignore"},
    )
    asks = {"model": "Good", "gpumem": 12000}
    pods = [await env.run(f"{turn}-{number}", **asks) for number in range(2)]
    await env.create(f"{turn}-more", **asks)
    await env.refusal(f"{turn}-more", "no GPU has 12000 MiB of memory free")
    await env.delete(f"{turn}-more")
    pods.append(await env.run(f"{turn}-important", spec=important, **asks))
    await agent.counts(f"{turn}-hami")
    await env.clear()
    await env.metric_reaches(0, "gpu_memory_allocated_bytes", node="good")
    assert await env.cluster.answers(f"{agent.url}/usage")
    assert await env.cluster.answers(f"{env.cluster.page_url}/overview")
    return [(pod["spec"]["nodeName"], grants(pod)) for pod in pods]


@pytest.mark.parametrize("seed", SEEDS)
async def test_any_values_in_every_watched_kind(env, tmp_path, seed):
    agent, extender = Agent(), env.cluster.processes["extender"]
    log_start = extender.log.stat().st_size
    await agent.start(env, "real", tmp_path)
    await env.add_nodes(good=gpus(model="Good"), nvidia=gpus(2), amd=gpus(2, vendor="amd"))
    important = await env.priority(100)
    before = await placements(env, agent, important, "before")
    async with another_tenant(env) as other:
        odd = OddObjects(random.Random(seed))
        await store_odd_objects(other, odd, ["real", "nvidia", "amd"])
        assert await placements(env, agent, important, "beside") == before
        assert (extender.status, agent.process.status) == (None, None)
        agent.process.kill()
        agent.process.start()
        await env.restart_extender()
        assert await placements(env, agent, important, "restarted") == before
    assert (extender.status, agent.process.status) == (None, None)
    # The watches would have contained it, but every cause that is known has its own remedy.
    for log in (extender.log.read_bytes()[log_start:], agent.process.log.read_bytes()):
        assert b"Traceback" not in log, log[log.find(b"Traceback") - 300 :][:4000].decode()
