"""The claims that have been prepared on this node, and their containers' shares."""

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence

import msgspec

from gpuslice.allocations.claims import Claimed, Portion, portions
from gpuslice.gpus.allocation import IDLE
from gpuslice.gpus.inventory import Mode
from gpuslice.objects.pod_details import PodDetails
from gpuslice.objects.units import ALL_CORES, MIB
from nodeagent.core.shares import Share
from nodeagent.core.startcheck import Refusal
from nodeagent.core.usage import Usage, Use


class Prepared(msgspec.Struct, frozen=True):
    version: int
    namespace: str
    name: str
    uid: str
    gpus: tuple[Claimed, ...] = msgspec.field(name="cards")

    def pods_among(self, pods: Iterable[PodDetails]) -> list[PodDetails]:
        return [
            pod
            for pod in pods
            if pod.metadata.namespace == self.namespace and self.name in pod.claim_names.values()
        ]


def check_room(claim: Prepared, in_use: Sequence[Prepared]) -> None:
    for own in claim.gpus:
        loads = (
            each.load for other in (claim, *in_use) for each in other.gpus if each.gpu == own.gpu
        )
        total = sum(loads, IDLE)
        if total.memory_mib > own.card_mib or total.cores > ALL_CORES:
            raise Refusal(
                f"GPU {own.gpu} would be overbooked: {total.memory_mib} of {own.card_mib} MiB, "
                f"and {total.cores}% of its cores"
            )


def portions_of(
    claims: Iterable[Prepared], pods: Sequence[PodDetails]
) -> Iterator[tuple[str, Portion]]:
    """Yields each with its claim's uid."""
    for claim in sorted(claims, key=lambda each: each.uid):
        for claimed in claim.gpus:
            for portion in portions(claim.name, claimed, claim.pods_among(pods)):
                yield claim.uid, portion


def claim_shares(claims: Iterable[Prepared], pods: Sequence[PodDetails]) -> Iterator[Share]:
    by_pod: dict[str, dict[str, dict[str, tuple[str, Portion]]]] = {}
    for claim, new in portions_of(claims, pods):
        gpus = by_pod.setdefault(new.pod.metadata.uid, {}).setdefault(new.container, {})
        gpus[new.gpu] = claim, _joined(gpus[new.gpu][1], new) if new.gpu in gpus else new
    for pod in pods:
        if not (containers := by_pod.get(pod.metadata.uid)):
            continue
        on_gpus: dict[str, dict[str, int]] = {}
        for name, gpus in containers.items():
            for gpu, (_, own) in gpus.items():
                on_gpus.setdefault(gpu, {})[name] = own.memory_mib
        peaks = {gpu: pod.peak(amounts) for gpu, amounts in on_gpus.items()}
        running = pod.running_ids
        for name, gpus in containers.items():
            for position, (claim, own) in enumerate(gpus.values()):
                yield Share(
                    pod=pod.metadata,
                    container=name,
                    gpu=own.gpu,
                    position=position,
                    memory=own.memory_mib * MIB,
                    limit=own.limit_mib * MIB,
                    cores=own.cores,
                    pod_memory=peaks[own.gpu] * MIB,
                    container_id=running.get(name, ""),
                    claim=claim,
                    is_pooled=own.is_pooled,
                )


def _joined(one: Portion, other: Portion) -> Portion:
    """Two requests can land on the same GPU."""
    return one._replace(
        memory_mib=one.memory_mib + other.memory_mib,
        limit_mib=one.limit_mib + other.limit_mib,
        cores=one.cores + other.cores,
    )


def with_pools_divided(usage: Usage) -> Usage:
    """Divides by need, so that nobody is over a share while the pool as a whole is not."""
    if not any(use.share.is_pooled for use in usage.uses):
        return usage
    pools: dict[str, list[Use]] = {}
    for use in usage.uses:
        if use.share.is_pooled:
            pools.setdefault(use.share.claim, []).append(use)
    gains = {key: gain for uses in pools.values() for key, gain in _gains(uses).items()}
    of_pods = Counter[str]()
    for (uid, _, _), gain in gains.items():
        of_pods[uid] += gain

    def adjusted(use: Use) -> Use:
        share, of_pod = use.share, of_pods[use.share.pod.uid]
        memory = share.memory + gains.get(share.key, 0)
        return use._replace(
            share=share._replace(memory=memory, pod_memory=share.pod_memory + of_pod)
        )

    return usage._replace(uses=list(map(adjusted, usage.uses)))


def _gains(uses: list[Use]) -> dict[tuple[str, str, str], int]:
    left, given = sum(use.share.memory for use in uses), {}
    for served, use in enumerate(sorted(uses, key=lambda each: each.memory or 0)):
        given[use.share.key] = min(use.memory or 0, left // (len(uses) - served))
        left -= given[use.share.key]
    return {
        use.share.key: given[use.share.key] + left // len(uses) - use.share.memory for use in uses
    }


def mode_now(wanted: str, *, has_shares: bool, has_claims: bool) -> tuple[Mode, str]:
    """Returns the node's allocator, and why it takes no pods while the other one's remain."""
    if wanted == "dra" and has_shares:
        return "shares", "it changes to the mode dra once its pods with shares have ended"
    if wanted == "shares" and has_claims:
        return "dra", "it changes to the mode shares once its pods with claims have ended"
    return "dra" if wanted == "dra" else "shares", ""
