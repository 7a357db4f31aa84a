"""Keeps the teams' tree, limits and accounts, and tells what they leave for one more pod."""

import copy
import functools
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence

from gpuslice.gpus.inventory import Gpu
from gpuslice.gpus.mig import layout
from gpuslice.objects import names
from gpuslice.objects.units import ALL_CORES
from gpuslice.teams.accounts import Account, Accounts, Charge, Charges, GpuType, Use, plain_account
from gpuslice.teams.entitlements import NO_ENTITLEMENT, Entitlement, entitlement_in
from gpuslice.teams.quota import (
    OUTSIDERS,
    UNLIMITED,
    Allowance,
    Limit,
    ResourceQuota,
    limits_of,
)
from gpuslice.teams.tree import TeamTree


class Teams:
    def __init__(self) -> None:
        self.limits: dict[str, Sequence[Limit]] = {}
        self._entitlements: dict[str, Entitlement] = {}
        # By namespace, what its own pods hold.
        self.own = Accounts()
        # The same for each department with all beneath it, and for the outsiders.
        self._joint = Accounts()
        self._fleet = Accounts()
        # By namespace, the limits of its spare pods. They count only against its ceilings.
        self.spare = Accounts()
        # By namespace, the fading mean of the MiB and the cores that it has had.
        self.past: Mapping[str, tuple[float, float]] = {}
        # The namespaces, departments and outsiders that may be allowed more than they were.
        self.eased: set[str] = set()
        # Whether a team that could not reclaim might now.
        self.has_shifted = False

    def copy(self) -> "Teams":
        other = copy.copy(self)
        other.tree = self.tree
        other.limits, other._entitlements = self.limits.copy(), self._entitlements.copy()
        other.own, other._joint = self.own.copy(), self._joint.copy()
        other._fleet, other.eased = self._fleet.copy(), set()
        other.spare = self.spare.copy()
        return other

    def of_spare_pods(self) -> "Teams":
        """Returns the teams as they divide spare memory: by weight, with no guarantee or past."""
        other = Teams()
        other.own, other.limits, other._fleet = self.spare, self.limits, self._fleet
        for namespace, stated in self._entitlements.items():
            other.set_entitlement(namespace, stated._replace(guarantees={}))
        return other

    @functools.cached_property
    def tree(self) -> TeamTree:
        """It is built when it is next needed, since quotas come in by the thousand."""
        tree, self._joint = TeamTree(self._entitlements), Accounts()
        for totals in self.own.by_holder.values():
            for (account, gpu), charge in totals.items():
                self._charge_jointly(tree, account, [(gpu, charge)], 1)
        return tree

    # What changes.

    def set_quotas(
        self, namespace: str, quotas: Sequence[ResourceQuota], aliases: Mapping[str, str] = {}
    ) -> None:
        self.set_limits(namespace, [limit for q in quotas for limit in limits_of(q, aliases)])
        self.set_entitlement(namespace, entitlement_in(quotas))

    def set_limits(self, namespace: str, limits: Iterable[Limit]) -> None:
        ordered = sorted(limits, key=lambda limit: limit[:2])
        if ordered != self.limits.pop(namespace, []):
            self.eased.add(namespace)
        if ordered:
            self.limits[namespace] = ordered

    def set_entitlement(self, namespace: str, entitlement: Entitlement) -> None:
        if entitlement != self._entitlements.pop(namespace, NO_ENTITLEMENT):
            vars(self).pop("tree", None)
            self.eased |= {namespace, OUTSIDERS}
            self.has_shifted = True
        if entitlement != NO_ENTITLEMENT:
            self._entitlements[namespace] = entitlement

    def count_gpus(self, gpus: Sequence[Gpu], times: int) -> None:
        """Adds a node's GPUs to the fleet, or takes them out."""
        # The largest MIG instances have the most memory, and each of the smallest has all cores.
        charges: list[tuple[Gpu, Charge]] = [(g, (g.memory_mib, 0, 1)) for g in layout(gpus, ())]
        charges += [(gpu, (0, ALL_CORES, 0)) for gpu in layout(gpus, (), finest=True)]
        usable = [(GpuType(g.vendor, g.model), charge) for g, charge in charges if g.is_open]
        self._fleet.add("", plain_account(""), usable, times)
        if self.tree.guaranteed:
            self.eased.add(OUTSIDERS)

    def charge(self, account: Account, charges: Charges, times: int) -> None:
        if self._entitlements:
            self._charge_jointly(self.tree, account, charges, times)
        self.own.add(account.namespace, account, charges, times)

    def ease(self, account: Account) -> None:
        """A pod has given something back."""
        if self.limits or self._entitlements:
            holders = self.holders_of(account)
            self.eased.update(h for h in holders if h in self.limits or h == OUTSIDERS)
            self.note_shift(account.namespace)

    def note_shift(self, namespace: str) -> None:
        self.has_shifted |= namespace in self.tree.lenders

    # What that comes to.

    def fleet(self, model: str = "") -> Use:
        return self._fleet.use_of("", model)

    @property
    def mean_gpu_mib(self) -> float:
        gpus = sum(count for _, _, count in self._fleet.of("").values())
        return self.fleet().memory_mib / max(gpus, 1)

    def use_of(self, holder: str, model: str = "") -> Use:
        """A department's includes that of all beneath it."""
        return self._accounts_of(holder).use_of(holder, model)

    def own_uses(self) -> dict[str, Use]:
        return {namespace: self.own.use_of(namespace) for namespace in self.own.by_holder}

    def borrowed(self, holder: str, use: Callable[[str], Use]) -> Use | None:
        """Returns what is above its guarantees, if it states any. `use` takes a model."""
        if not (guarantees := dict(self.tree.of(holder).guarantees)):
            return None
        total, general = use(""), guarantees.pop("", None)
        covered = (use(model).minus(own.borrowed(use(model))) for model, own in guarantees.items())
        above = [total.minus(*covered), *([general.borrowed(total)] if general else [])]
        return Use(*(max(min(amounts), 0) for amounts in zip(*above, strict=True)))

    def holders_of(self, account: Account) -> tuple[str, ...]:
        """Returns all whose limits the account's pods count against."""
        return _holders_in(self.tree, account)

    def is_within_a_guarantee(self, namespace: str) -> bool:
        return any(
            not any(self.tree.of(holder).guarantees[model].borrowed(self.use_of(holder, model)))
            for holder, model in self.tree.guarantees_over(namespace)
        )

    @property
    def is_overpromised(self) -> bool:
        return any(limit.most < 0 for limit in self.limits_on(OUTSIDERS))

    def limits_on(self, holder: str) -> Sequence[Limit]:
        if holder == OUTSIDERS:
            # They are never reclaimed from, so they keep out of what others are guaranteed.
            return [
                Limit("", "", "", amount, has - promised, (), model, holder)
                for model, total in self.tree.guaranteed.items()
                for amount, (has, promised) in enumerate(zip(self.fleet(model), total, strict=True))
                if promised
            ]
        limits = self.limits.get(holder, ())
        if holder in self.tree.departments:
            return [limit._replace(holder=holder) for limit in limits]
        return limits

    def allowance(self, account: Account | None, *, is_spare: bool = False) -> Allowance:
        if not account or not (self._entitlements or account.namespace in self.limits):
            return UNLIMITED
        if is_spare:
            # It gives way to a guarantee, so it need not keep out of one.
            ceilings = (p for p in self.allowance(account).limits if p[0].holder != OUTSIDERS)
            return Allowance(
                [
                    (limit, left - self.spare_used(limit.holder or account.namespace, limit))
                    for limit, left in ceilings
                ]
            )
        return Allowance(
            [
                (limit, limit.most - self.used(holder, limit))
                for holder in self.holders_of(account)
                for limit in self.limits_on(holder)
                if limit.covers(account)
            ]
        )

    def left_to_outsiders(self) -> list[tuple[Limit, int]]:
        """What is left is less than nothing if they hold room that others are guaranteed."""
        limits = self.limits_on(OUTSIDERS)
        return [(limit, max(limit.most, 0) - self.used(OUTSIDERS, limit)) for limit in limits]

    def uses(self) -> Iterator[tuple[str, Limit, int]]:
        for namespace, limits in self.limits.items():
            for limit in limits:
                yield namespace, limit, self.used(namespace, limit)

    def used(self, holder: str, limit: Limit) -> int:
        totals = self._accounts_of(holder).of(holder).items()
        return limit.part_of([(gpu, c) for (account, gpu), c in totals if limit.covers(account)])

    def spare_used(self, holder: str, limit: Limit) -> int:
        namespaces = self.spare.by_holder if holder in self.tree.departments else (holder,)
        beneath = (self.spare.of(each) for each in namespaces if holder in self.tree.line_of(each))
        totals = (total for own in beneath for total in own.items())
        return limit.part_of([(gpu, c) for (account, gpu), c in totals if limit.covers(account)])

    def _accounts_of(self, holder: str) -> Accounts:
        return self._joint if holder in self.tree.departments or holder == OUTSIDERS else self.own

    def _charge_jointly(
        self, tree: TeamTree, account: Account, charges: Charges, times: int
    ) -> None:
        for holder in _holders_in(tree, account):
            if holder in tree.departments or holder == OUTSIDERS:
                self._joint.add(holder, account._replace(namespace=""), charges, times)


def _holders_in(tree: TeamTree, account: Account) -> tuple[str, ...]:
    line = tree.line_of(account.namespace)
    if not tree.guaranteed or account.namespace in tree.lenders:
        return line
    # Any pod preempts a self-test's pods, so they stand in no guarantee's way.
    return line if account.priority_class.startswith(names.SELFTEST) else (*line, OUTSIDERS)
