"""Ends pods through the Eviction API, which honours disruption budgets, or else past it."""

import enum
from datetime import UTC, datetime
from typing import NamedTuple

from gpuslice.kube import paths
from gpuslice.kube.client import Api, ApiError
from gpuslice.objects.pod import Metadata

_BY_CONDITION_TYPE = "application/strategic-merge-patch+json"


class Outcome(enum.Enum):
    # In a dry run, it would have been.
    EVICTED = enum.auto()
    # The pod no longer exists, though another may have its name.
    GONE = enum.auto()
    # The pod stays. The status 429 means that a later try may succeed.
    REFUSED = enum.auto()
    # The eviction may have taken effect, or may still.
    UNKNOWN = enum.auto()


class Eviction(NamedTuple):
    outcome: Outcome
    # The API server's words and status, unless the pod was evicted. Status 0 is no answer.
    cause: str = ""
    status: int = 0

    @property
    def is_done(self) -> bool:
        return self.outcome in (Outcome.EVICTED, Outcome.GONE)

    @property
    def is_for_a_budget(self) -> bool:
        """Tells whether a disruption budget is the cause of a refusal."""
        words = self.cause.replace(" ", "").lower()
        return self.outcome is Outcome.REFUSED and "disruptionbudget" in words


async def evict(
    api: Api,
    pod: Metadata,
    *,
    dry_run: bool = False,
    grace_seconds: int | None = None,
    timeout_seconds: float = 10,
) -> Eviction:
    """Asks once. The server gives up after the timeout, so that no eviction lands much later."""
    grace = {} if grace_seconds is None else {"gracePeriodSeconds": grace_seconds}
    body = {
        "apiVersion": "policy/v1",
        "kind": "Eviction",
        "metadata": {"name": pod.name, "namespace": pod.namespace},
        "deleteOptions": {"preconditions": {"uid": pod.uid}, **grace},
    }
    query = {"timeout": f"{timeout_seconds:.0f}s"} | ({"dryRun": "All"} if dry_run else {})
    try:
        await api.call("POST", f"{paths.pod(pod.namespace, pod.name)}/eviction", body, query=query)
    except ApiError as error:
        return Eviction(_outcome_of(error), str(error), error.status)
    return Eviction(Outcome.EVICTED)


async def delete_past_budgets(api: Api, pod: Metadata, *, dry_run: bool = False) -> Eviction:
    """Marks the pod as an eviction would, so that a Job's podFailurePolicy can tell."""
    path, query = paths.pod(pod.namespace, pod.name), {"timeout": "10s"}
    condition = {"type": "DisruptionTarget", "status": "True", "reason": "ReclaimedByGpuslice"}
    # With no time, the disruption controller takes it for stale, and sets it to False at once.
    condition["lastTransitionTime"] = f"{datetime.now(UTC):%Y-%m-%dT%H:%M:%SZ}"
    marked = {"metadata": {"uid": pod.uid}, "status": {"conditions": [condition]}}
    options = {"preconditions": {"uid": pod.uid}, "dryRun": ["All"] if dry_run else []}
    try:
        if not dry_run:
            await api.call("PATCH", f"{path}/status", marked, content_type=_BY_CONDITION_TYPE)
        await api.call("DELETE", path, options, query=query)
    except ApiError as error:
        return Eviction(_outcome_of(error), str(error), error.status)
    return Eviction(Outcome.EVICTED)


def _outcome_of(error: ApiError) -> Outcome:
    cause = str(error)
    # A 404 can also be for a budget that was deleted meanwhile, and a 409 for a pod or a budget
    # that kept changing.
    if error.status == 404 and not cause.startswith("poddisruptionbudgets"):
        return Outcome.GONE
    if error.status == 409 and "UID in" in cause:
        return Outcome.GONE
    # A pod that two budgets select gets the status 500 for as long as they do.
    if error.refused or (error.status == 500 and "PodDisruptionBudget" in cause):
        return Outcome.REFUSED
    return Outcome.UNKNOWN
