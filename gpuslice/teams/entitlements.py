"""Reads a namespace's guarantees, weight and department from its ResourceQuotas."""

import contextlib
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from gpuslice.gpus.request import model_words
from gpuslice.objects import names
from gpuslice.objects.pod import Metadata
from gpuslice.objects.units import parse_count, parse_memory
from gpuslice.requests.statements import quote
from gpuslice.teams.guarantees import Guarantee
from gpuslice.teams.quota import ResourceQuota, ceiling_mib, split_model

# More than any fleet has.
_MOST_MIB = 1 << 40
_MOST_WEIGHT = 1_000_000
GUARANTEE_KEYS = names.GUARANTEED_GPUMEM, names.GUARANTEED_GPUCORES


class Slip(NamedTuple):
    """An annotation that does not count, the quota that has it, and why."""

    quota: str
    key: str
    cause: str

    def __str__(self) -> str:
        lost = {names.WEIGHT: "weight", names.PARENT: "department"}.get(self.key, "guarantee")
        return f"has no {lost}, since the ResourceQuota {self.quota} has {self.cause}"


class Entitlement(NamedTuple):
    # By the words of a GPU model. With no words, it is for all models together.
    guarantees: Mapping[str, Guarantee] = {}
    weight: float | None = None
    parent: str = ""
    slips: Sequence[Slip] = ()

    @property
    def has_unclear_guarantee(self) -> bool:
        return any(slip.key in GUARANTEE_KEYS for slip in self.slips)


NO_ENTITLEMENT = Entitlement()


def by_namespace(quotas: Iterable[ResourceQuota]) -> dict[str, list[ResourceQuota]]:
    found: dict[str, list[ResourceQuota]] = {}
    for quota in quotas:
        found.setdefault(quota.metadata.namespace, []).append(quota)
    return found


def entitlement_in(quotas: Iterable[ResourceQuota]) -> Entitlement:
    """Reads one namespace's quotas. The smallest of each amount counts, as it does for ceilings."""
    stated: dict[tuple[str, str], Any] = {}
    slips: list[Slip] = []
    for about in sorted((quota.metadata for quota in quotas), key=lambda about: about.name):
        for key, model, value in _values_in(about, slips):
            other = stated.setdefault((key, model), value)
            if key == names.PARENT and other != value:
                cause = f"{quote(key, value)}, but another quota names {other}"
                slips.append(Slip(about.name, key, cause))
            stated[key, model] = min(other, value)
    lost = {slip.key for slip in slips}
    models = sorted({model for key, model in stated if key in GUARANTEE_KEYS})
    return Entitlement(
        {
            model: Guarantee(*(stated.get((key, model)) for key in GUARANTEE_KEYS))
            for model in (models if lost.isdisjoint(GUARANTEE_KEYS) else ())
        },
        None if names.WEIGHT in lost else stated.get((names.WEIGHT, "")),
        "" if names.PARENT in lost else stated.get((names.PARENT, ""), ""),
        tuple(slips),
    )


def _values_in(quota: Metadata, slips: list[Slip]) -> Iterable[tuple[str, str, Any]]:
    for written, text in sorted(quota.annotations.items()):
        key, model = split_model(written)
        if key not in _READERS or (model and key not in GUARANTEE_KEYS):
            continue
        read, example = _READERS[key]
        try:
            yield key, "-".join(sorted(model_words(model), key=model.find)), read(text)
        except ValueError as why:
            cause = f'{quote(written, text)}: {why}. Write, for example, "{example}"'
            slips.append(Slip(quota.name, key, cause))


def _read_memory(text: str) -> int:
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


def _read_cores(text: str) -> int:
    return parse_count(text.strip().removesuffix("%"))


def _read_weight(text: str) -> float:
    if not re.fullmatch(r"\s*\+?([0-9]+\.?|[0-9]*\.[0-9]+)\s*", text) or float(text) > _MOST_WEIGHT:
        raise ValueError(f"not a number from 0 to {_MOST_WEIGHT}")
    return float(text)


def _read_namespace(text: str) -> str:
    if not re.fullmatch(r"[a-z0-9-]{0,63}", name := text.strip().lower()):
        raise ValueError("not the name of a namespace")
    return name


_READERS: dict[str, tuple[Callable[[str], Any], str]] = {
    names.GUARANTEED_GPUMEM: (_read_memory, "160Gi"),
    names.GUARANTEED_GPUCORES: (_read_cores, "200"),
    names.WEIGHT: (_read_weight, "2"),
    names.PARENT: (_read_namespace, "research"),
}
