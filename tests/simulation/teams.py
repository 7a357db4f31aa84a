"""Reads the teams' tree from the quotas, with no code of the product."""

from benchmarks.recount import count
from tests.simulation.store import annotations_of, is_leaving

QUOTA = "limits.gpuslice.io/gpumem"
GUARANTEE = "gpuslice.io/guaranteed-gpumem"


def allocated_mib(pods):
    return count([], pods).memory.total()


def namespace_of(pod):
    return pod["metadata"]["namespace"]


class Teams:
    def __init__(self, store):
        self._store = store

    def line_of(self, namespace):
        parent = self._stated(namespace).get("gpuslice.io/parent")
        return [namespace, *self.line_of(parent)] if parent else [namespace]

    def ceilings_over(self, namespace):
        """Returns by holder the most MiB that it may be allocated."""
        hard = {
            name: self._quota(name).get("spec", {}).get("hard", {})
            for name in self.line_of(namespace)
        }
        return {name: int(own[QUOTA]) for name, own in hard.items() if QUOTA in own}

    def guarantee_of(self, holder):
        return int(self._stated(holder).get(GUARANTEE, 0))

    def lends(self, namespace):
        keys = (key for name in self.line_of(namespace) for key in self._stated(name))
        return any(key != "gpuslice.io/parent" for key in keys)

    def is_kept_out(self, namespace):
        """Tells whether guarantees may keep its pods off free room."""
        holders = map(namespace_of, self._store.all("resourcequotas"))
        return not self.lends(namespace) and any(map(self.lends, holders))

    def pods_under(self, holder):
        return [pod for pod in self._store.all("pods") if holder in self.line_of(namespace_of(pod))]

    def mib_of(self, holder):
        return allocated_mib(pod for pod in self.pods_under(holder) if not is_leaving(pod))

    def _quota(self, namespace):
        return self._store.objects["resourcequotas"].get((namespace, "gpus"), {"metadata": {}})

    def _stated(self, namespace):
        return annotations_of(self._quota(namespace))
