"""A cluster autoscaler, which adds a pool's node for each placeholder that asks for one."""

import collections

from tests.simulation.store import is_waiting, labels_of

_BOOT_SECONDS = 10


class Autoscaler:
    def __init__(self, loop, store, nodes, pools):
        self._loop, self._store, self._nodes, self._pools = loop, store, nodes, pools
        self._added, self._booting = collections.Counter(), collections.Counter()
        store.observers["pods"].append(self._see_pod)

    def _see_pod(self, old, new):
        if not old and (pool := labels_of(new).get("gpuslice.io/pool")):
            self._loop.call_later(1, self._scale_up, pool)

    def _scale_up(self, pool):
        asking = sum(
            is_waiting(pod) and labels_of(pod).get("gpuslice.io/pool") == pool
            for pod in self._store.all("pods")
        )
        if asking > self._booting[pool] and self._added[pool] < self._pools[pool]["maxNodes"]:
            self._added[pool] += 1
            self._booting[pool] += 1
            self._loop.call_later(_BOOT_SECONDS, self._join, pool, f"{pool}-{self._added[pool]}")

    def _join(self, pool, name):
        self._booting[pool] -= 1
        shape = self._pools[pool]
        (gpu,) = shape["gpus"]
        labels = shape["nodeSelector"]
        self._nodes.add(name, gpus=gpu["count"], gpu=gpu, cpu=int(shape["cpu"]), labels=labels)
