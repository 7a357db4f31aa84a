"""The autoscaling file: which pools of GPU nodes an autoscaler can grow."""

import functools
from collections.abc import Mapping
from typing import Annotated, Any

import msgspec

from gpuslice.gpus.inventory import Gpu
from gpuslice.objects.labels import DNS_NAME
from gpuslice.objects.node import Taint
from gpuslice.objects.resources import (
    CPU,
    HUGE_PAGES,
    MEMORY,
    PODS,
    STORAGE,
    Quantities,
    number_in,
    quantities_in,
)
from gpuslice.objects.units import MIB
from gpuslice.objects.vendors import VENDORS
from gpuslice.simulation.fleet import (
    DYNAMIC_MIG,
    MAX_NODES,
    GpuGroup,
    require,
    require_cpu_and_memory,
    require_labels,
    simulated_gpus,
)

MAX_POOLS = 64
# Of the file in its ConfigMap.
POOLS_KEY = "pools.json"
PAUSE_IMAGE = "registry.k8s.io/pause:3.10"
_MOST_CORES = 1500
_RESOURCE = f"{PODS}|{STORAGE}|{HUGE_PAGES}[0-9]+[KMG]i|{DNS_NAME}/[A-Za-z0-9._-]+"
_EFFECTS = "NoSchedule|NoExecute|PreferNoSchedule"


class _Taint(Taint, frozen=True, forbid_unknown_fields=True):
    def __post_init__(self) -> None:
        require_labels("a taint's", {self.key: self.value})
        require("effect", self.effect, _EFFECTS, "NoSchedule or NoExecute")


class Pool(msgspec.Struct, rename="camel", forbid_unknown_fields=True, dict=True):
    """A pool goes under the chart value `autoscaling.pools`, by any name."""

    # Labels that the pool's nodes have, and that the autoscaler knows a new one would have. A node
    # that matches several pools is in the one with the most labels.
    node_selector: dict[str, str]
    # The GPUs of one node. Take `memoryMiB` from `gpuslice nodes`, since the data sheet says more.
    gpus: list[GpuGroup]
    # No node is asked for that would give the pool more than this.
    max_nodes: Annotated[int, msgspec.Meta(ge=0, le=MAX_NODES)] = 32
    # The CPU that a new node has left after its DaemonSets. Without this and `memory`, the pods for
    # one node may add up to more than any machine has, which costs five minutes.
    cpu: str = ""
    # The same for RAM.
    memory: str = ""
    # The same for other resources, such as `{ephemeral-storage: 400Gi, rdma/hca: 2, pods: 50}`. A
    # pod that needs a device or huge pages asks only the pools that state them, if any does.
    resources: dict[str, str] = {}
    # The nodes' taints, each with `key`, `value` and `effect`. A pod that does not tolerate them
    # asks this pool for no node.
    taints: list[_Taint] | None = None

    def __post_init__(self) -> None:
        if not self.node_selector:
            raise ValueError("nodeSelector is empty; write a label that only its nodes have")
        require_labels("nodeSelector's", self.node_selector)
        if any(each.isolation == DYNAMIC_MIG for each in self.gpus):
            raise ValueError(f"a pool cannot have isolation {DYNAMIC_MIG}; list fixed instances")
        if not self.node_gpus:
            raise ValueError("gpus is empty; list the GPUs of one node")
        if len({gpu.vendor for gpu in self.node_gpus}) > 1:
            raise ValueError("gpus has two vendors; write a pool for each")
        require_cpu_and_memory(self.cpu or "1", self.memory or "1Gi")
        if number_in(self.cpu) > _MOST_CORES:
            raise ValueError(f"cpu is {self.cpu} cores; for thousandths, write {self.cpu}m")
        for name, amount in self.resources.items():
            require(
                "a resource",
                name,
                _RESOURCE,
                "pods, ephemeral-storage, hugepages-2Mi or a name such as rdma/hca",
            )
            require(
                name,
                amount,
                r"[0-9]+(\.[0-9]+)?(k|[KMGTP]i|[MGTP])?",
                "an amount such as 2 or 400Gi",
            )
            if name.startswith((STORAGE, HUGE_PAGES)) and 0 < number_in(amount) < MIB:
                raise ValueError(f"{name} is {amount} bytes; write a size such as {amount}Gi")

    @functools.cached_property
    def node_gpus(self) -> tuple[Gpu, ...]:
        return simulated_gpus(self.gpus)

    @functools.cached_property
    def allocatable(self) -> Quantities:
        """Returns the amounts that are known."""
        written = self.resources | {CPU: self.cpu, MEMORY: self.memory}
        return quantities_in({name: amount for name, amount in written.items() if amount})

    @property
    def resource(self) -> str:
        """Returns the resource by which autoscalers know its GPUs."""
        return VENDORS[self.node_gpus[0].vendor].count


class _Written(msgspec.Struct, forbid_unknown_fields=True):
    pools: dict[str, Any] = {}
    image: str = PAUSE_IMAGE


class Pools:
    def __init__(self, content: Mapping[str, Any]) -> None:
        """Raises ValueError, which names the field."""
        written = msgspec.convert(content, _Written, strict=False)
        if len(written.pools) > MAX_POOLS:
            raise ValueError(f"pools has {len(written.pools)} entries; the most is {MAX_POOLS}")
        self.image = written.image.strip()
        require("image", self.image, r"[!-~]+", "an image that does nothing, such as pause's")
        pools = {name: _pool(name, each) for name, each in written.pools.items()}
        # The smallest first, as it is likely the cheapest.
        order = sorted(pools, key=lambda n: (sum(g.memory_mib for g in pools[n].node_gpus), n))
        self.by_name = {name: pools[name] for name in order}
        self._most_particular_first = sorted(order, key=lambda n: -len(pools[n].node_selector))
        selectors: dict[frozenset[tuple[str, str]], str] = {}
        for name in order:
            other = selectors.setdefault(frozenset(pools[name].node_selector.items()), name)
            if other != name:
                raise ValueError(f"the pools {other} and {name} have the same nodeSelector")

    def of_node(self, labels: Mapping[str, str]) -> str:
        """Returns the node's pool, or nothing."""
        for name in self._most_particular_first:
            if self.by_name[name].node_selector.items() <= labels.items():
                return name
        return ""


def _pool(name: str, content: Any) -> Pool:
    pattern, wanted = (
        r"[a-z0-9]([a-z0-9-]{0,38}[a-z0-9])?",
        "up to 40 lower-case letters, digits or -",
    )
    require("a pool's name", name, pattern, wanted)
    try:
        return msgspec.convert(content, Pool, strict=False)
    except msgspec.ValidationError as error:
        raise ValueError(f"pool {name}: {error}") from None
