"""Placeholders with the installed chart, on the real kubelet."""

from gpuslice.objects import names
from tests.install.installation import OWN_PODS
from tests.node.realnode import NODE
from tests.waiting import eventually

POOL = {
    "nodeSelector": {"gpu": "on"},
    "gpus": [{"vendor": "nvidia", "model": "Tesla T4", "memoryMiB": 14912}],
}


async def test_a_pools_node_is_counted_and_kept_until_the_pool_is_taken_out(env, installation):
    async def placeholders():
        query = {"labelSelector": names.PLACEHOLDER}
        return (await env.api.get(OWN_PODS, dict, query))["items"]

    async def one_is_admitted():
        return [pod for pod in await placeholders() if pod["status"].get("containerStatuses")]

    async def none_is_left():
        return not await placeholders()

    try:
        await installation.install({"autoscaling": {"pools": {"t4": POOL}}}, "--wait")
        await env.has_slots(1, "nvidia.com/gpu")
        await env.create("share", gpumem=4000)
        (keeping,) = await eventually(one_is_admitted, 120)
        assert (keeping["spec"]["nodeName"], keeping["spec"]["priority"]) == (NODE, -10)
        # The agent does not take its own count for the vendor's plugin.
        assert (await env.inventory())["problem"] == ""
        await installation.findings_become()
    finally:
        await installation.install(None, "--wait")
    await eventually(none_is_left)
    await env.has_slots(0, "nvidia.com/gpu")
