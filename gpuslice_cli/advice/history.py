"""What Prometheus remembers of each container."""

from collections.abc import Awaitable
from typing import Any, NamedTuple

from gpuslice.objects.units import ALL_CORES, MIB
from gpuslice_cli.prometheus import Ask, quoted, series_of

_BY = "namespace, pod, container, node, gpu"
_POINTS = 200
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


async def read_history(ask: Ask, namespace: str, seconds: int) -> History:
    async def values(query: str, *labels: str) -> dict[Any, float]:
        return {
            tuple(each.metric.get(name, "") for name in labels): each.value[1]
            for each in await series_of(ask, query)
        }

    def of_containers(query: str) -> Awaitable[dict[Any, float]]:
        return values(query, *Key._fields)

    only = f"{{namespace={quoted(namespace)}}}" * bool(namespace)
    used, share, limit, cores = (
        f"gpuslice_container_{name}{only}"
        for name in (
            "memory_used_bytes",
            "memory_share_bytes",
            "memory_limit_bytes",
            "cores_share_ratio",
        )
    )
    step = max(seconds // _POINTS, 1)
    compared = f"max by ({_BY}) ({used}) >= bool {_NEAR_LIMIT} * max by ({_BY}) ({limit})"
    is_near = f"({compared})[{seconds}s:{step}s]"
    peaks = await of_containers(f"max by ({_BY}) (max_over_time({used}[{seconds}s]))")
    points, near = [
        await of_containers(f"{each}_over_time({is_near})") for each in ("count", "sum")
    ]
    shares, limits, parts = [
        await of_containers(f"max by ({_BY}) ({each})") for each in (share, limit, cores)
    ]
    sizes = await values("max by (node, gpu) (gpuslice_gpu_memory_capacity_bytes)", "node", "gpu")
    instances = await values('gpuslice_gpu_enforcement_info{mechanism="mig"}', "node", "gpu")
    past = {
        Key(*key): Past(peak / MIB, points.get(key, 0) * step, near.get(key, 0) * step)
        for key, peak in peaks.items()
    }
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
