"""What a namespace can always get, and which of its pods only borrow.

A pod reclaims only if its namespace then stays within the guarantee in every amount. A pod is
evicted only if its namespace keeps the whole guarantee in an amount that the pod takes. So the
replacement of an evicted pod can never reclaim, and no two teams evict each other in turn.
"""

import contextlib
from collections.abc import Iterable
from typing import NamedTuple

from gpuslice.gpus.allocation import Load
from gpuslice.objects import names
from gpuslice.objects.pod import Metadata
from gpuslice.objects.units import parse_count, parse_memory
from gpuslice.objects.words import counted, quantity
from gpuslice.requests.statements import quote
from gpuslice.teams.quota import MEMORY, ResourceQuota, ceiling_mib

# More than any fleet has.
_MOST_MIB = 1 << 40


class Use(NamedTuple):
    """Added up over GPUs."""

    memory_mib: int = 0
    cores: int = 0

    @classmethod
    def of(cls, loads: Iterable[Load]) -> "Use":
        return cls().plus(*(cls(load.memory_mib, load.cores) for load in loads))

    def plus(self, *others: "Use") -> "Use":
        return Use(*map(sum, zip(self, *others, strict=True)))

    def minus(self, *others: "Use") -> "Use":
        return Use(*(own - taken for own, taken in zip(self, Use().plus(*others), strict=True)))


class Guarantee(NamedTuple):
    """None: that amount is not stated, and only the other one counts."""

    memory_mib: int | None = None
    cores: int | None = None

    def covers(self, use: Use, more: Use) -> bool:
        """Whether a pod that takes `more` stays within it."""
        stated = self._stated(use, more)
        return any(own for _, _, own in stated) and all(
            used + own <= most for most, used, own in stated
        )

    def can_spare(self, use_left: Use, victim: Use) -> bool:
        """use_left: once this victim and all others have gone."""
        taken = [(most, left) for most, left, own in self._stated(use_left, victim) if own]
        return not taken or any(left >= most for most, left in taken)

    def borrowed(self, use: Use) -> Use:
        if not any(self):
            return use
        pairs = zip(self, use, strict=True)
        return Use(*(0 if most is None else max(used - most, 0) for most, used in pairs))

    def _stated(self, use: Use, pod: Use) -> list[tuple[int, int, int]]:
        amounts = zip(self, use, pod, strict=True)
        return [(most, used, own) for most, used, own in amounts if most is not None]


def guarantee_of(quota: Metadata) -> Guarantee | None:
    """Raises ValueError with the cause. Such a namespace neither reclaims nor is reclaimed from."""
    amounts: list[int | None] = []
    for key, parse, example in (
        (names.GUARANTEED_GPUMEM, _parse_memory, "160Gi"),
        (names.GUARANTEED_GPUCORES, _parse_cores, "200"),
    ):
        text = quota.annotations.get(key)
        try:
            amounts.append(None if text is None else parse(text))
        except ValueError as why:
            cause = f'{quote(key, text or "")}: {why}. Write, for example, "{example}"'
            raise ValueError(cause) from None
    return None if amounts == [None, None] else Guarantee(*amounts)


def by_namespace(quotas: Iterable[ResourceQuota]) -> dict[str, list[ResourceQuota]]:
    found: dict[str, list[ResourceQuota]] = {}
    for quota in quotas:
        found.setdefault(quota.metadata.namespace, []).append(quota)
    return found


def guarantee_in(quotas: Iterable[ResourceQuota]) -> Guarantee | None:
    """Returns one namespace's. Raises ValueError for an unreadable value, which leaves it none."""
    found = []
    for quota in quotas:
        try:
            found.append(guarantee_of(quota.metadata))
        except ValueError as cause:
            raise ValueError(f"the ResourceQuota {quota.metadata.name} has {cause}") from None
    # The smallest of each amount counts, as it does for the ceilings.
    columns = zip(*filter(None, found), strict=True)
    least = [min((n for n in column if n is not None), default=None) for column in columns]
    return Guarantee(*least) if least else None


def guarantees_in(quotas: Iterable[ResourceQuota]) -> dict[str, Guarantee]:
    """Returns those of the namespaces that have one."""
    found = {}
    for namespace, own in by_namespace(quotas).items():
        with contextlib.suppress(ValueError):
            if (guarantee := guarantee_in(own)) is not None:
                found[namespace] = guarantee
    return found


def in_words(amount: int, number: int) -> str:
    return quantity(number) if amount == MEMORY else counted(number, "core")


def _parse_memory(text: str) -> int:
    with contextlib.suppress(ValueError):
        if float(text.strip().rstrip("kKMGTiB ")) == 0:
            return 0
    with contextlib.suppress(ValueError):
        # A team's MiB can run into millions, which for one pod would be bytes.
        if text.strip().isdecimal() and (mib := parse_count(text)) < 10**9:
            return mib
    if not (mib := parse_memory(text, _MOST_MIB).mib):
        raise ValueError("a percentage would depend on the GPU")
    # The API server writes a ceiling of 2000000 MiB as 2M, which for one pod would be bytes.
    if (as_ceiling := ceiling_mib(text.strip())) > mib:
        raise ValueError(f"it can be read as {mib} MiB or, like a ceiling, as {as_ceiling:.0f} MiB")
    return mib


def _parse_cores(text: str) -> int:
    return parse_count(text.strip().removesuffix("%"))
