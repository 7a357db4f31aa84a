"""Remembers, by owner, the requests for nodes that came to nothing."""

import math
from collections.abc import Iterable, Mapping, Set
from dataclasses import dataclass, field

# After this long with no new node in the pool, a request counts as unanswered.
ANSWER_SECONDS = 300
# After a node that did not help, the pool is left alone this long, and twice as long each time.
PAUSE_SECONDS = 300
_MOST_DOUBLINGS = 6


@dataclass
class _History:
    # Each is by pool.
    asked_at: dict[str, float] = field(default_factory=dict)
    unanswered_at: dict[str, float] = field(default_factory=dict)
    paused_until: dict[str, float] = field(default_factory=dict)
    useless_nodes: int = 0


class Setbacks:
    def __init__(self) -> None:
        self._by_owner: dict[str, _History] = {}

    def keep_only(self, owners: Set[str]) -> None:
        self._by_owner = {owner: own for owner, own in self._by_owner.items() if owner in owners}

    def is_unanswered(self, owner: str) -> bool:
        return owner in self._by_owner and bool(self._by_owner[owner].unanswered_at)

    def had_useless_node(self, owner: str) -> bool:
        return owner in self._by_owner and self._by_owner[owner].useless_nodes > 0

    def pools_to_try(self, owner: str, pools: Iterable[str], now: float) -> list[str]:
        """Pools that do not answer take turns."""
        if not (own := self._by_owner.get(owner)):
            return list(pools)
        open_pools = (name for name in pools if own.paused_until.get(name, 0) <= now)
        return sorted(open_pools, key=lambda name: own.unanswered_at.get(name, -math.inf))

    def note_useless_node(self, owner: str, pool: str, now: float) -> None:
        own = self._by_owner.setdefault(owner, _History())
        # Nodes that were asked for together count once.
        if own.paused_until.get(pool, 0) <= now:
            pause = PAUSE_SECONDS * 2 ** min(own.useless_nodes, _MOST_DOUBLINGS)
            own.paused_until[pool], own.useless_nodes = now + pause, own.useless_nodes + 1

    def note_requests(
        self,
        asked: Set[tuple[str, str]],
        answered: Set[str],
        last_node: Mapping[str, float],
        now: float,
    ) -> None:
        """`asked` has owners and pools, and `last_node` when each pool's newest node came."""
        for owner, own in self._by_owner.items():
            own.asked_at = {pool: at for pool, at in own.asked_at.items() if (owner, pool) in asked}
            if owner in answered:
                own.unanswered_at.clear()
        for owner, pool in asked:
            own = self._by_owner.setdefault(owner, _History())
            since = max(own.asked_at.setdefault(pool, now), last_node.get(pool, -math.inf))
            if now >= since + ANSWER_SECONDS:
                own.asked_at[pool] = own.unanswered_at[pool] = now
