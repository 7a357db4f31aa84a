"""Which workloads to resize, and how many GPUs that would free."""

import math
import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping

import msgspec

from gpuslice.objects.units import ALL_CORES
from gpuslice_cli.advice.history import History, Key, Past, Running

_HEADROOM = 1.2
_GROWTH = 1.25
_STEP_MIB = 256
# Worth a restart only if the new share is at most this part of the old.
_WORTHWHILE = 0.7
_OFTEN = 0.1

# What controllers add to a name. Pods that have gone no longer say who owned them.
_RANDOM = "[bcdfghjklmnpqrstvwxz2456789]"
_SUFFIX = re.compile(rf"(-({_RANDOM}{{6,10}}|[0-9]+))?-{_RANDOM}{{5}}$|-[0-9]+$")

Workload = tuple[str, str, str]


class Suggestion(msgspec.Struct, kw_only=True, rename="camel"):
    namespace: str
    workload: str
    container: str
    # oversized or at-limit
    finding: str
    pods: int
    share_mib: int = msgspec.field(name="shareMiB")
    peak_mib: int = msgspec.field(name="peakMiB")
    at_limit_ratio: float
    suggested_mib: int = msgspec.field(name="suggestedMiB")


class Advice(msgspec.Struct, kw_only=True, rename="camel"):
    items: list[Suggestion]
    # Less than 0 if those that grow need more than the others give.
    cards_freed: int
    workloads_judged: int
    workloads_too_young: int


def workload_of(key: Key) -> Workload:
    return key.namespace, _SUFFIX.sub("", key.pod), key.container


def advise(history: History, least_seconds: float) -> Advice:
    pasts: dict[Workload, list[Past]] = defaultdict(list)
    for key, past in history.past.items():
        pasts[workload_of(key)].append(past)
    running: dict[Workload, dict[Key, Running]] = defaultdict(dict)
    for key, each in history.running.items():
        running[workload_of(key)][key] = each
    # Many replicas for a minute say no more of a peak than one does.
    judged = [w for w in running if any(p.seconds - p.doubt >= least_seconds for p in pasts[w])]
    found = {w: new for w in judged if (new := _suggestion(w, running[w], pasts[w]))}
    return Advice(
        items=sorted(
            found.values(), key=lambda s: (s.pods * (s.suggested_mib - s.share_mib), s.workload)
        ),
        cards_freed=_gpus_needed(history.running, {}) - _gpus_needed(history.running, found),
        workloads_judged=len(judged),
        workloads_too_young=len(running) - len(judged),
    )


def _suggestion(
    workload: Workload, running: Mapping[Key, Running], pasts: list[Past]
) -> Suggestion | None:
    share, limit, _, gpu, _ = max(running.values())
    peak = max(each.peak_mib for each in pasts)
    at_limit = sum(each.seconds_at_limit for each in pasts) / max(
        sum(each.seconds for each in pasts), 1
    )
    needed = _rounded(peak * _HEADROOM)
    # One that has been given more since then has no need of it again.
    if at_limit >= _OFTEN and needed > limit:
        finding, suggested = "at-limit", min(_rounded(limit * _GROWTH), gpu or math.inf)
    elif needed <= _WORTHWHILE * share:
        finding, suggested = "oversized", needed
    else:
        return None
    if suggested == share:
        return None
    return Suggestion(
        namespace=workload[0],
        workload=workload[1],
        container=workload[2],
        finding=finding,
        pods=len({key.pod for key in running}),
        share_mib=share,
        peak_mib=math.ceil(peak),
        at_limit_ratio=round(at_limit, 3),
        suggested_mib=int(suggested),
    )


def _rounded(mib: float) -> int:
    return max(math.ceil(mib / _STEP_MIB), 1) * _STEP_MIB


def _gpus_needed(running: Mapping[Key, Running], resized: Mapping[Workload, Suggestion]) -> int:
    """If the shares were packed afresh, each on a GPU of the size that it has now."""
    by_size: dict[int, list[tuple[int, int]]] = defaultdict(list)
    for key, (memory, _, cores, gpu, is_instance) in running.items():
        if suggestion := resized.get(workload_of(key)):
            # A whole GPU's cores came with its memory.
            cores = 0 if (memory, cores) == (gpu, ALL_CORES) else cores
            memory = min(suggestion.suggested_mib, gpu)
        if gpu and not is_instance:
            by_size[gpu].append((gpu if cores == ALL_CORES else memory, cores))
    return sum(_packed(shares, size) for size, shares in by_size.items())


def _packed(shares: Iterable[tuple[int, int]], size: int) -> int:
    """Packs the largest first, each into the least room that has it."""
    rooms, gpus = Counter[tuple[int, int]](), 0
    for (memory, cores), count in sorted(Counter(shares).items(), reverse=True):
        for room in [*sorted(r for r in rooms if r[0] >= memory and r[1] >= cores), None]:
            free = room or (size, ALL_CORES)
            each = max(min(free[0] // max(memory, 1), free[1] // cores if cores else count), 1)
            while count and (not room or rooms[room]):
                taken = min(each, count)
                count -= taken
                rooms[free[0] - taken * memory, free[1] - taken * cores] += 1
                gpus += not room
                rooms[free] -= bool(room)
        rooms = +rooms
    return gpus
