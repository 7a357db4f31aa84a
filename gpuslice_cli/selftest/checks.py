"""Judges what the two pods report. Amounts are MiB."""

import bisect
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from gpuslice.gpus.selftest_check import Check, Outcome

# The watchdog's default, which covers what the limiter has to estimate.
TOLERANCE = 256
MOST_CONTEXT = 1024
MOST_POINTS_OFF = 5
_OUT_OF_MEMORY = 2
# The limiter needs a moment to notice a neighbour.
_SETTLING_MS, _LEAST_OVERLAP_MS = 2000, 3000

_REPORT_IT = "Report this as a bug, with the output of gpuslice selftest -o json."
_NO_LIMITER = (
    "The limiter is not in the container. Read the agent's log, and check its settings limiter "
    "and stateDir. The image must have glibc 2.17 or later."
)
_NO_HIP = (
    "The test needs HIP, which gpuslice's image does not include. Pass --image with a "
    "ROCm image that has python3, or --rocm-dir with the node's folder of ROCm."
)
_NO_DRIVER = (
    "Run gpuslice doctor, and check that the vendor's own tools work on the node. For NVIDIA, "
    "make the CDI spec anew after a change of driver."
)
_NO_SUCH_MEMORY = "Nothing is needed: programs cannot use this kind of memory on this GPU."
_NOT_MEASURED = (
    "The agent must share the host's PID namespace, and the driver must list processes. Until "
    "then the watchdog cannot keep limits on this node."
)


class Share(NamedTuple):
    memory: int
    cores: int


# They differ, so that a pod that sees its neighbour's limit fails.
SHARES = (Share(1536, 30), Share(2048, 70))


@dataclass(frozen=True)
class Report:
    """What the probe writes."""

    has_limiter: bool = False
    lacks_hip: bool = False
    error: str = ""
    kernel_error: str = ""
    sizes: list[int] = field(default_factory=list)
    # Before it allocated.
    free: int = 0
    got: int = 0
    held: int = 0
    refusal: int = 0
    progress: list[tuple[int, int]] = field(default_factory=list)
    # What it holds besides, in allocations that the driver may round up to twice their size.
    odd: int = 0
    # By kind of memory, what it got and the code of the refusal.
    kinds: dict[str, tuple[int, int]] = field(default_factory=dict)


class Observed(NamedTuple):
    share: Share
    report: Report
    # From outside. None is unknown.
    measured: int | None


def judge(pods: Sequence[Observed]) -> list[Check]:
    """Compute is judged only if the shares have cores."""
    if any(each.report.lacks_hip for each in pods):
        return [Check("start", "skipped", "neither the image nor the node has HIP", _NO_HIP)]
    if error := next((each.report.error for each in pods if each.report.error), ""):
        return [Check("start", "failed", f"a pod cannot use the GPU: {error}", _NO_DRIVER)]
    remedy = _REPORT_IT if all(each.report.has_limiter for each in pods) else _NO_LIMITER

    def of_both(name: str, rule: Callable[[Observed], tuple[bool, str]], remedy: str) -> Check:
        verdicts, details = zip(*map(rule, pods), strict=True)
        return _check(name, all(verdicts), "; ".join(details), remedy)

    checks = [
        Check("start", "passed", "two pods use the GPU"),
        of_both("limit", _sees_its_limit, remedy),
        of_both("allocation", _gets_its_limit, f"See what else uses the GPU. {_REPORT_IT}"),
        of_both("refusal", _is_refused, remedy),
        *(_holds_for(kind, pods, remedy) for kind in ("pools", "graphs")),
        of_both("measurement", _is_measured, _NOT_MEASURED),
    ]
    return [*checks, _split(pods[0], pods[1], remedy)] if pods[0].share.cores else checks


def _check(name: str, has_passed: bool, detail: str, remedy: str) -> Check:
    return Check(name, "passed", detail) if has_passed else Check(name, "failed", detail, remedy)


def _sees_its_limit(pod: Observed) -> tuple[bool, str]:
    seen = " and ".join(map(str, dict.fromkeys(pod.report.sizes)))
    return set(pod.report.sizes) == {pod.share.memory}, f"sees {seen} of {pod.share.memory} MiB"


def _gets_its_limit(pod: Observed) -> tuple[bool, str]:
    context = min(pod.report.sizes[0] - pod.report.free, MOST_CONTEXT)
    is_enough = pod.report.got + context >= pod.share.memory - TOLERANCE
    return is_enough, f"got {pod.report.got} of {pod.share.memory} MiB"


def _is_refused(pod: Observed) -> tuple[bool, str]:
    limit = pod.share.memory
    if pod.report.got > limit:
        return False, f"not refused past {limit} MiB"
    if pod.report.refusal != _OUT_OF_MEMORY:
        return False, f"refused with error {pod.report.refusal}, not for lack of memory"
    if (pod.measured or 0) > limit + TOLERANCE:
        return False, f"refused only at {pod.measured} of {limit} MiB"
    return True, f"refused at {limit} MiB"


def _holds_for(kind: str, pods: Sequence[Observed], remedy: str) -> Check:
    for pod in pods:
        got, refusal = pod.report.kinds[kind]
        if got > pod.share.memory:
            return Check(kind, "failed", f"not refused past {pod.share.memory} MiB", remedy)
        if refusal != _OUT_OF_MEMORY:
            outcome: Outcome = "failed" if got else "skipped"
            detail = f"the driver answers with error {refusal} after {got} MiB"
            return Check(kind, outcome, detail, remedy if got else _NO_SUCH_MEMORY)
    got_all = (f"{pod.report.kinds[kind][0]} of {pod.share.memory} MiB" for pod in pods)
    return Check(kind, "passed", f"refused after {' and '.join(got_all)}")


def _is_measured(pod: Observed) -> tuple[bool, str]:
    held = pod.report.held + pod.report.odd
    if pod.measured is None:
        return False, f"{held} MiB not measured"
    is_right = held <= pod.measured <= held + pod.report.odd + MOST_CONTEXT
    return is_right, f"{held} MiB and a context measured as {pod.measured}"


def _split(one: Observed, other: Observed, remedy: str) -> Check:
    if error := one.report.kernel_error or other.report.kernel_error:
        return Check("compute", "failed", f"a pod cannot run a kernel: {error}", _NO_DRIVER)
    part = part_of_work(one.report.progress, other.report.progress)
    if part is None:
        detail = "the pods did not work at the same time for long enough"
        return Check("compute", "failed", detail, "Run it again with more --seconds.")
    asked = 100 * one.share.cores / (one.share.cores + other.share.cores)
    detail = f"split {part:.0f} to {100 - part:.0f}, asked {one.share.cores} to {other.share.cores}"
    return _check("compute", abs(part - asked) <= MOST_POINTS_OFF, detail, remedy)


def part_of_work(one: Sequence[tuple[int, int]], other: Sequence[tuple[int, int]]) -> float | None:
    """Returns the first's percent of all work, in the time in which both ran."""
    if not one or not other:
        return None
    start, end = max(one[0][0], other[0][0]) + _SETTLING_MS, min(one[-1][0], other[-1][0])
    if end - start < _LEAST_OVERLAP_MS:
        return None
    first, second = (_done_by(end, each) - _done_by(start, each) for each in (one, other))
    return 100 * first / (first + second)


def _done_by(time: int, samples: Sequence[tuple[int, int]]) -> float:
    at = bisect.bisect_left(samples, time, key=lambda sample: sample[0])
    (before, done_before), (after, done_after) = samples[at - 1], samples[at]
    return done_before + (done_after - done_before) * (time - before) / (after - before)
