"""Nodes whose GPUs cannot be used, or have failed their last self-test."""

import re
from collections.abc import Iterator, Mapping, Sequence

from gpuslice.gpus.inventory import Inventory
from gpuslice.gpus.mig import layout
from gpuslice.gpus.selftest import stored_in
from gpuslice.objects import names
from gpuslice.objects.node import Node
from gpuslice.objects.pod import Object
from gpuslice.requests import reasons
from gpuslice_cli.doctor.findings import Finding, finding
from gpuslice_cli.doctor.objects import Pod

# What the vendors' operators, Node Feature Discovery, GKE and HAMi's users put on GPU nodes.
_GPU_LABEL = re.compile(
    r"(nvidia\.com/gpu\.present|gke-no-default-nvidia-gpu-device-plugin"
    r"|feature\.node\.kubernetes\.io/(amd-v?gpu|pci-(030[02]_)?10de\.present))=true"
    r"|cloud\.google\.com/gke-accelerator=.+|gpu=on"
)


def node_findings(
    nodes: Sequence[Node],
    inventories: Mapping[str, Inventory],
    pods: Sequence[Pod],
    has_daemon_set: bool,
) -> Iterator[Finding]:
    agents = {p.spec.node_name: p for p in pods if names.AGENT_LABEL in p.metadata.labels.items()}
    for node in nodes:
        name = node.metadata.name
        inventory, subject = inventories.get(name), f"node/{name}"
        if not _seems_to_have_gpu(node) and not (
            inventory and (inventory.gpus or inventory.findings)
        ):
            continue
        if absence := _why_no_agent(node, inventory, agents.get(name), has_daemon_set):
            # What an earlier agent wrote may no longer hold.
            yield finding("no-agent", absence, subject)
        elif inventory and not inventory.drained:
            yield from _reported(inventory, subject)


def _seems_to_have_gpu(node: Node) -> bool:
    labels = (f"{key}={value}" for key, value in node.metadata.labels.items())
    return any(map(_GPU_LABEL.fullmatch, labels)) or any(map(node.offers, names.COUNT_LIMITS))


def _why_no_agent(
    node: Node, inventory: Inventory | None, agent: Pod | None, has_daemon_set: bool
) -> str:
    if agent and agent.why_not_ready:
        return f"the agent of a GPU node does not work: {agent.why_not_ready}"
    if not inventory:
        return "the agent has published no GPUs" if agent else "a GPU node has no agent"
    if not agent and inventory.problem == reasons.AGENT_IS_AWAY:
        return "a GPU node has no agent"
    # An agent need not be a pod. But while one runs, the kubelet lists its slots.
    is_open = not inventory.problem and any(gpu.healthy for gpu in inventory.gpus)
    if (
        not agent
        and (has_daemon_set or (is_open and inventory.slots))
        and not node.offers(names.SLOT)
    ):
        return "a GPU node has no agent"
    return ""


def _reported(inventory: Inventory, subject: str) -> Iterator[Finding]:
    for each in inventory.findings:
        yield finding(each.check, each.text, subject)
    if not inventory.gpus and not inventory.findings and not inventory.problem.endswith("hidden"):
        yield finding(
            "no-driver", f"a node that is labelled as having a GPU is {inventory.problem}", subject
        )
    unhealthy = [gpu for gpu in inventory.gpus if not gpu.healthy]
    for gpu in layout(unhealthy, ()):
        yield finding("unhealthy-card", gpu.problem, f"{subject}/{gpu.id}")


def selftest_findings(gpu_node: Object) -> Iterator[Finding]:
    for result in stored_in(gpu_node):
        if failed := ", ".join(result.failures):
            problem = f"the last self-test failed on {result.model}: {failed}"
            yield finding("selftest", problem, f"node/{gpu_node.metadata.name}")
