"""Divides an AMD GPU's compute units. A part is one aligned run of Units.step of them."""

from collections import Counter
from collections.abc import Collection, Iterable, Sequence

from gpuslice.objects.units import ALL_CORES
from nodeagent.core.device import Units


def choose_parts(
    units: Units, cores: int, taken: Iterable[int], preferred: Collection[int] = ()
) -> list[int]:
    """Rounds down, but to no less than one part. Only such small shares can fill a GPU."""
    total, holders = units.count // units.step, Counter(taken)
    order = sorted(range(total), key=lambda part: (holders[part], part not in preferred))
    wanted = order[: max(1, total * cores // ALL_CORES)]
    return sorted(part for part in wanted if not holders[part]) or wanted[:1]


def mask_variable(gpus: Sequence[tuple[Units, Sequence[int]]]) -> str:
    """Covers all of a container's AMD GPUs. One with no parts is not masked."""
    in_order = sorted(gpus, key=lambda gpu: gpu[0].order)
    return ";".join(
        f"{number}:{_ranges(parts, units.step)}"
        for number, (units, parts) in enumerate(in_order)
        if parts
    )


def _ranges(parts: Sequence[int], step: int) -> str:
    firsts = [part * step for part in parts if part - 1 not in parts]
    lasts = [(part + 1) * step - 1 for part in parts if part + 1 not in parts]
    pairs = zip(firsts, lasts, strict=True)
    return ",".join(f"{first}-{last}" if last > first else str(first) for first, last in pairs)
