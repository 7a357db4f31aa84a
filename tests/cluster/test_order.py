"""The order of service, through the real scheduler."""

import asyncio
import contextlib
import os
import signal
import time

import pytest

from gpuslice.kube import paths
from gpuslice.runtime.program import for_each
from gpuslice.scheduling.state.node_facts import SKEW_SECONDS
from gpuslice.scheduling.state.pending import LONG_QUEUE
from tests.builders import container, inventory, manifest
from tests.cluster.environment import gpus, grants
from tests.cluster.test_preemption import a_later_pod_preempts, fill, leaving
from tests.unit.extender.test_fit import SIZES, near_misses
from tests.waiting import eventually

ADMISSION = "/apis/admissionregistration.k8s.io/v1"


def only_on(node):
    return {"nodeSelector": {"kubernetes.io/hostname": node}}


async def pending(env, name, **asks):
    await env.create(name, **asks)
    await env.refusal(name)


async def bound_names(env):
    return {pod["metadata"]["name"] for pod in await env.all() if "nodeName" in pod["spec"]}


async def test_a_whole_gpu_pod_runs_among_a_steady_stream_of_small_ones(env):
    await env.restart_extender("--reserve-after-seconds=1")
    await env.add_nodes(a=gpus())
    for number in range(2):
        await env.run(f"small-{number}", gpumem=6000)
    await env.create("large", gpus=1)
    (event,) = await eventually(lambda: env.events("large", "GPUReserved"))
    assert "gpu-0 on node a" in event["message"]
    assert await env.metric("gpu_reserved", node="a", gpu="gpu-0") == 1
    for number in range(2):
        await env.create(f"later-{number}", gpumem=6000)
        await env.refusal(f"later-{number}", "reserved for a pod that is ahead")
        answer = await env.answer("why", f"later-{number}")
        assert (answer["fitsOn"], answer["obstacles"][0]["kind"]) == ([], "reservation")
        await env.delete(f"small-{number}")
    await env.bound("large")
    assert await bound_names(env) == {"large"}
    await env.metric_reaches(0, "gpu_reserved")


async def deny_bindings(env, name):
    policy = {
        "matchConstraints": {
            "resourceRules": [
                {
                    "apiGroups": [""],
                    "apiVersions": ["v1"],
                    "resources": ["pods/binding"],
                    "operations": ["CREATE"],
                }
            ]
        },
        "validations": [{"expression": f"object.metadata.name != '{name}'", "message": "not you"}],
    }
    binding = {"policyName": name, "validationActions": ["Deny"]}
    for kind, spec in (("policies", policy), ("policybindings", binding)):
        path = f"{ADMISSION}/validatingadmission{kind}"
        await env.api.call("POST", path, {"metadata": {"name": name}, "spec": spec})
        env.stack.push_async_callback(env.api.call, "DELETE", paths.named(path, name))

    async def is_in_force():
        probe = {"metadata": {"name": name}, "target": {"name": "a"}}
        sent = env.api.call("POST", f"{env.pods}/{name}/binding", probe)
        return "not you" in str(await asyncio.gather(sent, return_exceptions=True))

    await eventually(is_in_force)


@pytest.mark.parametrize("short_of", ["gpu", "cpu"])
async def test_nobody_is_evicted_for_a_pod_that_cannot_be_bound(env, short_of):
    await env.add_nodes(a=gpus())
    await deny_bindings(env, "denied")
    spec = {"containers": [container(limits={"cpu": 64})]} if short_of == "cpu" else {}
    size = 1000 if short_of == "cpu" else 24000
    await fill(env, low={"gpumem": size, "spec": spec})
    await pending(env, "denied", gpumem=size, model="A10", spec=await env.priority(100) | spec)
    log = env.cluster.processes["extender"].log
    await eventually(lambda: f"{env.namespace}/denied could not be bound" in log.read_text())
    await a_later_pod_preempts(env)
    assert await leaving(env) == set()


async def test_a_pod_that_fits_only_after_many_near_misses_is_placed(env):
    sizes = {name: [gpu.memory_mib for gpu in each.gpus] for name, each in near_misses(8).items()}
    await env.add_nodes(**{name: gpus(4) for name in sizes}, last=gpus(4, 4000))
    for name, devices in near_misses(8).items():
        env.publisher.publish(name, devices)
        await env.metric_reaches(sum(sizes[name]) << 20, "gpu_memory_capacity_bytes", node=name)
    amounts = {f"gpuslice.io/gpumem.c{n}": size for n, size in enumerate(SIZES)}
    spec = {"containers": [container(f"c{n}") for n in range(len(SIZES))]}
    placed = await env.run("p", amounts, policy="binpack", spec=spec)
    assert placed["spec"]["nodeName"] == "last"


async def test_a_quota_that_allows_one_small_and_one_large_gpu(env):
    await env.add_nodes(a=gpus(3))
    env.publisher.publish("a", inventory(40000, 40000, 16000))
    await env.quota("gpus", {"limits.gpuslice.io/gpumem": "28000"})
    placed = await env.run("p", gpumem="50%", gpus=2, policy="spread")
    assert sorted(each["memoryMiB"] for each in grants(placed)) == [8000, 20000]


async def test_a_long_queue_is_served_directly_where_the_schedulers_offer_still_holds(env):
    await env.add_nodes(a=gpus(3), b=gpus(), drained=gpus())
    for name, node in {"a0": "a", "a1": "a", "a2": "a", "b0": "b", "d0": "drained"}.items():
        await env.run(name, gpus=1, spec=only_on(node))
    ported = {"containers": [container(ports=[{"containerPort": 80, "hostPort": 80}])]}
    await pending(env, "for-the-drained", gpus=1, spec=only_on("drained"))
    await pending(env, "plain", gpus=1, spec=only_on("a"))
    for name in ("ported", "same-port"):
        await pending(env, name, gpus=1, spec=only_on("a") | ported)
    backlog = (manifest(f"p{n}", gpumem=1000 + n, spec=only_on("b")) for n in range(LONG_QUEUE))
    await for_each(backlog, lambda pod: env.api.call("POST", env.pods, pod), 8)
    await env.metric_reaches(LONG_QUEUE + 4, "pods_waiting")
    await offers_are_later_than_the_nodes(env, "plain")
    direct, requeued = [await env.metric(f"{n}_total") for n in ("direct_binds", "wakeups")]

    with paused(env.cluster.processes["kube-scheduler"]):
        await env.api.patch(paths.named(paths.NODES, "drained"), {"spec": {"unschedulable": True}})
        await env.delete("a0")
        assert (await env.bound("plain"))["spec"]["nodeName"] == "a"
        await eventually(lambda: env.events("plain", "Scheduled"))
        for name in ("d0", "a1"):
            await env.delete(name)
        await eventually(lambda: has_been_requeued(env, "ported"))
        assert await bound_names(env) == {"a2", "b0", "plain"}
        assert await env.metric("direct_binds_total") == direct + 1
        # Of the backlog, which has no use for that room, nobody was requeued.
        assert await env.metric("wakeups_total") <= requeued + 2
    await env.bound("ported")
    await env.refusal("same-port", "free ports")


async def has_been_requeued(env, name):
    return "gpuslice.io/woken" in (await env.get(name))["metadata"]["annotations"]


async def offers_are_later_than_the_nodes(env, name):
    """The extender trusts an offer only if the node had been as it is for a moment before."""
    since = time.monotonic()
    await eventually(lambda: time.monotonic() > since + SKEW_SECONDS)
    await env.verb("filter", Pod=await env.get(name), NodeNames=["a"])


@contextlib.contextmanager
def paused(process):
    os.kill(process.pid, signal.SIGSTOP)
    try:
        yield
    finally:
        os.kill(process.pid, signal.SIGCONT)
