"""What the pods of each namespace hold, sorted as a quota's scopes sort them."""

import functools
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from gpuslice.gpus.allocation import Load
from gpuslice.gpus.inventory import Gpu
from gpuslice.gpus.request import model_words
from gpuslice.objects import names
from gpuslice.objects.pod import Pod
from gpuslice.objects.resources import number_in
from gpuslice.objects.vendors import BY_RESOURCE

_words_of = functools.lru_cache(1024)(model_words)


class GpuType(NamedTuple):
    """Both are empty for a GPU that has gone, which may have been of any type."""

    vendor: str = ""
    model: str = ""

    def is_model(self, words: str) -> bool:
        """No words stand for every model."""
        return not self.vendor or _words_of(words) <= _words_of(self.model)


# MiB, percent of cores, and GPUs.
Charge = tuple[int, int, int]
Charges = Sequence[tuple[GpuType, Charge]]


class Use(NamedTuple):
    """Added up over GPUs."""

    memory_mib: int = 0
    cores: int = 0

    @classmethod
    def of(cls, loads: Iterable[Load]) -> "Use":
        return cls().plus(*(cls(load.memory_mib, load.cores) for load in loads))

    @classmethod
    def charged(cls, charges: Iterable[tuple[GpuType, Charge]], model: str = "") -> "Use":
        memory = cores = 0
        for gpu, charge in charges:
            if not model or gpu.is_model(model):
                memory, cores = memory + charge[0], cores + charge[1]
        return cls(memory, cores)

    def plus(self, *others: "Use") -> "Use":
        return Use(*map(sum, zip(self, *others, strict=True)))

    def minus(self, *others: "Use") -> "Use":
        return Use(*(own - taken for own, taken in zip(self, Use().plus(*others), strict=True)))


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


def plain_account(namespace: str) -> Account:
    """Returns that of a pod that states nothing but its GPU."""
    return Account(namespace, False, True, "", False)


def _terms(pod: Pod) -> Iterator[dict[str, Any]]:
    for kind, affinity in pod.spec.affinity.items():
        if kind != "nodeAffinity":
            yield from affinity.required_during_scheduling_ignored_during_execution or ()
            for weighted in affinity.preferred_during_scheduling_ignored_during_execution:
                yield weighted.get("podAffinityTerm", {})


def charges_of(loads: Mapping[str, Load], gpus: Sequence[Gpu]) -> Charges:
    types = {gpu.id: GpuType(gpu.vendor, gpu.model) for gpu in gpus if gpu.id in loads}
    return [
        (types.get(gpu, GpuType()), (load.memory_mib, load.cores, load.containers))
        for gpu, load in loads.items()
    ]


def plugin_charges(pod: Pod) -> Charges:
    """Whole GPUs from a vendor's own device plugin, which share our quotas on the count."""
    counts: dict[str, int] = {}
    for container in pod.spec.containers:
        for key in names.COUNT_LIMITS if (limits := container.resources.limits) else ():
            if key in limits:
                counts[key] = counts.get(key, 0) + int(number_in(limits[key]))
    return tuple((GpuType(BY_RESOURCE[key].name), (0, 0, n)) for key, n in counts.items() if n)


class Accounts:
    """Sums of charges, by whoever holds them."""

    def __init__(self) -> None:
        # A holder's entry is replaced and never edited, so that copies can share it.
        self.by_holder: dict[str, dict[tuple[Account, GpuType], Charge]] = {}

    def copy(self) -> "Accounts":
        other = Accounts()
        other.by_holder = self.by_holder.copy()
        return other

    def of(self, holder: str) -> Mapping[tuple[Account, GpuType], Charge]:
        return self.by_holder.get(holder, {})

    def use_of(self, holder: str, model: str = "") -> Use:
        return Use.charged(((gpu, charge) for (_, gpu), charge in self.of(holder).items()), model)

    def add(self, holder: str, account: Account, charges: Charges, times: int) -> None:
        totals = self.by_holder.pop(holder, {}).copy()
        for gpu, (memory, cores, gpus) in charges:
            had = totals.pop((account, gpu), (0, 0, 0))
            total = had[0] + times * memory, had[1] + times * cores, had[2] + times * gpus
            if any(total):
                totals[account, gpu] = total
        if totals:
            self.by_holder[holder] = totals
