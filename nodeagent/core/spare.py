"""Decides which spare pods must leave a GPU. Amounts are bytes."""

from collections.abc import Callable, Container, Iterable, Sequence

from gpuslice.gpus.inventory import Gpu
from gpuslice.objects.pod import Metadata
from gpuslice.objects.units import ALL_CORES, MIB
from nodeagent.core.shares import Share
from nodeagent.core.usage import Usage

# For what a driver takes unasked, such as a module's code. No limiter can make that wait.
_LEAST_KEPT = 256 * MIB


def held_in(usage: Usage) -> dict[str, int]:
    """Returns by container id what it holds or waits for. One whose use is unknown is left out."""
    return {
        share.container_id: max(memory, usage.counted.get(share.container_id, 0))
        for share, memory, _ in usage.uses
        if memory is not None and share.container_id
    }


def kept_for(share: Share, held: int, margin: int = _LEAST_KEPT) -> int:
    """Returns what spare pods must leave to a container that can wait for more."""
    return max(min(held + margin, share.limit), held)


def by_pod(shares: Iterable[Share], amount_of: Callable[[Share], int]) -> dict[str, int]:
    """Adds up the running containers of each owner. The rest of its share counts in full."""
    totals: dict[str, int] = {}
    unstarted: dict[str, int] = {}
    for share in (each for each in shares if not each.is_spare):
        uid, runs = share.pod.uid, bool(share.container_id)
        totals[uid] = totals.get(uid, 0) + (amount_of(share) if runs else 0)
        unstarted[uid] = unstarted.get(uid, share.pod_memory) - share.memory * runs
    return {uid: total + max(unstarted[uid], 0) for uid, total in totals.items()}


def room_for_spare_pods(
    gpu: Gpu, usage: Usage, shares: Sequence[Share], *, is_blind: bool = False
) -> int:
    """Takes the shares as they are now, which may be later than the reading.

    is_blind: readings have been missing for too long, so what is unknown counts in full.
    """
    held = held_in(usage)

    def needed_by(share: Share) -> int:
        if share.container_id not in held:
            is_new = all(use.share.container_id != share.container_id for use in usage.uses)
            return share.memory if is_new or is_blind else usage.counted.get(share.container_id, 0)
        if share.container_id in usage.counted:
            return kept_for(share, held[share.container_id])
        return max(share.memory, held[share.container_id])

    if any(share.cores == ALL_CORES for share in shares):
        return 0
    return (gpu.memory_mib - gpu.outside_mib) * MIB - sum(by_pod(shares, needed_by).values())


def spare_limits(shares: Iterable[Share]) -> dict[str, int]:
    return {share.pod.uid: share.pod_beyond for share in shares if share.is_spare}


def spare_victims(
    shares: Sequence[Share], room: int, evicted: Container[str], *, is_starved: bool = False
) -> list[Metadata]:
    """The oldest keep their memory, since they have the most work to lose."""
    limits, victims, staying = spare_limits(shares), list[Metadata](), list[Metadata]()
    pods = {share.pod.uid: share.pod for share in shares if share.pod.uid in limits}
    for pod in sorted(pods.values(), key=lambda pod: (pod.creation_timestamp or "", pod.uid)):
        if pod.deletion_timestamp or pod.uid in evicted:
            continue
        if limits[pod.uid] > room:
            victims.append(pod)
        else:
            staying.append(pod)
            room -= limits[pod.uid]
    # An owner may lack memory that no reading shows. What a leaving pod gives back may be enough.
    return staying[-1:] if is_starved and len(staying) == len(pods) else victims
