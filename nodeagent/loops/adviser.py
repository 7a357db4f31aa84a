"""Keeps each container's limiter informed, and hears from it who is waiting for memory."""

import logging
import time
from collections.abc import Iterable

from nodeagent.core.advice import UntrackedMemory, eviction_wait, withheld
from nodeagent.core.plausibility import OnDropped, is_possible
from nodeagent.core.settings import NodeSettings
from nodeagent.core.shares import Share
from nodeagent.core.usage import Usage
from nodeagent.host.limiter_files import LimiterFiles
from nodeagent.limiter.formats import Account, Advice

log = logging.getLogger(__name__)

# Advice lapses, so that a container is not held to it once the agent is gone.
_VALID_SECONDS = 20


class _Advisee:
    def __init__(self) -> None:
        self.unseen = UntrackedMemory()
        self.told: Advice | None = None
        self.renew_at = 0.0
        # The reading for which its ledger was last counted as impossible.
        self.dropped_at: float | None = None


class Adviser:
    def __init__(
        self,
        files: LimiterFiles,
        settings: NodeSettings,
        stale_seconds: float,
        on_dropped: OnDropped,
    ) -> None:
        self._on_dropped = on_dropped
        self._files = files
        self._settings = settings
        self._stale_seconds = stale_seconds
        self._advisees: dict[tuple[str, str, str], _Advisee] = {}

    def advise(self, usages: Iterable[Usage]) -> set[str]:
        """Gives the GPUs on which a container is waiting for some of its own share."""
        now, starved = time.monotonic(), set()
        earlier, self._advisees = self._advisees, {}
        for usage in usages:
            if not usage.uses or now - usage.at > self._stale_seconds:
                continue
            seconds = eviction_wait(usage, self._settings, self._stale_seconds)
            for use in usage.uses:
                share, unseen = use.share, 0
                advisee = self._advisees[share.key] = earlier.get(share.key) or _Advisee()
                if (use.memory or seconds) and (account := self._account(share, advisee, usage.at)):
                    unseen = advisee.unseen.update(use.memory or 0, usage.at, account, now)
                    if abs(now - account.starved_at) < self._stale_seconds:
                        starved.add(usage.gpu.id)
                self._tell(share, advisee, Advice(unseen, withheld(usage, use), seconds), now)
        return starved

    def _account(self, share: Share, advisee: _Advisee, read_at: float) -> Account | None:
        account = self._files.account(share)
        if not account or is_possible(account, share, time.monotonic() + self._stale_seconds):
            return account
        if advisee.dropped_at != read_at:
            advisee.dropped_at = read_at
            self._on_dropped(share.gpu, "ledger")
        return None

    def _tell(self, share: Share, advisee: _Advisee, advice: Advice, now: float) -> None:
        if share.pod.uid not in self._files.pods:
            return
        if advice == advisee.told and (not any(advice) or now < advisee.renew_at):
            return
        try:
            self._files.advise(share, advice, now + self._stale_seconds + _VALID_SECONDS)
        except FileNotFoundError:
            return
        except OSError as error:
            log.warning("cannot update the limits of pod %s: %s", share.pod.name, error)
        advisee.told, advisee.renew_at = advice, now + _VALID_SECONDS
