"""Alibaba's 2023 GPU trace, as a fleet and as pods."""

from collections.abc import Iterable
from typing import Any

from gpuslice.objects import names
from gpuslice.simulation.fleet import Fleet, GpuGroup, NodeGroup
from gpuslice.simulation.trace import TraceNode, TracePod


def fleet_of(nodes: Iterable[TraceNode]) -> Fleet:
    return Fleet(
        [
            NodeGroup(
                name=node.sn,
                cpu=f"{node.cpu_milli}m",
                memory=f"{node.memory_mib}Mi",
                gpus=[GpuGroup("nvidia", node.model, node.gpu_mib, node.gpu)],
            )
            for node in nodes
        ]
    )


def manifest_of(pod: TracePod) -> dict[str, Any]:
    annotations = {}
    if pod.num_gpu:
        annotations = {
            names.GPUS: str(pod.num_gpu),
            names.GPUMEM: str(pod.gpu_memory),
            names.GPUCORES: str(pod.cores),
        }
        if pod.models:
            annotations[names.MODEL] = ",".join(pod.models)
    requests = {"cpu": f"{pod.cpu_milli}m", "memory": f"{pod.memory_mib}Mi"}
    container = {"name": "app", "image": "trace", "resources": {"requests": requests}}
    return {
        "metadata": {"name": pod.name, "annotations": annotations},
        "spec": {"containers": [container], "schedulerName": names.SCHEDULER},
    }
