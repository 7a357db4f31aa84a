"""One test's part of a cluster that has pools. The test makes the nodes, as an autoscaler would."""

import contextlib
import itertools

from gpuslice.kube import paths
from gpuslice.kube.client import ApiError
from gpuslice.objects import names
from tests.builders import manifest
from tests.cluster.environment import NOW, ClusterEnv, gpus
from tests.waiting import eventually

HOME = "gpuslice-system"
OWN_PODS = paths.namespaced(HOME, "pods")
T4 = gpus(size=15360, model="Tesla T4")
POOLS = {
    "t4": {"nodeSelector": {"pool": "t4"}, "gpus": [T4], "maxNodes": 5},
    "two": {"nodeSelector": {"pool": "two"}, "gpus": [gpus(2, 24000)], "cpu": "8"},
    "rdma": {
        "nodeSelector": {"pool": "rdma"},
        "gpus": [gpus(3, 24000)],
        "resources": {"rdma/hca": 2, "ephemeral-storage": "500Gi"},
    },
}
_numbers = itertools.count()


class PoolEnv(ClusterEnv):
    async def placeholders(self):
        query = {"labelSelector": names.PLACEHOLDER}
        return (await self.api.get(OWN_PODS, dict, query))["items"]

    async def asks_for(self, count):
        """The pending placeholders, once the scheduler has found no node for exactly that many."""

        async def reached():
            pending = [p for p in await self.placeholders() if "nodeName" not in p["spec"]]
            tried = [pod for pod in pending if pod["status"].get("conditions")]
            return len(pending) == len(tried) == count and [pending]

        return (await eventually(reached))[0]

    async def keeps(self, *nodes):
        async def reached():
            bound = [p for p in await self.placeholders() if "nodeName" in p["spec"]]
            is_settled = all(not p["spec"]["containers"][0]["resources"] for p in bound)
            return is_settled and sorted(p["spec"]["nodeName"] for p in bound) == sorted(nodes)

        await eventually(reached)

    async def bare_node(self, pool="t4", annotations=None, labels=None, **fields):
        name = f"{pool}-{next(_numbers):03}"
        about = {
            "name": name,
            "labels": {"pool": pool, **(labels or {})},
            "annotations": annotations,
        }
        await self.api.call("POST", paths.NODES, {"metadata": about, **fields})
        self.stack.push_async_callback(self.remove_node, name)
        return name

    async def ready_node(self, pool="t4", **fields):
        name = await self.bare_node(pool, **fields)
        await eventually(lambda: self.metric("gpu_memory_capacity_bytes", node=name))
        return name

    async def told(self, name, reason):
        """The message of the pod's condition, once it has that reason."""

        async def is_told():
            conditions = (await self.get(name))["status"].get("conditions", [])
            return [
                c["message"]
                for c in conditions
                if (c["type"], c.get("reason")) == (names.NODE_REQUESTED, reason)
            ]

        return (await eventually(is_told))[0]

    async def deployment(self, name, replicas=1, **asks):
        """Its pods, once all of them run."""
        await self.start_replicas(name, replicas, **asks)
        return await self.replicas(name, replicas)

    async def remove_replicas(self, name):
        sets = paths.namespaced(self.namespace, "replicasets", "/apis/apps/v1")
        await self.api.call("DELETE", paths.named(sets, name))

    async def start_replicas(self, name, replicas=1, **asks):
        template = manifest(**asks)
        template["metadata"] = {
            "labels": {"app": name},
            "annotations": template["metadata"]["annotations"],
        }
        template = {"metadata": template["metadata"], "spec": template["spec"]}
        spec = {
            "replicas": replicas,
            "selector": {"matchLabels": {"app": name}},
            "template": template,
        }
        await self.add("apps/v1", "ReplicaSet", name, spec=spec)

    async def replicas(self, name, count=1, other_than=()):
        async def run():
            pods = (await self.api.get(self.pods, dict, {"labelSelector": f"app={name}"}))["items"]
            old = {pod["metadata"]["uid"] for pod in other_than}
            running = [
                p
                for p in pods
                if p["status"]["phase"] == "Running" and p["metadata"]["uid"] not in old
            ]
            return len(pods) == len(running) == count and pods

        return await eventually(run)

    async def clear(self):
        for kind in ("replicasets", "statefulsets"):
            await self.api.call("DELETE", paths.namespaced(self.namespace, kind, "/apis/apps/v1"))

        async def is_empty():
            with contextlib.suppress(ApiError):
                await self.api.call("DELETE", self.pods, NOW)
                for pod in await self.all():
                    await self.release(pod["metadata"]["name"])
            return not await self.all() and not await self.placeholders()

        await eventually(is_empty)
