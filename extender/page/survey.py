"""Reads the agents of the whole fleet, a few at a time, while someone has the page open."""

import asyncio
import heapq
import math
import time
from collections.abc import Callable, Iterable, Mapping
from typing import NoReturn

import msgspec

from extender.page.view_cache import OPEN_SECONDS
from extender.page.views.summaries import NodeSummary
from gpuslice.access import passes
from gpuslice.access.key import AccessKey
from gpuslice.gpus.readings import Readings
from gpuslice.kube import relay
from gpuslice.kube.client import Api

# Each agent is a call through the API server, so these set the cost for any fleet and any number
# of viewers: up to 64 calls a second until each agent has been read, and 8 from then on.
_AT_A_TIME = 32
_FIRST_PAUSE_SECONDS = 0.5
_PAUSE_SECONDS = 4
_FRESH_SECONDS = 10
# Readings take memory, so they go when nobody looks.
_KEPT_SECONDS = 120


class Coverage(msgspec.Struct, rename="camel"):
    """On how many of the nodes that have pods the use is known, and since when."""

    nodes: int = 0
    measured: int = 0
    age_seconds: int = 0


class Survey:
    def __init__(
        self, api: Api, key: AccessKey, fleet: Callable[[], Iterable[NodeSummary]]
    ) -> None:
        self._api, self._key, self._fleet = api, key, fleet
        # An agent that has not answered has an empty reading.
        self.readings: Readings = {}
        self._read_at: dict[str, float] = {}
        # By the namespace that a view keeps to, which is empty for the whole fleet.
        self._viewed_at: dict[str, float] = {}
        self._has_work = asyncio.Event()

    def note_viewer(self, namespace: str) -> None:
        self._viewed_at[namespace] = time.monotonic()
        self._has_work.set()

    async def run(self) -> NoReturn:
        while True:
            await self._has_work.wait()
            self._forget_the_unwanted()
            wanted = self._agents_for(self._viewed_within(OPEN_SECONDS))
            due = self.older_than(_FRESH_SECONDS, wanted)
            oldest = heapq.nsmallest(_AT_A_TIME, due, key=self._time_of)
            is_renewal = bool(oldest) and oldest[0] in self.readings
            await self.read({node: due[node] for node in oldest})
            await asyncio.sleep(_PAUSE_SECONDS if is_renewal else _FIRST_PAUSE_SECONDS)

    def older_than(self, seconds: float, agents: Mapping[str, str]) -> dict[str, str]:
        since = time.monotonic() - seconds
        return {node: agent for node, agent in agents.items() if self._time_of(node) < since}

    async def read(self, agents: Mapping[str, str]) -> None:
        if agents:
            found = await relay.readings(self._api, agents, await self._key.issue(passes.USAGE))
            self.readings.update({node: found.get(node, {}) for node in agents})
            self._read_at.update(dict.fromkeys(agents, time.monotonic()))
            self._has_work.set()

    def coverage(self, namespace: str) -> Coverage:
        nodes, now = self._agents_for({namespace}), time.monotonic()
        times = [self._read_at[node] for node in nodes if self.readings.get(node)]
        return Coverage(len(nodes), len(times), int(now - min(times, default=now)))

    def _time_of(self, node: str) -> float:
        return self._read_at.get(node, -math.inf)

    def _viewed_within(self, seconds: float) -> set[str]:
        since = time.monotonic() - seconds
        return {namespace for namespace, at in self._viewed_at.items() if at > since}

    def _agents_for(self, namespaces: set[str]) -> dict[str, str]:
        """Returns the addresses on the nodes where those namespaces have pods."""
        return {
            node.name: node.agent
            for node in self._fleet()
            if node.namespaces and ("" in namespaces or not namespaces.isdisjoint(node.namespaces))
        }

    def _forget_the_unwanted(self) -> None:
        viewed = self._viewed_within(_KEPT_SECONDS)
        self._viewed_at = {namespace: self._viewed_at[namespace] for namespace in viewed}
        unwanted = dict.fromkeys(self.readings.keys() - self._agents_for(viewed).keys(), "")
        for node in self.older_than(_KEPT_SECONDS, unwanted):
            del self.readings[node], self._read_at[node]
        if not (viewed or self.readings):
            self._has_work.clear()
