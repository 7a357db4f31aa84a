"""Reads what sets a gang's size besides its pods: its PodGroup, and members that have succeeded."""

from gpuslice.kube import paths
from gpuslice.kube.client import Api, ignoring
from gpuslice.kube.watch import list_all
from gpuslice.objects.pod import Fields, Metadata, Object
from gpuslice.requests.gangs import run_of


class _Version(Fields):
    version: str


class _ApiGroup(Fields):
    versions: list[_Version] = []


class _Resource(Fields):
    name: str


class _Resources(Fields):
    resources: list[_Resource] = []


class _JobStatus(Fields):
    succeeded: int = 0


class _Job(Object):
    status: _JobStatus | None = None


async def path_of_pod_groups(api: Api, api_group: str) -> str:
    """Returns that of all namespaces in a version that the cluster serves, or nothing."""
    found = await api.find(f"/apis/{api_group}", _ApiGroup) or _ApiGroup()
    for served in found.versions:
        prefix = f"/apis/{api_group}/{served.version}"
        listed = await api.find(prefix, _Resources) or _Resources()
        if any(resource.name == "podgroups" for resource in listed.resources):
            return f"{prefix}/podgroups"
    return ""


async def successes_in_run_of(api: Api, pod: Metadata) -> int:
    """A Job goes on counting the Pods that have been deleted, but it counts a moment later."""
    query = {"labelSelector": run_of(pod), "fieldSelector": "status.phase=Succeeded"}
    listed = await list_all(api, paths.namespaced(pod.namespace, "pods"), Object, query)
    # A pod that is told to end may well exit with 0.
    count = sum(not done.metadata.deletion_timestamp for done in listed)
    if (owner := pod.controller) and owner.kind == "Job" and owner.uid in run_of(pod):
        jobs = paths.namespaced(pod.namespace, "jobs", "/apis/batch/v1")
        with ignoring(403):
            job = await api.find(paths.named(jobs, owner.name), _Job)
            if job and job.status and job.metadata.uid == owner.uid:
                return max(count, job.status.succeeded)
    return count
