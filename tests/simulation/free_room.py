"""Tells whether pending pods fit, with no code of the product. It errs only towards "no"."""

import collections
import copy

from benchmarks.recount import count, overlap
from tests.simulation.node_filters import Layout, Needs
from tests.simulation.spare_checks import left_for_spare_pods, spare_mib
from tests.simulation.store import (
    annotations_of,
    gang_of,
    is_leaving,
    is_spare,
    is_waiting,
    labels_of,
    node_of,
)
from tests.simulation.teams import Teams, allocated_mib

WITHIN = "gpuslice.io/gang-within"
_ALL_CORES = 100


def domains_of_gang(store, pod, key):
    """Returns that label's values on the nodes of the members that stay."""
    members = (p for p in store.all("pods") if node_of(p) and gang_of(p) == gang_of(pod))
    nodes = {node_of(member) for member in members if not is_leaving(member)}
    return {labels_of(store.get("nodes", ("", node))).get(key) for node in nodes}


def nodes_for_all(store, group):
    """Returns a node for each of those pods, or nothing if they do not fit together."""
    domains = [{}]
    if key := annotations_of(group[0]).get(WITHIN):
        every = {labels_of(node).get(key) for node in store.all("nodes")} - {None}
        domains = [{key: value} for value in domains_of_gang(store, group[0], key) or every]
    for labels in domains:
        room = FreeRoom(store if is_spare(group[0]) else without(store, is_spare), labels)
        if all(nodes := [room.take(pod) for pod in group]):
            return nodes
    return []


def without(store, is_gone):
    other = copy.copy(store)
    other.objects = copy.copy(store.objects)
    other.objects["pods"] = {key: p for key, p in store.objects["pods"].items() if not is_gone(p)}
    return other


def waiting_groups(store):
    """Returns the lists of pending pods that can only start together."""
    pods = [pod for pod in store.all("pods") if not is_leaving(pod)]
    ours = [
        pod for pod in pods if is_waiting(pod) and pod["spec"].get("schedulerName") == "gpuslice"
    ]
    gangs = collections.defaultdict(list)
    for pod in filter(gang_of, ours):
        gangs[gang_of(pod)].append(pod)
    bound = collections.Counter(gang_of(pod) for pod in pods if node_of(pod))
    groups = [[pod] for pod in ours if not gang_of(pod)]
    for gang, members in gangs.items():
        needed = int(annotations_of(members[0])["gpuslice.io/gang-size"]) - bound[gang]
        if len(members) >= needed:
            groups.append(members[: max(needed, 1)])
    return groups


class FreeRoom:
    def __init__(self, store, labels=None):
        """It uses only the nodes that have those labels."""
        self._labels = (labels or {}).items()
        self._store, self._layout, self._teams = store, Layout.of(store), Teams(store)
        self._count = count(store.all("gpunodes"), store.all("pods"))
        self.mib_taken = 0

    def take(self, pod):
        """Puts the pod on the first node that has room, and returns that node or nothing."""
        needs = Needs(pod, self._store)
        for node, refusal in self._layout.refusals(needs, self._layout.nodes).items():
            if not self._labels <= labels_of(self._store.get("nodes", ("", node))).items():
                continue
            if refusal or (shares := self._shares_on(node, annotations_of(pod))) is None:
                continue
            if not self._charge(needs.namespace, sum(mib for mib, _ in shares.values())):
                # The extender may choose the node on which the pod costs most.
                return ""
            self._layout.add(needs, node)
            for gpu, (mib, cores) in shares.items():
                self._count.memory[gpu] += mib
                self._count.cores[gpu] += cores
            return node
        return ""

    def _charge(self, namespace, mib):
        """All pods that it takes are of one namespace."""
        teams = self._teams
        self.mib_taken += mib
        return not teams.is_kept_out(namespace) and all(
            allocated_mib(pods) + spare_mib(pods).total() + self.mib_taken <= most
            for holder, most in teams.ceilings_over(namespace).items()
            for pods in [teams.pods_under(holder)]
        )

    def _shares_on(self, node, annotations):
        """Returns by GPU the MiB and cores that the pod would take, or None."""
        asks = {key.removeprefix("gpuslice.io/"): value for key, value in annotations.items()}
        if not asks.keys() & {"gpus", "gpumem"}:
            return {}
        if "spare" in asks:
            return self._spare_on(node, int(asks["gpumem"]))
        counted, shares = self._count, {}
        is_whole, cores = "gpumem" not in asks, int(asks.get("gpucores", 0))
        further = int(asks.get("gpumem.side", 0)) + int(asks.get("gpumem.init", 0))
        for gpu, size in counted.capacity.items():
            if gpu[0] != node or "isolation" in asks:
                continue
            mib, used = _mib(asks.get("gpumem", "100%"), size) + further, counted.memory[gpu]
            if is_whole or cores == _ALL_CORES:
                if not used and mib <= size:
                    shares[gpu] = mib, _ALL_CORES
            elif used + mib <= size and counted.cores[gpu] + max(cores, 1) <= _ALL_CORES:
                shares[gpu] = mib, cores
        if not (cores or further) and asks.get("gpumem", "").isdecimal():
            shares |= self._smallest_instance(node, int(asks["gpumem"]))
        gpus = int(asks.get("gpus", 1))
        return dict(list(shares.items())[:gpus]) if len(shares) >= gpus else None

    def _spare_on(self, node, mib):
        if not (gpu_node := self._store.objects["gpunodes"].get(("", node))):
            return None
        expected = gpu_node["spec"]["expectedMiB"]
        pods = [pod for pod in self._store.all("pods") if node_of(pod) == node]
        left = left_for_spare_pods(
            self._store, node, pods, lambda gpu, *pod: expected.get(gpu, {}).get(*pod)
        )
        return next(({(node, gpu): (mib, 0)} for gpu in left if left[gpu] >= mib), None)

    def _smallest_instance(self, node, mib):
        sizes = {gpu: size for gpu, size in self._count.placements.items() if gpu[0] == node}
        smallest = min((size for size in sizes.values() if size >= mib), default=0)
        taken = [gpu for where, gpu in self._count.memory if where == node]
        for gpu, size in sizes.items():
            if size == smallest and not any(overlap(gpu[1], other) for other in taken):
                return {gpu: (size, 0)}
        return {}


def _mib(amount, size):
    return size * int(amount[:-1]) // 100 if amount.endswith("%") else int(amount)
