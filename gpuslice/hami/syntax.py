"""Reads HAMi's resource limits and annotations."""

from collections.abc import Mapping

from gpuslice.hami import options as hami_options
from gpuslice.objects import names
from gpuslice.objects.units import ALL_CORES, WHOLE_GPU, Memory, parse_count, parse_memory
from gpuslice.objects.vendors import BY_RESOURCE, VENDORS
from gpuslice.requests.statements import (
    Options,
    Statement,
    Warn,
    quote,
    switched_on,
    unclear,
    value_of,
)

_LIMITS = (*names.COUNT_LIMITS, *names.SHARE_LIMITS)


def annotated_amounts(annotations: Mapping[str, str], warn: Warn) -> list[Statement]:
    """Reads only a percentage. HAMi's other annotated amounts are other names for ours."""
    return [
        Statement("", names.GPUMEM, limit_value(key, text, warn), key, text, is_weak=True)
        for key in names.PERCENTAGES
        if (text := annotations.get(key)) is not None
    ]


def limit_amounts(container: str, limits: Mapping[str, str], warn: Warn) -> list[Statement]:
    found = {
        key: Statement(
            container,
            names.LIMIT_AMOUNTS[key],
            limit_value(key, limits[key], warn),
            key,
            limits[key],
            BY_RESOURCE[key].name,
            is_limit=True,
        )
        for key in _LIMITS
        if key in limits
    }
    for vendor in VENDORS.values():
        if (size := found.get(vendor.memory)) and (percent := found.get(vendor.percentage or "")):
            ignored = size if size.value == WHOLE_GPU else percent
            warn(f"{ignored} is ignored: {size.key} and {percent.key} are both set")
            del found[ignored.key]
    return switched_on(list(found.values()), warn)


def limit_value(key: str, text: str, warn: Warn) -> Memory | int:
    """Follows the edge cases that HAMi's manifests rely on."""
    vendor, amount = BY_RESOURCE[key], names.LIMIT_AMOUNTS[key]
    if amount == names.GPUMEM and text == "0":
        return WHOLE_GPU
    try:
        if key == vendor.percentage:
            return parse_memory(f"{parse_count(text.strip().removesuffix('%'))}%")
        if key == vendor.cores and vendor.caps_cores and parse_count(text) > ALL_CORES:
            warn(f"{quote(key, text)} is more than a whole GPU; allocating {ALL_CORES}")
            return ALL_CORES
    except ValueError as why:
        raise unclear(key, text, why, amount) from None
    return value_of(amount, key, text)


def options(annotations: Mapping[str, str], own_policy: str | None, warn: Warn) -> Options:
    hami_options.check(annotations, warn)
    return Options(
        hami_options.filters(annotations),
        hami_options.demands_mig(annotations) or None,
        *hami_options.policies(annotations, own_policy, warn),
        hami_options.binds_numa(annotations, warn),
    )
