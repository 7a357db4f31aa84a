"""Moves with the real scheduler, controllers and Eviction API."""

import json

from aiohttp import web

from gpuslice.allocations.moves import MovesConfigMap
from gpuslice.kube import paths
from gpuslice.objects import names
from tests.autoscaling.environment import HOME
from tests.cluster.proxy import faulty_proxy
from tests.waiting import eventually

# With this policy a replacement would never choose a GPU that is in use.
SCATTERED = {"gpumem": "25%", "policy": "spread"}
RECORD = paths.config_map(HOME, names.MOVES_CONFIG_MAP)


def node_of(pod):
    return pod["spec"]["nodeName"]


async def opt_in(env):
    about = {"annotations": {names.MOVABLE_POD: "true"}}
    await env.api.patch(paths.named(paths.NAMESPACES, env.namespace), {"metadata": about})


async def defrag(env, *arguments, **options):
    return await env.answer("defrag", *arguments, **options)


async def scattered_behind_a_proxy(env):
    proxy = await env.stack.enter_async_context(faulty_proxy(env.cluster))
    await env.restart_extender(f"--kubeconfig={proxy.kubeconfig}")
    for _ in range(2):
        await env.ready_node()
    await env.deployment("web", 2, **SCATTERED, movable="true")
    return proxy


async def test_the_fewest_pods_move_for_a_pending_one(env):
    crowded = await env.ready_node()
    pair = await env.deployment("pair", 2, **SCATTERED, movable="true")
    await env.ready_node()
    (single,) = await env.deployment("single", **SCATTERED, movable="true")
    assert node_of(single) != crowded

    whole = await env.run("whole", gpumem="100%")
    assert node_of(whole) == node_of(single)
    (replacement,) = await env.replicas("single", other_than=[single])
    assert node_of(replacement) == crowded
    assert await env.replicas("pair", 2) == pair
    await eventually(lambda: env.events(single["metadata"]["name"], "GPUMoving"))
    await eventually(lambda: env.events("whole", "GPUMakingRoom"))
    await eventually(lambda: env.metric("moves_total", cause="pending_pod", result="moved"))


async def test_defrag_shows_its_plan_and_then_empties_nodes(env):
    nodes = [await env.ready_node() for _ in range(3)]
    pods = await env.deployment("web", 3, **SCATTERED)
    assert sorted(map(node_of, pods)) == nodes
    assert "No pod is movable" in await env.gpuslice("defrag")

    await opt_in(env)
    plan = await defrag(env)
    assert (len(plan["moves"]), plan["gpusFreed"], plan["nodesFreed"]) == (2, 2, 2)
    assert "2 moves would empty 2 GPUs and 2 nodes" in await env.gpuslice("defrag")
    assert await env.replicas("web", 3) == pods

    assert await defrag(env, "--apply") == plan
    (target,) = {move["to"]["node"] for move in plan["moves"]}
    assert set(map(node_of, await env.replicas("web", 3))) == {target}
    await env.keeps(target)
    again = await defrag(env)
    assert again["moves"] == []
    assert [each["cause"] for each in again["unmovable"]] == [
        "it has replaced a moved pod within the last hour"
    ] * 2


async def test_a_move_of_defrag_is_tried_again_if_its_record_got_no_answer(env):
    proxy = await scattered_behind_a_proxy(env)
    lost = []

    async def lose_the_first_record(send):
        reply = await send()
        if not lost and names.MOVES_CONFIG_MAP.encode() in reply.body and b"loads" in reply.body:
            lost.append(reply)
            return web.Response(status=504)
        return reply

    proxy.meddle = lose_the_first_record
    await defrag(env, "--apply")
    assert lost
    assert len(set(map(node_of, await env.replicas("web", 2)))) == 1


async def test_a_write_of_the_record_that_lands_late_undoes_no_later_one(env):
    proxy = await scattered_behind_a_proxy(env)
    late = []

    async def time_out(send):
        late.append(send)
        return web.Response(status=504)

    proxy.progress_faults = [time_out] * 2
    await defrag(env, "--apply")
    assert [(await send()).status for send in late] == [409, 409]


async def test_only_pods_that_may_move_do(env):
    for _ in range(5):
        await env.ready_node()
    await opt_in(env)
    await env.run("bare", **SCATTERED)
    await env.deployment("opted-out", **SCATTERED, movable="false")
    await env.deployment("protected", **SCATTERED)
    await env.deployment(
        "port",
        **SCATTERED,
        spec={
            "containers": [
                {"name": "app", "image": "x", "ports": [{"containerPort": 1, "hostPort": 1}]}
            ]
        },
    )
    (free,) = await env.deployment("free", **SCATTERED)
    spec = {"minAvailable": 1, "selector": {"matchLabels": {"app": "protected"}}}
    await env.add("policy/v1", "PodDisruptionBudget", "budget", spec=spec)
    plan = await defrag(env)
    assert [move["name"] for move in plan["moves"]] == [free["metadata"]["name"]]
    assert sorted(each["cause"] for each in plan["unmovable"]) == [
        "it has no controller",
        "its disruption budget allows no eviction",
    ]

    # The extender judges for itself, whatever a request says.
    others = [
        pod
        for pod in await env.all()
        if pod["metadata"].get("labels", {}).get("app") not in ("free", "protected")
    ]
    moves = [
        {"uid": pod["metadata"]["uid"], "node": node_of(free), "gpus": ["gpu-0"], "group": n}
        for n, pod in enumerate(others)
    ]
    await env.api.patch(
        RECORD, {"data": {"request": json.dumps({"id": "by-hand", "moves": moves})}}
    )

    async def all_are_refused():
        progress = (await env.api.get(RECORD, MovesConfigMap)).progress
        return progress.request == "by-hand" and len(progress.outcomes) == 3 and progress.outcomes

    assert all((await eventually(all_are_refused)).values())
    uids = {pod["metadata"]["uid"] for pod in await env.all()}
    assert {move["uid"] for move in moves} <= uids


async def test_a_budget_lets_replicas_move_one_after_another(env):
    for _ in range(3):
        await env.ready_node()
    await env.deployment("web", 3, **SCATTERED, movable="true")
    spec = {"minAvailable": 2, "selector": {"matchLabels": {"app": "web"}}}
    budget = await env.add("policy/v1", "PodDisruptionBudget", "budget", spec=spec)

    async def allows_one():
        return (await env.api.get(budget, dict))["status"]["disruptionsAllowed"] == 1

    await eventually(allows_one)
    assert len((await defrag(env, "--apply"))["moves"]) == 2
    assert len(set(map(node_of, await env.replicas("web", 3)))) == 1
