"""Evicts the spare pods of a team whose shares have grown into their part of its ceiling."""

from collections.abc import Iterator

from gpuslice.allocations.disruption import AllocatedPod
from gpuslice.scheduling.commit import Commitment, evict_for_nobody
from gpuslice.scheduling.placer import Placer
from gpuslice.scheduling.plan import Cause
from gpuslice.teams.quota import Limit


def shed_spare_pods(placer: Placer, now: float) -> Iterator[Commitment]:
    teams = placer.ledger.teams
    namespaces = teams.spare.by_holder if teams.limits else ()
    for holder in sorted({above for each in namespaces for above in teams.tree.line_of(each)}):
        for limit in teams.limits.get(holder, ()):
            left = max(limit.most - teams.used(holder, limit), 0)
            excess = teams.spare_used(holder, limit) - left
            if excess > 0 and (victims := _youngest(placer, holder, limit, excess)):
                yield evict_for_nobody(placer, Cause.SPARE, victims, now)._replace(
                    overrides_budgets=True
                )


def _youngest(placer: Placer, holder: str, limit: Limit, excess: int) -> list[AllocatedPod]:
    ledger, leaving, charges = placer.ledger, placer.leaving, {}
    for uid in ledger.spare_uids:
        room, pod = ledger.assignment(uid), placer.allocated_pods.by_uid.get(uid)
        if not (room and room.account and limit.covers(room.account)):
            continue
        if holder in ledger.teams.tree.line_of(room.account.namespace):
            charge = limit.part_of(ledger.spare_charges_of(room))
            # One that is not bound yet is judged again at its Binding.
            if not pod or uid in leaving:
                excess -= charge
            elif charge and uid not in placer.evictions.spared:
                charges[uid] = charge
    pods = map(placer.allocated_pods.by_uid.__getitem__, charges)
    victims = []
    for pod in sorted(pods, key=lambda pod: (pod.created, pod.uid), reverse=True):
        if excess > 0:
            victims.append(pod)
            excess -= charges[pod.uid]
    return victims
