"""Each namespace's guarantee, held against what its pods have allocated."""

import contextlib
from collections import Counter
from collections.abc import Container, Iterable, Mapping, Sequence

from gpuslice.allocations.overview import BORROWERS, NodeView
from gpuslice.kube import paths
from gpuslice.kube.client import Api
from gpuslice.kube.watch import FROM_CACHE
from gpuslice.objects import names
from gpuslice.objects.words import counted, quantity
from gpuslice.teams.guarantees import Guarantee, Use, guarantee_of, smallest
from gpuslice.teams.quota import MEMORY, ResourceQuota
from gpuslice_cli.fleet.source import list_if_allowed

# In the order of the amounts.
ANNOTATIONS = names.GUARANTEED_GPUMEM, names.GUARANTEED_GPUCORES


def in_words(amount: int, number: int) -> str:
    return quantity(number) if amount == MEMORY else counted(number, "core")


def by_namespace(quotas: Iterable[ResourceQuota]) -> dict[str, list[ResourceQuota]]:
    found: dict[str, list[ResourceQuota]] = {}
    for quota in quotas:
        found.setdefault(quota.metadata.namespace, []).append(quota)
    return found


def guarantee_in(quotas: Iterable[ResourceQuota]) -> Guarantee | None:
    """Of one namespace. Raises ValueError if a value cannot be read, which leaves it with none."""
    found = []
    for quota in quotas:
        try:
            found.append(guarantee_of(quota.metadata))
        except ValueError as cause:
            raise ValueError(f"the ResourceQuota {quota.metadata.name} has {cause}") from None
    stated = [each for each in found if each is not None]
    return smallest(stated) if stated else None


def guarantees_in(quotas: Iterable[ResourceQuota]) -> dict[str, Guarantee]:
    """Of the namespaces that have one."""
    found = {}
    for namespace, own in by_namespace(quotas).items():
        with contextlib.suppress(ValueError):
            if (guarantee := guarantee_in(own)) is not None:
                found[namespace] = guarantee
    return found


def uses_in(fleet: Iterable[NodeView], without: Container[tuple[str, str]] = ()) -> dict[str, Use]:
    """By namespace, its shares. without: pods, each by its namespace and name."""
    memory, cores = Counter[str](), Counter[str]()
    for each in (each for view in fleet for gpu in view.cards for each in gpu.tenants):
        if not (each.is_claim or each.is_reserved or (each.namespace, each.name) in without):
            memory[each.namespace] += each.memory_mib
            cores[each.namespace] += each.cores
    return {namespace: Use(memory[namespace], cores[namespace]) for namespace in memory}


def shares_on(view: NodeView) -> dict[tuple[str, str], Use]:
    """By each pod's namespace and name."""
    found: dict[tuple[str, str], Use] = {}
    for each in (each for gpu in view.cards for each in gpu.tenants if not each.is_claim):
        key = each.namespace, each.name
        found[key] = found.get(key, Use()).plus(Use(each.memory_mib, each.cores))
    return found


class Lending:
    """Which pods the guarantees let one namespace evict."""

    def __init__(
        self, namespace: str, quotas: Sequence[ResourceQuota], fleet: Iterable[NodeView]
    ) -> None:
        self.namespace = namespace
        self.own_quotas = by_namespace(quotas).get(namespace, [])
        self.guarantees = guarantees_in(quotas)
        self._uses: Mapping[str, Use] = uses_in(fleet)
        if BORROWERS in self._uses:
            self.guarantees[BORROWERS] = Guarantee(0, 0)

    @property
    def own_use(self) -> Use:
        return self._uses.get(self.namespace, Use())

    def covers(self, more: Use) -> bool:
        guarantee = self.guarantees.get(self.namespace)
        return guarantee is not None and guarantee.covers(self.own_use, more)

    def lends_to(self, namespace: str) -> bool:
        """Whether that namespace's pods can be borrowers."""
        return namespace != self.namespace and namespace in self.guarantees

    def can_spare(self, victims: Mapping[str, Sequence[Use]]) -> bool:
        """victims: by namespace, the shares of each."""
        for namespace in filter(self.lends_to, victims):
            own = victims[namespace]
            left = self._uses.get(namespace, Use()).minus(*own)
            if not all(self.guarantees[namespace].can_spare(left, each) for each in set(own)):
                return False
        return True


async def read_lending(api: Api, namespace: str, fleet: Iterable[NodeView]) -> Lending:
    """A tenant knows only her own guarantee, and the sums that the others borrow."""
    quotas = await list_if_allowed(api, paths.QUOTAS, ResourceQuota, FROM_CACHE)
    if quotas is None:
        own = paths.namespaced(namespace, "resourcequotas")
        quotas = await list_if_allowed(api, own, ResourceQuota)
    return Lending(namespace, quotas or (), fleet)
