"""Whose launches go first on a GPU."""

import contextlib
from typing import Literal

from gpuslice.gpus.request import RequestError
from gpuslice.objects import names
from gpuslice.objects.pod import Pod
from gpuslice.objects.resources import number_in
from gpuslice.objects.units import truth_in
from gpuslice.requests.admission_record import admission_record, gpu_limits
from gpuslice.requests.statements import stated_word

ComputePriority = Literal["high", "normal", "low"]
_PRIORITIES: dict[str, ComputePriority] = {"high": "high", "normal": "normal", "low": "low"}


def stated_priority(annotations: dict[str, str]) -> ComputePriority | None:
    """Raises RequestError."""
    return stated_word(annotations, names.COMPUTE_PRIORITY, _PRIORITIES.get, "unknown priority")


def compute_priority(pod: Pod, container: str) -> ComputePriority:
    if truth_in(pod.metadata.annotations.get(names.SPARE, "")):
        return "low"
    with contextlib.suppress(RequestError):
        if stated := stated_priority(pod.metadata.annotations):
            return stated
        limits = gpu_limits(pod, admission_record(pod)).get(container, {})
        if names.HAMI_PRIORITY in limits:
            return "low" if number_in(limits[names.HAMI_PRIORITY]) else "high"
    return "normal"
