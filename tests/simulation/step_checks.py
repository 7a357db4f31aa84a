"""What must hold at every moment. Only a write to a pod can break the first three."""

import asyncio
import collections

from benchmarks.recount import count
from tests.simulation.history import ALLOCATION
from tests.simulation.node_filters import AFFINITY, NODE, SPREAD, Layout, Needs
from tests.simulation.store import annotations_of, name_of, node_of, uid_of

QUOTA = "limits.gpuslice.io/gpumem"
# A broken watch, a slow list and a call that times out can follow one another.
_LONGEST_LAG_SECONDS = 90
_LOOK_SECONDS = 1


def allocated_mib(pods):
    return count([], pods).memory.total()


def quota_of(store, namespace):
    """Returns the most MiB that the namespace may be allocated, or None."""
    quota = store.objects["resourcequotas"].get((namespace, "gpus"))
    return int(quota["spec"]["hard"][QUOTA]) if quota and quota["spec"]["hard"] else None


class StepChecks:
    def __init__(self, loop, store, replicas):
        self._loop, self._store, self._replicas = loop, store, replicas
        self._layout, self._needs = Layout(), {}
        self._mib = collections.defaultdict(dict)
        self._pods_on = collections.defaultdict(dict)
        store.observers["nodes"].append(lambda _, node: self._layout.put_node(node))
        store.observers["pods"].append(self._see_pod)
        loop.spawn(self._check_owners())

    def _see_pod(self, old, new):
        uid, namespace = uid_of(old or new), (old or new)["metadata"]["namespace"]
        if node := node_of(new):
            self._pods_on[node][uid] = new
            if not node_of(old):
                self._check_node(new, node)
            had = annotations_of(old).get(ALLOCATION) if old else None
            if annotations_of(new).get(ALLOCATION) != had:
                self._check_gpus(new, node)
                self._check_quota(new, namespace)
        elif node := node_of(old):
            del self._pods_on[node][uid]
            self._mib[namespace].pop(uid, None)
            self._layout.remove(self._needs.pop(uid))

    def _check_node(self, pod, node):
        """It leaves out the rules that held when the scheduler chose, and may have ceased to."""
        self._needs[uid_of(pod)] = needs = Needs(pod, self._store)
        cause = self._layout.refusals(needs, [node])[node]
        assert cause in ("", NODE, AFFINITY, SPREAD), f"{name_of(pod)} breaks {cause} on {node}"
        self._layout.add(needs, node)

    def _check_gpus(self, pod, node):
        counted = count([self._store.get("gpunodes", ("", node))], self._pods_on[node].values())
        assert not counted.overbooked(), f"{name_of(pod)} overbooks {counted.overbooked()}"

    def _check_quota(self, pod, namespace):
        if (most := quota_of(self._store, namespace)) is not None:
            charged = self._mib[namespace]
            charged[uid_of(pod)] = allocated_mib([pod])
            assert sum(charged.values()) <= most, f"{name_of(pod)} breaks its quota"

    async def _check_owners(self):
        since = {}
        while True:
            await asyncio.sleep(_LOOK_SECONDS)
            pods, now = set(map(uid_of, self._store.all("pods"))), self._loop.now
            since = {
                (replica.host, key): since.get((replica.host, key), now)
                for replica in self._replicas
                for key in replica.ownerless_holds(pods)
            }
            overdue = [hold for hold, at in since.items() if now > at + _LONGEST_LAG_SECONDS]
            assert not overdue, f"these holds have no owner: {overdue}"
