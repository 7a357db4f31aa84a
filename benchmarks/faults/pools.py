"""The fault run's two pools, and a check of their placeholders with no code of the product's."""

import asyncio
import time
from collections import Counter

from benchmarks.recount import Json
from gpuslice.kube import paths
from gpuslice.kube.client import Api
from gpuslice.simulation.fleet import GpuGroup, NodeGroup

HOME = "gpuslice-system"
GPU_MIB = 24_000
# The names of the pools and of their nodes. Only the second has movable pods.
MAIN, MOVERS = "node", "movers"
GROUPS = [
    NodeGroup(name, [GpuGroup("nvidia", "A10", GPU_MIB, gpus)], count=nodes, labels={"pool": name})
    for name, nodes, gpus in ((MAIN, 6, 4), (MOVERS, 2, 2))
]
# No autoscaler answers, so that many are asked for all the time.
_SPARE_NODES = 2
POOLS = {
    group.name: {
        "nodeSelector": group.labels,
        "gpus": group.gpus,
        "maxNodes": (group.count or 0) + _SPARE_NODES,
    }
    for group in GROUPS
}


def pool_of(node: str) -> str:
    return node.rpartition("-")[0]


def placeholder_findings(pods: list[Json]) -> set[str]:
    """For a cluster that is at rest."""
    own = [pod for pod in pods if "gpuslice.io/placeholder" in pod["metadata"].get("labels", {})]
    live = [pod for pod in pods if pod["status"]["phase"] in ("Pending", "Running")]
    users = [p for p in live if "gpuslice.io/gpumem" in p["metadata"].get("annotations", {})]
    busy = {pod["spec"].get("nodeName", "") for pod in users}
    busy = {node for node in busy if pool_of(node) in POOLS}
    pending = {
        p["spec"].get("nodeSelector", {}).get("pool") for p in users if "nodeName" not in p["spec"]
    }
    kept = Counter(pod["spec"]["nodeName"] for pod in own if "nodeName" in pod["spec"])
    asked = Counter(p["spec"]["nodeSelector"]["pool"] for p in own if "nodeName" not in p["spec"])
    return {
        *(f"{node} has shares and no placeholder" for node in busy - {*kept}),
        *(f"{node} has a stray placeholder" for node, n in kept.items() if n > (node in busy)),
        *(
            f"{pool} has a stray request"
            for pool, n in asked.items()
            if n > _SPARE_NODES * (pool in pending)
        ),
    }


async def await_placeholders(api: Api, seconds: float) -> tuple[set[str], int]:
    """The findings that last that long, and how many nodes are asked for."""
    deadline = time.monotonic() + seconds
    while True:
        pods = (await api.get(paths.PODS, Json))["items"]
        if not (findings := placeholder_findings(pods)) or time.monotonic() > deadline:
            own = (pod for pod in pods if pod["metadata"]["namespace"] == HOME)
            return findings, sum("nodeName" not in pod["spec"] for pod in own)
        await asyncio.sleep(0.5)
