"""Pods that no controller replaces, for scenarios that follow each pod by its name."""

import json

from tests.simulation.history import ALLOCATION
from tests.simulation.manifests import pod_template
from tests.simulation.store import annotations_of, is_leaving, key_of, merged, name_of, node_of

# A grace period that outlasts a scenario, so that the pod ends only when it is released.
SLOW = 3600


def gpu_of(pod):
    (grant,) = json.loads(annotations_of(pod)[ALLOCATION])["containers"]["app"]
    return grant["gpu"]


class SinglePods:
    """A name stands for one pod in all namespaces. The keywords are those of pod_template."""

    def __init__(self, cluster):
        self._cluster, self._store = cluster, cluster.store

    def __getitem__(self, name):
        (pod,) = (pod for pod in self._store.all("pods") if name_of(pod) == name)
        return pod

    @property
    def bound(self):
        return {name_of(pod) for pod in self._store.all("pods") if node_of(pod)}

    @property
    def leaving(self):
        return {name_of(pod) for pod in self._store.all("pods") if is_leaving(pod)}

    def create(self, name, namespace="default", **asks):
        self._cluster.add_namespace(namespace)
        pod = merged(pod_template(name, **asks), {"metadata": {"name": name}})
        self._cluster.server.create("pods", namespace, pod)

    def run(self, name, **asks):
        self.create(name, **{"grace": SLOW} | asks)
        self._cluster.wait_until(lambda: self[name]["status"]["phase"] == "Running")

    def create_pending(self, name, **asks):
        self.create(name, **asks)
        self.wait_until_refused(name)

    def release(self, *names):
        """Ends those pods at once, whatever their grace period."""
        for name in names:
            self._store.remove("pods", key_of(self[name]))

    def wait_until_bound(self, *names, within=15):
        self._cluster.wait_until(lambda: self.bound >= set(names), within)

    def wait_until_refused(self, name, containing=""):
        def is_refused():
            assert not node_of(self[name])
            return any(
                condition["type"] == "PodScheduled" and containing in condition["message"]
                for condition in self[name]["status"].get("conditions", ())
            )

        self._cluster.wait_until(is_refused)
