"""The webhooks for Jobs and other workloads, which only warn."""

from collections.abc import Sequence

from aiohttp import web

from extender.admission.reviews import Review, Reviewed, Verdict, allowed, review_route
from extender.admission.rules.jobs import Job, PriorityClass, eviction_warnings
from extender.metrics.registry import Metrics
from gpuslice.explain.controllers import Controller, why_never_complete
from gpuslice.kube.mirror import Store
from gpuslice.requests.main_container import matches
from gpuslice.requests.other_gangs import SIZES, TOPOLOGIES
from gpuslice.scheduling.state.cluster_state import ClusterState


class _Request(Reviewed):
    object: Job
    namespace: str = ""


class _WorkloadRequest(Reviewed):
    object: Controller


def job_route(state: ClusterState, classes: Store[PriorityClass], metrics: Metrics) -> web.RouteDef:
    async def review(request: _Request) -> Verdict:
        if not state.rules.preempts:
            return allowed()
        lends = request.namespace in state.ledger.teams.tree.lenders
        known = classes.by_uid.values()
        return allowed(warnings=eviction_warnings(request.object, known, lends=lends))

    return review_route("admit-job", Review[_Request], review, metrics)


def workload_route(taken_over: Sequence[str], metrics: Metrics) -> web.RouteDef:
    async def review(request: _WorkloadRequest) -> Verdict:
        workload, warnings = request.object, why_never_complete(request.object)
        ours = [t for t in workload.templates if matches(t.spec.scheduler_name, taken_over)]
        for key in workload.metadata.annotations.keys() & {*SIZES, *TOPOLOGIES}:
            if ours and not any(key in template.metadata.annotations for template in ours):
                warnings.append(
                    f"gpuslice places these pods, and does not read {key} on a {workload.kind}. "
                    "Put it on the pod template"
                )
        return allowed(warnings=warnings)

    return review_route("admit-workload", Review[_WorkloadRequest], review, metrics)
