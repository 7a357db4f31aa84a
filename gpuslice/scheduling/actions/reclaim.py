"""Tells by which rules a team reclaims its guarantee, and when it should try again."""

import math
from collections.abc import Iterator

from gpuslice.scheduling.placer import Placer
from gpuslice.scheduling.plan import Workload
from gpuslice.scheduling.state.pending import created_by
from gpuslice.scheduling.team_rules import (
    FirmGuaranteeRule,
    GuaranteeRule,
    OverdueGuaranteeRule,
    guarantee_rules,
)
from gpuslice.scheduling.transaction import Snapshot
from gpuslice.scheduling.victim_rules import RuleMaker

# A team whose wait is over tries this often, since its younger pods' wait ends later.
_RETRY_SECONDS = 2
# Its wait is forgotten once it has not been blocked for this long.
_FORGOTTEN_SECONDS = 60


class Reclaimer:
    def __init__(self, placer: Placer) -> None:
        self._placer, self._delay = placer, placer.rules.reclaim_past_budgets_after_seconds
        # By namespace, when it was last blocked.
        self._blocked_at: dict[str, float] = {}
        self._woken_at = -math.inf

    def rules_for(self, cluster: Snapshot, workload: Workload) -> Iterator[RuleMaker]:
        """Yields the mildest first. Ask for the next only if that one has found no plan."""
        rules = list(guarantee_rules(cluster, workload, GuaranteeRule, FirmGuaranteeRule))
        yield from rules
        evictions, now = self._placer.evictions, cluster.unix_time
        if rules and self._delay and evictions.budgets:
            self._blocked_at[workload.namespace] = now
            since = evictions.blocked_since.setdefault(workload.namespace, now)
            if now >= max(since, created_by(workload.position.birth)) + self._delay:
                yield from guarantee_rules(cluster, workload, OverdueGuaranteeRule)

    def wake_owners(self, now: float) -> None:
        """Names the teams that may be able to reclaim now."""
        placer, teams = self._placer, self._placer.ledger.teams
        namespaces, blocked_since = (
            placer.queue.for_preemption.namespaces,
            placer.evictions.blocked_since,
        )
        if teams.has_shifted and placer.queue:
            namespaces |= teams.tree.owners
        teams.has_shifted = False
        if now < self._woken_at + _RETRY_SECONDS:
            return
        self._woken_at = now
        for namespace, since in list(blocked_since.items()):
            last = max(self._blocked_at.setdefault(namespace, now), since + self._delay)
            if now > last + _FORGOTTEN_SECONDS:
                del blocked_since[namespace], self._blocked_at[namespace]
            elif now >= since + self._delay:
                namespaces.add(namespace)
