"""Warns the pods that are near their idle timeout, and then evicts them."""

import logging
import time
from collections.abc import Sequence
from typing import NoReturn

from gpuslice.kube import paths
from gpuslice.kube.client import Api, ApiError
from gpuslice.kube.events import Events
from gpuslice.kube.eviction import Eviction, Outcome, evict
from gpuslice.objects import names
from gpuslice.objects.durations import written_duration
from gpuslice.objects.pod import Metadata, Object, Pod
from gpuslice.requests.idle_timeout import LONGEST_GRACE_SECONDS, stated_timeout, waits_until_needed
from gpuslice.runtime.program import running
from nodeagent.core.idle_clock import notice_seconds
from nodeagent.loops.idle.gangs import least_idle_seconds, other_members, why_not_all
from nodeagent.loops.idle.timers import IdleTimers, Timer
from nodeagent.metrics import IdleCounters

log = logging.getLogger(__name__)

_LONGEST_RETRY_SECONDS = 60
_QUIET_SECONDS = 600


class IdleEvictor:
    def __init__(
        self, api: Api, events: Events, timers: IdleTimers, counters: IdleCounters
    ) -> None:
        self._api, self._events, self._timers, self._counters = api, events, timers, counters

    async def run(self) -> NoReturn:
        async with running(self._timers.namespaces.run(self._api)):
            while True:
                await self._timers.advanced.wait()
                self._timers.advanced.clear()
                await self.act()

    async def act(self) -> None:
        for timer in list(self._timers.by_uid.values()):
            about = timer.pod.metadata
            self._name_faults(timer)
            timer.clock.keep_to(timeouts := self._timers.timeouts_of(about))
            is_over = bool(timer.clock.expired(timeouts))
            could_stay = bool(timer.gang) or self._timers.waits_until_needed(about)
            timer.is_offered &= is_over and could_stay
            timer.is_kept_by_gang &= bool(timer.clock.seconds)
            timer.refusal = timer.refusal if is_over else None
            is_due = (timer.clock.unwarned(timeouts) or is_over) and not timer.is_offered
            if not is_due or timer.is_evicted or time.monotonic() < timer.retry_at:
                continue
            try:
                is_done = not self._is_idle(timer) or await self._act_on(timer)
            except ApiError as error:
                log.warning("the idle pod %s stays for now: %s", timer.pod.full_name, error)
                is_done = False
            except Exception:
                # One pod must not end the agent.
                log.exception("cannot handle the idle pod %s", timer.pod.full_name)
                is_done = False
            if not is_done:
                pause = min(notice_seconds(min(timeouts)), _LONGEST_RETRY_SECONDS)
                timer.retry_at = time.monotonic() + pause

    async def _act_on(self, timer: Timer) -> bool:
        """Returns False if it is to be tried again later."""
        clock, own = timer.clock, timer.pod.metadata
        members = await other_members(self._api, own, timer.gang) if timer.gang else []
        if not members:
            timer.is_kept_by_gang = False
        else:
            shortest = min(self._timers.timeouts_of(own), default=0)
            others = await least_idle_seconds(self._api, own, shortest, members)
            timer.is_kept_by_gang = others is None or others < shortest - notice_seconds(shortest)
            if others is None:
                log.warning("%s stays, as the use of its gang is unknown", timer.pod.full_name)
                return False
            clock.follow_gang(others)
        # The watch may lag behind a timeout that has been taken back.
        path = paths.named(paths.NAMESPACES, timer.pod.metadata.namespace)
        namespace = (await self._api.get(path, Object)).metadata
        sources = {
            seconds: source
            for about, source in ((timer.pod.metadata, "its"), (namespace, "its namespace's"))
            if (seconds := stated_timeout(about).seconds)
        }
        if not self._is_idle(timer):
            return True
        pods = (timer.pod, *members)
        can_stay = any(waits_until_needed((pod.metadata, namespace)) for pod in pods)
        if timeout := clock.expired(sources):
            if can_stay and not own.deletion_timestamp:
                timer.is_offered = True
                return True
            # One that is terminating has left its gang already.
            rest = [] if own.deletion_timestamp else members
            return await self._evict_all(timer, rest, _cause(timer, timeout, sources[timeout]))
        if not (unwarned := clock.unwarned(sources)):
            return sources.keys() == self._timers.timeouts_of(timer.pod.metadata)
        timeout, left = min(unwarned), written_duration(max(clock.seconds_left(unwarned), 1))
        fate = f"It will be evicted in {left} unless it uses its GPU"
        if can_stay:
            fate = f"Unless it uses its GPU within {left}, it can be evicted for a pending pod"
        message = f"{_cause(timer, timeout, sources[timeout])}. {fate}"
        if not await self._events.record_now("Pod", timer.pod.metadata, "GPUIdle", message):
            return False
        clock.note_warning(unwarned)
        self._counters.warnings.inc()
        return True

    async def _evict_all(self, timer: Timer, members: Sequence[Pod], cause: str) -> bool:
        """The pod itself goes last, so that its timer finishes what a failure has cut short."""
        refusal = await why_not_all(self._api, [*members, timer.pod]) if members else None
        for member in members:
            refusal = refusal or await self._evict(
                member, "The pod's gang has been idle for its timeout"
            )
        refusal = refusal or await self._evict(timer.pod, cause)
        timer.is_evicted, timer.refusal, now = not refusal, refusal, time.monotonic()
        if refusal:
            self._counters.evictions.labels("refused").inc()
            if timer.refusal_said_at is None or now - timer.refusal_said_at > _QUIET_SECONDS:
                timer.refusal_said_at = now
                message = f"{cause}. But it cannot be evicted: {refusal.cause}"
                self._events.record("Pod", timer.pod.metadata, "GPUEvictionRefused", message)
        return not refusal

    async def _evict(self, pod: Pod, cause: str) -> Eviction | None:
        """Returns the refusal, if the pod stays."""
        grace = min(pod.spec.termination_grace_period_seconds, LONGEST_GRACE_SECONDS)
        eviction = await evict(
            self._api, pod.metadata, grace_seconds=grace, timeout_seconds=self._timers.stale_seconds
        )
        if eviction.outcome is Outcome.EVICTED:
            self._counters.evictions.labels("evicted").inc()
            self._events.record("Pod", pod.metadata, "GPUIdleEvicted", f"{cause}. It is evicted")
            if timer := self._timers.by_uid.get(pod.metadata.uid):
                timer.is_evicted = True
        return None if eviction.is_done else eviction

    def _is_idle(self, timer: Timer) -> bool:
        return self._timers.by_uid.get(timer.pod.metadata.uid) is timer and timer.clock.is_idle_at(
            time.monotonic(), self._timers.stale_seconds
        )

    def _name_faults(self, timer: Timer) -> None:
        pod = timer.pod.metadata
        namespace = self._timers.namespaces.get(pod.namespace) or Metadata()
        faults = stated_timeout(pod).fault, stated_timeout(namespace).fault
        if faults == timer.faults_said:
            return
        timer.faults_said = faults
        of_pod, of_namespace = faults
        for kind, about, whose, fault in (
            ("Pod", pod, "pod", of_pod),
            ("Pod", pod, "namespace", of_namespace),
            ("Namespace", namespace, "namespace", of_namespace),
        ):
            if fault:
                is_action = fault.startswith(names.IDLE_ACTION)
                outcome = "action counts as when-needed" if is_action else "timeout is ignored"
                message = f"The {whose}'s idle {outcome}. {fault}"
                self._events.record_once("v1", kind, about, "GPUIdleTimeoutUnclear", message)


def _cause(timer: Timer, timeout: int, source: str) -> str:
    return (
        f"The pod has used no GPU compute for {written_duration(timer.clock.seconds)}, "
        f"and {source} {names.IDLE_TIMEOUT} is {written_duration(timeout)}"
    )
