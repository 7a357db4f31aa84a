"""Token buckets, one for each caller."""

import time
from collections.abc import Callable

_MOST_CALLERS = 4096


class RateLimit:
    def __init__(
        self, *, per_second: float, burst: int, clock: Callable[[], float] = time.monotonic
    ) -> None:
        self._per_second, self._burst, self._clock = per_second, burst, clock
        # When each bucket will be full again. The caller that was seen last is at the end.
        self._full_at: dict[str, float] = {}

    def take(self, caller: str = "", count: int = 1, *, patience: float = 0) -> float | None:
        """Returns the seconds to wait. Takes nothing and returns None if they exceed patience."""
        now = self._clock()
        full_at = max(self._full_at.get(caller, now), now) + count / self._per_second
        wait = max(full_at - now - self._burst / self._per_second, 0)
        if wait > patience:
            return None
        self._full_at.pop(caller, None)
        self._full_at[caller] = full_at
        if len(self._full_at) > _MOST_CALLERS:
            del self._full_at[next(iter(self._full_at))]
        return wait
