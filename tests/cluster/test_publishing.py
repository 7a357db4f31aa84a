"""The agent's publisher, under the agent's own rights."""

from gpuslice.kube import paths
from tests.builders import inventory, make_gpu
from tests.cluster.environment import gpus
from tests.waiting import eventually

PATH = paths.named(paths.GPU_NODES, "a")


async def stored(env):
    await env.publisher.up_to_date.wait()
    return await env.api.find(PATH, dict)


async def test_it_writes_only_on_a_change(env):
    await env.add_nodes(a=gpus())
    first = await stored(env)
    host = {"cpu_milli": 64000, "ram_mib": 512 << 10, "agent": first["spec"]["agent"]}
    host["expected_mib"] = {"gpu-0": {}}
    same = inventory(make_gpu(24000, enforcement="none"), **host)
    env.publisher.publish("a", same)
    assert env.publisher.up_to_date.is_set()
    env.publisher.publish("a", inventory(make_gpu(healthy=False, problem="lost")))
    second = await stored(env)
    assert second["metadata"]["generation"] == first["metadata"]["generation"] + 1
    assert (second["status"]["healthy"], second["spec"]["cards"][0]["problem"]) == (0, "lost")


async def test_it_repairs_an_edit_and_a_deletion(env):
    await env.add_nodes(a=gpus())
    first = await stored(env)

    async def repaired():
        current = await stored(env)
        return current and current.get("spec") == first["spec"] and current

    await env.api.patch(PATH, {"metadata": {"labels": {"rack": "7"}}, "spec": None})
    assert (await eventually(repaired))["metadata"]["labels"] == {"rack": "7"}
    await env.api.call("DELETE", PATH)
    assert (await eventually(repaired))["metadata"]["uid"] != first["metadata"]["uid"]
