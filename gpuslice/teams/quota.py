"""The GPU limits of ResourceQuota objects, and what they leave for one more pod."""

import re
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

import msgspec

from gpuslice.gpus.request import Request
from gpuslice.gpus.sizing import GpuKind, amounts_on_kind
from gpuslice.objects import names
from gpuslice.objects.pod import Fields, Object, Quantity
from gpuslice.objects.resources import MAX_QUANTITY, number_in
from gpuslice.objects.selectors import Requirement
from gpuslice.objects.units import MIB
from gpuslice.objects.vendors import VENDORS
from gpuslice.requests import reasons
from gpuslice.teams.accounts import Account, Charges, GpuType

MEMORY, CORES, GPUS = range(3)
# Stands for all the namespaces that state no guarantee or weight.
OUTSIDERS = "*"

_AMOUNTS = {names.GPUMEM: MEMORY, names.GPUCORES: CORES, names.GPUS: GPUS}
# By resource, its vendor and its amount.
_RESOURCES = {names.GPUMEM: ("", MEMORY), names.GPUCORES: ("", CORES), names.GPUS: ("", GPUS)} | {
    key: (vendor.name, amount)
    for vendor in VENDORS.values()
    for key, amount in ((vendor.memory, MEMORY), (vendor.cores, CORES), (vendor.count, GPUS))
}
# A count may be singular or plural.
_RESOURCES |= {
    key.removesuffix("s") + ending: meaning
    for key, meaning in _RESOURCES.items()
    if meaning[1] == GPUS
    for ending in ("", "s")
}
# A team's MiB can run into millions, which the API server writes as 2M.
_SURELY_BYTES = 1e9
# A team's memory with no unit is more likely GiB if it is less.
_LEAST_PLAIN_MIB = 512


class _ScopeSelector(Fields):
    match_expressions: list[Requirement] = []


class _Spec(Fields):
    hard: dict[str, Quantity] = {}
    scopes: list[str] = []
    scope_selector: _ScopeSelector = msgspec.field(default_factory=_ScopeSelector)


class ResourceQuota(Object):
    spec: _Spec = msgspec.field(default_factory=_Spec)

    @property
    def counts_claims(self) -> bool:
        return "count/resourceclaims.resource.k8s.io" in self.spec.hard


class Limit(NamedTuple):
    quota: str
    key: str
    # Empty: any.
    vendor: str
    amount: int
    most: int
    scopes: Sequence[Requirement]
    model: str = ""
    # The department or the outsiders, if it limits several namespaces together.
    holder: str = ""

    def covers(self, account: Account) -> bool:
        return all(_is_within(account, scope) for scope in self.scopes)

    def applies_to(self, gpu: GpuType) -> bool:
        is_vendors = not self.vendor or gpu.vendor in ("", self.vendor)
        return is_vendors and (not self.model or gpu.is_model(self.model))

    def part_of(self, charges: Charges) -> int:
        return sum(charge[self.amount] for gpu, charge in charges if self.applies_to(gpu))

    @property
    def objection(self) -> str:
        if self.holder == OUTSIDERS:
            return reasons.GUARANTEED_TO_OTHERS
        if self.holder:
            return reasons.over_departments_quota(self.key)
        return reasons.over_quota(self.quota, self.key)


def split_model(key: str) -> tuple[str, str]:
    """Returns one of our keys without its GPU model, and the model."""
    match = re.fullmatch(rf"((?:limits\.|requests\.)?{re.escape(names.PREFIX)}[a-z-]+)\.(.+)", key)
    return (match[1], match[2].lower()) if match else (key, "")


def meaning_of(key: str, aliases: Mapping[str, str] = {}) -> tuple[str, int] | None:
    """Returns the vendor and the amount that a key limits, if it is one of ours."""
    resource = re.sub(r"^(limits|requests)\.", "", split_model(key)[0])
    return _RESOURCES.get(aliases.get(resource, resource))


def ceiling_mib(written: Quantity) -> float:
    number = number_in(written)
    is_bytes = number >= _SURELY_BYTES or str(written).endswith(("Mi", "Gi", "Ti"))
    return number / MIB if is_bytes else number


def limits_of(quota: ResourceQuota, aliases: Mapping[str, str] = {}) -> list[Limit]:
    spec = quota.spec
    scopes = [Requirement("Exists", scope_name=name) for name in spec.scopes]
    scopes += spec.scope_selector.match_expressions
    limits = []
    for key, written in sorted(spec.hard.items()):
        if meaning := meaning_of(key, aliases):
            vendor, amount = meaning
            most = ceiling_mib(written) if amount == MEMORY else number_in(written)
            model = split_model(key)[1]
            limits.append(Limit(quota.metadata.name, key, vendor, amount, int(most), scopes, model))
    return limits


def fault_of(quota: ResourceQuota) -> str:
    """Returns why an amount does not count as its author is likely to have meant it, or nothing."""
    guarantees = {
        key: text.strip()
        for key, text in quota.metadata.annotations.items()
        if split_model(key)[0] == names.GUARANTEED_GPUMEM
    }
    for key, written in [*sorted(quota.spec.hard.items()), *guarantees.items()]:
        if not (meaning := ("", MEMORY) if key in guarantees else meaning_of(key)):
            continue
        number, is_memory = number_in(written), meaning[1] == MEMORY
        if number == MAX_QUANTITY:
            return f"{key} is larger than a quantity can be, so it counts as 2^63"
        if key in quota.spec.hard and number < _LEAST_PLAIN_MIB and number % 1:
            unit = " MiB" if is_memory else ""
            return f"{key} is {number:g}, which is not whole, so it counts as {int(number)}{unit}"
        if is_memory and 0 < number < _LEAST_PLAIN_MIB and not number % 1:
            return f"{key} has no unit, so it counts as {number:g} MiB. For GiB, write {number:g}Gi"
    return ""


def _is_within(account: Account, scope: Requirement) -> bool:
    if scope.scope_name == "PriorityClass":
        return scope.accepts(account.priority_class or None)
    return {
        "Terminating": account.has_deadline,
        "NotTerminating": not account.has_deadline,
        "BestEffort": account.is_best_effort,
        "NotBestEffort": not account.is_best_effort,
        "CrossNamespacePodAffinity": account.crosses_namespaces,
    }.get(scope.scope_name, False)


class Allowance(NamedTuple):
    """Each limit that covers a pod, with what is left of it."""

    limits: Sequence[tuple[Limit, int]] = ()

    def objection(self, charges: Charges) -> str:
        for limit, left in self.limits:
            if limit.part_of(charges) > max(left, 0):
                return limit.objection
        return ""

    def after(self, charges: Charges) -> "Allowance":
        return Allowance([(limit, left - limit.part_of(charges)) for limit, left in self.limits])

    def objection_on(self, request: Request, kind: GpuKind) -> str:
        """If the pod took only GPUs of that kind."""
        charges, gpu = {}, GpuType(kind.vendor, kind.model)
        for container in request.containers:
            if kind.suits(container.selector):
                (memory, cores), gpus = amounts_on_kind(container, kind), container.gpus
                charges[container.name] = gpu, (memory * gpus, cores * gpus, gpus)
        phases = ([charges[name] for name in phase & charges.keys()] for phase in request.phases)
        return next(filter(None, map(self.objection, phases)), "")


UNLIMITED = Allowance()


def is_ceiling(limit: Limit) -> bool:
    """Tells whether it caps the memory or the cores of all the namespace's shares."""
    return limit.amount in (MEMORY, CORES) and not (limit.vendor or limit.model or limit.scopes)


def ceiling_of(limits: Iterable[Limit], amount: int) -> Limit | None:
    ceilings = (limit for limit in limits if limit.amount == amount and is_ceiling(limit))
    return min(ceilings, key=lambda limit: limit.most, default=None)
