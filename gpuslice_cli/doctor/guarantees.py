"""Guarantees that cannot be read, or cannot be kept."""

import contextlib
from collections.abc import Iterable, Iterator, Mapping, Sequence

from gpuslice.gpus.inventory import Inventory
from gpuslice.gpus.mig import layout
from gpuslice.objects.units import ALL_CORES
from gpuslice.teams.guarantees import (
    Use,
    by_namespace,
    guarantee_in,
    guarantee_of,
    guarantees_in,
    in_words,
)
from gpuslice.teams.quota import CORES, MEMORY, ResourceQuota, limits_of
from gpuslice.teams.standing import ceiling_of
from gpuslice_cli.doctor.findings import Finding, finding


def namespace_findings(
    quotas: Iterable[ResourceQuota], aliases: Mapping[str, str] = {}
) -> Iterator[Finding]:
    for namespace, own in by_namespace(quotas).items():
        for quota in own:
            try:
                guarantee_of(quota.metadata)
            except ValueError as cause:
                subject = f"resourcequota/{namespace}/{quota.metadata.name}"
                yield finding("unreadable-guarantee", f"a guarantee is unclear: {cause}", subject)
        with contextlib.suppress(ValueError):
            yield from _above_ceilings(namespace, own, aliases)


def fleet_findings(
    quotas: Iterable[ResourceQuota], inventories: Iterable[Inventory], namespace: str = ""
) -> Iterator[Finding]:
    """namespace: only if its guarantee is one of those that add up to too much."""
    # Claims are no part of a guarantee, so neither are the GPUs that only they can get.
    nodes = [each.cards for each in inventories if each.mode == "shares"]
    # The largest MIG instances have the most memory, and each of the smallest is charged all cores.
    memory = sum(gpu.memory_mib for gpus in nodes for gpu in layout(gpus, ()))
    cores = ALL_CORES * sum(len(layout(gpus, (), finest=True)) for gpus in nodes)
    fleet, guarantees = Use(memory, cores), guarantees_in(quotas)
    for amount in (MEMORY, CORES):
        parts = {name: part for name, each in guarantees.items() if (part := each[amount])}
        if (total := sum(parts.values())) > fleet[amount] and namespace in ("", *parts):
            problem = (
                f"the guarantees add up to {in_words(amount, total)}, "
                f"but the fleet has {in_words(amount, fleet[amount])}"
            )
            largest_first = sorted(parts, key=lambda name: (-parts[name], name))
            yield finding(
                "guarantees-exceed-fleet", problem, *map("namespace/{}".format, largest_first)
            )


def _above_ceilings(
    namespace: str, quotas: Sequence[ResourceQuota], aliases: Mapping[str, str]
) -> Iterator[Finding]:
    limits = [limit for quota in quotas for limit in limits_of(quota, aliases)]
    for amount, most in enumerate(guarantee_in(quotas) or ()):
        if most and (ceiling := ceiling_of(limits, amount)) and most > ceiling.most:
            problem = (
                f"the namespace is guaranteed {in_words(amount, most)}, "
                f"but {ceiling.key} allows it only {in_words(amount, ceiling.most)}"
            )
            subject = f"resourcequota/{namespace}/{ceiling.quota}"
            yield finding("guarantee-above-ceiling", problem, subject)
