"""Tells each pending pod whether a node has been asked for, in a condition and an Event."""

import asyncio
import contextlib
import time
from collections.abc import Mapping
from datetime import UTC, datetime
from typing import NoReturn

from extender.autoscaling.planning.scale_up import ScalePlan
from extender.autoscaling.planning.setbacks import ANSWER_SECONDS
from extender.execution.requeue import Requeuer
from gpuslice.kube import paths
from gpuslice.kube.client import Api, ApiError
from gpuslice.kube.events import Events
from gpuslice.objects import names
from gpuslice.objects.node_rules import PodWithRules
from gpuslice.objects.pod_details import Condition
from gpuslice.scheduling.placer import Placer

_LOOK_SECONDS = 0.5
# A backlog of thousands must not flood the API server.
_WRITES_A_ROUND = 20
# The scheduler retries by itself when a node comes, but perhaps before the node had GPUs.
_REQUEUE_SECONDS = 3


class NodeRequests:
    def __init__(
        self,
        api: Api,
        placer: Placer,
        unbound: Mapping[str, PodWithRules],
        requeuer: Requeuer,
        events: Events,
    ) -> None:
        self._api, self._placer, self._unbound = api, placer, unbound
        self._requeuer, self._events = requeuer, events
        self.plan = ScalePlan()
        # By uid and node, when the pod is to be requeued. None: it has been.
        self._due: dict[tuple[str, str], float | None] = {}

    async def run(self) -> NoReturn:
        while True:
            await asyncio.sleep(_LOOK_SECONDS)
            plan, left = self.plan, _WRITES_A_ROUND
            await self._requeue_the_ready(plan)
            for uid in (*plan.pools, *plan.refusals):
                if not left:
                    break
                if (pod := self._pending(uid)) and uid not in plan.ready:
                    wanted, had = _condition(uid, plan), pod.condition(names.NODE_REQUESTED)
                    if (wanted.reason, wanted.message) != (had.reason, had.message):
                        left -= 1
                        with contextlib.suppress(ApiError):
                            await self._tell(pod, wanted)

    def _pending(self, uid: str) -> PodWithRules | None:
        """A write to a pod that has room would make its Binding fail."""
        return None if uid in self._placer.ledger.uids else self._unbound.get(uid)

    async def _requeue_the_ready(self, plan: ScalePlan) -> None:
        now = time.monotonic()
        self._due = {key: self._due.get(key, now + _REQUEUE_SECONDS) for key in plan.ready.items()}
        for key in [key for key, at in self._due.items() if at and at <= now][:_WRITES_A_ROUND]:
            self._due[key] = None
            if pod := self._pending(key[0]):
                await self._requeuer.requeue_pod(pod.metadata)

    async def _tell(self, pod: PodWithRules, condition: Condition) -> None:
        about, is_asked = pod.metadata, condition.status == "True"
        condition.last_transition_time = f"{datetime.now(UTC):%Y-%m-%dT%H:%M:%SZ}"
        await self._api.call(
            "PATCH",
            f"{paths.pod(about.namespace, about.name)}/status",
            {
                "metadata": {"resourceVersion": about.resource_version},
                "status": {"conditions": [condition]},
            },
            content_type="application/strategic-merge-patch+json",
        )
        reason = "GPUNodeRequested" if is_asked else "GPUNodeNotRequested"
        self._events.record("Pod", about, reason, condition.message, warning=not is_asked)


def _condition(uid: str, plan: ScalePlan) -> Condition:
    if refusal := plan.refusals.get(uid):
        message = f"No node is asked for, because {refusal.cause}"
        return Condition(names.NODE_REQUESTED, "False", refusal.reason, message)
    reason, message = "Requested", f"A node of the pool {plan.pools[uid]} has been asked for"
    if uid in plan.unanswered:
        reason = "Unanswered"
        message += f", but none came in {ANSWER_SECONDS // 60} minutes. gpuslice doctor may say why"
    return Condition(names.NODE_REQUESTED, "True", reason, message)
