"""Each node in brief, for searching and adding up. A full view costs several times as much."""

from collections.abc import Generator, Mapping, Sequence
from typing import NamedTuple

from gpuslice.allocations.assignment import loads_by_gpu
from gpuslice.gpus.inventory import Gpu, Inventory
from gpuslice.gpus.mig import layout
from gpuslice.scheduling.placer import Placer
from gpuslice.scheduling.state.ledger import NodeState

# A pod or a claim on one GPU: its namespace, the names by which it is found, and its MiB.
Holder = tuple[str, str, int]


class NodeSummary(NamedTuple):
    name: str
    gpus: Sequence[Gpu]
    # By GPU id.
    holders: Mapping[str, Sequence[Holder]]
    is_closed: bool
    mode: str
    capacity: int
    allocated: int
    closed_gpus: int
    # The memory that is free on the emptiest open GPU.
    most_free: int
    models: frozenset[str]
    namespaces: frozenset[str]
    # All that a search can find on it.
    text: str

    @classmethod
    def of(
        cls,
        name: str,
        gpus: Sequence[Gpu],
        holders: Mapping[str, Sequence[Holder]],
        is_closed: bool,
        mode: str,
    ) -> "NodeSummary":
        capacity = allocated = closed = most_free = 0
        models, namespaces, texts = set(), set(), []
        for gpu in gpus:
            taken = 0
            for namespace, text, mib in holders.get(gpu.id, ()):
                namespaces.add(namespace)
                texts.append(text)
                taken += mib
            models.add(gpu.model)
            capacity += gpu.memory_mib
            allocated += taken
            if is_closed or not gpu.is_open:
                closed += 1
            elif (free := gpu.memory_mib - gpu.outside_mib - taken) > most_free:
                most_free = free
        figures = capacity, allocated, closed, most_free
        found_by = frozenset(models), frozenset(namespaces), "\n".join([*models, *texts]).lower()
        return cls(name, gpus, holders, is_closed, mode, *figures, *found_by)


class Summaries:
    """The ledger gives a node a new state at each change, so only those are summed up again."""

    def __init__(self, placer: Placer) -> None:
        self._placer = placer
        self._known: dict[str, tuple[NodeState, NodeSummary]] = {}

    def read(self) -> Generator[None, None, list[NodeSummary]]:
        """Of the nodes that have GPUs, or may have."""
        known, ledger = {}, self._placer.ledger
        for name, state in list(ledger.states().items()):
            if (before := self._known.get(name)) and before[0] is state:
                known[name] = before
            elif (state.cards or state.unreadable) and name in ledger.inventories:
                known[name] = state, self._summary(name, state)
                yield
        self._known = known
        return [summary for _, summary in known.values()]

    def _summary(self, node: str, state: NodeState) -> NodeSummary:
        placer, holders = self._placer, dict[str, list[Holder]]()
        for uid, assignment in placer.ledger.assignments_on(node).items():
            if (assignment.loads or assignment.is_spare) and (pod := placer.name_of(uid)):
                text = f"{pod.namespace}/{pod.name}"
                for gpu, load in loads_by_gpu(assignment, state.cards).items():
                    holders.setdefault(gpu, []).append((pod.namespace, text, load.memory_mib))
                for gpu in assignment.spare_loads:
                    holders.setdefault(gpu, []).append((pod.namespace, text, 0))
        for claim in placer.ledger.claims.get(node, {}).values():
            for gpu, each in claim.occupants(state.cards):
                text = "\n".join(f"{each.namespace}/{n}" for n in (each.name, *claim.pod_names))
                holders.setdefault(gpu, []).append((each.namespace, text, each.memory_mib))
        inventory = placer.ledger.inventories[node]
        if not isinstance(inventory, Inventory):
            return NodeSummary.of(node, (), {}, True, "shares")
        is_closed = state.unreadable or bool(inventory.problem)
        return NodeSummary.of(
            node, layout(state.cards, holders), holders, is_closed, inventory.mode
        )
