"""kube-scheduler's queue, which decides when a pod is tried again."""

import asyncio
import heapq
import itertools
from dataclasses import dataclass, field

from tests.simulation.node_filters import AFFINITY, ANTI_AFFINITY, PORTS, RESOURCES, SPREAD, Needs

BY_EXTENDER = "extender"
_LONGEST_BACKOFF = 10
_FLUSH_SECONDS = 300


@dataclass(eq=False)
class Entry:
    needs: Needs
    attempts: int = 0
    backoff_ends: float = 0
    # The filters that refused it last time. Empty after an error.
    causes: set = field(default_factory=set)
    # The events that came while it was being tried. None at other times.
    missed: list | None = None
    timer: object = None


def on_any_event(entry):
    return BY_EXTENDER in entry.causes


def on_node_change(entry):
    return True


def on_edit_of(needs):
    return lambda entry: entry.needs is needs and BY_EXTENDER in entry.causes


def on_arrival_of(other):
    def helps(entry):
        needs, causes = entry.needs, entry.causes
        terms = [
            *(needs.near if AFFINITY in causes else ()),
            *(needs.spreads if SPREAD in causes else ()),
        ]
        return BY_EXTENDER in causes or any(needs.names(term, other) for term in terms)

    return helps


def on_departure_of(other):
    def helps(entry):
        needs, causes = entry.needs, entry.causes
        if not causes.isdisjoint((BY_EXTENDER, RESOURCES, PORTS, ANTI_AFFINITY)):
            return True
        return any(needs.names(term, other) for term in (*needs.near, *needs.spreads))

    return helps


class SchedulingQueue:
    def __init__(self, loop, skips_backoff):
        """Since 1.33, a scheduler that has nothing else to do skips a refused pod's back-off."""
        self._loop, self._skips_backoff = loop, skips_backoff
        self._entries, self._parked, self._in_flight = {}, {}, {}
        self._active, self._backing_off = [], {}
        self._order = itertools.count()
        self._stirred = asyncio.Event()

    def add(self, needs):
        self._entries[needs.uid] = entry = Entry(needs)
        self._activate(entry)

    def remove(self, uid):
        if (entry := self._entries.pop(uid, None)) and entry.timer:
            entry.timer.cancel()
        for part in (self._parked, self._in_flight, self._backing_off):
            part.pop(uid, None)

    def restart(self):
        for entry in [*self._parked.values(), *self._backing_off.values()]:
            entry.attempts = 0
            self._activate(entry)

    def notify(self, helps):
        """Retries the refused pods that an event helps."""
        for entry in self._in_flight.values():
            entry.missed.append(helps)
        for entry in list(filter(helps, self._parked.values())):
            self._back_off(entry)

    async def pop(self):
        while True:
            if self._skips_backoff and not self._active:
                refused = [entry for entry in self._backing_off.values() if entry.causes]
                if refused:
                    self._activate(min(refused, key=lambda entry: entry.backoff_ends))
            if not self._active:
                self._stirred.clear()
                await self._stirred.wait()
            elif (entry := heapq.heappop(self._active)[2]).needs.uid in self._entries:
                entry.attempts, entry.missed = entry.attempts + 1, []
                self._in_flight[entry.needs.uid] = entry
                return entry

    def put_back(self, entry, causes):
        if not self._in_flight.pop(entry.needs.uid, None):
            return
        entry.causes = causes
        entry.backoff_ends = self._loop.now + min(2 ** (entry.attempts - 1), _LONGEST_BACKOFF)
        if not causes or any(helps(entry) for helps in entry.missed):
            self._back_off(entry)
            return
        self._parked[entry.needs.uid] = entry
        # The real one flushes the extender's pods too, which would hide a lost wake-up.
        if BY_EXTENDER not in causes:
            self._activate_at(self._loop.now + _FLUSH_SECONDS, entry)

    def _back_off(self, entry):
        self._parked.pop(entry.needs.uid, None)
        self._backing_off[entry.needs.uid] = entry
        self._activate_at(entry.backoff_ends, entry)
        if self._skips_backoff:
            self._stirred.set()

    def _activate_at(self, when, entry):
        if entry.timer:
            entry.timer.cancel()
        entry.timer = self._loop.call_at(when, self._activate, entry)

    def _activate(self, entry):
        if entry.timer:
            entry.timer.cancel()
        self._parked.pop(entry.needs.uid, None)
        self._backing_off.pop(entry.needs.uid, None)
        heapq.heappush(self._active, (-entry.needs.priority, next(self._order), entry))
        self._stirred.set()
