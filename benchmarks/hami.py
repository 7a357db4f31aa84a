"""Runs a HAMi scheduler on the local cluster, and does its node agent's part at the least cost."""

import asyncio
import contextlib
import json
import time
from collections.abc import AsyncIterator, Sequence
from pathlib import Path
from typing import Any

import aiohttp

from benchmarks.decisions import PODS
from benchmarks.fleet import GPU_MIB, GPUS
from gpuslice.kube import paths
from gpuslice.kube.client import Api
from gpuslice.kube.watch import list_and_watch
from gpuslice.objects.pod import Pod
from gpuslice.runtime.program import for_each, running
from gpuslice_cli.localcluster.cluster import LocalCluster
from gpuslice_cli.localcluster.processes import Process, flags

RESOURCES = "nvidia.com/gpu", "nvidia.com/gpumem", "nvidia.com/gpucores"
_SPLIT = 32
_PHASE = "hami.io/bind-phase"


def limits(memory: int, cores: int) -> dict[str, str]:
    return dict(zip(RESOURCES, map(str, (1, memory, cores)), strict=True))


class _Agents:
    """The real agent makes these three writes, and five reads besides."""

    def __init__(self, api: Api, tasks: asyncio.TaskGroup) -> None:
        self._api, self._tasks, self._done = api, tasks, set[str]()

    def changed(self, pod: Pod) -> None:
        is_due = pod.spec.node_name and pod.metadata.annotations.get(_PHASE) == "allocating"
        if is_due and pod.metadata.uid not in self._done:
            self._done.add(pod.metadata.uid)
            self._tasks.create_task(self._allocate(pod))

    def deleted(self, pod: Pod) -> None:
        pass

    def listed(self, uids: set[str]) -> None:
        pass

    async def _allocate(self, pod: Pod) -> None:
        own, node = (
            paths.named(PODS, pod.metadata.name),
            paths.named(paths.NODES, pod.spec.node_name),
        )
        for path, change in (
            (own, {"hami.io/vgpu-devices-to-allocate": ";"}),
            (own, {_PHASE: "success"}),
            (node, {"hami.io/mutex.lock": None}),
        ):
            await self._api.patch(path, {"metadata": {"annotations": change}})


async def _register(api: Api, node: str) -> None:
    common = {"count": _SPLIT, "devmem": GPU_MIB, "devcore": 100, "type": "NVIDIA H100"}
    gpus = [
        {"id": f"GPU-{node}-{index}", "index": index, "mode": "hami-core", "health": True, **common}
        for index in range(GPUS)
    ]
    annotations = {
        "hami.io/node-nvidia-register": json.dumps(gpus),
        "hami.io/node-handshake": time.strftime("Requesting_%Y-%m-%d %H:%M:%S"),
    }
    amount = {RESOURCES[0]: str(_SPLIT * GPUS)}
    change = {
        "metadata": {"annotations": annotations},
        "status": {"capacity": amount, "allocatable": amount},
    }
    await api.patch(f"{paths.named(paths.NODES, node)}/status", change)


@contextlib.asynccontextmanager
async def hami(
    cluster: LocalCluster, program: Path, nodes: Sequence[str]
) -> AsyncIterator[dict[str, Any]]:
    """Gives its entry for the scheduler's extenders. It is spared its webhook."""
    await for_each(nodes, lambda node: _register(cluster.api, node), 16)
    keys = "resourceCountName", "resourceMemoryName", "resourceCoreName"
    config = cluster.folder / "hami.json"
    config.write_text(
        json.dumps({"nvidia": dict(zip(keys, RESOURCES, strict=True)) | {"defaultGPUNum": 1}})
    )
    address = f"127.0.0.1:{cluster.ports.take()}"
    options = {
        "http_bind": address,
        "metrics-bind-address": f"127.0.0.1:{cluster.ports.take()}",
        "device-config-file": config,
        "kube-qps": 5000,
        "kube-burst": 5000,
    }

    async def is_ready() -> bool:
        with contextlib.suppress(aiohttp.ClientError):
            async with aiohttp.request("GET", f"http://{address}/readyz") as response:
                return response.ok
        return False

    log, variables = cluster.folder / "hami.log", {"KUBECONFIG": str(cluster.kubeconfig)}
    async with (
        Process("HAMi", [program, *flags(options)], log, variables) as process,
        asyncio.TaskGroup() as tasks,
    ):
        await process.until(is_ready)
        async with running(list_and_watch(cluster.api, PODS, Pod, _Agents(cluster.api, tasks))):
            yield {
                "urlPrefix": f"http://{address}",
                "filterVerb": "filter",
                "bindVerb": "bind",
                "nodeCacheCapable": True,
                "httpTimeout": "30s",
                "managedResources": [
                    {"name": name, "ignoredByScheduler": True} for name in RESOURCES
                ],
            }
