"""Answers the kubelet about tickets: the claims through which a pod waits for the agent."""

from gpuslice.allocations.claims import ResourceClaim
from gpuslice.kube import paths
from gpuslice.kube.client import Api
from nodeagent.core.startcheck import Refusal
from nodeagent.kubelet.dra import PreparedDevice
from nodeagent.loops.handover import Handover


class Tickets:
    def __init__(self, api: Api, handover: Handover) -> None:
        self._api = api
        self._handover = handover

    async def prepare(self, namespace: str, name: str, uid: str) -> list[PreparedDevice]:
        claim = await self._api.get(paths.claim(namespace, name), ResourceClaim)
        holder = claim.ticket_holder
        if claim.metadata.uid != uid or not holder or len(claim.pod_names) > 1:
            raise Refusal("the claim is not the ticket of one pod")
        devices = await self._handover.prepare_ticket(holder.uid)
        return [PreparedDevice(container, container, name) for container, name in devices.items()]

    def unprepare(self, uid: str) -> None:
        """The pod's files go when the pod does."""
