"""A Placer that knows its Nodes, with pods as the API server stores them."""

import itertools

import msgspec

from gpuslice.objects import names
from gpuslice.objects.node import Node
from gpuslice.objects.node_rules import PodWithRules
from tests.builders import inventory, manifest
from tests.unit.extender.cluster import ServedCluster

_numbers = itertools.count()


def stored(owner="", kind="ReplicaSet", cpu=0, namespace="test", **asks):
    """Admitted, and refused by the scheduler."""
    content = manifest(f"p{(number := next(_numbers))}", **asks)
    content["metadata"] |= {"namespace": namespace, "uid": f"p{number}", "resourceVersion": "1"}
    if owner:
        content["metadata"]["labels"] = {"app": owner}
        content["metadata"]["ownerReferences"] = [{"kind": kind, "uid": owner, "controller": True}]
    slot = {names.SLOT: "1"}
    resources = {"limits": slot, "requests": slot | {"cpu": str(cpu)}}
    content["spec"]["containers"][0]["resources"] = resources
    content["status"] = {"conditions": [{"type": "PodScheduled", "reason": "Unschedulable"}]}
    return msgspec.convert(content, PodWithRules)


class ClusterWithNodes(ServedCluster):
    def add_node(self, name, *gpus, labels=None, taints=(), cpu=64):
        """With no GPUs, it is still starting."""
        has = {"cpu": str(cpu), "memory": "1Ti", "pods": "110", names.SLOT: str(32 * len(gpus))}
        created = f"1970-01-01T{self.now // 3600:02}:{self.now // 60 % 60:02}:{self.now % 60:02}Z"
        about = {
            "name": name,
            "labels": {"pool": "p"} if labels is None else labels,
            "creationTimestamp": created,
        }
        node = {"metadata": about, "spec": {"taints": list(taints)}, "status": {"allocatable": has}}
        self.placer.facts.put_node(msgspec.convert(node, Node), self.now)
        if gpus:
            self.placer.ledger.set_inventory(
                name, inventory(*gpus, cpu_milli=cpu * 1000, ram_mib=1 << 20)
            )
            self.nodes.append(name)

    def remove_node(self, name):
        self.placer.facts.remove_node(name)
        self.placer.ledger.set_inventory(name, None)
        self.nodes = [each for each in self.nodes if each != name]
