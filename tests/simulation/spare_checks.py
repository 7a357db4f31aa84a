"""What must hold for spare pods, with no code of the product."""

import collections
import json

from benchmarks.recount import count
from tests.simulation.history import ALLOCATION
from tests.simulation.store import annotations_of, is_leaving, is_spare, name_of, node_of, uid_of
from tests.simulation.teams import Teams, allocated_mib, namespace_of


def spare_mib(pods):
    """Returns by node and GPU the limits of the spare pods among those. Each has one container."""
    limits = collections.Counter()
    for pod in filter(node_of, filter(is_spare, pods)):
        for grant in json.loads(annotations_of(pod)[ALLOCATION])["containers"]["app"]:
            assert (grant["memoryMiB"], grant["cores"]) == (0, 0), f"{name_of(pod)} has a share"
            limits[node_of(pod), grant["gpu"]] += grant["limitMiB"]
    return limits


def left_for_spare_pods(store, node, pods, expected_mib):
    """Returns by GPU the MiB. `expected_mib` takes a GPU's id, a uid and that pod's share."""
    gpu_node = store.get("gpunodes", ("", node))
    offered = gpu_node["spec"]["expectedMiB"]
    left = {
        gpu["id"]: gpu["memoryMiB"] * (gpu["id"] in offered) for gpu in gpu_node["spec"]["cards"]
    }
    for pod in pods:
        counted = count([], [pod])
        for (_, gpu), mib in (+counted.memory).items():
            if gpu in left:
                is_exclusive = counted.cores[node, gpu] == 100
                left[gpu] -= 1 << 30 if is_exclusive else expected_mib(gpu, uid_of(pod), mib)
    return {gpu: mib - spare_mib(pods)[node, gpu] for gpu, mib in left.items()}


class SpareChecks:
    def __init__(self, store, history):
        self._store, self._history, self._teams = store, history, Teams(store)
        # By GPU id and uid. A watch may lag, so a Binding may rest on any that was published.
        self._least_expected = {}
        store.observers["gpunodes"].append(self._see_gpu_node)
        store.observers["pods"].append(self._see_pod)

    def _see_gpu_node(self, _, new):
        for gpu, of_pods in new["spec"]["expectedMiB"].items() if new else ():
            for uid, mib in of_pods.items():
                self._least_expected[gpu, uid] = min(mib, self._least_expected.get((gpu, uid), mib))

    def _see_pod(self, old, new):
        if not (node_of(new) and not node_of(old) and is_spare(new)):
            return
        history, node = self._history, node_of(new)
        created = history.created[uid_of(new)].at
        # A later share does not wait for it, and neither does a growth.
        known = [
            pod
            for pod in filter(node_of, self._store.all("pods"))
            if is_spare(pod)
            or (
                history.bindings[uid_of(pod)].at < created
                and not history.growth_after(uid_of(pod), 0)
            )
        ]
        here = [pod for pod in known if node_of(pod) == node]
        left = left_for_spare_pods(
            self._store,
            node,
            here,
            lambda *key: min(key[2], self._least_expected.get(key[:2], key[2])),
        )
        for _, gpu in spare_mib([new]):
            assert left[gpu] >= 0, f"{name_of(new)} has memory on {node} that is not spare"
        for holder, most in self._teams.ceilings_over(namespace_of(new)).items():
            assert self._charged(holder, known) <= most, f"{name_of(new)} breaks its quota"

    def _charged(self, holder, pods):
        own = [pod for pod in pods if holder in self._teams.line_of(namespace_of(pod))]
        return allocated_mib(own) + spare_mib(own).total()

    def passing_faults(self, pods):
        spare = [pod for pod in pods if is_spare(pod) and node_of(pod) and not is_leaving(pod)]
        for pod in spare:
            for holder, most in self._teams.ceilings_over(namespace_of(pod)).items():
                if self._charged(holder, [p for p in pods if not is_leaving(p)]) > most:
                    yield f"{name_of(pod)} keeps {holder} above its quota"
