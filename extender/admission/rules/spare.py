"""What admission does to a spare pod, so that Kubernetes too lets it go first."""

from typing import Any

from gpuslice.objects import names
from gpuslice.objects.pod import Pod
from gpuslice.requests.compute_priority import stated_priority
from gpuslice.requests.spare import GRACE_SECONDS, PRIORITY, conflict_with
from gpuslice.requests.statements import Warn
from gpuslice.requests.syntax import wants_limiter


def spare_patch(pod: Pod, warn: Warn, *, in_gang: bool) -> list[dict[str, Any]]:
    """Raises RequestError."""
    spec, annotations = pod.spec, pod.metadata.annotations
    if in_gang:
        raise conflict_with("a gang", "its node evicts it alone")
    if not wants_limiter(annotations):
        raise conflict_with(f'{names.LIMITER}: "off"', "it could take what others are using")
    if stated_priority(annotations) not in (None, "low"):
        warn(f"{names.COMPUTE_PRIORITY} is ignored: that of a spare pod is low")
    fields: dict[str, object] = {}
    if spec.priority_class_name != names.SPARE_CLASS:
        if spec.priority_class_name:
            warn(f"priorityClassName is ignored: that of a spare pod is {names.SPARE_CLASS}")
        fields = {
            "priorityClassName": names.SPARE_CLASS,
            "priority": PRIORITY,
            "preemptionPolicy": "Never",
        }
    if spec.termination_grace_period_seconds > GRACE_SECONDS:
        fields["terminationGracePeriodSeconds"] = GRACE_SECONDS
    return [{"op": "add", "path": f"/spec/{key}", "value": value} for key, value in fields.items()]
