"""The metrics of guarantees and gangs."""

from collections import Counter
from collections.abc import Iterator

from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from gpuslice.objects.units import ALL_CORES, MIB
from gpuslice.scheduling.placer import Placer
from gpuslice.teams.guarantees import Guarantee, Use

_UNITS = (("memory_bytes", MIB), ("cores_ratio", 1 / ALL_CORES))


class TeamMetrics(Collector):
    def __init__(self, placer: Placer) -> None:
        self._placer = placer
        self._guarantees: dict[str, Guarantee] = {}
        self._borrowed: dict[str, Use] = {}
        self._pending = Counter[str]()

    def snapshot(self, *, leads: bool) -> None:
        """Call on the event loop."""
        ledger, gangs = self._placer.ledger, self._placer.gangs
        guarantees = self._guarantees = dict(ledger.guarantees) if leads else {}
        self._borrowed = {
            name: own.borrowed(ledger.use_of(name)) for name, own in guarantees.items()
        }
        self._pending = Counter(
            "no_room" if gang.is_complete else "incomplete"
            for gang in gangs.by_name.values()
            if leads and gang.pending and gang.is_waiting and not gang.attempt
        )

    def collect(self) -> Iterator[Metric]:
        for word, meaning, by_namespace in (
            ("guarantee", "What a namespace can always get", self._guarantees),
            ("borrowed", "What a namespace has above its guarantee", self._borrowed),
        ):
            for index, (unit, scale) in enumerate(_UNITS):
                family = GaugeMetricFamily(f"gpuslice_{word}_{unit}", meaning, labels=["namespace"])
                for namespace, amounts in by_namespace.items():
                    if (amount := amounts[index]) is not None:
                        family.add_metric([namespace], amount * scale)
                yield family
        pending = GaugeMetricFamily("gpuslice_gangs_pending", "Gangs that wait", labels=["reason"])
        for reason in ("incomplete", "no_room"):
            pending.add_metric([reason], self._pending[reason])
        attempts = CounterMetricFamily(
            "gpuslice_gang_attempts", "Times that room was kept for a gang", labels=["result"]
        )
        for result, count in self._placer.gangs.outcomes.items():
            attempts.add_metric([result], count)
        yield from (pending, attempts)
