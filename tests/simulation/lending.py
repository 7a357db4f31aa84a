"""The agents' part in spare memory: the product's own decisions, on made-up use."""

import asyncio
import collections

import msgspec

from gpuslice.gpus.inventory import GPUNode
from gpuslice.objects.pod import Pod
from gpuslice.objects.units import MIB
from nodeagent.core.expected_use import ExpectedUse
from nodeagent.core.shares import shares_running
from nodeagent.core.spare import room_for_spare_pods, spare_victims
from nodeagent.core.usage import Usage, Use
from tests.simulation.history import ALLOCATION
from tests.simulation.nodes import AGENT
from tests.simulation.store import annotations_of, node_of, uid_of

_READ_SECONDS = 1
_WINDOW_SECONDS = 2


class Lending:
    def __init__(self, cluster, chance):
        self._cluster, self._store, self._chance = cluster, cluster.store, chance
        # By uid, the part of its limit that a pod holds.
        self.parts = {}
        # By node and uid.
        self._pods, self._shares = collections.defaultdict(dict), collections.defaultdict(dict)
        self._expected = collections.defaultdict(lambda: ExpectedUse(_WINDOW_SECONDS))
        self._gpus = {}
        # By node, until when its readings may change something.
        self._busy_until = {}
        self._store.observers["pods"].append(self._see_pod)
        self._store.observers["gpunodes"].append(self._see_gpus)
        for gpu_node in self._store.all("gpunodes"):
            self._see_gpus(None, gpu_node)
        cluster.loop.spawn(self._run())

    def hold(self, pod, part):
        self.parts[uid_of(pod)] = part
        self._wake(node_of(pod))

    def _wake(self, node):
        self._busy_until[node] = self._cluster.loop.now + _WINDOW_SECONDS + 3 * _READ_SECONDS

    def _see_gpus(self, old, new):
        if new and not old:
            self._gpus[new["metadata"]["name"]] = msgspec.convert(new, GPUNode).inventory().gpus
            self._wake(new["metadata"]["name"])

    def _see_pod(self, old, new):
        pod = new or old
        if (node := node_of(new) or node_of(old)) and ALLOCATION in annotations_of(pod):
            self._shares[node].pop(uid_of(pod), None)
            self._pods[node].pop(uid_of(pod), None)
            if node_of(new):
                self._pods[node][uid_of(pod)] = pod
                self.parts.setdefault(uid_of(pod), self._chance.choice([0.1, 0.3, 0.6, 1]))
            self._wake(node)

    async def _run(self):
        while True:
            await asyncio.sleep(_READ_SECONDS)
            now = self._cluster.loop.now
            for node in [node for node, until in self._busy_until.items() if until > now]:
                if stored := self._store.objects["gpunodes"].get(("", node)):
                    self._read(node, stored, now)

    def _read(self, node, stored, now):
        pods, known, usages = self._pods[node], self._shares[node], []
        for uid in [uid for uid in pods if uid not in known]:
            pod = msgspec.convert(pods[uid], Pod)
            running = pod.lasting() if pod.status.phase == "Running" else ()
            known[uid] = shares_running(pod, {name: f"{uid}/{name}" for name in running}, ())
        every = [share for own in known.values() for share in own]
        for gpu in (gpu for gpu in self._gpus[node] if not gpu.parent):
            shares = [share for share in every if share.gpu == gpu.id]
            uses = [
                Use(s, int(s.limit * self.parts[s.pod.uid]), 0) for s in shares if s.container_id
            ]
            counted = {s.container_id: 0 for s, _, _ in uses if s.memory < gpu.memory_mib * MIB}
            usages.append((usage := Usage(gpu, now, uses, 0, 0, counted=counted), shares))
            for victim in spare_victims(shares, room_for_spare_pods(gpu, usage, shares), ()):
                if pod := pods.get(victim.uid):
                    self._cluster.server.delete(pod, AGENT)
        expected = self._expected[node].update(usages, now)
        if expected != (before := stored["spec"]["expectedMiB"]):
            change = {
                gpu: dict.fromkeys(before.get(gpu, ())) | own for gpu, own in expected.items()
            }
            self._store.patch("gpunodes", ("", node), {"spec": {"expectedMiB": change}})
