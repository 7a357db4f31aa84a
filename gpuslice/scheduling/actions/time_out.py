"""Evicts what is left of a gang that has lacked members for longer than its timeout."""

import math
from collections.abc import Iterator

from gpuslice.scheduling.commit import Commitment, evict_for_nobody
from gpuslice.scheduling.placer import Placer
from gpuslice.scheduling.plan import Cause


def time_out_gangs(placer: Placer, now: float) -> Iterator[Commitment]:
    for gang in list(placer.gangs.by_name.values()):
        if gang.timeout == math.inf or not (gang.needed and gang.staying):
            gang.broken_since = None
            continue
        gang.broken_since = gang.broken_since or now
        is_mending = gang.attempt or not placer.clearings.keys().isdisjoint(gang.pending)
        if is_mending or gang.victims or now < gang.broken_since + gang.timeout:
            continue
        victims, evictions = list(gang.bound.values()), placer.evictions
        if evictions.spared.keys().isdisjoint(gang.bound) and evictions.left().allow(
            victims, gang.bound
        ):
            yield evict_for_nobody(placer, Cause.GANG_TIMEOUT, victims, now)
