"""ResourceClaims, which kube-scheduler allocates. The ledger counts them like shares."""

import asyncio
import contextlib
from collections.abc import Mapping
from typing import Any, NoReturn

from gpuslice.allocations.claims import ResourceClaim
from gpuslice.gpus.request import RequestError
from gpuslice.kube import paths
from gpuslice.kube.client import Api, ApiError
from gpuslice.kube.mirror import Mirror, Store
from gpuslice.kube.watch import list_and_watch
from gpuslice.objects import names
from gpuslice.objects.pod import Metadata, PodClaim
from gpuslice.objects.pod_details import PodDetails
from gpuslice.requests.claim_spec import ClaimSpec, ClaimTemplate, DeviceClass, WrittenClaim
from gpuslice.runtime.program import running
from gpuslice.scheduling.state.ledger import Ledger

_LOOK_AGAIN_SECONDS = 60
# Admission reads each of a pod's claims, and each class that they name, from the API server.
MAX_CLAIMS = 64
MAX_DEVICE_CLASSES = 64


class ClaimHandler(Mirror[ResourceClaim]):
    def __init__(self, ledger: Ledger) -> None:
        super().__init__()
        self._ledger = ledger
        self._classes = Store(DeviceClass)
        # By the claim's uid, the pod whose ticket it is.
        self.ticket_holders: dict[str, Metadata] = {}

    async def run(self, api: Api) -> NoReturn:
        """A cluster has them from Kubernetes 1.34 on."""
        while True:
            pause = 1
            with contextlib.suppress(ApiError):
                if await api.find(paths.DRA, dict[str, Any]):
                    async with running(self._classes.follow(api, paths.DEVICE_CLASSES)):
                        await list_and_watch(api, paths.CLAIMS, ResourceClaim, self)
                pause = _LOOK_AGAIN_SECONDS
            await asyncio.sleep(pause)

    def extended_resources(self) -> dict[str, bool]:
        """Returns each resource that stands for a DeviceClass, and whether that class is ours."""
        classes = self._classes.by_uid.values()
        return {name: each.is_ours for each in classes for name in each.resource_names}

    def put(self, claim: ResourceClaim) -> None:
        self._ledger.set_claim(uid := claim.metadata.uid, claim)
        self.ticket_holders.pop(uid, None)
        if holder := claim.ticket_holder:
            self.ticket_holders[uid] = holder

    def remove(self, about: Metadata) -> None:
        self._ledger.set_claim(about.uid, None)
        self.ticket_holders.pop(about.uid, None)


async def gpu_claims_of(
    api: Api, namespace: str, pod: PodDetails, extended_resources: Mapping[str, bool]
) -> dict[str, bool]:
    """Returns each claim for our GPUs by the pod's name for it, with False if it does not exist.

    A limit for which the scheduler will make such a claim has the name of its resource.
    """
    if (count := len(pod.claims)) > MAX_CLAIMS:
        raise RequestError(f"the pod has {count} resourceClaims; the most is {MAX_CLAIMS}")
    found = {
        resource: True
        for container in pod.all_containers
        for resource in container.resources.limits
        if extended_resources.get(resource) and resource not in names.MOVABLE
    }
    is_ours: dict[str, bool] = {}
    for entry in pod.claims:
        if (spec := await _spec_of(api, namespace, entry)) is None:
            found[entry.name] = False
            continue
        classes = spec.classes
        if len(classes | is_ours.keys()) > MAX_DEVICE_CLASSES:
            raise RequestError(
                f"the pod's claims name more than {MAX_DEVICE_CLASSES} DeviceClasses"
            )
        is_ours |= {name: await _is_ours(api, name) for name in classes - is_ours.keys()}
        if any(is_ours[name] for name in classes):
            found[entry.name] = True
    return found


async def _spec_of(api: Api, namespace: str, entry: PodClaim) -> ClaimSpec | None:
    if entry.resource_claim_name:
        claim = await api.find(paths.claim(namespace, entry.resource_claim_name), WrittenClaim)
        return claim.spec if claim else None
    templates = paths.namespaced(namespace, "resourceclaimtemplates", paths.DRA)
    name = entry.resource_claim_template_name
    template = await api.find(paths.named(templates, name), ClaimTemplate) if name else None
    return template.spec.spec if template else None


async def _is_ours(api: Api, name: str) -> bool:
    if name == names.DRIVER:
        return True
    found = await api.find(paths.named(paths.DEVICE_CLASSES, name), DeviceClass)
    return bool(found and found.is_ours)
