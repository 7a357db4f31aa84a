"""Pods that fill chosen GPUs before a benchmark begins."""

import asyncio
import random
from collections.abc import Iterable
from typing import NamedTuple

from benchmarks import fleet
from benchmarks.decisions import PODS
from gpuslice.gpus.allocation import Allocation, Grant
from gpuslice.kube import paths
from gpuslice.kube.client import Api
from gpuslice.kube.watch import list_all
from gpuslice.objects import names
from gpuslice.objects.pod import Object, Owner
from gpuslice.runtime.program import for_each

# Apart from the pods that are measured, so that no benchmark's watch pays for them.
_NAMESPACE = "prefill"
_PODS = paths.namespaced(_NAMESPACE, "pods")
HALF_MIB = fleet.GPU_MIB // 2


class PrefilledPod(NamedTuple):
    node: str
    gpu: int
    memory: int
    number: int = 0
    is_movable: bool = False

    @property
    def name(self) -> str:
        return f"{self.node}-{self.gpu}-{self.number}"

    @property
    def path(self) -> str:
        return paths.named(_PODS, self.name)


def two_on_each_gpu(nodes: Iterable[str]) -> list[PrefilledPod]:
    """They leave no memory free."""
    gpus = [(node, gpu) for node in nodes for gpu in range(fleet.GPUS)]
    return [PrefilledPod(node, gpu, HALF_MIB, number) for node, gpu in gpus for number in (0, 1)]


async def fill(api: Api, prefilled: list[PrefilledPod]) -> int:
    """Deletes the measured pods, and binds the missing prefilled ones. Returns their number."""
    await api.call("DELETE", PODS, fleet.NOW)
    if not await api.find(f"/api/v1/namespaces/{_NAMESPACE}", Object):
        await api.call("POST", "/api/v1/namespaces", {"metadata": {"name": _NAMESPACE}})
    # Movable pods need a controller. This one makes no replacements.
    home = (await api.get(paths.named(paths.NAMESPACES, _NAMESPACE), Object)).metadata
    owner = Owner("Namespace", home.name, home.uid, "v1", controller=True)
    while True:
        present = [pod.metadata for pod in await list_all(api, _PODS, Object)]
        # The simulated kubelets finish each eviction.
        if not any(each.deletion_timestamp for each in present):
            break
        await asyncio.sleep(0.1)
    taken = {each.name for each in present}
    missing = [each for each in prefilled if each.name not in taken]
    await for_each(missing, lambda prefilled_pod: _bind(api, prefilled_pod, owner), 16)
    return len(missing)


async def _bind(api: Api, prefilled_pod: PrefilledPod, owner: Owner) -> None:
    pod = fleet.pod(prefilled_pod.name, random.Random(0), (prefilled_pod.memory, 0))
    pod["spec"]["schedulerName"] = "by-hand"
    if prefilled_pod.is_movable:
        pod["metadata"] |= {"labels": {names.MOVABLE_POD: "true"}, "ownerReferences": [owner]}
    await api.call("POST", _PODS, pod)
    record = Allocation(1, {"app": [Grant(f"gpu-{prefilled_pod.gpu}", prefilled_pod.memory, 0)]})
    binding = {
        "metadata": {
            "name": prefilled_pod.name,
            "annotations": {names.ALLOCATION: record.encode()},
        },
        "target": {"name": prefilled_pod.node},
    }
    await api.call("POST", f"{prefilled_pod.path}/binding", binding)
