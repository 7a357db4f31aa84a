"""By default, gpuslice takes a pod with only a vendor's count unless a plugin could serve it."""

from gpuslice.kube import paths
from gpuslice_cli.localcluster.extender_options import ALWAYS
from tests.builders import container, manifest
from tests.cluster.environment import gpus, shares, slots
from tests.waiting import eventually

WHOLE = {"nvidia.com/gpu": 1}
OF_CLASS = "deviceclass.resource.kubernetes.io/gpu.gpuslice.io"


def on(node):
    return {"nodeSelector": {"kubernetes.io/hostname": node}}


async def test_who_serves_it(env):
    extender = env.cluster.processes["extender"]
    usual = extender.command
    extender.command = [word for word in usual if word != ALWAYS]
    try:
        await env.restart_extender("--log-level=info")
    finally:
        extender.command = usual

    async def becomes(is_ours, spec=None, limits=WHOLE):
        async def is_so():
            admitted = await env.submit(manifest(limits=limits, spec=spec), dryRun="All")
            return bool(slots(admitted)) == is_ours

        await eventually(is_so)

    await env.create("before-any-node", limits=WHOLE)
    await env.add_nodes(ours=gpus(), theirs=gpus(0))
    assert shares(await env.bound("before-any-node")) == {"app": [24000]}
    await becomes(True)
    await becomes(False, {"nodeName": "ours"})
    await becomes(False, on("of-an-empty-pool"))

    theirs = paths.named(paths.NODES, "theirs")
    await env.api.patch(f"{theirs}/status", {"status": {"capacity": WHOLE, "allocatable": WHOLE}})
    await becomes(False)
    assert (await env.run("served", limits=WHOLE))["spec"]["nodeName"] == "theirs"
    await becomes(True, on("ours"))
    await becomes(True, limits={"amd.com/gpu": 1})
    await env.api.patch(theirs, {"spec": {"taints": [{"key": "team", "effect": "NoSchedule"}]}})
    await becomes(True)
    await becomes(False, {"tolerations": [{"key": "team", "operator": "Exists"}]})


async def test_a_limit_that_stands_for_our_class_is_a_claim_and_no_share(env):
    await env.add_nodes(mode="dra", a=gpus())
    pod = manifest(gpumem=4000, spec={"containers": [container(limits={OF_CLASS: 1})]})
    admitted = await env.submit(pod)
    assert (slots(admitted), admitted["spec"]["schedulerName"]) == (set(), "default-scheduler")
    answer = await env.answer("why", "pod")
    assert (answer["fitsOn"], answer["obstacles"]) == (["a"], [])
