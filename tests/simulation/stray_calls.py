"""Calls in any order, as from a scheduler that has lost its Lease or has given up on an answer."""

import collections

from tests.simulation.history import Cause
from tests.simulation.store import is_waiting, key_of, name_of, uid_of


class StrayCalls:
    def __init__(self, cluster, chance):
        self._cluster, self._chance = cluster, chance
        # Copies that go out of date, also of pods that have been bound or deleted since.
        self._copies = collections.deque(maxlen=12)
        cluster.store.observers["pods"].append(self._see_pod)

    def _see_pod(self, _, pod):
        """A stray bind passes no filter of the scheduler, so only pods that need none get one."""
        if is_waiting(pod) and pod["spec"].get("schedulerName") == "gpuslice":
            spec, app = pod["spec"], pod["spec"]["containers"][0]
            if (
                "affinity" not in spec
                and "ports" not in app
                and len(app["resources"]["requests"]) == 1
            ):
                self._copies.append(pod)

    def make_one(self):
        if not self._copies:
            return
        cluster, chance = self._cluster, self._chance
        pod, verb = chance.choice(self._copies), chance.choice(["filter", "prioritize", "bind"])
        nodes = list(map(name_of, cluster.store.all("gpunodes")))
        nodes = chance.sample(nodes, chance.randint(1, len(nodes)))
        call = {"Pod": pod, "NodeNames": nodes}
        if verb == "bind":
            namespace, name = key_of(pod)
            call = {
                "PodName": name,
                "PodNamespace": namespace,
                "PodUID": uid_of(pod),
                "Node": nodes[0],
            }
        cluster.history.note_upset(Cause.STRAY_CALL, name_of(pod), f"{verb} on {nodes}")
        chance.choice(cluster.replicas or [cluster.leader]).ask(verb, call)
        cluster.loop.call_later(chance.uniform(0, 2), self._edit, pod)

    def _edit(self, pod):
        """It spoils a Binding on its way, and makes the real scheduler put its offer right."""
        store = self._cluster.store
        if store.current(pod):
            store.patch(
                "pods", key_of(pod), {"metadata": {"annotations": {"edit": str(store.version)}}}
            )
