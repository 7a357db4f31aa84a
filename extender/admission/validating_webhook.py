"""Refusals that no admission policy can make.

An Eviction does not name the pod's node. And Kubernetes 1.29 has no policies at all, so there
the chart sends what they would judge to /guard and /guard-queued.
"""

from collections.abc import Sized
from dataclasses import dataclass

import msgspec
from aiohttp import web

from extender.admission.reviews import Review, Reviewed, Verdict, allowed, refused, review_route
from extender.metrics.registry import Metrics
from extender.options import Options
from extender.web.json_routes import ReviewReads
from gpuslice.hami.allocation import RECORDS
from gpuslice.kube import paths
from gpuslice.kube.client import Api
from gpuslice.objects import names
from gpuslice.objects.pod import Fields, Object, Pod
from gpuslice.objects.words import counted
from gpuslice.scheduling.state.cluster_state import ClusterState

_EXTRA = "authentication.kubernetes.io/"


class _User(Fields):
    extra: dict[str, list[str]] = {}

    def claim(self, name: str) -> str:
        return "".join(self.extra.get(_EXTRA + name, ()))


class _Options(Fields):
    preconditions: dict[str, str] = {}


class _Written(Object):
    kind: str = ""
    delete_options: _Options = msgspec.field(default_factory=_Options)


class _Request(Reviewed, kw_only=True):
    name: str = ""
    namespace: str = ""
    user_info: _User
    object: _Written
    old_object: _Written | None = None


@dataclass
class ValidatingWebhook:
    api: Api
    options: Options
    ticket_holders: Sized
    state: ClusterState

    def routes(self, metrics: Metrics, reads: ReviewReads) -> list[web.RouteDef]:
        async def pace_eviction(address: str, _: Review[_Request]) -> None:
            await reads.wait_for(address, "/evict", 1)

        async def pace_write(address: str, call: Review[_Request]) -> None:
            if call.request.object.kind == "GPUNode":
                await reads.wait_for(address, "/guard", 1)

        return [
            review_route("evict", Review[_Request], self._eviction, metrics, pace_eviction),
            review_route("guard", Review[_Request], self._write, metrics, pace_write),
            review_route("guard-queued", Review[_Request], _escapes_charge, metrics),
            review_route("uninstall", Review[Reviewed], self._uninstall, metrics),
        ]

    async def _eviction(self, request: _Request) -> Verdict:
        pod = await self.api.find(paths.pod(request.namespace, request.name), Pod)
        # One answer for both, or anyone could try out which pods exist and where they run.
        if not pod or request.object.delete_options.preconditions.get("uid") != pod.metadata.uid:
            return refused(404, "the eviction must name the uid of a pod that has this name now")
        # An idle gang goes whole, so the agent of any member may evict the others.
        gang, bound = self.state.gangs.of_pod.get(pod.metadata.uid), self.state.facts.pods.by_uid
        members = filter(None, map(bound.get, gang.bound if gang else ()))
        nodes = {pod.spec.node_name, *(member.node for member in members)}
        if await self._node_of(request.user_info) not in nodes - {""}:
            return refused(
                403, "a gpuslice agent may evict only the pods of its own node and their gangs"
            )
        return allowed()

    async def _write(self, request: _Request) -> Verdict:
        new, old = request.object.metadata, (request.old_object or _Written()).metadata
        if request.object.kind == "GPUNode":
            if not new.name or await self._node_of(request.user_info) != new.name:
                return refused(
                    403, "a gpuslice agent may write only the GPUNode of the node that it is on"
                )
        elif new.annotations.get(names.ALLOCATION) != old.annotations.get(names.ALLOCATION):
            return refused(
                403,
                f"{names.ALLOCATION} is written by the scheduler and cannot be set, changed or "
                f"removed. For another share, change {names.GPUMEM}",
            )
        elif any(new.annotations.get(key) != old.annotations.get(key) for key in RECORDS.values()):
            return refused(
                403,
                "HAMi's record of a pod's GPUs is written by its scheduler, and cannot be set, "
                "changed or removed on a pod that has a node",
            )
        return allowed()

    async def _uninstall(self, _: Reviewed) -> Verdict:
        """Stops helm uninstall while pods hold tickets, which only an agent can take back.

        Helm first creates the chart's pre-delete hook, an empty ConfigMap, and this refuses it.
        Unlike a Job, that needs no image, so a broken installation can still be removed.
        """
        message = (
            f"without the agent, {counted(len(self.ticket_holders), 'pod')} with a ticket could "
            "never finish terminating. Delete those that this command lists, and uninstall "
            "again: kubectl get pods -A --field-selector "
            f"spec.schedulerName={self.options.scheduler_name}{names.TICKET_PROFILE}"
        )
        return refused(403, message) if self.ticket_holders else allowed()

    async def _node_of(self, agent: _User) -> str:
        if named := agent.claim("node-name"):
            return named
        # Before 1.30 a token names only its pod.
        if not (name := agent.claim("pod-name")):
            return ""
        pod = await self.api.find(paths.pod(self.options.namespace, name), Pod) or Pod()
        return pod.spec.node_name if pod.metadata.uid == agent.claim("pod-uid") else ""


async def _escapes_charge(request: _Request) -> Verdict:
    """The match condition is the policy's own, so whatever arrives is refused."""
    if request.old_object:
        return refused(
            403,
            "Kueue charges a pod only once, so neither its GPU request nor Kueue's labels can "
            "change. For another share, create the pod anew",
        )
    return refused(
        403,
        "Kueue cannot charge a share that the webhook has not seen. "
        "Remove the label hami.io/webhook",
    )
