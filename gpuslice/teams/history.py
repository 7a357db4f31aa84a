"""What each namespace has had in the past, and the record by which that outlives a leader."""

import contextlib
import heapq
from collections.abc import Mapping

import msgspec

from gpuslice.objects.pod import Object
from gpuslice.teams.accounts import Use

KEY = "history"
# This keeps the ConfigMap under its limit of 1 MiB.
_MOST_NAMESPACES = 4000
_FORGOTTEN_MIB = 1e-4


class History(msgspec.Struct, frozen=True, rename="camel"):
    """Each part is by namespace."""

    version: int = 1
    # A Unix time.
    at: float = 0
    # The fading means of its MiB and its cores, and what it has had since that time.
    past: dict[str, tuple[float, float]] = {}
    use: dict[str, Use] = {}
    # The Unix time since which a disruption budget may have kept it from reclaiming.
    blocked_since: dict[str, float] = {}

    def advanced(self, unix_time: float, half_life: float, use: dict[str, Use]) -> "History":
        """Returns the history at that time, from which on the use is another."""
        past, kept = {}, 0.5 ** (max(unix_time - self.at, 0) / half_life) if half_life else 0
        for namespace in {*self.past, *self.use} if half_life else ():
            then, since = self.past.get(namespace, (0, 0)), self.use.get(namespace, Use())
            memory, cores = (a * kept + b * (1 - kept) for a, b in zip(then, since, strict=True))
            if memory > _FORGOTTEN_MIB or namespace in use:
                past[namespace] = memory, cores
        return History(at=unix_time, past=past, use=use if half_life else {})

    def encode(self, blocked_since: dict[str, float]) -> str:
        largest = heapq.nlargest(_MOST_NAMESPACES, self.past.items(), key=lambda item: item[1])
        past = {name: (float(f"{m:.6g}"), float(f"{c:.6g}")) for name, (m, c) in largest}
        use = dict(heapq.nlargest(_MOST_NAMESPACES, self.use.items(), key=lambda item: item[1]))
        return msgspec.json.encode(History(1, self.at, past, use, blocked_since)).decode()


class HistoryConfigMap(Object):
    data: Mapping[str, str] = {}

    @property
    def history(self) -> History:
        with contextlib.suppress(KeyError, msgspec.DecodeError):
            return msgspec.json.decode(self.data[KEY], type=History)
        return History()
