"""What must hold after each write, and what may be wrong only for a while."""

import asyncio
import collections
import re

from benchmarks.recount import count
from tests.simulation.free_room import WITHIN, domains_of_gang
from tests.simulation.history import ALLOCATION
from tests.simulation.node_filters import AFFINITY, ANTI_AFFINITY, NODE, SPREAD, Layout, Needs
from tests.simulation.spare_checks import SpareChecks
from tests.simulation.split_gangs import split_gangs
from tests.simulation.store import annotations_of, is_waiting, name_of, node_of, uid_of
from tests.simulation.teams import Teams, allocated_mib

# A broken watch, a slow list and a call that times out can follow one another.
LONGEST_LAG_SECONDS = 90
_LOOK_SECONDS = 2


class StepChecks:
    def __init__(self, loop, store, history, replicas):
        self._loop, self._store, self._replicas = loop, store, replicas
        self._history, self._teams = history, Teams(store)
        self._layout, self._needs = Layout(), {}
        self._mib = collections.defaultdict(dict)
        self._pods_on = collections.defaultdict(dict)
        store.observers["nodes"].append(lambda _, node: self._layout.put_node(node))
        store.observers["pods"].append(self._see_pod)
        self._spare = SpareChecks(store, history)
        loop.spawn(self._check_what_lasts())

    def _see_pod(self, old, new):
        uid, namespace = uid_of(old or new), (old or new)["metadata"]["namespace"]
        if node := node_of(new):
            self._pods_on[node][uid] = new
            if not node_of(old):
                self._check_node(new, node, had_binding=bool(old))
                self._check_domain(new)
            had = annotations_of(old).get(ALLOCATION) if old else None
            if annotations_of(new).get(ALLOCATION) != had:
                self._check_gpus(new, node)
                self._check_quota(new, namespace)
        elif node := node_of(old):
            del self._pods_on[node][uid]
            for charged in self._mib.values():
                charged.pop(uid, None)
            self._layout.remove(self._needs.pop(uid))

    def _check_node(self, pod, node, had_binding):
        """It leaves out the rules that held when the scheduler chose, and may have ceased to."""
        self._needs[uid_of(pod)] = needs = Needs(pod, self._store)
        cause = self._layout.refusals(needs, [node])[node]
        # No kubelet checks it, so the placeholder that keeps a node may join the one that asked.
        if cause == ANTI_AFFINITY and not had_binding:
            cause = ""
        assert cause in ("", NODE, AFFINITY, SPREAD), f"{name_of(pod)} breaks {cause} on {node}"
        self._layout.add(needs, node)

    def _check_domain(self, pod):
        if key := annotations_of(pod).get(WITHIN):
            values = domains_of_gang(self._store, pod, key)
            assert len(values) == 1, f"{name_of(pod)} spreads its gang over {values}"
            assert None not in values, f"{name_of(pod)} is on a node with no {key}"

    def _check_gpus(self, pod, node):
        gpus = _physical_gpus(pod)
        sharing = [other for other in self._pods_on[node].values() if gpus & _physical_gpus(other)]
        counted = count([self._store.get("gpunodes", ("", node))], sharing)
        assert not counted.overbooked(), f"{name_of(pod)} overbooks {counted.overbooked()}"

    def _check_quota(self, pod, namespace):
        for holder, most in self._teams.ceilings_over(namespace).items():
            charged = self._mib[holder]
            charged[uid_of(pod)] = allocated_mib([pod])
            assert sum(charged.values()) <= most, f"{name_of(pod)} breaks its quota"

    async def _check_what_lasts(self):
        since = {}
        while True:
            await asyncio.sleep(_LOOK_SECONDS)
            now = self._loop.now
            since = {fault: since.get(fault, now) for fault in self._passing_faults()}
            for fault, at in since.items():
                assert now < at + LONGEST_LAG_SECONDS, f"{fault}, since {at:.0f}"

    def _passing_faults(self):
        pods = self._store.all("pods")
        for replica in self._replicas:
            for key in replica.ownerless_holds(set(map(uid_of, pods))):
                yield f"a hold has no owner: {key} on {replica.host}"
        for pod in pods:
            if "scheduling.gpuslice.io/nominated" in annotations_of(pod) and is_waiting(pod):
                yield f"a nomination lasts: {name_of(pod)}"
        yield from self._spare.passing_faults(pods)
        for name in split_gangs(self._history, pods):
            yield f"split gang: {name}"


def _physical_gpus(pod):
    return set(re.findall(r'"gpu": ?"([^"/]+)', annotations_of(pod).get(ALLOCATION, "")))
