"""Stops helm uninstall while pods hold tickets, which the kubelet can give back only to an agent.

Helm first creates the chart's pre-delete hook, which is an empty ConfigMap, and this refuses it.
Unlike a Job, that needs no image, so a broken installation can still be removed.
"""

from collections.abc import Sized

from aiohttp import web

from extender.admission.reviews import Review, Reviewed, Verdict, allowed, refused, review_route
from extender.metrics.registry import Metrics
from gpuslice.objects import names
from gpuslice.objects.words import counted


def uninstall_route(ticket_holders: Sized, scheduler: str, metrics: Metrics) -> web.RouteDef:
    async def judge(_: Reviewed) -> Verdict:
        message = (
            f"without the agent, {counted(len(ticket_holders), 'pod')} with a ticket could "
            "never finish terminating. Delete those that this command lists, and uninstall "
            "again: kubectl get pods -A --field-selector "
            f"spec.schedulerName={scheduler}{names.TICKET_PROFILE}"
        )
        return refused(403, message) if ticket_holders else allowed()

    return review_route("uninstall", Review[Reviewed], judge, metrics)
