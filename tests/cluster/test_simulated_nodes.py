"""The local cluster's nodes behave as real ones."""

import pytest

from gpuslice.kube import paths
from gpuslice.kube.eviction import evict
from gpuslice.objects.pod import Metadata
from tests.builders import manifest, on_claim
from tests.cluster.environment import gpus
from tests.waiting import eventually


async def is_gone(env, path):
    return not await env.api.find(path, dict)


@pytest.mark.parametrize("replacement", ["TerminatingOrFailed", "Failed"])
async def test_a_jobs_evicted_pod_ends_and_frees_its_gpu(env, replacement):
    async def running_pod():
        return next((p for p in await env.all() if p["status"]["phase"] == "Running"), None)

    await env.add_nodes(a=gpus())
    pod = manifest(gpus=1, spec={"restartPolicy": "Never", "terminationGracePeriodSeconds": 3600})
    template = {"metadata": {"annotations": pod["metadata"]["annotations"]}, "spec": pod["spec"]}
    spec = {"template": template, "podReplacementPolicy": replacement, "backoffLimit": 0}
    job = await env.add("batch/v1", "Job", "job", spec=spec)
    env.stack.push_async_callback(env.api.call, "DELETE", job, {"propagationPolicy": "Background"})
    first = (await eventually(running_pod))["metadata"]
    assert (await evict(env.api, Metadata(first["name"], env.namespace, first["uid"]))).is_done
    await eventually(lambda: is_gone(env, paths.named(env.pods, first["name"])))
    await env.run("next", gpus=1)


async def test_a_pod_that_a_finalizer_keeps_ends_after_its_grace_period(env):
    await env.add_nodes(a=gpus())
    await env.running("kept", gpus=1, finalizer=True, spec={"terminationGracePeriodSeconds": 1})
    await env.delete("kept", options={})
    await env.run("next", gpus=1)
    status = (await env.get("kept"))["status"]
    assert status["phase"] == "Failed"
    assert [each["state"].keys() for each in status["containerStatuses"]] == [{"terminated"}]
    assert {each["type"]: each["status"] for each in status["conditions"]}["Ready"] == "False"


async def test_volumes_and_their_claims_can_be_deleted(env):
    size, access = {"storage": "1Gi"}, {"accessModes": ["ReadWriteOnce"]}
    for collection, spec in (
        (
            paths.namespaced(env.namespace, "persistentvolumeclaims"),
            {"resources": {"requests": size}},
        ),
        ("/api/v1/persistentvolumes", {"capacity": size, "hostPath": {"path": "/data"}}),
    ):
        await env.api.call(
            "POST", collection, {"metadata": {"name": "data"}, "spec": spec | access}
        )
        await env.api.call("DELETE", path := paths.named(collection, "data"))
        await eventually(lambda path=path: is_gone(env, path))


@pytest.mark.parametrize("mode", ["shares", "DRA"])
async def test_nodes_with_the_longest_names_take_pods(env, mode):
    names = [f"{'n' * 61}.{'n' * 189}-{end}" for end in "ab"]
    await env.add_nodes(mode, **dict.fromkeys(names, gpus()))
    placed = []
    for name in ("first", "second"):
        if mode == "DRA":
            await env.claim(name)
        asks = {"spec": on_claim(name)} if mode == "DRA" else {"gpus": 1}
        placed.append((await env.run(name, **asks))["spec"]["nodeName"])
    assert sorted(placed) == names
    nodes = [await env.api.get(paths.named(paths.NODES, name), dict) for name in names]
    assert len({each["metadata"]["labels"]["kubernetes.io/hostname"] for each in nodes}) == 2
