"""The two kinds of placeholder pod, and what to create and delete so that they match a plan.

A pending one asks for a node. One that is bound keeps its node from being removed, and keeps the
pending ones off that node, so that the autoscaler does not take it for free.
"""

import hashlib
import itertools
from collections import Counter
from collections.abc import Container, Iterable
from typing import Any, NamedTuple

import msgspec

from extender.core.autoscaling.planned_nodes import PlannedNode
from extender.core.autoscaling.scale_up import ScalePlan
from gpuslice.model import hami_options, names
from gpuslice.model.node_rules import HOSTNAME
from gpuslice.model.pod import Pod
from gpuslice.model.pools import Pools

Manifest = dict[str, Any]

PRIORITY_CLASS = "gpuslice-placeholder"
_ASKS, _KEEPS = "gpuslice-new-", "gpuslice-keep-"
# The autoscalers share no annotation.
_PROTECTION = {
    "karpenter.sh/do-not-disrupt": "true",
    "cluster-autoscaler.kubernetes.io/safe-to-evict": "false",
}
# No mesh may add a proxy, and our own webhook must leave the GPU resource as it is.
_LABELS = dict([hami_options.OPT_OUT]) | {"sidecar.istio.io/inject": "false"}
_ANNOTATIONS = _PROTECTION | {"linkerd.io/inject": "disabled"}
_ALONE = {
    "labelSelector": {"matchExpressions": [{"key": names.PLACEHOLDER, "operator": "Exists"}]},
    "topologyKey": HOSTNAME,
}


class Changes(NamedTuple):
    """In this order. Otherwise an autoscaler would see too many requests, or an unkept node."""

    withdrawn: list[Pod]
    created: list[Manifest]
    released: list[Pod]


def has_landed(placeholder: Pod) -> bool:
    return placeholder.metadata.name.startswith(_ASKS) and bool(placeholder.spec.node_name)


def changes_for(
    plan: ScalePlan, pools: Pools, present: Iterable[Pod], full: Container[str]
) -> Changes:
    """full: the pools that have all the nodes that they may have."""
    asking = [(node.pool, _asking_spec(node, pools)) for node in plan.wanted]
    specs = {f"{_ASKS}{pool}-{_digest(spec)}": (pool, spec) for pool, spec in asking}
    lacking = Counter(f"{_ASKS}{pool}-{_digest(spec)}" for pool, spec in asking)
    unkept, taken = set(plan.kept), set[str]()
    changes = Changes([], [], [])
    for pod in sorted(present, key=lambda each: each.metadata.name):
        name, node = pod.metadata.name, pod.spec.node_name
        taken.add(name)
        if pod.finished or pod.metadata.deletion_timestamp:
            changes.withdrawn.append(pod)
        elif node in unkept and name == _keeping_name(node):
            unkept.remove(node)
        elif node:
            changes.released.append(pod)
        elif lacking[stem := name.rpartition("-")[0]] > 0:
            lacking[stem] -= 1
        else:
            changes.withdrawn.append(pod)
    for node in sorted(unkept):
        spec = _spec(pools) | {"nodeName": node, "tolerations": [{"operator": "Exists"}]}
        changes.created.append(_pod(_keeping_name(node), spec, {}))
    for stem, (pool, spec) in specs.items():
        free = (name for n in itertools.count() if (name := f"{stem}-{n}") not in taken)
        for name in itertools.islice(free, 0 if pool in full else lacking[stem]):
            changes.created.append(_pod(name, spec, {names.POOL: pool}))
    return changes


def _asking_spec(node: PlannedNode, pools: Pools) -> Manifest:
    assert node.constraints
    # A cloud knows a GPU that is cut into instances as one.
    gpus = 1 if any(gpu.isolation for gpu in node.gpus) else node.gpus_used
    limits = {pools.by_name[node.pool].resource: str(gpus)}
    cpu, ram = node.footprint
    requests = (
        limits | ({"cpu": f"{cpu}m"} if cpu else {}) | ({"memory": f"{ram}Mi"} if ram else {})
    )
    required = "requiredDuringSchedulingIgnoredDuringExecution"
    affinity: Manifest = {"podAntiAffinity": {required: [_ALONE]}}
    if node.constraints.affinity:
        affinity["nodeAffinity"] = {required: msgspec.to_builtins(node.constraints.affinity)}
    return _spec(pools, {"limits": limits, "requests": requests}) | {
        "nodeSelector": node.constraints.selector,
        "affinity": affinity,
        "tolerations": node.constraints.tolerations,
    }


def _spec(pools: Pools, resources: Manifest | None = None) -> Manifest:
    locked = {
        "allowPrivilegeEscalation": False,
        "capabilities": {"drop": ["ALL"]},
        "readOnlyRootFilesystem": True,
    }
    container = {"name": "pause", "image": pools.image, "securityContext": locked}
    return {
        "containers": [container | {"resources": resources or {}}],
        "priorityClassName": PRIORITY_CLASS,
        "terminationGracePeriodSeconds": 0,
        "automountServiceAccountToken": False,
        "enableServiceLinks": False,
        "securityContext": {"runAsNonRoot": True, "seccompProfile": {"type": "RuntimeDefault"}},
    }


def _pod(name: str, spec: Manifest, labels: dict[str, str]) -> Manifest:
    labels = {names.PLACEHOLDER: "true", **_LABELS, **labels}
    about = {"name": name, "labels": labels, "annotations": _ANNOTATIONS}
    return {
        "apiVersion": "v1",
        "kind": "Pod",
        "metadata": about,
        "spec": spec,
    }


def _keeping_name(node: str) -> str:
    return f"{_KEEPS}{node[:30].replace('.', '-')}-{_digest(node)}"


def _digest(content: object) -> str:
    return hashlib.sha256(msgspec.json.encode(content, order="deterministic")).hexdigest()[:8]
