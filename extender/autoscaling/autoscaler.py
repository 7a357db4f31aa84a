"""Keeps the placeholder pods as the plan wants them."""

import asyncio
import logging
import time
from collections import Counter
from typing import NoReturn

from extender.autoscaling.node_requests import NodeRequests
from extender.autoscaling.planning.placeholders import Landings, Manifest, changes_for, has_landed
from extender.autoscaling.planning.scale_up import ScalePlan, ScaleUp
from extender.execution.pacing import result_in_slices
from extender.execution.requeue import Requeuer
from extender.metrics.autoscaling import AutoscalingMetrics
from gpuslice.autoscaling.pools import Pools
from gpuslice.kube import paths
from gpuslice.kube.client import Api, ApiError, ignoring
from gpuslice.kube.events import Events
from gpuslice.kube.mirror import Store
from gpuslice.objects import names
from gpuslice.objects.node_rules import PodWithRules
from gpuslice.objects.pod import Object, Owner, Pod
from gpuslice.objects.resources import PODS
from gpuslice.runtime.program import for_each, running
from gpuslice.runtime.yamlfile import FollowedFile
from gpuslice.scheduling.placer import Placer

log = logging.getLogger(__name__)

# While pods are pending it must be quicker than Karpenter, which waits a second before it acts.
_BUSY_SECONDS, _IDLE_SECONDS = 0.25, 1
# Of this process's time.
_PART = 0.1
_AT_ONCE = 8
# Before a placeholder that was refused, or that failed on its node, is made again.
_RETRY_SECONDS = 10


class Autoscaler:
    def __init__(
        self,
        api: Api,
        placer: Placer,
        pools: FollowedFile[Pools],
        namespace: str,
        requeuer: Requeuer,
        events: Events,
        metrics: AutoscalingMetrics,
        nodes_listed: asyncio.Event,
    ) -> None:
        self._api, self._placer, self._pools, self._metrics = api, placer, pools, metrics
        self._namespace, self._nodes_listed = namespace, nodes_listed
        self._path = paths.namespaced(namespace, "pods")
        self._unbound, self._own = Store(PodWithRules), Store(PodWithRules)
        self._landings = Landings(placer.facts)
        self._requests = NodeRequests(api, placer, self._unbound.by_uid, requeuer, events)
        self._not_before: dict[str, float] = {}

    @property
    def plan(self) -> ScalePlan:
        return self._requests.plan

    async def run(self) -> NoReturn:
        unbound = self._unbound.follow(self._api, paths.PODS, f"spec.nodeName=,{paths.UNFINISHED}")
        scale_up, landed = ScaleUp(self._placer), set[str]()
        try:
            async with running(
                unbound, self._own.follow(self._api, self._path), self._requests.run()
            ):
                for listed in (self._unbound.synced, self._own.synced, self._nodes_listed):
                    await listed.wait()
                while True:
                    self._pools.refresh()
                    landed = await self._act(scale_up, self._pools.content, landed)
                    await asyncio.sleep(_BUSY_SECONDS if self._unbound.by_uid else _IDLE_SECONDS)
        finally:
            self._metrics.clear()
            self._requests.plan = ScalePlan()

    async def _act(self, scale_up: ScaleUp, pools: Pools, landed_before: set[str]) -> set[str]:
        """Takes and gives the uids of the placeholders that have landed."""
        own = self._own.by_uid.values()
        present = [pod for pod in own if pod.metadata.labels.get(names.PLACEHOLDER) == "true"]
        landed = {pod.metadata.uid: pod.spec.node_name for pod in present if has_landed(pod)}
        nodes = {node for uid, node in landed.items() if uid not in landed_before}
        unbound = list(self._unbound.by_uid.values())
        steps = scale_up.plan(pools, unbound, nodes, time.monotonic(), time.time())
        plan = await result_in_slices(steps, _PART)
        counts = scale_up.nodes.counts()
        self._requests.plan = plan
        self._metrics.show(pools, counts, plan)
        try:
            await self._apply(plan, pools, present, counts)
        except ApiError as error:
            log.warning("cannot keep the placeholder pods: %s", error)
            await asyncio.sleep(_IDLE_SECONDS)
        return set(landed)

    async def _apply(
        self, plan: ScalePlan, pools: Pools, present: list[PodWithRules], counts: Counter[str]
    ) -> None:
        now = time.monotonic()
        self._not_before = {name: at for name, at in self._not_before.items() if at > now}
        full = {name for name, pool in pools.by_name.items() if counts[name] >= pool.max_nodes}
        changes = self._landings.defer(changes_for(plan, pools, present, full), present, now)
        changes = changes._replace(created=list(filter(self._is_due, changes.created)))
        await for_each(changes.withdrawn, self._delete, _AT_ONCE)
        if changes.created:
            # When it is deleted, so are they. That covers an uninstall, with no extender left.
            name = names.AUTOSCALING_CONFIG_MAP
            about = (await self._api.get(paths.config_map(self._namespace, name), Object)).metadata
            owner = Owner("ConfigMap", name, about.uid, "v1", controller=True)
            await for_each(changes.created, lambda pod: self._create(pod, owner), _AT_ONCE)
        await for_each(changes.released, self._delete, _AT_ONCE)

    def _is_due(self, pod: Manifest) -> bool:
        """A placeholder never takes a node's last place for a pod."""
        facts, node = self._placer.facts, pod["spec"].get("nodeName")
        if node and (node not in facts.limits or facts.free_on(node).get(PODS, 0) < 2):
            return False
        return pod["metadata"]["name"] not in self._not_before

    async def _create(self, pod: Manifest, owner: Owner) -> None:
        pod["metadata"]["ownerReferences"] = [owner]
        try:
            await self._api.call("POST", self._path, pod)
        except ApiError as error:
            if not error.refused:
                raise
            if error.status != 409:
                name = pod["metadata"]["name"]
                log.warning("cannot create the placeholder %s: %s", name, error)
                self._metrics.placeholders_refused += 1
                self._not_before[name] = time.monotonic() + _RETRY_SECONDS

    async def _delete(self, pod: Pod) -> None:
        about = pod.metadata
        if pod.finished:
            self._not_before[about.name] = time.monotonic() + _RETRY_SECONDS
        options = {"gracePeriodSeconds": 0, "preconditions": {"uid": about.uid}}
        with ignoring(404, 409):
            await self._api.call("DELETE", paths.named(self._path, about.name), options)
