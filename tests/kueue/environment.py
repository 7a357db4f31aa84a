"""One test's namespace, with a LocalQueue that leads to the example's ClusterQueue."""

import contextlib
import json

from gpuslice.kube import paths
from gpuslice.kube.client import ApiError
from gpuslice.objects import names
from gpuslice.objects.resources import number_in
from gpuslice.objects.units import MIB
from gpuslice.teams.kueue import QUEUE_NAME
from gpuslice_cli.localcluster import manifests
from tests.builders import manifest
from tests.cluster.environment import NOW, ClusterEnv
from tests.kueue.installation import KUEUE_API
from tests.waiting import eventually

QUEUED = {QUEUE_NAME: "gpus"}
URGENT = {"kueue.x-k8s.io/priority-class": "urgent"}


def workload(kind, name, *args, labels=None, **kwargs):
    """Of one pod, which has its name as the label app."""
    pod, selected = manifest(name, *args, **kwargs), {"app": name}
    about = {"name": name, "labels": QUEUED | (labels or {})}
    if kind == "Pod":
        return pod | {"metadata": pod["metadata"] | {"labels": about["labels"] | selected}}
    inner = {"annotations": pod["metadata"]["annotations"], "labels": selected}
    spec = {"template": {"metadata": inner, "spec": pod["spec"]}}
    if kind == "Job":
        pod["spec"]["restartPolicy"] = "Never"
    else:
        spec["selector"] = {"matchLabels": selected}
    version = "batch/v1" if kind == "Job" else "apps/v1"
    return {"apiVersion": version, "kind": kind, "metadata": about, "spec": spec}


class QueueEnv(ClusterEnv):
    async def open(self):
        await super().open()
        await self.add(
            "kueue.x-k8s.io/v1beta2", "LocalQueue", "gpus", spec={"clusterQueue": "gpus"}
        )

    async def clear(self):
        for group, plural in (
            ("/apis/batch/v1", "jobs"),
            ("/apis/apps/v1", "deployments"),
            ("/apis/apps/v1", "statefulsets"),
        ):
            options = {"propagationPolicy": "Background"}
            await self.api.call("DELETE", paths.namespaced(self.namespace, plural, group), options)

        async def is_empty():
            await self.api.call("DELETE", self.pods, NOW)
            for pod in await self.all():
                with contextlib.suppress(ApiError):
                    await self.release(pod["metadata"]["name"])
            return not await self.all() and await self.queue() == (0, 0, 0)

        await eventually(is_empty)

    async def start(self, *args, **kwargs):
        await manifests.create(self.api, [workload(*args, **kwargs)], self.namespace)

    async def has_pods_refused(self, name, words):
        async def is_refused():
            return any(words in each["message"] for each in await self.events(name, "FailedCreate"))

        await eventually(is_refused)

    async def queue(self):
        """The MiB and the cores that Kueue has charged, and how many workloads it holds back."""
        status = (await self.api.get(f"{KUEUE_API}/clusterqueues/gpus", dict))["status"]
        (flavor,) = status["flavorsUsage"]
        used = {each["name"]: number_in(each["total"]) for each in flavor["resources"]}
        return used[names.GPUMEM] / MIB, used[names.GPUCORES], status["pendingWorkloads"]

    async def reaches(self, apps, memory, cores, held_back=0):
        """Waits until just those workloads have GPUs, and Kueue has charged what they have."""

        async def reached():
            placed = [
                (pod["metadata"]["labels"].get("app", ""), json.loads(text)["containers"])
                for pod in await self.all()
                if (text := pod["metadata"].get("annotations", {}).get(names.ALLOCATION))
                and pod["status"]["phase"] not in ("Succeeded", "Failed")
            ]
            grants = [grant for _, own in placed for each in own.values() for grant in each]
            allocated = [sum(grant[key] for grant in grants) for key in ("memoryMiB", "cores")]
            return (
                sorted(app for app, _ in placed) == sorted(apps)
                and allocated == [memory, cores]
                and await self.queue() == (memory, cores, held_back)
            )

        await eventually(reached)
