"""Makes the ResourceClaims that are pods' tickets, and finds out whether the cluster takes them."""

import asyncio
import logging
import secrets
import time
from collections.abc import Callable, Sequence
from typing import Any

import msgspec

from gpuslice.allocations.claims import ResourceClaim
from gpuslice.gpus.inventory import Inventory
from gpuslice.kube import paths
from gpuslice.kube.client import Api, ApiError
from gpuslice.objects import names
from gpuslice.objects.pod import Metadata, Object, Pod
from gpuslice.scheduling.state.ledger import Ledger

log = logging.getLogger(__name__)

_DRY_RUN = {"dryRun": "All"}
_TRIAL = f"{names.TICKET}-trial"
_TRIAL_SECONDS = 3
_KNOWN_SECONDS = 30
# With it, Kubernetes' own controller keeps the claim while its pod runs, and clears it afterwards.
_FINALIZER = "resource.kubernetes.io/delete-protection"


async def issue_ticket(api: Api, pod: Pod) -> None:
    """Creates and allocates the pod's ticket, unless it has none or that is done.

    A ticket names no node, so one that is left from a failed bind serves the next.
    """
    if not pod.ticket:
        return
    about, holders = pod.metadata, [each.name for each in pod.all_containers if each.has_ticket]
    owner = {"apiVersion": "v1", "kind": "Pod", "name": about.name, "uid": about.uid}
    metadata = {"ownerReferences": [owner | {"controller": True}], "finalizers": [_FINALIZER]}
    claim = await _created(api, about.namespace, _claim(pod.ticket, holders, metadata))
    if (holder := claim.ticket_holder) and holder.uid == about.uid:
        return
    controller = claim.metadata.controller
    if claim.status.allocation or not controller or controller.uid != about.uid:
        raise ApiError(403, f"the ResourceClaim {pod.ticket} is not this pod's ticket")
    await _allocate(api, claim, about, holders)


class TicketOffice:
    def __init__(
        self, api: Api, ledger: Ledger, namespace: str, counts_claims: Callable[[str], bool]
    ) -> None:
        """`counts_claims` tells whether a namespace has a quota that tickets would use up."""
        self._api = api
        self._ledger = ledger
        self._namespace = namespace
        self._counts_claims = counts_claims
        # By namespace, whether the dry runs passed, and until when that is believed.
        self._known: dict[str, tuple[bool, float]] = {}

    async def name_for(self, namespace: str) -> str:
        """Returns a name for a new pod's ticket, or nothing if a ticket might not work."""
        if not self._all_nodes_take_them() or self._counts_claims(namespace):
            return ""
        if self.must_try(namespace):
            is_accepted, now = await self._is_accepted_in(namespace), time.monotonic()
            self._known = {name: own for name, own in self._known.items() if own[1] > now}
            self._known[namespace] = is_accepted, now + _KNOWN_SECONDS
        is_accepted, _ = self._known.get(namespace, (False, 0))
        return f"{names.TICKET}-{secrets.token_hex(8)}" if is_accepted else ""

    def must_try(self, namespace: str) -> bool:
        """Tells whether the next ticket there takes dry runs."""
        _, until = self._known.get(namespace, (False, 0))
        return until < time.monotonic() and self._all_nodes_take_them()

    def _all_nodes_take_them(self) -> bool:
        inventories = self._ledger.inventories.values()
        return not self._ledger.nodes_without_tickets and any(
            isinstance(each, Inventory) and each.tickets for each in inventories
        )

    async def _is_accepted_in(self, namespace: str) -> bool:
        """A dry run of a status needs a stored claim, so one stays in our own namespace."""
        api, holders = self._api, ["app"]
        try:
            async with asyncio.timeout(_TRIAL_SECONDS):
                new = _claim(f"{_TRIAL}-run", holders, {"finalizers": [_FINALIZER]})
                await api.call("POST", paths.claims(namespace), new, query=_DRY_RUN)
                about = (await api.get(paths.WEBHOOKS, Object)).metadata
                kind = "MutatingWebhookConfiguration"
                owner = {"apiVersion": "admissionregistration.k8s.io/v1", "kind": kind}
                owners = {"ownerReferences": [owner | {"name": about.name, "uid": about.uid}]}
                stored = await _created(api, self._namespace, _claim(_TRIAL, holders, owners))
                await _allocate(api, stored, about, holders, _DRY_RUN)
        except (ApiError, TimeoutError) as error:
            log.warning("pods in %s get no ticket: %s", namespace, str(error) or "timed out")
            return False
        return True


def _claim(name: str, holders: Sequence[str], metadata: dict[str, Any]) -> dict[str, Any]:
    # No such class exists, so no scheduler can allocate the claim.
    wanted = {"deviceClassName": names.TICKET_DRIVER}
    requests = [{"name": container, "exactly": wanted} for container in holders]
    return {"metadata": {"name": name, **metadata}, "spec": {"devices": {"requests": requests}}}


async def _created(api: Api, namespace: str, claim: dict[str, Any]) -> ResourceClaim:
    try:
        reply = await api.call("POST", paths.claims(namespace), claim)
    except ApiError as error:
        if error.status != 409:
            raise
        return await api.get(paths.claim(namespace, claim["metadata"]["name"]), ResourceClaim)
    return msgspec.json.decode(reply, type=ResourceClaim)


async def _allocate(
    api: Api,
    claim: ResourceClaim,
    pod: Metadata,
    holders: Sequence[str],
    query: dict[str, str] | None = None,
) -> None:
    about = claim.metadata
    results = [
        {"request": container, "driver": names.TICKET_DRIVER, "pool": pod.uid, "device": container}
        for container in holders
    ]
    status = {
        "allocation": {"devices": {"results": results}},
        "reservedFor": [{"resource": "pods", "name": pod.name, "uid": pod.uid}],
    }
    change = {"metadata": {"resourceVersion": about.resource_version}, "status": status}
    await api.patch(f"{paths.claim(about.namespace, about.name)}/status", change, query)
