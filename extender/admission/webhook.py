"""The API server's admission protocol."""

import time
from collections.abc import Awaitable, Callable, Mapping, Sequence
from typing import Any

import msgspec
from aiohttp import web

from extender.admission.last_webhook import VERB as LAST_VERB
from extender.admission.last_webhook import reaches_the_last_webhook
from extender.admission.rules.claims import admit_on_claim
from extender.admission.rules.edits import judge_edit, resize_patch
from extender.admission.rules.pods import Additions, Admitted, admit, readmit
from extender.admission.rules.request import NO_CONTEXT, Context, Conventions
from extender.admission.rules.tickets import can_take_a_ticket
from extender.execution.tickets import TicketOffice
from extender.metrics.registry import Metrics
from extender.watches.claims import MAX_CLAIMS, gpu_claims_of
from extender.watches.limit_ranges import LimitRangeHandler
from extender.web.json_routes import ReviewReads, route
from gpuslice.gpus.inventory import Gpu
from gpuslice.gpus.request import RequestError
from gpuslice.kube.client import Api, ApiError
from gpuslice.objects.environment import PodWithEnv
from gpuslice.objects.pod import Fields, Metadata
from gpuslice.objects.pod_details import PodDetails
from gpuslice.requests.syntax import NoSuchContainer


class _Metadata(Metadata):
    managed_fields: msgspec.Raw = NO_CONTEXT.managed_fields


class _Pod(PodDetails):
    metadata: _Metadata = msgspec.field(default_factory=_Metadata)


class _Request(Fields):
    uid: str
    object: _Pod
    old_object: PodWithEnv | None = None
    namespace: str = ""


class _Review(Fields):
    request: _Request


def review_of(response: dict[str, Any]) -> tuple[str, object]:
    reply = {"apiVersion": "admission.k8s.io/v1", "kind": "AdmissionReview", "response": response}
    return "ok" if response["allowed"] else "refused", reply


def webhook_route(
    api: Api,
    *,
    takes_whole_gpus: Callable[[PodDetails], Awaitable[bool]],
    extended_resources: Callable[[], Mapping[str, bool]],
    tickets: TicketOffice | None,
    reads: ReviewReads,
    scheduler: str,
    metrics: Metrics,
    additions: Additions,
    conventions: Conventions = NO_CONTEXT.conventions,
    limit_ranges: LimitRangeHandler | None = None,
    has_last_webhook: Callable[[], bool] | None = None,
    is_last: bool = False,
    gpus_of: Callable[[str], Sequence[Gpu]] = NO_CONTEXT.gpus_of,
) -> web.RouteDef:
    """is_last: for the copy of the webhook that the API server calls after all others."""
    ranges = limit_ranges or LimitRangeHandler(api, conventions.aliases)

    async def ticket_for(pod: _Pod, namespace: str, context: Context) -> str:
        if tickets and can_take_a_ticket(pod, context.scheduling_gates):
            return await tickets.name_for(namespace)
        return ""

    async def judge(request: _Request) -> Admitted:
        pod, namespace = request.object, request.namespace
        context = Context(
            conventions,
            await ranges.ranges_for(namespace, pod),
            pod.metadata.managed_fields,
            pod.metadata.controller,
            has_claims=pod.uses_claims,
            scheduling_gates=[gate.get("name", "") for gate in pod.spec.scheduling_gates],
            gpus_of=gpus_of,
        )
        if before := request.old_object:
            patch = readmit(pod, before, context).patch + resize_patch(pod, before, time.time())
            return Admitted(patch, judge_edit(pod, before, context))
        claims = await gpu_claims_of(api, namespace, pod, extended_resources())
        try:
            return admit_on_claim(pod, claims, scheduler, context) or admit(
                pod,
                manage_whole_gpus=await takes_whole_gpus(pod),
                scheduler=scheduler,
                variables=pod.variables,
                context=context,
                ticket=await ticket_for(pod, namespace, context),
            )
        except NoSuchContainer:
            if has_last_webhook and has_last_webhook() and reaches_the_last_webhook(pod):
                return Admitted([], [])
            raise

    async def review(call: _Review) -> tuple[str, object]:
        response: dict[str, Any] = {"uid": call.request.uid, "allowed": True}
        try:
            patch, warnings, gpu_containers = await judge(call.request)
        except RequestError as error:
            response |= {"allowed": False, "status": {"code": 400, "message": str(error)}}
        except ApiError as error:
            message = f"cannot read the pod's claims or LimitRanges: {error}"
            response |= {"allowed": False, "status": {"code": 503, "message": message}}
        else:
            response["warnings"] = warnings
            if gpu_containers:
                patch += additions.patch(call.request.object, gpu_containers)
            if patch:
                response |= {"patchType": "JSONPatch", "patch": msgspec.json.encode(patch)}
        return review_of(response)

    async def pace(address: str, call: _Review) -> None:
        pod, namespace = call.request.object, call.request.namespace
        claims = 0 if call.request.old_object else min(len(pod.claims), MAX_CLAIMS)
        dry_runs = bool(tickets and tickets.must_try(namespace) and can_take_a_ticket(pod, ()))
        if count := claims + dry_runs + ranges.must_read(namespace, pod):
            await reads.wait_for(address, namespace, count)

    return route(LAST_VERB if is_last else "admit", _Review, review, metrics, pace)
