"""Each node in brief, for searching and adding up. A full view costs several times as much."""

from collections import defaultdict
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

import msgspec
from msgspec.structs import astuple

from gpuslice.allocations.assignment import loads_by_gpu
from gpuslice.allocations.overview import NodeView
from gpuslice.gpus.inventory import Gpu, Inventory
from gpuslice.gpus.mig import layout
from gpuslice.gpus.readings import ContainerReading, NodeReading
from gpuslice.scheduling.placer import Placer
from gpuslice.scheduling.state.ledger import NodeState

# What calls for attention to a pod, by its name in the address.
CONCERNS: Mapping[str, Callable[[ContainerReading], bool]] = {
    "bursting": lambda container: container.is_bursting,
    "idle": lambda container: container.is_idle,
    "underused": lambda container: container.uses_little,
}
CLOSED = "closed"


class Holder(msgspec.Struct, gc=False):
    """A pod or a claim, on one GPU."""

    namespace: str
    # The names by which it is found, one on each line.
    text: str
    memory_mib: int
    used_mib: int | None = None
    # Each concern with the pod that it is about, since a claim can have several.
    concerns: tuple[tuple[str, str, str], ...] = ()


class GpuSummary(msgspec.Struct, gc=False):
    gpu: Gpu
    # Those that a view shows. The other figures count all.
    holders: Sequence[Holder]
    allocated: int
    # The memory of the largest request that would be placed.
    fits: int
    is_closed: bool

    @property
    def text(self) -> str:
        return f"{self.gpu.id}\n{self.gpu.model}".lower()


class Totals(msgspec.Struct, rename="camel", gc=False):
    nodes: int = 0
    gpus: int = msgspec.field(name="cards", default=0)
    closed: int = 0
    capacity: int = 0
    booked: int = 0
    # The shares whose use is known, their use up to their size, and the use beyond that.
    measured: int = 0
    used: int = 0
    burst: int = 0
    # Pods, by concern.
    bursting: int = 0
    idle: int = 0
    underused: int = 0
    largest_fit: int = 0
    largest_fit_by_claim: int = 0

    @classmethod
    def of_node(cls, gpus: Sequence[GpuSummary]) -> "Totals":
        totals, concerns = cls(nodes=1, gpus=len(gpus)), set[tuple[str, str, str]]()
        for gpu in gpus:
            totals.closed += gpu.is_closed
            totals.capacity += gpu.gpu.memory_mib
            for holder in gpu.holders:
                totals.booked += holder.memory_mib
                concerns.update(holder.concerns)
                if holder.memory_mib and holder.used_mib is not None:
                    totals.measured += holder.memory_mib
                    totals.used += min(holder.used_mib, holder.memory_mib)
                    totals.burst += max(holder.used_mib - holder.memory_mib, 0)
        for concern, _, _ in concerns:
            setattr(totals, concern, getattr(totals, concern) + 1)
        return totals

    @classmethod
    def sum_of(cls, parts: Iterable["Totals"]) -> "Totals":
        return cls(*map(sum, zip(*map(astuple, parts), strict=True)))


class NodeSummary(NamedTuple):
    name: str
    mode: str
    agent: str
    gpus: Sequence[GpuSummary]
    reading: NodeReading
    totals: Totals
    # The most that fits on one of its GPUs.
    most_free: int
    models: frozenset[str]
    namespaces: frozenset[str]
    # All that a search can find on it.
    text: str

    @classmethod
    def of(cls, node: NodeView, gpus: Sequence[GpuSummary], reading: NodeReading) -> "NodeSummary":
        holders = [holder for gpu in gpus for holder in gpu.holders]
        return cls(
            name=node.name,
            mode=node.mode,
            agent=node.agent,
            gpus=gpus,
            reading=reading,
            totals=Totals.of_node(gpus),
            most_free=max([gpu.fits for gpu in gpus], default=0),
            models=frozenset(gpu.gpu.model for gpu in gpus),
            namespaces=frozenset(holder.namespace for holder in holders),
            text="\n".join([node.name, *(g.text for g in gpus), *(h.text for h in holders)]),
        )


class Summaries:
    """Sums a node up again only when its state in the ledger, its Node or its reading is new."""

    def __init__(
        self,
        placer: Placer,
        tolerated: Sequence[str] = (),
        readings: Mapping[str, NodeReading] = {},
    ) -> None:
        self._placer, self._tolerated, self._readings = placer, tolerated, readings
        self._made_from: dict[str, tuple[NodeState, object]] = {}
        self.latest: dict[str, NodeSummary] = {}

    def read(self) -> Generator[None, None, list[NodeSummary]]:
        """Returns the nodes that have GPUs, or may have."""
        made_from, latest = dict[str, tuple[NodeState, object]](), {}
        ledger, facts = self._placer.ledger, self._placer.facts
        for name, state in list(ledger.states().items()):
            rest = facts.limits.get(name), facts.pods.on(name), self._readings.get(name)
            before = self._made_from.get(name)
            if before and before[0] is state and before[1] == rest:
                made_from[name], latest[name] = before, self.latest[name]
            elif (state.gpus or state.unreadable) and name in ledger.inventories:
                made_from[name], latest[name] = (state, rest), self._summary(name, state)
                yield
        self._made_from, self.latest = made_from, latest
        return list(latest.values())

    def _summary(self, name: str, state: NodeState) -> NodeSummary:
        placer, reading = self._placer, self._readings.get(name, {})
        inventory = placer.ledger.inventories[name]
        if not isinstance(inventory, Inventory):
            return NodeSummary.of(NodeView(name), (), reading)
        requests = (pod.requests for pod in placer.facts.pods.on(name).values())
        node = NodeView(name, mode=inventory.mode, agent=inventory.agent)
        node = node.with_limits(placer.facts.limits.get(name), requests, self._tolerated)
        is_node_closed = bool(state.unreadable or inventory.problem or node.unschedulable)
        reserved = placer.ledger.reserved_gpus.get(name, {})
        loads = {gpu.id: load for gpu, load in zip(state.gpus, state.promised, strict=True)}
        holders = defaultdict[str, list[Holder]](list)
        for gpu_id, holder in self._holders(name, state, reading):
            holders[gpu_id].append(holder)

        def of_gpu(gpu: Gpu) -> GpuSummary:
            """NodeView.why_closed and largest_on in brief. A test keeps them in agreement."""
            is_closed = is_node_closed or not gpu.is_open
            if gpu.id in reserved:
                is_closed |= placer.queue.pods[reserved[gpu.id]].pod.spec.priority >= 0
            load = loads[gpu.id]
            fits = max(gpu.memory_mib - gpu.outside_mib - load.memory_mib, 0)
            has_no_slot = load.exclusive or load.containers >= gpu.max_containers
            if is_closed or (node.mode == "shares" and has_no_slot):
                fits = 0
            elif node.mode == "shares" and gpu.unified and inventory.ram_mib:
                fits = min(fits, max(inventory.ram_mib - state.requested.ram_mib, 0))
            own = holders.get(gpu.id, ())
            return GpuSummary(gpu, own, load.memory_mib if own else 0, fits, is_closed)

        return NodeSummary.of(node, [*map(of_gpu, layout(state.gpus, holders))], reading)

    def _holders(
        self, node: str, state: NodeState, reading: NodeReading
    ) -> Iterator[tuple[str, Holder]]:
        """Yields each with its GPU's id. A pod that has gone since the reading is left out."""
        placer, measured = self._placer, defaultdict(list)
        for gpu, of_gpu in reading.items():
            for container in of_gpu.containers:
                measured[gpu, container.holder].append(container)
        for uid, assignment in placer.ledger.assignments_on(node).items():
            if (assignment.loads or assignment.is_spare) and (pod := placer.name_of(uid)):
                text, key = f"{pod.namespace}/{pod.name}", (pod.namespace, pod.name, False)
                for gpu, load in loads_by_gpu(assignment, state.gpus).items():
                    yield gpu, _holder(pod.namespace, text, load.memory_mib, measured[gpu, key])
                for gpu in assignment.spare_loads:
                    yield gpu, _holder(pod.namespace, text, 0, measured[gpu, key])
        for claim in placer.ledger.claims.get(node, {}).values():
            namespace, name = claim.metadata.namespace, claim.metadata.name
            text = "\n".join(f"{namespace}/{own}" for own in (name, *claim.pod_names))
            for gpu, occupant in claim.occupants(state.gpus):
                containers = measured[gpu, (namespace, name, True)]
                yield gpu, _holder(namespace, text, occupant.memory_mib, containers)


def _holder(namespace: str, text: str, mib: int, containers: Sequence[ContainerReading]) -> Holder:
    if not containers:
        return Holder(namespace, text, mib)
    used = [container.used_mib for container in containers if container.used_mib is not None]
    concerns = tuple(
        (concern, namespace, container.pod)
        for concern, applies_to in CONCERNS.items()
        for container in filter(applies_to, containers)
    )
    return Holder(namespace, text, mib, sum(used) if used else None, concerns)
