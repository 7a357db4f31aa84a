"""The webhook for new and edited pods."""

import functools
import time
from dataclasses import dataclass

import msgspec
from aiohttp import web

from extender.admission.certificate import CertificateKeeper
from extender.admission.registration import LAST_VERB, reaches_the_last_webhook
from extender.admission.reviews import Review, Reviewed, Verdict, allowed, refused, review_route
from extender.admission.rules.claims import admit_on_claim
from extender.admission.rules.edits import judge_edit, resize_patch
from extender.admission.rules.pods import Admitted, admit, readmit
from extender.admission.rules.request import NO_CONTEXT, Context
from extender.admission.rules.tickets import can_take_a_ticket
from extender.admission.rules.whole_gpu_pods import is_left_without_a_plugin
from extender.execution.tickets import TicketOffice
from extender.leader.tasks import LeaderTasks
from extender.metrics.registry import Metrics
from extender.options import Options
from extender.watches.claims import MAX_CLAIMS, gpu_claims_of
from extender.watches.cluster import LimitRangeHandler
from extender.web.json_routes import ReviewReads
from gpuslice.gpus.request import RequestError
from gpuslice.kube.client import Api, ApiError
from gpuslice.objects.pod import Metadata
from gpuslice.objects.pod_details import PodDetails
from gpuslice.requests.syntax import NoSuchContainer
from gpuslice.scheduling.state.cluster_state import ClusterState


class _Metadata(Metadata):
    managed_fields: msgspec.Raw = NO_CONTEXT.managed_fields


class _Pod(PodDetails):
    metadata: _Metadata = msgspec.field(default_factory=_Metadata)


class _Request(Reviewed):
    object: _Pod
    old_object: PodDetails | None = None
    namespace: str = ""


@dataclass
class PodWebhook:
    api: Api
    options: Options
    state: ClusterState
    leader_tasks: LeaderTasks
    ranges: LimitRangeHandler
    tickets: TicketOffice
    keeper: CertificateKeeper
    reads: ReviewReads

    def routes(self, metrics: Metrics) -> list[web.RouteDef]:
        last = functools.partial(self._review, is_last=True)
        return [
            review_route("admit", Review[_Request], self._review, metrics, self._pace),
            review_route(LAST_VERB, Review[_Request], last, metrics, self._pace),
        ]

    async def _review(self, request: _Request, *, is_last: bool = False) -> Verdict:
        try:
            patch, warnings, gpu_containers = await self._judge(request, is_last)
        except RequestError as error:
            return refused(400, str(error))
        except ApiError as error:
            return refused(503, f"cannot read the pod's claims or LimitRanges: {error}")
        if gpu_containers:
            patch += self.options.additions.patch(request.object, gpu_containers)
        if not patch:
            return allowed(warnings=warnings)
        return allowed(warnings=warnings, patchType="JSONPatch", patch=msgspec.json.encode(patch))

    async def _judge(self, request: _Request, is_last: bool) -> Admitted:
        pod, namespace = request.object, request.namespace
        context = Context(
            self.options.conventions,
            await self.ranges.ranges_for(namespace, pod),
            pod.metadata.managed_fields,
            self.state.gpus_on,
        )
        if before := request.old_object:
            patch = readmit(pod, before, context) + resize_patch(pod, before, time.time())
            return Admitted(patch, judge_edit(pod, before, context))
        resources = self.leader_tasks.claims.extended_resources()
        claims = await gpu_claims_of(self.api, namespace, pod, resources)
        gets_ticket = self.options.tickets and can_take_a_ticket(pod)
        try:
            return admit_on_claim(pod, claims, context) or admit(
                pod,
                manage_whole_gpus=await self._takes_whole_gpus(pod),
                variables=pod.variables,
                context=context,
                ticket=await self.tickets.name_for(namespace) if gets_ticket else "",
            )
        except NoSuchContainer:
            if not is_last and self.keeper.has_last_webhook and reaches_the_last_webhook(pod):
                return Admitted([], [])
            raise

    async def _takes_whole_gpus(self, pod: PodDetails) -> bool:
        if self.options.manage_whole_gpu_pods is not None:
            return self.options.manage_whole_gpu_pods
        await self.leader_tasks.nodes.synced.wait()
        resources = self.leader_tasks.claims.extended_resources()
        return is_left_without_a_plugin(pod, self.state, resources)

    async def _pace(self, address: str, call: Review[_Request]) -> None:
        pod, namespace = call.request.object, call.request.namespace
        claims = 0 if call.request.old_object else min(len(pod.claims), MAX_CLAIMS)
        must_try = self.options.tickets and self.tickets.must_try(namespace)
        dry_runs = bool(must_try and can_take_a_ticket(pod))
        if count := claims + dry_runs + self.ranges.must_read(namespace, pod):
            await self.reads.wait_for(address, namespace, count)
