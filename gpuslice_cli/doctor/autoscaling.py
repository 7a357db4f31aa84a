"""Pools that are described wrongly, and requests for nodes that come to nothing."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import msgspec

from gpuslice.autoscaling.pools import POOLS_KEY, Pool, Pools
from gpuslice.gpus.inventory import Inventory
from gpuslice.kube import paths
from gpuslice.kube.client import Api
from gpuslice.objects import names
from gpuslice.objects.node import Node
from gpuslice_cli.doctor.findings import Finding, finding
from gpuslice_cli.doctor.objects import Pod
from gpuslice_cli.doctor.scheduler import ConfigMap

# By the reason of a pending pod's condition.
_CHECKS = {
    "Unanswered": ("no-autoscaler", "a node has been asked for, and none has come"),
    "PoolFull": ("pool-full", "a pod is pending, and its pool has as many nodes as it may"),
    "NodeDidNotHelp": ("useless-node", "a node came for a pod, and the pod did not run there"),
}


async def autoscaling_findings(
    api: Api,
    home: str,
    nodes: Sequence[Node],
    inventories: Mapping[str, Inventory],
    pods: Sequence[Pod],
) -> list[Finding]:
    config_map = await api.find(paths.config_map(home, names.AUTOSCALING_CONFIG_MAP), ConfigMap)
    if not config_map:
        return []
    try:
        pools = Pools(
            msgspec.json.decode(config_map.data.get(POOLS_KEY, "{}"), type=dict[str, Any])
        )
    except ValueError as error:
        return [finding("bad-pools", f"the pools cannot be read: {error}")]
    found: list[Finding] = []
    for node in nodes:
        name, inventory = pools.of_node(node.metadata.labels), inventories.get(node.metadata.name)
        if name and inventory and inventory.gpus and not inventory.problem:
            found += _of_node(node, inventory, name, pools.by_name[name])
    for pod in pods:
        check = _CHECKS.get(pod.condition(names.NODE_REQUESTED).reason)
        if check and not pod.spec.node_name:
            found.append(finding(*check, pod.subject))
    kept = {
        p.spec.node_name
        for p in pods
        if p.metadata.namespace == home and p.metadata.labels.get(names.PLACEHOLDER) == "true"
    }
    busy = {pod.spec.node_name for pod in pods if names.ALLOCATION in pod.metadata.annotations}
    problem = "a node of a pool has shares and no placeholder, so an autoscaler may remove it"
    return found + [
        finding("unprotected-node", problem, f"node/{node.metadata.name}")
        for node in nodes
        if node.metadata.name in busy - kept and pools.of_node(node.metadata.labels)
    ]


def _of_node(node: Node, inventory: Inventory, name: str, pool: Pool) -> Iterator[Finding]:
    subject = f"node/{node.metadata.name}"
    if any(gpu.is_open for gpu in inventory.gpus) and not node.offers(pool.resource):
        problem = f"a node of the pool {name} does not advertise {pool.resource}"
        yield finding("no-gpu-count", problem, subject)
    promised, smallest = pool.node_gpus, min(gpu.memory_mib for gpu in inventory.gpus)
    if smallest < min(gpu.memory_mib for gpu in promised):
        problem = f"a node of the pool {name} has a GPU with only {smallest} MiB for pods"
        yield finding("pool-mismatch", problem, subject)
