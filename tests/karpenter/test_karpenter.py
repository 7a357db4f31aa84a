"""From no GPU node and back, with the real Karpenter."""

import json
from collections import Counter

from gpuslice.kube import paths
from gpuslice.kube.watch import list_and_watch
from gpuslice.objects.pod import Object
from gpuslice.runtime.program import running
from tests.builders import container
from tests.karpenter.installation import NODE_CLAIMS
from tests.waiting import eventually

PATIENCE = 240
QUARTER = {
    "gpumem": "25%",
    "movable": "true",
    "spec": {"containers": [container(resources={"requests": {"cpu": "1500m", "memory": "4Gi"}})]},
}


class Launches:
    """Every node that Karpenter has ever launched, however briefly."""

    def __init__(self):
        self.names = set()

    def changed(self, claim):
        self.names.add(claim.metadata.name)

    deleted = changed

    def listed(self, uids):
        pass


async def test_nodes_follow_the_shares(env):
    api, launches = env.api, Launches()

    async def has_nodes(count):
        async def reached():
            lists = [(await api.get(path, dict))["items"] for path in (paths.NODES, NODE_CLAIMS)]
            return all(len(each) == count for each in lists)

        await eventually(reached, PATIENCE)

    async def is_kept(node):
        fields = {"fieldSelector": f"involvedObject.name={node},reason=DisruptionBlocked"}
        return "do-not-disrupt" in json.dumps(await api.get("/api/v1/events", dict, fields))

    async with running(list_and_watch(api, NODE_CLAIMS, Object, launches)):
        for n in range(10):
            await env.start_replicas(f"p{n}", **QUARTER)
        pods = [(await env.replicas(f"p{n}"))[0] for n in range(10)]
        await has_nodes(3)
        assert sorted(Counter(pod["spec"]["nodeName"] for pod in pods).values()) == [2, 4, 4]
        assert len(launches.names) == 3

        for n in range(10, 13):
            await env.start_replicas(f"p{n}", **QUARTER)
        pods += [(await env.replicas(f"p{n}"))[0] for n in range(10, 13)]
        await has_nodes(4)
        by_node = {}
        for pod in pods:
            by_node.setdefault(pod["spec"]["nodeName"], []).append(pod["metadata"]["labels"]["app"])
        assert len(by_node) == len(launches.names) == 4

        # Five are left on four nodes. By CPU, RAM and slots, Karpenter would put them on one.
        largest = max(by_node.values(), key=len)
        staying = {largest[1], *(apps[0] for apps in by_node.values())}
        for app in {app for apps in by_node.values() for app in apps} - staying:
            await env.remove_replicas(app)
        for node in by_node:
            await eventually(lambda node=node: is_kept(node), PATIENCE)
        await has_nodes(4)

        assert (await env.answer("defrag", "--apply"))["nodesFreed"] == 2
        await has_nodes(2)
        for app in staying:
            await env.replicas(app)

        await env.clear()
        await has_nodes(0)
        assert await env.placeholders() == []
        assert len(launches.names) == 4
