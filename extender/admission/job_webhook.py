"""The webhook for Jobs and CronJobs, which only warns."""

from aiohttp import web

from extender.admission.reviews import Review, Reviewed, Verdict, allowed, review_route
from extender.admission.rules.jobs import Job, PriorityClass, eviction_warnings
from extender.metrics.registry import Metrics
from gpuslice.kube.mirror import Store
from gpuslice.scheduling.state.cluster_state import ClusterState


class _Request(Reviewed):
    object: Job
    namespace: str = ""


def job_route(state: ClusterState, classes: Store[PriorityClass], metrics: Metrics) -> web.RouteDef:
    async def review(request: _Request) -> Verdict:
        if not state.rules.preempts:
            return allowed()
        lends = request.namespace in state.ledger.teams.tree.lenders
        known = classes.by_uid.values()
        return allowed(warnings=eviction_warnings(request.object, known, lends=lends))

    return review_route("admit-job", Review[_Request], review, metrics)
