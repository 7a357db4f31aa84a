"""An event loop whose clock jumps to the next timer, and the patches that make a run repeat."""

import asyncio
import collections
import contextlib
import contextvars
import heapq
import itertools
import logging
import random
import uuid
from unittest import mock

_UNIX_START = 1_800_000_000


class _Handle:
    __slots__ = ("arguments", "callback", "context")

    def __init__(self, callback, arguments, context):
        self.callback, self.arguments, self.context = callback, arguments, context

    def cancel(self):
        self.callback = None


class VirtualLoop(asyncio.AbstractEventLoop):
    """It has no selector, so a step costs a fraction of one in asyncio's own loop."""

    def __init__(self, seconds_per_read):
        # Zero means "never" in places.
        self.now = 1000.0
        # Work takes time only through this, so it decides how often long searches pause.
        self.seconds_per_read = seconds_per_read
        self.errors = []
        self._ready = collections.deque()
        self._timers = []
        self._order = itertools.count()

    def run_for(self, seconds, until=None):
        """Stops after the first step that makes `until` true, and tells whether one did."""
        end, ready, timers = self.now + seconds, self._ready, self._timers
        asyncio._set_running_loop(self)
        try:
            while not (until and until()):
                if self.errors:
                    raise self.errors.pop(0)
                while timers and timers[0][0] <= self.now:
                    ready.append(heapq.heappop(timers)[2])
                if self.now >= end:
                    return False
                if not ready:
                    self.now = min(timers[0][0], end) if timers else end
                    continue
                handle = ready.popleft()
                if handle.callback and handle.context is not None:
                    handle.context.run(handle.callback, *handle.arguments)
                elif handle.callback:
                    handle.callback(*handle.arguments)
            return True
        finally:
            asyncio._set_running_loop(None)

    def read_clock(self):
        self.now += self.seconds_per_read
        return self.now

    def unix_time(self):
        return _UNIX_START + self.now

    def time(self):
        return self.now

    def call_soon(self, callback, *arguments, context=None):
        self._ready.append(handle := _Handle(callback, arguments, context))
        return handle

    def call_later(self, delay, callback, *arguments, context=None):
        return self.call_at(self.now + delay, callback, *arguments, context=context)

    def call_at(self, when, callback, *arguments, context=None):
        handle = _Handle(callback, arguments, context)
        heapq.heappush(self._timers, (when, next(self._order), handle))
        return handle

    def create_future(self):
        return asyncio.Future(loop=self)

    def create_task(self, coro, **options):
        return asyncio.Task(coro, loop=self, **options)

    def spawn(self, job):
        """Starts a task whose failure ends the run."""
        task = self.create_task(job, context=contextvars.Context())
        task.add_done_callback(self._note_failure)
        return task

    def get_debug(self):
        return False

    def call_exception_handler(self, context):
        self.errors.append(context.get("exception") or AssertionError(context["message"]))

    def cancel_all(self):
        self._timers.clear()
        for task in asyncio.all_tasks(self):
            task.cancel()
        self.errors.clear()
        self.run_for(60, until=lambda: not self._ready)

    def _note_failure(self, task):
        if not task.cancelled() and task.exception():
            self.errors.append(task.exception())


@contextlib.contextmanager
def virtual_world(loop, seed):
    """Gives the product the loop's clock, and tokens and random numbers that follow the seed."""
    tokens, state = random.Random(f"tokens {seed}"), random.getstate()
    random.seed(seed)

    def make_token():
        return uuid.UUID(int=tokens.getrandbits(128))

    try:
        with (
            mock.patch("time.monotonic", loop.read_clock),
            mock.patch("time.time", loop.unix_time),
            mock.patch("uuid.uuid4", make_token),
        ):
            yield
    finally:
        random.setstate(state)


@contextlib.contextmanager
def virtual_log(loop):
    """Puts the loop's time before each line, and makes an error in the log end the run."""
    make_plain_record = logging.getLogRecordFactory()

    def make_record(*arguments, **options):
        record = make_plain_record(*arguments, **options)
        record.msg = f"{loop.now:.3f} {record.msg}"
        # The product logs an exception and carries on, which would hide it from a test.
        if record.levelno >= logging.ERROR:
            error = record.exc_info and record.exc_info[1]
            loop.errors.append(error or AssertionError(record.getMessage()))
        return record

    logging.setLogRecordFactory(make_record)
    try:
        yield
    finally:
        logging.setLogRecordFactory(make_plain_record)
