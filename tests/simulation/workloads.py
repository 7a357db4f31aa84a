"""Controllers, which replace the pods that go and keep the disruption budgets up to date."""

import itertools
import uuid

from tests.simulation.api_server import BUDGETS, covers
from tests.simulation.store import (
    has_ended,
    is_leaving,
    key_of,
    merged,
    node_of,
    uid_of,
)

OWNER = "its owner"
_REACTION_SECONDS = 0.05


class Workload:
    """A ReplicaSet replaces a pod that begins to terminate. A StatefulSet waits for its name."""

    def __init__(self, store, server, kind, name, namespace, template, lifetime):
        self._store, self._server, self._kind = store, server, kind
        self.name, self.namespace, self.uid = name, namespace, str(uuid.uuid4())
        # For how long each pod runs before it succeeds. None is for ever.
        self.lifetime = lifetime
        self.replicas = 0
        owner = {"apiVersion": "apps/v1", "kind": kind, "name": name, "uid": self.uid}
        references = [owner | {"controller": True}]
        self._template = merged(template, {"metadata": {"ownerReferences": references}})
        self._numbers = itertools.count()
        # By uid, those that have neither ended nor begun to terminate.
        self.pods = {}

    @property
    def running(self):
        return [pod for pod in self.pods.values() if node_of(pod)]

    @property
    def pending(self):
        return [pod for pod in self.pods.values() if not node_of(pod)]

    @property
    def is_running(self):
        return len(self.running) == self.replicas

    def scale(self, replicas):
        self.replicas = replicas
        self.reconcile()

    def reconcile(self):
        for pod in [*self.running, *self.pending][self.replicas :]:
            self._server.delete(pod, OWNER)
        numbers = range(self.replicas)
        if self._kind != "StatefulSet":
            numbers = itertools.islice(self._numbers, self.replicas - len(self.pods))
        for name in (f"{self.name}-{number}" for number in numbers):
            if (self.namespace, name) not in self._store.objects["pods"]:
                named = merged(self._template, {"metadata": {"name": name}})
                self._server.create("pods", self.namespace, named)


class Controllers:
    def __init__(self, loop, store, server, chance):
        self._loop, self._store, self._server, self._chance = loop, store, server, chance
        self._workloads = {}
        store.observers["pods"].append(self._see_pod)

    def add_workload(self, kind, name, namespace, template, lifetime):
        workload = Workload(self._store, self._server, kind, name, namespace, template, lifetime)
        self._workloads[workload.uid] = workload
        return workload

    def workload_of(self, pod):
        owners = pod["metadata"].get("ownerReferences")
        return self._workloads.get(owners[0]["uid"]) if owners else None

    def add_budget(self, workload, min_available):
        spec = {"selector": {"matchLabels": {"app": workload.name}}, "minAvailable": min_available}
        budget = {"metadata": {"name": workload.name}, "spec": spec, "status": {}}
        self._count(self._server.create(BUDGETS, workload.namespace, budget), workload)

    def _see_pod(self, old, new):
        if not (workload := self.workload_of(old or new)):
            return
        if not has_ended(new) and not is_leaving(new):
            workload.pods[uid_of(new)] = new
        elif (workload.pods.pop(uid_of(old), None) or not new) and workload.replicas:
            self._loop.call_later(self._chance.random() * _REACTION_SECONDS, workload.reconcile)
        if budget := self._store.objects[BUDGETS].get((workload.namespace, workload.name)):
            self._count(budget, workload)

    def _count(self, budget, workload):
        covered = [pod for pod in workload.pods.values() if covers(budget, pod)]
        healthy = sum(pod["status"]["phase"] == "Running" for pod in covered)
        desired = budget["spec"]["minAvailable"]
        status = {
            "currentHealthy": healthy,
            "desiredHealthy": desired,
            "disruptionsAllowed": max(healthy - desired, 0),
        }
        self._store.patch(BUDGETS, key_of(budget), {"status": status})
