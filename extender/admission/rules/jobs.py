"""Warns of a Job that evictions would fail, since Kubernetes counts each as a pod's failure."""

from collections.abc import Collection

import msgspec

from gpuslice.objects import names
from gpuslice.objects.pod import Fields, Object
from gpuslice.objects.units import truth_in

# Kubernetes' default. With more than that for each pod, evictions hardly matter.
_BACKOFF_LIMIT = 6
_RULE = '{action: Ignore, onPodConditions: [{type: DisruptionTarget, status: "True"}]}'


class PriorityClass(Object):
    value: int = 0
    global_default: bool = False
    preemption_policy: str = ""


class _Condition(Fields):
    type: str = ""
    status: str = "True"


class _Rule(Fields):
    action: str = ""
    on_pod_conditions: list[_Condition] | None = None


class _Policy(Fields):
    rules: list[_Rule] | None = None


class _PodSpec(Fields):
    restart_policy: str = ""
    priority_class_name: str = ""


class _Template(Object):
    spec: _PodSpec = msgspec.field(default_factory=_PodSpec)


class _Spec(Fields):
    template: _Template = msgspec.field(default_factory=_Template)
    parallelism: int = 1
    completions: int | None = None
    backoff_limit: int | None = None
    backoff_limit_per_index: int | None = None
    pod_failure_policy: _Policy = msgspec.field(default_factory=_Policy)
    # Only a CronJob has this.
    job_template: "Job | None" = None


class Job(Fields):
    spec: _Spec = msgspec.field(default_factory=_Spec)


def eviction_warnings(job: Job, classes: Collection[PriorityClass], *, lends: bool) -> list[str]:
    """Takes a Job or a CronJob, and whether its namespace can be reclaimed from."""
    spec = (job.spec.job_template or job).spec
    pod, rules = spec.template.spec, spec.pod_failure_policy.rules or []
    ignored = [c for rule in rules if rule.action == "Ignore" for c in rule.on_pod_conditions or ()]
    if _Condition("DisruptionTarget") in ignored or not (limit := _tight_limit(spec)):
        return []
    is_spare = truth_in(spec.template.metadata.annotations.get(names.SPARE, ""))
    if not (lends or is_spare or _can_be_preempted(pod.priority_class_name, classes)):
        return []
    place = "spec.jobTemplate.spec" if job.spec.job_template else "spec"
    remedy = f"put this in {place}: podFailurePolicy: {{rules: [{_RULE}]}}"
    if rules:
        remedy = f"put this first in {place}.podFailurePolicy.rules: {_RULE}"
    if pod.restart_policy == "OnFailure":
        remedy = f"set restartPolicy: Never, which the policy needs, and {remedy}"
    return [
        f"the Job's GPU pods can be {'reclaimed' if lends else 'preempted'}, and each eviction "
        f"counts against its {limit}. To keep the Job from failing, {remedy}"
    ]


def _tight_limit(spec: _Spec) -> str:
    """Returns the limit that evictions could use up, in words, or nothing."""
    total, per_index = spec.backoff_limit, spec.backoff_limit_per_index
    if per_index is not None and per_index <= _BACKOFF_LIMIT:
        return f"backoffLimitPerIndex of {per_index}"
    # The API server fills in no defaults for a CronJob.
    if total is None and per_index is None:
        total = _BACKOFF_LIMIT
    pods = max(min(spec.parallelism, spec.completions or spec.parallelism), 1)
    is_tight = total is not None and total <= _BACKOFF_LIMIT * pods
    return f"backoffLimit of {total}" if is_tight else ""


def _can_be_preempted(class_name: str, classes: Collection[PriorityClass]) -> bool:
    default = min((c.value for c in classes if c.global_default), default=0)
    own = next((c.value for c in classes if c.metadata.name == class_name), default)
    rivals = [
        rival.value
        for rival in classes
        if rival.preemption_policy != "Never"
        and not rival.metadata.name.startswith(("system-", names.SELFTEST))
    ]
    # With no default class, a pod that names none has the priority 0, and preempts.
    if not any(c.global_default for c in classes):
        rivals.append(0)
    return any(value > own for value in rivals)
