"""The placeholder pods that show a scheduler the RAM which shares of unified memory take.

A holder belongs to a node and to no pod, so the RAM of a share that ends passes to the next share
without coming free in between.
"""

from collections.abc import Sequence
from typing import NamedTuple

from extender.autoscaling.planning.placeholders import Manifest, placeholder, placeholder_spec
from gpuslice.objects import names
from gpuslice.objects.pod import Pod
from gpuslice.objects.resources import footprint_of

_PRIORITY_CLASS = "gpuslice-ram-holder"
_NODE = "placeholder.gpuslice.io/node"
_ANNOTATIONS = {
    # The shares decide whether the node can go, and not their holders.
    "cluster-autoscaler.kubernetes.io/daemonset-pod": "true",
}


class Adjustment(NamedTuple):
    kept: list[Pod]
    lacking_mib: int
    surplus: list[Pod]


def node_of(holder: Pod) -> str:
    return holder.metadata.annotations.get(_NODE, "")


def ram_of(holders: Sequence[Pod]) -> int:
    return sum(footprint_of(holder).ram_mib for holder in holders)


def adjustment_for(wanted_mib: int, holders: Sequence[Pod]) -> Adjustment:
    """Says how one node's holders come to that sum. Those that are bound are kept first."""
    ordered = sorted(holders, key=lambda pod: (not pod.spec.node_name, -ram_of([pod])))
    excess = ram_of(holders) - wanted_mib
    for holder in reversed(ordered):
        if ram_of([holder]) == excess:
            return Adjustment([other for other in ordered if other is not holder], 0, [holder])
    kept, surplus = [], []
    for holder in ordered:
        if ram_of([holder]) <= wanted_mib:
            kept.append(holder)
            wanted_mib -= ram_of([holder])
        else:
            surplus.append(holder)
    return Adjustment(kept, wanted_mib, surplus)


def holder_for(node: str, ram_mib: int, image: str) -> Manifest:
    """The cluster's own scheduler places it, so no pod of that scheduler gets the same RAM."""
    on_it = {"matchFields": [{"key": "metadata.name", "operator": "In", "values": [node]}]}
    required = {"requiredDuringSchedulingIgnoredDuringExecution": {"nodeSelectorTerms": [on_it]}}
    spec = placeholder_spec(image, {"requests": {"memory": f"{ram_mib}Mi"}}) | {
        "priorityClassName": _PRIORITY_CLASS,
        "affinity": {"nodeAffinity": required},
        "tolerations": [{"operator": "Exists"}],
    }
    about = {
        "generateName": "gpuslice-ram-",
        "labels": {names.PLACEHOLDER: names.RAM_HOLDER},
        "annotations": _ANNOTATIONS | {_NODE: node},
    }
    return placeholder(about, spec)
