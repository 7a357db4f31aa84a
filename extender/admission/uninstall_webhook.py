"""Stops helm uninstall while pods hold tickets, which the kubelet can give back only to an agent.

Helm first creates the chart's pre-delete hook, which is an empty ConfigMap, and this refuses it.
Unlike a Job, that needs no image, so a broken installation can still be removed.
"""

from collections.abc import Sized
from typing import Any

from aiohttp import web

from extender.admission.webhook import review_of
from extender.metrics.registry import Metrics
from extender.web.json_routes import route
from gpuslice.objects import names
from gpuslice.objects.pod import Fields
from gpuslice.objects.words import counted


class _Request(Fields):
    uid: str


class _Review(Fields):
    request: _Request


def uninstall_route(ticket_holders: Sized, scheduler: str, metrics: Metrics) -> web.RouteDef:
    async def review(call: _Review) -> tuple[str, object]:
        response: dict[str, Any] = {"uid": call.request.uid, "allowed": not ticket_holders}
        if ticket_holders:
            message = (
                f"without the agent, {counted(len(ticket_holders), 'pod')} with a ticket could "
                "never finish terminating. Delete those that this command lists, and uninstall "
                "again: kubectl get pods -A --field-selector "
                f"spec.schedulerName={scheduler}{names.TICKET_PROFILE}"
            )
            response["status"] = {"code": 403, "message": message}
        return review_of(response)

    return route("uninstall", _Review, review, metrics)
