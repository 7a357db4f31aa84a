"""What Prometheus remembers of each container."""

from collections.abc import Awaitable, Iterator
from typing import Any, NamedTuple

from gpuslice.objects.units import ALL_CORES, MIB
from gpuslice_cli.prometheus import Ask, quoted, series_of

_BY = "namespace, pod, container, node, gpu"
_POINTS = 200
# Each part of the history is read that many times more finely than the one before it.
_FINER = 20
# The finest step goes this often into the history that a workload needs.
_STEPS_NEEDED = 20
_NEAR_LIMIT = 0.95


class Key(NamedTuple):
    namespace: str
    pod: str
    container: str
    node: str
    gpu: str


class Past(NamedTuple):
    peak_mib: float
    seconds: float
    seconds_at_limit: float
    # The most by which seconds can be too high.
    doubt: float = 0


class Running(NamedTuple):
    share_mib: int
    limit_mib: int
    cores: int
    # 0 is unknown.
    card_mib: int
    is_instance: bool


class History(NamedTuple):
    past: dict[Key, Past]
    running: dict[Key, Running]


def _parts(seconds: int, least_seconds: float) -> Iterator[tuple[int, int, int]]:
    """Yields the length, the offset and the step of each part of that time, the oldest first.

    With one step for all of a week, a pod of a few minutes would fall between two points.
    """
    while (step := max(seconds // _POINTS, 1)) > max(least_seconds / _STEPS_NEEDED, 1):
        yield seconds - seconds // _FINER, seconds // _FINER, step
        seconds //= _FINER
    yield seconds, 0, step


async def read_history(ask: Ask, namespace: str, seconds: int, least_seconds: float) -> History:
    async def values(query: str, *labels: str) -> dict[Any, float]:
        return {
            tuple(each.metric.get(name, "") for name in labels): each.value[1]
            for each in await series_of(ask, query)
        }

    def of_containers(query: str) -> Awaitable[dict[Any, float]]:
        return values(query, *Key._fields)

    only = f"{{namespace={quoted(namespace)}}}" if namespace else ""
    used, share, limit, cores = (
        f"gpuslice_container_{name}{only}"
        for name in (
            "memory_used_bytes",
            "memory_share_bytes",
            "memory_limit_bytes",
            "cores_share_ratio",
        )
    )
    compared = f"max by ({_BY}) ({used}) >= bool {_NEAR_LIMIT} * max by ({_BY}) ({limit})"
    peaks = await of_containers(f"max by ({_BY}) (max_over_time({used}[{seconds}s]))")
    past = {Key(*key): Past(peak / MIB, 0, 0) for key, peak in peaks.items()}
    for length, offset, step in _parts(seconds, least_seconds):
        is_near = f"({compared})[{length}s:{step}s]" + (f" offset {offset}s" if offset else "")
        points = await of_containers(f"count_over_time({is_near})")
        near = await of_containers(f"sum_over_time({is_near})")
        for key in points.keys() & past.keys():
            peak, so_far, at_limit, doubt = past[key]
            so_far, at_limit = so_far + points[key] * step, at_limit + near.get(key, 0) * step
            past[key] = Past(peak, so_far, at_limit, max(doubt, step))
    shares, limits, parts = [
        await of_containers(f"max by ({_BY}) ({each})") for each in (share, limit, cores)
    ]
    sizes = await values("max by (node, gpu) (gpuslice_gpu_memory_capacity_bytes)", "node", "gpu")
    instances = await values('gpuslice_gpu_enforcement_info{mechanism="mig"}', "node", "gpu")
    running = {
        Key(*key): Running(
            round(amount / MIB),
            round(limits.get(key, amount) / MIB),
            round(parts.get(key, 0) * ALL_CORES),
            round(sizes.get(key[3:], 0) / MIB),
            key[3:] in instances,
        )
        # A spare pod has no share to give advice on.
        for key, amount in shares.items()
        if amount
    }
    return History(past, running)
