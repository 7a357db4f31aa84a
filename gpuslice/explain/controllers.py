"""Tells when a workload's controller can never make enough pods for their gang."""

import contextlib
from collections import Counter
from collections.abc import Iterator
from typing import Any

import msgspec

from gpuslice.gpus.request import RequestError
from gpuslice.objects import names
from gpuslice.objects.pod import Fields, Object
from gpuslice.requests.gangs import LEADER_WORKER_SET, size_in


class _PodSpec(Fields):
    scheduler_name: str = ""


class Template(Object):
    spec: _PodSpec = msgspec.field(default_factory=_PodSpec)

    @property
    def gang(self) -> str:
        return self.metadata.annotations.get(names.GANG, "").strip()

    @property
    def size(self) -> int:
        """Returns 0 if it states none that is clear."""
        with contextlib.suppress(KeyError, RequestError):
            return size_in(names.GANG_SIZE, self.metadata.annotations[names.GANG_SIZE])
        return 0


class _Group(Fields):
    size: int = 1
    leader_template: Template | None = None
    worker_template: Template = msgspec.field(default_factory=Template)


class _ReplicatedJob(Fields):
    template: "Controller"
    name: str = ""
    replicas: int = 1
    depends_on: list[dict[str, Any]] = []


class _Spec(Fields):
    template: Template = msgspec.field(default_factory=Template)
    replicas: int = 1
    pod_management_policy: str = ""
    parallelism: int = 1
    completions: int | None = None
    job_template: "Controller | None" = None
    replicated_jobs: list[_ReplicatedJob] = []
    leader_worker_template: _Group | None = None
    # A JobSet has an object, and a LeaderWorkerSet a word.
    startup_policy: str | dict[str, Any] = ""

    @property
    def pods_at_once(self) -> int:
        return min(self.parallelism, self.completions or self.parallelism)


class Controller(Object):
    """Has the fields of all the kinds that are judged."""

    kind: str = ""
    spec: _Spec = msgspec.field(default_factory=_Spec)

    @property
    def templates(self) -> list[Template]:
        spec = self.spec
        if group := spec.leader_worker_template:
            return [group.leader_template or group.worker_template, group.worker_template]
        jobs = [job.template for job in spec.replicated_jobs] or [spec.job_template or self]
        return [job.spec.template for job in jobs]


def why_never_complete(workload: Controller) -> list[str]:
    """Returns a warning for each field that must change."""
    spec = workload.spec
    if workload.kind in ("Deployment", "ReplicaSet", "StatefulSet"):
        causes = _of_replicas(workload)
    elif workload.kind in ("Job", "CronJob"):
        job, path = (
            (spec.job_template, "spec.jobTemplate.") if spec.job_template else (workload, "")
        )
        causes = _of_job(job.spec, f"{path}spec")
    elif workload.kind == "JobSet":
        causes = _of_job_set(spec)
    elif spec.leader_worker_template:
        causes = _of_groups(workload, spec.leader_worker_template)
    else:
        return []
    return [f"its gang can never start, since {cause}" for cause in dict.fromkeys(causes)]


def _too_few(field: str, count: int, size: int) -> str:
    return f"{field} is {count} and {names.GANG_SIZE} is {size}. Make the two agree"


def _of_replicas(workload: Controller) -> Iterator[str]:
    spec, template = workload.spec, workload.spec.template
    # Other controllers may make the rest of a gang that has a name.
    if template.gang and spec.replicas < template.size:
        return
    if 0 < spec.replicas < template.size:
        yield _too_few("spec.replicas", spec.replicas, template.size)
    if (
        workload.kind == "StatefulSet"
        and spec.pod_management_policy != "Parallel"
        and template.size > 1
    ):
        yield (
            "each pod is made only once the last is ready. "
            "Create the StatefulSet with spec.podManagementPolicy: Parallel"
        )


def _of_job(spec: _Spec, path: str) -> Iterator[str]:
    size = 0 if spec.template.gang else spec.template.size
    for field, count in (("parallelism", spec.parallelism), ("completions", spec.completions)):
        if count and count < size:
            yield _too_few(f"{path}.{field}", count, size)


def _of_job_set(spec: _Spec) -> Iterator[str]:
    policy = spec.startup_policy
    is_in_order = isinstance(policy, dict) and policy.get("startupPolicyOrder") == "InOrder"
    # By the name of a gang, the pods of the first of its Jobs, and those that come with them.
    sizes, first, late = Counter[str](), Counter[str](), dict[str, str]()
    for index, job in enumerate(spec.replicated_jobs):
        own, path = job.template.spec, f"spec.replicatedJobs[{index}]"
        yield from _of_job(own, f"{path}.template.spec")
        if not (gang := own.template.gang):
            continue
        if gang in first and is_in_order:
            late[gang] = "spec.startupPolicy"
        elif any(_gang_of_job(spec, other.get("name")) == gang for other in job.depends_on):
            late[gang] = f"{path}.dependsOn"
        else:
            first[gang] += job.replicas * own.pods_at_once
        sizes[gang] = max(sizes[gang], own.template.size)
    for gang, field in late.items():
        if first[gang] < sizes[gang]:
            yield f"some members are made only once others run. Remove {field}"


def _gang_of_job(spec: _Spec, name: object) -> str:
    return next(
        (job.template.spec.template.gang for job in spec.replicated_jobs if job.name == name), ""
    )


def _of_groups(workload: Controller, group: _Group) -> Iterator[str]:
    leader, worker = workload.templates
    size, count = (
        max(leader.size, worker.size),
        bool(leader.size) + bool(worker.size) * (group.size - 1),
    )
    if size < 2 or leader.gang or worker.gang:
        return
    if count < size <= group.size:
        lacking = "workerTemplate" if leader.size else "leaderTemplate"
        yield f"only some of its pods are members. Put {names.GANG_SIZE} on the {lacking} too"
    elif count < size:
        yield _too_few("spec.leaderWorkerTemplate.size", group.size, size)
    exclusive = f"{LEADER_WORKER_SET}exclusive-topology"
    if leader.size and workload.spec.startup_policy == "LeaderReady":
        yield "the workers wait for the leader to be ready. Set spec.startupPolicy: LeaderCreated"
    if leader.size and exclusive in workload.metadata.annotations:
        yield (
            "the workers are made only once the leader has a node. "
            f"Replace {exclusive} with {names.GANG_WITHIN} on the templates"
        )
