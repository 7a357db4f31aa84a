"""Racks and links through the real scheduler, and what the commands say of them."""

import aiohttp
import pytest

from gpuslice.kube.client import ApiError
from gpuslice.objects import names
from tests.cluster.environment import gpus, grants
from tests.cluster.fleets import all_know, change_node
from tests.cluster.test_explaining_gangs import job, room, said
from tests.cluster.test_fit import fit
from tests.cluster.test_gangs import NO_ROOM, all_bound, gang
from tests.waiting import eventually

RACK = names.TOPOLOGY[-1]


async def add_racks(env, *nodes, count=8):
    """The first letter of a node's name is its rack."""
    await env.add_nodes(**dict.fromkeys(nodes, gpus(count)))
    for node in nodes:
        await change_node(env, node, labels={RACK: node[0]})
    await all_know(env)


def on(node):
    return {"nodeSelector": {"kubernetes.io/hostname": node}}


async def test_a_gang_takes_the_empty_rack_with_no_setting(env):
    await add_racks(env, "a1", "a2", "b1", "b2", "c1", "c2")
    for node in ("a1", "b1"):
        await env.run(node, gpumem=1000, spec=on(node))
    assert sorted(await all_bound(env, await gang(env, "train", 2, gpus=8))) == ["c1", "c2"]


async def test_a_required_rack_is_waited_for_and_named(env):
    await add_racks(env, "a1", "b1", "b2", "b3", "c1", count=1)
    await env.run("neighbour", gpumem=1000, spec=on("b1"))
    written = job("train", 3, gang_size=3, gang_within=RACK, gpus=1)
    answer = await fit(env, written, status=3)
    assert room(answer) == [0]
    assert any(f"The closest is {RACK}=b" in text for text in said(answer["items"][0]))

    members = await gang(env, "train", 3, gpus=1, gang_within=RACK)
    await env.refusal(members[-1], NO_ROOM)
    why = await env.answer("why", members[0], kubeconfig=await env.user("gpuslice-viewer"))
    cause = f"The closest is {RACK}=b, which has room for 2 and lacks it for 1 member"
    assert (why["fitsOn"], why["gang"]["membersThatFit"]) == ([], 2)
    assert said(why)[0] == f"its members must share one {RACK}. {cause}"
    assert why["changes"][:2] == [
        f"make room for 1 member in {RACK}=b",
        f"remove {names.GANG_WITHIN}",
    ]
    await eventually(lambda: page_says(env, cause))

    await env.delete("neighbour")
    assert sorted(await all_bound(env, members)) == ["b1", "b2", "b3"]


async def page_says(env, words):
    async with aiohttp.request("GET", f"{env.cluster.page_url}/fleet") as response:
        return words in await response.text()


async def test_why_tells_when_no_node_has_the_label(env):
    await env.add_nodes(a=gpus(2))
    members = await gang(env, "train", 2, gpus=1, gang_within="example.com/rack")
    await env.refusal(members[-1], NO_ROOM)
    assert said(await env.answer("why", members[0]))[0].endswith("no node has that label")


async def test_required_links_keep_a_container_within_one_set(env):
    await env.add_nodes(a=gpus(4, links=2), b=gpus(2))
    for gpu in ("gpu-0", "gpu-2"):
        await env.run(gpu, gpus=1, gpu_id=gpu, spec=on("a"))
    await env.create("pair", gpus=2, links="required")
    await env.refusal("pair", "joined by NVLink or XGMI")
    why = await env.answer("why", "pair")
    assert why["fitsOn"] == []
    assert {gpu["node"] for gpu in why["nearest"][:2]} == {"a"}

    await env.delete("gpu-2")
    assert {grant["gpu"] for grant in grants(await env.bound("pair"))} == {"gpu-2", "gpu-3"}


@pytest.mark.parametrize(
    "key", ["kueue.x-k8s.io/podset-required-topology", "kai.scheduler/topology-required-placement"]
)
async def test_another_tool_s_topology_is_honoured_or_refused(env, key):
    with pytest.raises(ApiError, match="the pod is in no gang"):
        await env.create("alone", {key: RACK}, gpus=1)
    made = await env.create("member", {key: RACK}, gpus=1, gang="train", gang_size=2)
    assert made["metadata"]["annotations"][names.GANG_WITHIN] == RACK
