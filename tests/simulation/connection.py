"""One replica's way to the API server, with all that can go wrong on it."""

import asyncio
import bisect
import math
from dataclasses import dataclass, field
from urllib.parse import parse_qsl

import msgspec

from gpuslice.kube.client import Api, ApiError
from tests.simulation.api_server import target_of
from tests.simulation.selection import query_filter

_NO_ANSWER = "no answer from the API server"


@dataclass
class Network:
    # The longest that a request, an answer or a watch's event usually takes.
    latency: float = 0.004
    # The part of the calls that are throttled, slow, unanswered, or land after they timed out.
    fault_rate: float = 0
    # By a pod's name and a subresource, the fault of the next such write.
    planned_faults: dict = field(default_factory=dict)


class Connection(Api):
    def __init__(self, loop, store, server, network, chance, history):
        self._loop, self._store, self._server = loop, store, server
        self._network, self._chance, self._history = network, chance, history
        self.timeout, self.broken_watches, self.is_on_loopback = 30, {}, True
        self._is_cut = False
        self._stalled_until = 0
        # Each watch has a list for the status that will end it, and a way to wake it.
        self._watches = {}

    def cut(self):
        """Nothing more is sent. What has been sent may still land."""
        self._is_cut = True

    def stall_watches(self, seconds):
        self._stalled_until = self._loop.now + seconds

    def break_watches(self, status):
        """After 410 a watch must list again, and after 0 it may resume."""
        for wake, failures in self._watches.items():
            failures.append(status)
            wake()

    async def call(self, method, path, body=None, *, query=None, **_):
        reply = self._loop.create_future()
        if not self._is_cut:
            path, _, in_path = path.partition("?")
            query = {**(query or {}), **dict(parse_qsl(in_path))} if in_path else query or {}
            body = msgspec.json.decode(msgspec.json.encode(body))
            self._send((method, target_of(path), body, query), reply)
        return await reply

    def _send(self, request, reply):
        chance, later, latency = self._chance, self._loop.call_later, self._network.latency
        there, back = chance.random() * latency, chance.random() * latency
        _, target, _, query = request
        planned = {} if "dryRun" in query else self._network.planned_faults
        fault = planned.pop((target.name, target.subresource), None)
        if not fault and chance.random() >= self._network.fault_rate:
            later(there, self._land, request, reply, back)
            return
        fault = fault or chance.choice(["throttled", "slow", "lost", "unanswered", "late"])
        self._history.note_failed_call(request, fault)
        wait = chance.choice([0.01, 0.3, 3, 3, self.timeout]) * chance.random()
        if fault == "throttled":
            later(there, _answer, reply, ApiError(429, "too many requests"))
        elif fault == "slow":
            later(min(wait, 5) * chance.random(), self._land, request, reply, min(wait, 5))
        else:
            later(there + wait, _answer, reply, ApiError(0, _NO_ANSWER))
        if fault == "unanswered":
            later(there, self._land, request, None, 0)
        elif fault == "late":
            # The server gives up on a request after that long.
            longest = float(query.get("timeout", "60s").removesuffix("s"))
            delay = wait + chance.choice([0.05, 2, 30]) * chance.random()
            later(min(delay, longest), self._land, request, None, 0)

    def _land(self, request, reply, back):
        try:
            outcome = msgspec.json.encode(self._server.handle(*request))
        except ApiError as error:
            outcome = error
            self._history.note_refused_call(request, error)
        if reply:
            self._loop.call_later(back, _answer, reply, outcome)

    async def lines(self, path, query, silence):
        loop, target = self._loop, target_of(path)
        changes, accepts = self._store.changes[target.kind], query_filter(target.namespace, query)
        since = int(query["resourceVersion"])
        position = bisect.bisect_right(changes, since, key=lambda change: change.version)
        end = loop.now + float(query.get("timeoutSeconds", math.inf))
        stirred, failures = asyncio.Event(), []

        def wake(*_):
            stirred.set()

        self._watches[wake] = failures
        self._store.observers[target.kind].append(wake)
        timer = loop.call_at(end, wake)
        try:
            while not failures and loop.now < end:
                if position == len(changes):
                    stirred.clear()
                    await stirred.wait()
                    continue
                change = changes[position]
                position += 1
                if event := _EVENTS[accepts(change.old), accepts(change.new)]:
                    lag = self._chance.random() * self._network.latency
                    if (wait := max(change.at + lag, self._stalled_until) - loop.now) > 0:
                        await asyncio.sleep(wait)
                    if not failures:
                        yield b'{"type":"%s","object":%s}' % (event, change.encoded)
            if failures:
                raise ApiError(failures[0], "the watch broke")
        finally:
            timer.cancel()
            del self._watches[wake]
            self._store.observers[target.kind].remove(wake)


# By whether the watch selects the object before the change, and after it.
_EVENTS = {
    (False, False): None,
    (False, True): b"ADDED",
    (True, True): b"MODIFIED",
    (True, False): b"DELETED",
}


def _answer(reply, outcome):
    if reply.done():
        return
    if isinstance(outcome, ApiError):
        reply.set_exception(outcome)
    else:
        reply.set_result(outcome)
