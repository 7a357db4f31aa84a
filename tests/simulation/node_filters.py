"""kube-scheduler's own filters, written apart from the product's idea of them."""

import collections
import re

from tests.simulation.selection import selects, selects_node
from tests.simulation.store import is_leaving, labels_of, name_of, node_of, uid_of

REQUIRED = "requiredDuringSchedulingIgnoredDuringExecution"
# Why a node is refused.
NODE, RESOURCES, PORTS = "node", "resources", "ports"
AFFINITY, ANTI_AFFINITY, SPREAD = "affinity", "anti-affinity", "spread"

_UNITS = {"": 1, "m": 0.001, "Ki": 1 << 10, "Mi": 1 << 20, "Gi": 1 << 30}


def thousandths(quantity):
    number, unit = re.fullmatch(r"([\d.]+)(\w*)", str(quantity)).groups()
    return round(float(number) * _UNITS[unit] * 1000)


class Needs:
    """What a pod asks of a node."""

    def __init__(self, pod, store):
        spec, affinity = pod["spec"], pod["spec"].get("affinity", {})
        self.pod, self.uid, self.labels = pod, uid_of(pod), labels_of(pod)
        self.namespace, self.priority = pod["metadata"]["namespace"], spec.get("priority", 0)
        self.resources = {"pods": 1000}
        containers = [*spec["containers"], *spec.get("initContainers", ())]
        for container in containers:
            for resource, amount in container["resources"].get("requests", {}).items():
                self.resources[resource] = self.resources.get(resource, 0) + thousandths(amount)
        self.ports = {port["hostPort"] for part in containers for port in part.get("ports", ())}
        self.near = affinity.get("podAffinity", {}).get(REQUIRED, ())
        self.apart = affinity.get("podAntiAffinity", {}).get(REQUIRED, ())
        self.spreads = spec.get("topologySpreadConstraints", ())
        self._labels_wanted = spec.get("nodeSelector") or {}
        self._node_affinity = affinity.get("nodeAffinity", {}).get(REQUIRED)
        self._tolerations = spec.get("tolerations") or ()
        self._volume_zones = [
            _zones_of(store, self.namespace, volume) for volume in spec.get("volumes", ())
        ]

    def selects_node(self, labels):
        if not self._labels_wanted.items() <= labels.items():
            return False
        return not self._node_affinity or selects_node(self._node_affinity, labels)

    def accepts(self, node):
        labels = labels_of(node)
        return (
            self.selects_node(labels)
            and not node["spec"].get("unschedulable")
            and all(map(self._tolerates, node["spec"].get("taints", ())))
            and all(selects_node(zones, labels) for zones in self._volume_zones)
        )

    def names(self, term, other):
        """Tells whether one of this pod's terms or constraints selects the other pod."""
        return other.namespace == self.namespace and selects(term["labelSelector"], other.labels)

    def _tolerates(self, taint):
        return any(
            toleration.get("key", "") in ("", taint["key"])
            and toleration.get("effect", "") in ("", taint["effect"])
            and (
                toleration.get("operator") == "Exists"
                or toleration.get("value", "") == taint.get("value", "")
            )
            for toleration in self._tolerations
        )


def _zones_of(store, namespace, volume):
    name = volume["persistentVolumeClaim"]["claimName"]
    claim = store.get("persistentvolumeclaims", (namespace, name))
    bound = store.get("persistentvolumes", ("", claim["spec"]["volumeName"]))
    return bound["spec"]["nodeAffinity"]["required"]


class Layout:
    """The nodes, and the pods that count as being on them."""

    def __init__(self):
        self.nodes = {}
        self.node_of = {}
        self.pods_on = collections.defaultdict(dict)
        self._allocatable = {}
        self._used = collections.defaultdict(collections.Counter)
        self._with_anti_affinity = {}

    @classmethod
    def of(cls, store):
        layout = cls()
        for node in store.all("nodes"):
            layout.put_node(node)
        for pod in filter(node_of, store.all("pods")):
            layout.add(Needs(pod, store), node_of(pod))
        return layout

    def put_node(self, node):
        self.nodes[name_of(node)] = node
        amounts = node["status"]["allocatable"].items()
        self._allocatable[name_of(node)] = {name: thousandths(amount) for name, amount in amounts}

    def add(self, needs, node):
        self.remove(needs)
        self.node_of[needs.uid], self.pods_on[node][needs.uid] = node, needs
        self._used[node].update(needs.resources)
        if needs.apart:
            self._with_anti_affinity[needs.uid] = needs

    def remove(self, needs):
        if node := self.node_of.pop(needs.uid, None):
            del self.pods_on[node][needs.uid]
            self._used[node].subtract(needs.resources)
            self._with_anti_affinity.pop(needs.uid, None)

    def refusals(self, needs, nodes):
        """Returns for each of those nodes why the pod cannot go there, or nothing."""
        barred = self._barred_domains(needs)
        wanted = self._wanted_domains(needs) if needs.near else None
        skewed = self._skewed_domains(needs)
        return {node: self._refusal(needs, node, barred, wanted, skewed) for node in nodes}

    def _refusal(self, needs, node, barred, wanted, skewed):
        if not needs.accepts(self.nodes[node]):
            return NODE
        labels = labels_of(self.nodes[node])
        if needs.ports and any(needs.ports & other.ports for other in self.pods_on[node].values()):
            return PORTS
        used, allocatable = self._used[node], self._allocatable[node]
        for resource, amount in needs.resources.items():
            if amount and used[resource] + amount > allocatable.get(resource, 0):
                return RESOURCES
        for constraint in needs.spreads:
            key = constraint["topologyKey"]
            if key not in labels or (key, labels[key]) in skewed:
                return SPREAD
        for term in needs.near:
            key = term["topologyKey"]
            if key not in labels or (wanted is not None and (key, labels[key]) not in wanted):
                return AFFINITY
        return ANTI_AFFINITY if barred and not barred.isdisjoint(labels.items()) else ""

    def _placed(self):
        return (other for pods in self.pods_on.values() for other in pods.values())

    def _domain(self, term, other):
        key = term["topologyKey"]
        return key, labels_of(self.nodes[self.node_of[other.uid]]).get(key)

    def _barred_domains(self, needs):
        own = ((term, other) for term in needs.apart for other in self._placed())
        barred = {self._domain(term, other) for term, other in own if needs.names(term, other)}
        for other in self._with_anti_affinity.values():
            barred.update(
                self._domain(term, other) for term in other.apart if other.names(term, needs)
            )
        return barred

    def _wanted_domains(self, needs):
        """Returns None for the first of a group that wants to be near itself."""

        def is_named(other):
            return all(needs.names(term, other) for term in needs.near)

        named = list(filter(is_named, self._placed()))
        if not named and is_named(needs):
            return None
        return {self._domain(term, other) for term in needs.near for other in named}

    def _skewed_domains(self, needs):
        skewed = set()
        for constraint in needs.spreads:
            key, counts = constraint["topologyKey"], collections.Counter()
            for name, node in self.nodes.items():
                if key in (labels := labels_of(node)) and needs.selects_node(labels):
                    counts[key, labels[key]] += sum(
                        needs.names(constraint, other) and not is_leaving(other.pod)
                        for other in self.pods_on[name].values()
                    )
            most = min(counts.values(), default=0) + constraint["maxSkew"]
            itself = needs.names(constraint, needs)
            skewed.update(domain for domain, count in counts.items() if count + itself > most)
        return skewed
