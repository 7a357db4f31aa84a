"""The metrics of teams and gangs."""

import functools
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence

from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from gpuslice.objects.units import ALL_CORES, MIB
from gpuslice.scheduling.placer import Placer
from gpuslice.teams.accounts import GpuType, Use
from gpuslice.teams.fair_shares import FairShares, Share
from gpuslice.teams.registry import Teams

_UNITS = (("memory_bytes", MIB), ("cores_ratio", 1 / ALL_CORES))
_AMOUNTS = {
    "guarantee": ("What a namespace can always get", "namespace"),
    "model_guarantee": ("What a namespace can always get of one GPU model", "namespace", "model"),
    "borrowed": ("What a namespace has above its guarantee", "namespace"),
}
_SHARES = {
    "weight": ("A team's weight, as stated", "stated_weight"),
    "allocated_ratio": ("The part of the fleet that a team has", "has"),
    "fair_share_ratio": ("The part of the fleet that is a team's fair share", "fair"),
    "past_ratio": ("The fading mean of the part that a team has had", "past"),
}


class TeamMetrics(Collector):
    def __init__(self, placer: Placer) -> None:
        self._placer = placer
        self._families: list[Metric] = []
        self._pending = Counter[str]()

    def snapshot(self, *, leads: bool) -> None:
        """Call on the event loop."""
        gangs, shares = self._placer.gangs, self._placer.fair_shares()
        self._families = [
            *self._guarantees(leads),
            *self._shares(shares, leads),
            *self._holdings(shares, leads),
        ]
        self._pending = Counter(
            "no_room" if gang.is_complete else "incomplete"
            for gang in gangs.by_name.values()
            if leads and gang.pending and gang.is_waiting and not gang.attempt
        )

    def collect(self) -> Iterator[Metric]:
        yield from self._families
        pending = GaugeMetricFamily(
            "gpuslice_gangs_pending",
            "Gangs that wait. The reason is incomplete or no_room",
            labels=["reason"],
        )
        for reason in ("incomplete", "no_room"):
            pending.add_metric([reason], self._pending[reason])
        attempts = CounterMetricFamily(
            "gpuslice_gang_attempts",
            "Times that room was kept for a gang. The result is bound or abandoned",
            labels=["result"],
        )
        for result, count in self._placer.gangs.outcomes.items():
            attempts.add_metric([result], count)
        yield from (pending, attempts)

    def _guarantees(self, leads: bool) -> Iterator[Metric]:
        teams = self._placer.ledger.teams
        rows: dict[str, list[tuple[list[str], Sequence[int | None]]]] = {w: [] for w in _AMOUNTS}
        for name, stated in teams.tree.entitlements.items() if leads else ():
            for model, guarantee in stated.guarantees.items():
                word, labels = (
                    ("model_guarantee", [name, model]) if model else ("guarantee", [name])
                )
                rows[word].append((labels, guarantee))
            if borrowed := teams.borrowed(name, functools.partial(teams.use_of, name)):
                rows["borrowed"].append(([name], borrowed))
            elif name in teams.tree.weighted and not teams.tree.guarantees_over(name):
                rows["borrowed"].append(([name], teams.own.use_of(name)))
        for word, (meaning, *keys) in _AMOUNTS.items():
            for index, (unit, scale) in enumerate(_UNITS):
                family = GaugeMetricFamily(f"gpuslice_{word}_{unit}", meaning, labels=keys)
                for labels, amounts in rows[word]:
                    if (amount := amounts[index]) is not None:
                        family.add_metric(labels, amount * scale)
                yield family

    def _shares(self, shares: FairShares, leads: bool) -> Iterator[Metric]:
        tree = self._placer.ledger.teams.tree
        names = {*shares.of_pods, *tree.departments, *tree.entitlements} if leads else ()
        for word, (meaning, field) in _SHARES.items():
            family = GaugeMetricFamily(
                f"gpuslice_team_{word}", meaning, labels=["namespace", "parent", "department"]
            )
            for name in sorted(names):
                weight = tree.of(name).weight
                share = shares.of(name) or Share(stated_weight=1 if weight is None else weight)
                labels = [name, tree.parent_of(name), tree.line_of(name)[-1]]
                family.add_metric(labels, round(getattr(share, field), 8))
            yield family

    def _holdings(self, shares: FairShares, leads: bool) -> Iterator[Metric]:
        """These count each pod once, so that gpuslice report can add them up."""
        teams, keys = self._placer.ledger.teams, ["namespace", "department", "model"]
        held, borrowed = (
            GaugeMetricFamily(f"gpuslice_namespace_{word}_ratio", meaning, labels=keys)
            for word, meaning in (
                ("allocated", "The part of the fleet that a namespace's own pods have"),
                ("borrowed", "The part of the fleet that a namespace's own pods borrow"),
            )
        )
        for name, totals in teams.own.by_holder.items() if leads else ():
            uses = defaultdict[GpuType, Use](Use)
            for (_, gpu), charge in totals.items():
                uses[gpu] = uses[gpu].plus(Use(*charge[:2]))
            for gpu, use in uses.items():
                if gpu.model:
                    labels, part = [name, teams.tree.line_of(name)[-1], gpu.model], shares.part(use)
                    held.add_metric(labels, part)
                    borrowed.add_metric(labels, part * _borrowed_part(teams, name, gpu))
        yield from (held, borrowed)


def _borrowed_part(teams: Teams, namespace: str, gpu: GpuType) -> float:
    """Returns how much of its use of that model is above the nearest guarantee, from 0 to 1."""
    if namespace not in teams.tree.lenders:
        return 0
    for holder in teams.tree.line_of(namespace):
        parts = []
        for model, guarantee in teams.tree.of(holder).guarantees.items():
            if gpu.is_model(model):
                use = teams.use_of(holder, model)
                amounts = zip(guarantee.borrowed(use), use, strict=True)
                parts.append(max(above / (whole or 1) for above, whole in amounts))
        if parts:
            return min(parts)
    return 1
