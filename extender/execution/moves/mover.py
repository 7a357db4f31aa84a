"""Evicts the pod of a move once its room is reserved and recorded, and sees the move through."""

import contextlib
import logging
import time
from collections.abc import Awaitable, Callable, Container, Sequence

import msgspec

from extender.execution.moves.record import MoveRecord
from extender.execution.requeue import Requeuer
from extender.metrics.registry import Metrics
from gpuslice.allocations.moves import REST_SECONDS, StoredMove
from gpuslice.kube.client import Api, ApiError
from gpuslice.kube.events import Events
from gpuslice.kube.eviction import Outcome, evict
from gpuslice.objects.pod import Metadata
from gpuslice.scheduling.moves.outcomes import finished_moves
from gpuslice.scheduling.placer import CannotPlace, Placer
from gpuslice.scheduling.state.moves import Move

log = logging.getLogger(__name__)

# By a change of leader or a busy API server. Such a move can be tried again.
INTERRUPTED = "it was interrupted"
_AGAIN_SECONDS = 2
# After a refused eviction.
_SPARED_SECONDS = 30


class Mover:
    def __init__(
        self,
        api: Api,
        placer: Placer,
        record: MoveRecord,
        requeuer: Requeuer,
        events: Events,
        metrics: Metrics,
        confirm: Callable[[], Awaitable[None]],
        unbound: Container[str],
    ) -> None:
        self._api, self._placer, self._record = api, placer, record
        self._requeuer, self._events, self._metrics = requeuer, events, metrics
        self._confirm, self._unbound = confirm, unbound
        # By uid, the Unix time until which no eviction is tried again.
        self.spared: dict[str, float] = {}
        self._requeued_at = 0.0

    @property
    def moves_left(self) -> int:
        """Within the rate limit."""
        beginning = sum(not move.is_evicted for move in self._placer.moves.by_uid.values())
        evicted = self._record.evictions_in_the_last_minute()
        return self._placer.rules.moves_per_minute - evicted - beginning

    def resting(self) -> set[str]:
        now = time.time()
        self.spared = {uid: until for uid, until in self.spared.items() if until > now}
        return {uid for uid, until in self._record.progress.resting.items() if until > now}

    async def carry_out(
        self, stored: Sequence[StoredMove], purpose: str, is_worth_it: Callable[[], Awaitable[bool]]
    ) -> str:
        """Reserves the room before its first pause. Gives why not all were evicted, or nothing."""
        active = self._placer.moves
        moves = [active.begin(each, time.monotonic()) for each in stored]
        try:
            for move in moves if len(moves) > 1 else ():
                await self._evict(move, is_dry_run=True)
            # In this order, so that any later leader knows of a move that we go on with.
            await self._record.save()
            await self._confirm()
            if not await is_worth_it():
                return "it is no longer needed"
            for move in moves:
                if active.by_uid.get(move.stored.uid) is not move:
                    return "the pod or its new GPU has gone"
                await self._evict(move)
                self._record.progress.started.append(int(time.time()) + 1)
                message = f"Evicted {purpose}. Room for its replacement is on {move.stored.node}"
                self._events.record("Pod", _about(move), "GPUMoving", message, warning=False)
        except (ApiError, CannotPlace) as error:
            log.warning("cannot move %s/%s: %s", stored[0].namespace, stored[0].name, error)
            is_final = isinstance(error, ApiError) and error.refused and error.status != 429
            return str(error) if is_final else INTERRUPTED
        finally:
            for move in moves:
                if not move.is_evicted:
                    active.end(move)
        return ""

    async def follow_up(self) -> None:
        placer, progress, now = self._placer, self._record.progress, time.monotonic()
        waiting: dict[str, Metadata] = {}
        for move, failure in finished_moves(placer, progress.resting, now):
            waiting |= move.refused
            self._conclude(move, failure)
        for move in list(placer.moves.by_uid.values()):
            if move.gone_at is not None and now > self._requeued_at + _AGAIN_SECONDS:
                waiting |= {} if move.replacement else move.refused
            pod = placer.allocated_pods.by_uid.get(move.stored.uid)
            if (
                move.is_evicted
                and pod
                and not pod.is_leaving
                and now > move.evicted_at + _AGAIN_SECONDS
            ):
                await self._evict_again(move)
        for uid, about in waiting.items():
            if uid in self._unbound and uid not in placer.ledger.uids:
                self._requeued_at = now
                await self._requeuer.requeue_pod(about)
        with contextlib.suppress(ApiError, CannotPlace):
            await self._record.save()

    async def _evict_again(self, move: Move) -> None:
        """It is unknown whether the first eviction was sent, or what became of it."""
        try:
            await self._confirm()
            await self._evict(move)
        except (ApiError, CannotPlace) as error:
            if not move.is_evicted:
                self._placer.moves.end(move)
                self._conclude(move, f"its eviction was refused: {error}")

    async def _evict(self, move: Move, *, is_dry_run: bool = False) -> None:
        """Raises ApiError. Unless that is a refusal, the move goes on."""
        uid, pods = move.stored.uid, self._placer.allocated_pods
        if not is_dry_run:
            move.is_evicted, move.evicted_at = True, time.monotonic()
        eviction = await evict(self._api, _about(move), dry_run=is_dry_run)
        if eviction.outcome is Outcome.REFUSED:
            move.is_evicted, self.spared[uid] = False, time.time() + _SPARED_SECONDS
        if not eviction.is_done:
            raise ApiError(eviction.status, eviction.cause)
        if not is_dry_run and (pod := pods.by_uid.get(uid)):
            pods.put(msgspec.structs.replace(pod, is_leaving=True))

    def _conclude(self, move: Move, failure: str) -> None:
        stored, progress = move.stored, self._record.progress
        cause = "defrag" if stored.is_requested else "pending_pod"
        self._metrics.moves.labels(cause, "failed" if failure else "moved").inc()
        if stored.is_requested:
            progress.outcomes[stored.uid] = failure
        # One that was placed elsewhere must not be moved again at once either.
        for uid in filter(None, (move.replacement, *(move.refused if failure else ()))):
            progress.resting[uid] = int(time.time()) + REST_SECONDS
        if failure:
            message = f"Room on node {stored.node} is no longer reserved, because {failure}"
            self._events.record("Pod", _about(move), "GPUMoveFailed", message)


def _about(move: Move) -> Metadata:
    return Metadata(name=move.stored.name, namespace=move.stored.namespace, uid=move.stored.uid)
