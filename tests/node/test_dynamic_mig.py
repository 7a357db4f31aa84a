"""MIG instances that come and go with their pods, through the real pynvml."""

import pytest

from gpuslice.kube import paths
from tests.node.environment import ON_THE_NODE, STAY, gpu_container
from tests.standins.host import capabilities_of
from tests.standins.mig import MigGpu
from tests.waiting import eventually

SMALL, HALF, OTHER_HALF = "1g.10gb@6-6", "3g.40gb@4-7", "3g.40gb@0-3"
_SCRIPT = f"echo REPORT $(env) $(ls /dev/nvidia[0-9]* /dev/nvidia-caps/*); {STAY}"
SPEC = {"containers": [gpu_container(command=["sh", "-c", _SCRIPT])]}


@pytest.fixture
async def mig(env):
    mig = MigGpu(env.host)
    env.write_settings(procDir=f"{env.host.root}/proc", dynamicMig=mig.gpu.id)
    await env.restart_agent()
    await env.has_slots(18)
    await eventually(lambda: env.metric("gpu_memory_capacity_bytes"))
    return mig


async def runs_on(env, mig, name, placement):
    seen = await env.report(name)
    assert seen.env["GPUSLICE_GPUS"] == mig.placement(placement)
    files = f"nvidia{mig.gpu.minor}", *capabilities_of(mig.instances()[placement])
    assert seen.devices == {f"/dev/{each}" for each in files}


async def blocked(env):
    placements = (await env.inventory())["migPlacements"]
    return {each["id"].partition("/")[2] for each in placements if each["outsideMiB"]}


async def test_an_instance_lasts_as_long_as_its_pod_through_a_crash(env, mig):
    assert mig.is_empty()
    for name, placement in (("first", HALF), ("second", OTHER_HALF)):
        await env.create(name, gpumem="30Gi", spec=SPEC)
        await runs_on(env, mig, name, placement)
    await env.create("third", gpumem=4000, spec=SPEC)
    await env.refusal("third")
    share = "container_memory_share_bytes"
    assert await env.agent_metric(share, gpu=mig.placement(HALF)) == 40448 << 20
    assert await env.agent_metric("gpu_info") == 2

    env.node.stop("agent")
    await env.delete("third")
    await env.delete("first")
    await env.restart_agent()
    await eventually(lambda: mig.instances().keys() == {OTHER_HALF})
    await env.create("fourth", gpumem=4000, spec=SPEC)
    await runs_on(env, mig, "fourth", SMALL)
    assert mig.instances()[OTHER_HALF].serial == 2
    await env.end_pods()
    await eventually(mig.is_empty)


async def test_instances_come_back_after_a_reboot(env, mig):
    labels = {"app": "isolated"}
    about = {"labels": labels, "annotations": {"gpuslice.io/gpumem": "30Gi"}}
    spec = {"selector": {"matchLabels": labels}}
    spec["template"] = {"metadata": about, "spec": SPEC | ON_THE_NODE}
    sets = paths.namespaced(env.namespace, "replicasets", "/apis/apps/v1")
    await env.api.call("POST", sets, {"metadata": {"name": "isolated"}, "spec": spec})

    async def named(phase):
        return [p["metadata"]["name"] for p in await env.all() if p["status"]["phase"] == phase]

    await eventually(lambda: named("Running"))
    # First with the pod still allocated, as when the agent is up before the kubelet.
    env.node.stop("agent")
    mig.reboot()
    await env.restart_agent()
    await eventually(lambda: mig.instances().keys() == {HALF})

    env.node.power_off()
    mig.reboot()
    await env.node.boot()
    await eventually(lambda: named("Failed"))
    await env.restart_agent()
    (name,) = await eventually(lambda: named("Running"))
    (placement,) = mig.instances()
    await runs_on(env, mig, name, placement)
    await env.api.call("DELETE", sets)


async def test_what_is_in_use_or_not_ours_stays_and_is_placed_around(env, mig):
    foreign = mig.create("3g.40gb", 0, with_compute=False)
    await eventually(lambda: blocked(env))
    await env.create("leaves-a-process", gpumem=4000, spec=SPEC)
    await runs_on(env, mig, "leaves-a-process", SMALL)
    (used := mig.instances()[SMALL]).used = 1 << 20
    await env.end_pods()

    async def is_blocked():
        return HALF in await blocked(env)

    await eventually(is_blocked)
    await env.bind_by_hand("forged", {"gpu": mig.placement(OTHER_HALF), "memoryMiB": 1, "cores": 0})
    await env.waits_because("forged", "which is not gpuslice's, is in its way")
    await env.create("half", gpumem="30Gi", spec=SPEC)
    await env.refusal("half")
    assert mig.instances().keys() == {SMALL}
    used.used = 0
    await runs_on(env, mig, "half", HALF)
    await env.end_pods()
    await eventually(lambda: not mig.instances())
    assert foreign.parent
