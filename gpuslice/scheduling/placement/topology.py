"""Which GPUs of a node are best connected: by NVLink or XGMI, then PCIe switch, then NUMA node."""

import functools
from collections import Counter
from collections.abc import Sequence

from gpuslice.gpus.inventory import MAX_GPUS, Gpu

LEVELS = 3

# By GPU, for each level, the first GPU that it is connected to: itself if there is none.
Groups = Sequence[tuple[int, ...]]


def groups_of(gpus: Sequence[Gpu]) -> Groups:
    return _numbered(tuple((gpu.fabric, gpu.pcie_root, gpu.numa_node) for gpu in gpus))


@functools.lru_cache(1024)
def _numbered(places: tuple[tuple[str, str, int | None], ...]) -> Groups:
    firsts: dict[tuple[int, object], int] = {}
    return [
        tuple(
            gpu if name in ("", None) else firsts.setdefault((level, name), gpu)
            for level, name in enumerate(place)
        )
        for gpu, place in enumerate(places)
    ]


def intact_gpus(groups: Groups, is_untouched: Sequence[bool]) -> list[bool]:
    """Tells by GPU whether taking it breaks a whole set of the best level that the node has."""
    for level in zip(*groups, strict=True):
        if len(set(level)) < len(level):
            broken = {group for group, free in zip(level, is_untouched, strict=True) if not free}
            return [group not in broken and level.count(group) > 1 for group in level]
    return [False] * len(groups)


def loneliness(groups: Groups, is_untouched: Sequence[bool]) -> list[tuple[int, ...]]:
    """Returns by GPU a sort key: those with the fewest untouched GPUs near them come first."""
    near = Counter(
        place
        for group, free in zip(groups, is_untouched, strict=True)
        if free
        for place in enumerate(group)
    )
    return [tuple(near[place] for place in enumerate(group)) for group in groups]


def in_connected_sets(
    gpus: Sequence[int], count: int, groups: Groups, most_sets: int = MAX_GPUS
) -> list[int]:
    """Reorders the GPUs so that each run of `count` is the best connected of the rest."""
    rest, ordered = list(gpus), list[int]()
    while len(rest) > count and len(ordered) < most_sets * count:
        ordered += (closest := _closest(rest, count, groups, 0))
        rest = [gpu for gpu in rest if gpu not in closest]
    return ordered + rest


def _closest(gpus: list[int], count: int, groups: Groups, level: int) -> list[int]:
    if level == LEVELS or len(gpus) == count:
        return gpus[:count]
    sets: dict[int, list[int]] = {}
    for gpu in gpus:
        sets.setdefault(groups[gpu][level], []).append(gpu)
    if not (enough := [each for each in sets.values() if len(each) >= count]):
        # Whole sets first, so that as few pairs as can be are apart.
        largest_first = sorted(sets.values(), key=len, reverse=True)
        return _closest([gpu for each in largest_first for gpu in each], count, groups, level + 1)

    def distance(chosen: list[int]) -> list[int]:
        return [len({groups[gpu][below] for gpu in chosen}) for below in range(level, LEVELS)]

    # Of equally close ones, that from the smallest set, which leaves the large sets whole.
    options = (_closest(each, count, groups, level + 1) for each in sorted(enough, key=len))
    return min(options, key=distance)
