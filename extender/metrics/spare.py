"""The metrics of spare memory: what is left of it, and who has the rest."""

from collections import Counter
from collections.abc import Iterator, Mapping

from prometheus_client.core import GaugeMetricFamily
from prometheus_client.registry import Collector

from gpuslice.allocations.assignment import Assignment
from gpuslice.allocations.unused_memory import spare_mib_on
from gpuslice.gpus.inventory import Inventory
from gpuslice.objects.units import MIB
from gpuslice.scheduling.state.ledger import Ledger, NodeState


class SpareMetrics(Collector):
    def __init__(self, ledger: Ledger) -> None:
        self._ledger = ledger
        self._nodes: list[tuple[str, Inventory | str, NodeState, Mapping[str, Assignment]]] = []

    def snapshot(self, *, leads: bool) -> None:
        """Call on the event loop. None of what it takes is ever edited."""
        ledger = self._ledger
        self._nodes = [
            (node, ledger.inventories[node], state, ledger.assignments_on(node))
            for node, state in (ledger.states().items() if leads else ())
        ]

    def collect(self) -> Iterator[GaugeMetricFamily]:
        left = GaugeMetricFamily(
            "gpuslice_gpu_memory_spare_bytes",
            "Memory that another spare pod could have",
            labels=["node", "gpu"],
        )
        held = GaugeMetricFamily(
            "gpuslice_spare_memory_held_bytes",
            "The limits of a namespace's spare pods",
            labels=["node", "gpu", "namespace"],
        )
        limits = Counter[tuple[str, str, str]]()
        for node, inventory, state, assignments in self._nodes:
            spare = spare_mib_on(inventory, state.promised, assignments, is_open=not state.closed)
            for gpu, mib in spare.items():
                left.add_metric((node, gpu), mib * MIB)
            for room in assignments.values():
                if room.account:
                    for gpu, load in room.spare_loads.items():
                        limits[node, gpu, room.account.namespace] += load.memory_mib
        for labels, mib in limits.items():
            held.add_metric(labels, mib * MIB)
        yield from (left, held)
