"""What the API server does with a request. Any collection exists, and is empty at first."""

import functools
import uuid
from typing import NamedTuple
from urllib.parse import unquote

from gpuslice.kube.client import ApiError
from tests.simulation.selection import query_filter, selects
from tests.simulation.store import (
    is_leaving,
    key_of,
    labels_of,
    merged,
    name_of,
    node_of,
    timestamp,
)

OWN_NAMESPACE = "gpuslice-system"
EXTENDER = "the extender"


class Target(NamedTuple):
    namespace: str
    kind: str = ""
    name: str = ""
    subresource: str = ""


@functools.lru_cache(256)
def target_of(path):
    parts = [unquote(part) for part in path.split("/")[3 if path.startswith("/api/") else 4 :]]
    if len(parts) > 2 and parts[0] == "namespaces":
        return Target(*parts[1:])
    return Target("", *parts)


class ApiServer:
    def __init__(self, loop, store):
        self._loop, self._store = loop, store
        # Each is called with a pod that is about to be told to go, and who tells it.
        self.removal_observers = []
        self.deleted_past_budgets = []

    def handle(self, method, target, body, query):
        """Answers a request of the extender. Raises ApiError."""
        store, kind, key = self._store, target.kind, (target.namespace, target.name)
        is_dry_run = "dryRun" in query
        if not kind:
            raise ApiError(404, "no such API group")
        if method == "GET" and target.name:
            return store.get(kind, key)
        if method == "GET":
            items = list(filter(query_filter(target.namespace, query), store.all(kind)))
            return {"metadata": {"resourceVersion": str(store.version)}, "items": items}
        if method == "POST" and not target.name:
            return body if is_dry_run else self.create(kind, target.namespace, body)
        current = store.get(kind, key)
        match method, target.subresource:
            case "POST", "binding":
                _require(current, body["metadata"])
                annotations = body["metadata"].get("annotations", {})
                self.bind(current, body["target"]["name"], annotations, is_dry_run)
            case "POST", "eviction":
                _require(current, body.get("deleteOptions", {}).get("preconditions", {}))
                self.evict(current, EXTENDER, is_dry_run)
            case "PATCH", _:
                _require(current, body.get("metadata", {}))
                return store.patch(kind, key, _with_other_conditions(current, body))
            case "DELETE", "" if target.namespace == OWN_NAMESPACE:
                _require(current, body.get("preconditions", {}))
                store.remove(kind, key)
            case "DELETE", "":
                _require(current, body["preconditions"])
                if not body["dryRun"]:
                    self.deleted_past_budgets.append((self._loop.now, current))
                    self.delete(current, EXTENDER)
            case _:
                raise NotImplementedError(f"{method} {target}")
        return {}

    def create(self, kind, namespace, content):
        about = content["metadata"]
        name = about.get("name") or about["generateName"] + uuid.uuid4().hex[:10]
        defaults = {"metadata": {"namespace": namespace, "name": name}}
        if kind == "pods":
            defaults["status"] = {"phase": "Pending"}
        return self._store.create(kind, merged(content, defaults))

    def bind(self, pod, node, annotations, is_dry_run=False):
        if pod["spec"].get("nodeName") or is_leaving(pod):
            raise ApiError(409, f"pod {name_of(pod)} is already assigned, or is being deleted")
        if not is_dry_run:
            change = {
                "metadata": {"annotations": annotations},
                "spec": {"nodeName": node},
                "status": {"nominatedNodeName": None},
            }
            self._store.patch("pods", key_of(pod), change)

    def evict(self, pod, by, is_dry_run=False):
        if pod["status"]["phase"] == "Running" and not is_leaving(pod):
            budgets = [budget for budget in self._store.all(BUDGETS) if covers(budget, pod)]
            if len(budgets) > 1:
                raise ApiError(500, "this pod has more than one disruption budget")
            if budgets and budgets[0]["status"]["disruptionsAllowed"] < 1:
                raise ApiError(429, "the eviction would violate the pod's disruption budget")
        if not is_dry_run:
            self.delete(pod, by)

    def delete(self, pod, by):
        """A pod on a node stays until its kubelet has stopped it."""
        if is_leaving(pod):
            return
        for observe in self.removal_observers:
            observe(pod, by)
        grace = pod["spec"]["terminationGracePeriodSeconds"]
        if not (grace and node_of(pod)):
            self._store.remove("pods", key_of(pod))
            return
        deadline = timestamp(self._loop.unix_time() + grace)
        about = {"deletionTimestamp": deadline, "deletionGracePeriodSeconds": grace}
        self._store.patch("pods", key_of(pod), {"metadata": about})


BUDGETS = "poddisruptionbudgets"


def covers(budget, pod):
    is_near = budget["metadata"]["namespace"] == pod["metadata"]["namespace"]
    return is_near and selects(budget["spec"]["selector"], labels_of(pod))


def _require(current, preconditions):
    for field in ("uid", "resourceVersion"):
        if preconditions.get(field) and preconditions[field] != current["metadata"][field]:
            # The product tells a pod that has gone by these words of the real server.
            word = "UID" if field == "uid" else field
            raise ApiError(409, f"the {word} in the precondition is not that of the object")


def _with_other_conditions(current, patch):
    """Conditions are merged by their type, as in a strategic merge patch."""
    if not (written := patch.get("status", {}).get("conditions")):
        return patch
    conditions = [*current["status"].get("conditions", ()), *written]
    by_type = {condition["type"]: condition for condition in conditions}
    return merged(patch, {"status": {"conditions": list(by_type.values())}})
