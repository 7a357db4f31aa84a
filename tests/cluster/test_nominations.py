"""The real scheduler follows the extender's nominations."""

from gpuslice.objects import names
from tests.builders import prefers
from tests.cluster.environment import gpus
from tests.waiting import eventually


async def test_a_burst_is_nominated_and_what_is_left_over_is_not(env):
    await env.restart_extender("--nominate-from-nodes=1")
    await env.add_nodes(a=gpus(4), b=gpus(4), c=gpus(4))
    await env.run("alone", gpumem=12000)
    scheduler = env.cluster.processes["kube-scheduler"]
    scheduler.kill()
    try:
        for number in range(30):
            await env.create(f"pod-{number}", gpumem=12000)
        await env.create("a-choosy-one", gpumem=12000, spec=prefers("c"))
    finally:
        scheduler.start()
    await env.settled(bound=24, waiting=8)

    async def only_bound_pods_are_marked():
        pods = {pod["metadata"]["name"]: pod for pod in await env.all()}
        left = [pod for pod in pods.values() if "nodeName" not in pod["spec"]]
        return not any(pod["status"].get("nominatedNodeName") for pod in left) and pods

    pods = await eventually(only_bound_pods_are_marked)
    marks = {name: p["metadata"]["annotations"].get(names.NOMINATED) for name, p in pods.items()}
    followed = [
        name for name, node in marks.items() if node and pods[name]["spec"].get("nodeName") == node
    ]
    assert len(followed) >= 16
    assert (marks["alone"], marks["a-choosy-one"]) == (None, None)
    assert pods["a-choosy-one"]["spec"]["nodeName"] == "c"
    assert set((await env.allocated()).values()) == {24000}
