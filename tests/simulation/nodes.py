"""What runs on the nodes: kubelets, and agents that publish GPUs, shrink and evict idle pods."""

import msgspec

from gpuslice.gpus.inventory import Inventory
from gpuslice.kube.client import ApiError
from gpuslice.simulation.fleet import GpuGroup, simulated_gpus
from tests.simulation.manifests import GPU_MIB, HOST, SLOT
from tests.simulation.store import annotations_of, is_leaving, key_of, node_of, timestamp, uid_of

AGENT = "the agent"
RESIZE, RESIZED = "admission.gpuslice.io/resize", "admission.gpuslice.io/resized"
A10 = {"vendor": "nvidia", "model": "NVIDIA A10", "memoryMiB": GPU_MIB}
H100_WITH_MIG = A10 | {"model": "NVIDIA H100", "memoryMiB": 81920, "isolation": "dynamic-mig"}
_RAM_MIB = 512 << 10


class Nodes:
    def __init__(self, loop, store, server, chance, controllers):
        self._loop, self._store, self._server, self._chance = loop, store, server, chance
        self._controllers = controllers
        # While this is false, no pod succeeds and none is found idle.
        self.do_pods_end = True
        # The most that a pod takes to start.
        self.start_seconds = 0.5
        store.observers["pods"].append(self._see_pod)

    def add(self, name, *, gpus=1, gpu=A10, cpu=64, labels=None, taint="", resources=None):
        made = simulated_gpus([msgspec.convert(gpu | {"count": gpus}, GpuGroup)]) if gpus else ()
        inventory = Inventory(gpus=made, cpu_milli=cpu * 1000, ram_mib=_RAM_MIB)
        allocatable = {"cpu": str(cpu), "memory": f"{_RAM_MIB}Mi", "pods": "110"}
        node = {
            "metadata": {"name": name, "labels": {HOST: name, **(labels or {})}},
            "spec": {"taints": [{"key": taint, "effect": "NoSchedule"}] if taint else []},
            "status": {
                "allocatable": allocatable | {SLOT: str(inventory.slots)} | (resources or {})
            },
        }
        self._store.create("nodes", node)
        if gpus:
            spec = msgspec.json.decode(msgspec.json.encode(inventory.spec()))
            self._store.create("gpunodes", {"metadata": {"name": name}, "spec": spec})

    def _see_pod(self, old, new):
        if not node_of(new):
            return
        if not node_of(old):
            self._later(self._chance.random() * self.start_seconds, self._start, new)
        elif is_leaving(new) and not is_leaving(old):
            self._later(new["metadata"]["deletionGracePeriodSeconds"], self._remove, new)
        elif annotations_of(new).get(RESIZE) != annotations_of(old).get(RESIZE):
            token = annotations_of(new).get(RESIZE)
            self._later(self._chance.uniform(0.1, 3), self._acknowledge, new, token)

    def _later(self, seconds, act, pod, *arguments):
        def if_still_there():
            if node_of(current := self._store.current(pod)):
                act(current, *arguments)

        self._loop.call_later(seconds, if_still_there)

    def _start(self, pod):
        status = {"phase": "Running", "conditions": [{"type": "Ready", "status": "True"}]}
        status["startTime"] = timestamp(self._loop.unix_time())
        self._store.patch("pods", key_of(pod), {"status": status})
        if (workload := self._controllers.workload_of(pod)) and workload.lifetime:
            self._later(workload.lifetime * self._chance.uniform(0.5, 1.5), self._succeed, pod)
        if timeout := annotations_of(pod).get("gpuslice.io/idle-timeout"):
            self._later(float(timeout.removesuffix("s")), self._evict_idle, pod)

    def _succeed(self, pod):
        if self.do_pods_end:
            self._store.patch("pods", key_of(pod), {"status": {"phase": "Succeeded"}})
            self._remove(pod)
        else:
            self._later(10, self._succeed, pod)

    def _remove(self, pod):
        self._store.remove("pods", key_of(pod))

    def _evict_idle(self, pod):
        try:
            if self.do_pods_end and "gpuslice.io/idle-action" in annotations_of(pod):
                self.set_idle(pod)
            elif self.do_pods_end:
                self._server.evict(pod, AGENT)
        except ApiError:
            self._later(10, self._evict_idle, pod)

    def set_idle(self, pod, is_idle=True):
        key, here = ("", node_of(pod)), set(map(uid_of, self._store.all("pods")))
        others = here.intersection(self._store.get("gpunodes", key)["spec"]["idle"]) - {uid_of(pod)}
        idle = [*sorted(others), *[uid_of(pod)] * is_idle]
        self._store.patch("gpunodes", key, {"spec": {"idle": idle}})

    def _acknowledge(self, pod, token):
        """The token may be that of an edit which another has overtaken since."""
        key = "", node_of(pod)
        here = {uid_of(other) for other in self._store.all("pods") if node_of(other) == key[1]}
        earlier = self._store.get("gpunodes", key)["spec"]["shrunk"]
        shrunk = [entry for entry in earlier if entry.split()[0] in here - {uid_of(pod)}]
        self._store.patch(
            "gpunodes", key, {"spec": {"shrunk": [*shrunk, f"{uid_of(pod)} {token}"]}}
        )
        if token != (latest := annotations_of(pod).get(RESIZE)):
            self._later(1, self._acknowledge, pod, latest)
