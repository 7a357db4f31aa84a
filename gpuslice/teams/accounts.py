"""What the pods of each namespace hold, sorted as a quota's scopes sort them."""

import functools
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from gpuslice.gpus.allocation import Load
from gpuslice.gpus.inventory import Gpu
from gpuslice.objects import names
from gpuslice.objects.pod import Pod
from gpuslice.objects.resources import number_in
from gpuslice.objects.vendors import BY_RESOURCE

# MiB, percent of cores, and GPUs.
Charge = tuple[int, int, int]
# By vendor. That of a GPU which has gone is "".
Charges = Sequence[tuple[str, Charge]]


class Account(NamedTuple):
    """Pods that no quota can tell apart."""

    namespace: str
    has_deadline: bool
    is_best_effort: bool
    priority_class: str
    crosses_namespaces: bool


_shared_account = functools.lru_cache(1024)(Account)


def account_of(pod: Pod) -> Account:
    return _shared_account(
        pod.metadata.namespace,
        pod.spec.active_deadline_seconds is not None,
        pod.status.qos_class == "BestEffort",
        pod.spec.priority_class_name,
        bool(pod.spec.affinity)
        and any(term.get("namespaces") or "namespaceSelector" in term for term in _terms(pod)),
    )


def _terms(pod: Pod) -> Iterator[dict[str, Any]]:
    for kind, affinity in pod.spec.affinity.items():
        if kind != "nodeAffinity":
            yield from affinity.required_during_scheduling_ignored_during_execution or ()
            for weighted in affinity.preferred_during_scheduling_ignored_during_execution:
                yield weighted.get("podAffinityTerm", {})


def charges_of(loads: Mapping[str, Load], cards: Sequence[Gpu]) -> Charges:
    vendors = {device.id: device.vendor for device in cards}
    return [
        (vendors.get(gpu, ""), (load.memory_mib, load.cores, load.containers))
        for gpu, load in loads.items()
    ]


def plugin_charges(pod: Pod) -> Charges:
    """Whole GPUs from a vendor's own device plugin, which share our quotas on the count."""
    counts: dict[str, int] = {}
    for container in pod.spec.containers:
        for key in names.COUNT_LIMITS if (limits := container.resources.limits) else ():
            if key in limits:
                counts[key] = counts.get(key, 0) + int(number_in(limits[key]))
    return tuple((BY_RESOURCE[key].name, (0, 0, count)) for key, count in counts.items() if count)


class Accounts:
    def __init__(self) -> None:
        self._totals: dict[str, dict[tuple[Account, str], Charge]] = {}

    def copy(self) -> "Accounts":
        other = Accounts()
        other._totals = {namespace: totals.copy() for namespace, totals in self._totals.items()}
        return other

    def of(self, namespace: str) -> Mapping[tuple[Account, str], Charge]:
        return self._totals.get(namespace, {})

    def add(self, account: Account, charges: Charges, times: int) -> None:
        totals = self._totals.setdefault(account.namespace, {})
        for vendor, (memory, cores, gpus) in charges:
            had = totals.pop((account, vendor), (0, 0, 0))
            total = had[0] + times * memory, had[1] + times * cores, had[2] + times * gpus
            if any(total):
                totals[account, vendor] = total
        if not totals:
            del self._totals[account.namespace]
