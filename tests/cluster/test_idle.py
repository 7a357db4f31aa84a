"""The idle timeout, on simulated nodes."""

import msgspec
import pytest

from gpuslice.access import passes
from gpuslice.access.key import AccessKey
from gpuslice.kube import paths, relay
from gpuslice.kube.client import ApiError
from gpuslice.objects import names
from nodeagent.simulation.idling import IDLE
from tests.builders import manifest, on_claim
from tests.cluster.environment import gpus
from tests.waiting import eventually

IS_IDLE = {IDLE: "true"}


async def mark_namespace(env, kind, text):
    change = {"metadata": {kind: {names.IDLE_TIMEOUT: text}}}
    await env.api.patch(paths.named(paths.NAMESPACES, env.namespace), change)


async def only_these_stay(env, *pods):
    async def reached():
        left = {each["metadata"]["name"] for each in await env.all()}
        assert left >= set(pods)
        return left == set(pods)

    await eventually(reached)


async def idle_for(env, pod, seconds):
    """Its reading, once it has been idle for that long."""

    async def reached():
        agents = {node: each.agent for node, each in env.publisher.wanted.items()}
        with_pass = await AccessKey(env.api).issue(passes.USAGE)
        for node in (await relay.readings(env.api, agents, with_pass)).values():
            for each in (each for gpu in node.values() for each in gpu.containers):
                if each.pod == pod and (each.idle_seconds or 0) >= seconds:
                    return msgspec.to_builtins(each)
        return None

    return await eventually(reached)


async def test_idle_pods_go_after_a_warning_unless_a_budget_or_a_busy_gang_keeps_them(env, kubectl):
    await env.add_nodes(a=gpus(2), b=gpus(2))
    await mark_namespace(env, "labels", "2s")
    labels = {"app": "kept"}
    budget = {"selector": {"matchLabels": labels}, "minAvailable": 1}
    await env.add("policy/v1", "PodDisruptionBudget", "budget", spec=budget)
    await env.create("kept", IS_IDLE, gpumem=1000, labels=labels)
    await env.create("busy", gpumem=1000, idle_timeout="1s")
    await env.create("longer", IS_IDLE, gpumem=1000, idle_timeout="1d")
    await env.create("whole", IS_IDLE, limits={"nvidia.com/gpu": 1})
    await env.create("alone", IS_IDLE, gpumem=1000, gang="alone", gang_size=1)
    for name, node, marks in (("worker", "a", {}), ("waiter", "b", IS_IDLE)):
        spec = {"nodeSelector": {"kubernetes.io/hostname": node}}
        await env.create(name, marks, gpumem=1000, gang="pair", gang_size=2, spec=spec)

    await only_these_stay(env, "kept", "busy", "worker", "waiter")
    (warning,) = await env.events("longer", "GPUIdle")
    (eviction,) = await eventually(lambda: env.events("longer", "GPUIdleEvicted"))
    assert warning["type"] == "Warning"
    assert "its namespace's gpuslice.io/idle-timeout is 2s" in warning["message"]
    assert warning["firstTimestamp"] < eviction["firstTimestamp"]
    (refusal,) = await eventually(lambda: env.events("kept", "GPUEvictionRefused"))
    assert "disruption budget" in refusal["message"]
    assert (await idle_for(env, "waiter", 4))["idleTimeoutSeconds"] == 2
    assert await env.events("waiter", "GPUIdle") == []

    await kubectl("annotate", "pod/worker", f"{IDLE}=true")
    await kubectl("delete", "pdb/budget")
    await only_these_stay(env, "busy")


async def test_a_timeout_is_added_to_running_pods_and_an_unclear_one_evicts_nobody(env, kubectl):
    await env.add_nodes(a=gpus())
    await env.add_nodes("dra", b=gpus())
    for unclear in (
        {"annotations": {names.IDLE_TIMEOUT: "2"}},
        {"labels": {names.IDLE_TIMEOUT: "x"}},
    ):
        content = manifest(limits={"nvidia.com/gpumem": 1000})
        content["metadata"] |= unclear
        with pytest.raises(ApiError, match='Write, for example, "2h"'):
            await env.submit(content)
    await mark_namespace(env, "annotations", "1")
    await env.claim("claim", memory="4Gi")
    await env.running("claimant", IS_IDLE, spec=on_claim("claim"))
    for name in ("annotated", "other"):
        await env.running(name, IS_IDLE, gpumem=1000)
    (event,) = await eventually(lambda: env.events("other", "GPUIdleTimeoutUnclear"))
    assert 'idle-timeout: "1": not a time with a unit' in event["message"]

    assert (await idle_for(env, "claimant", 1))["idleTimeoutSeconds"] is None
    _, said = await kubectl("annotate", "pod/other", f"{names.IDLE_TIMEOUT}=x", fails=True)
    assert "2h" in said
    await kubectl("annotate", "pod/other", f"{names.IDLE_TIMEOUT}=1h")
    assert names.RESIZE not in (await env.get("other"))["metadata"]["annotations"]
    _, said = await kubectl("annotate", "pod", "annotated", "claimant", f"{names.IDLE_TIMEOUT}=1s")
    assert said == ""
    await only_these_stay(env, "other")
    assert [len(await env.events(name, "GPUIdle")) for name in ("annotated", "claimant")] == [1, 1]


async def test_when_needed_an_idle_pod_goes_only_for_a_pod_that_then_fits(env):
    await env.add_nodes(a=gpus(), b=gpus())
    marks = {names.IDLE_TIMEOUT: "1s", names.IDLE_ACTION: "when-needed"}
    namespace = paths.named(paths.NAMESPACES, env.namespace)
    await env.api.patch(namespace, {"metadata": {"annotations": marks}})
    on_a, on_b = ({"nodeSelector": {"kubernetes.io/hostname": node}} for node in "ab")
    await env.running("small", IS_IDLE, spec=on_a, gpumem=2000)
    await env.running("busy", spec=on_a, gpumem=20000)
    await env.running("notebook", IS_IDLE, spec=on_b, gpumem=20000)
    await env.running("strict", IS_IDLE, spec=on_b, gpumem=1000, idle_action="evict")
    await eventually(lambda: all(each.idle for each in env.publisher.wanted.values()))
    await only_these_stay(env, "small", "busy", "notebook")
    assert "for a pending pod" in (await env.events("notebook", "GPUIdle"))[0]["message"]

    await env.create("too-large", spec=on_a, gpumem=8000)
    await env.refusal("too-large")
    await env.run("job", gpumem=16000)
    await only_these_stay(env, "small", "busy", "too-large", "job")
    assert await eventually(lambda: env.events("notebook", "GPUIdleEvicted"))

    wakes = {"metadata": {"annotations": {IDLE: "false"}}}
    await env.api.patch(paths.named(env.pods, "small"), wakes)
    await eventually(lambda: not env.publisher.wanted["a"].idle)
    with pytest.raises(ApiError, match="unknown action"):
        await env.create("unclear", gpumem=1000, idle_action="later")
