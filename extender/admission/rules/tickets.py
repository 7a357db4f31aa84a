"""Gives a pod that no controller would replace a ticket, in place of the device plugin's slots.

The kubelet fails a pod for good if it admits the pod's slot while the agent is away, as after
every reboot. It makes a pod with a ResourceClaim wait instead. A ticket is such a claim. It names
no GPU, so the pod's allocation stays the only record.
"""

from collections.abc import Collection
from typing import Any

from gpuslice.objects import names
from gpuslice.objects.pod import ClaimUse, Container, Pod, PodClaim
from gpuslice.requests.gangs import KUEUE_COUNT
from gpuslice.teams import kueue

# The most requests in one ResourceClaim.
MOST_CONTAINERS = 32
_OF_KUEUE = frozenset((kueue.QUEUE_NAME, kueue.MANAGED, kueue.POD_SET, kueue.PARENT, KUEUE_COUNT))


def can_take_a_ticket(pod: Pod) -> bool:
    """Kueue refuses a pod that names a claim, and the profile for tickets allocates no claim."""
    about = pod.metadata
    return not (
        about.controller
        or pod.claims
        or {"name": kueue.GATE} in pod.spec.scheduling_gates
        or not (_OF_KUEUE.isdisjoint(about.labels) and _OF_KUEUE.isdisjoint(about.annotations))
    )


def ticket_patch(
    pod: Pod, containers: list[tuple[str, Container]], ticket: str, holders: Collection[str]
) -> list[dict[str, Any]]:
    """Makes that the pod's ticket, or none if it is empty. A copy of a pod brings another's.

    containers: each with its path. holders: the names of those that get the ticket.
    """
    changes: dict[str, list[Any]] = {}
    entries = [*pod.claims, *([PodClaim(names.TICKET, ticket)] if ticket else ())]
    if entries != list(pod.spec.resource_claims):
        changes["/spec/resourceClaims"] = entries
    for path, container in containers:
        uses = [use for use in container.resources.claims if use.name != names.TICKET]
        if ticket and container.name in holders:
            uses.append(ClaimUse(names.TICKET, container.name))
        if uses != list(container.resources.claims):
            changes[f"{path}/resources/claims"] = uses
    return [{"op": "add", "path": path, "value": value} for path, value in changes.items()]
