"""Keeps a child process reading one vendor's GPUs, whatever the driver does to it."""

import asyncio
import contextlib
import logging
import os
import signal
import sys
from collections.abc import Callable
from subprocess import PIPE
from typing import NoReturn

import msgspec

from gpuslice.runtime.program import running
from nodeagent.core.device import PollResult
from nodeagent.devices.protocol import Cap, ReaderConfig, WantedInstances

log = logging.getLogger(__name__)

_FIRST_LINE_SECONDS = 90
_SILENCE_SECONDS = 8
# A GPU that was reset or put back may show only to a library that is loaded afresh.
_RETRY_ROUNDS = 30
_LONGEST_LINE = 16 << 20
_messages = msgspec.json.Decoder(PollResult | str)


class Reader:
    def __init__(
        self,
        config: ReaderConfig,
        why_absent: Callable[[], str],
        report: Callable[[PollResult], None],
    ) -> None:
        """why_absent() tells cheaply that there is no driver, which saves starting a process."""
        self._config = config
        self._why_absent = why_absent
        self._report = report
        self._skipped: set[str] = set()
        self._caps: list[Cap] = []
        self._child: asyncio.subprocess.Process | None = None
        self._why_paused = ""
        self._told = asyncio.Event()
        # Paused, and its last process has ended.
        self.is_resting = False

    def pause(self, why: str) -> None:
        """With no reason, it goes on."""
        if why != self._why_paused:
            self._why_paused, self.is_resting = why, False
            self._told.set()

    def set_caps(self, caps: list[Cap]) -> None:
        if caps != self._caps:
            self._caps = caps
            self._send(caps)

    def set_instances(self, wanted: WantedInstances) -> None:
        if wanted != self._config.wanted:
            self._config = msgspec.structs.replace(self._config, wanted=wanted)
            self._send(wanted)

    def _send(self, message: ReaderConfig | list[Cap] | WantedInstances) -> None:
        if self._child and (pipe := self._child.stdin) and not pipe.is_closing():
            pipe.write(msgspec.json.encode(message) + b"\n")

    async def run(self) -> NoReturn:
        while True:
            self._told.clear()
            async with running(self._rest() if self._why_paused else self._keep_reading()):
                await self._told.wait()

    async def _rest(self) -> None:
        if self._child:
            await self._child.wait()
        self.is_resting = not self._told.is_set()
        self._report(PollResult(problem=self._why_paused))

    async def _keep_reading(self) -> NoReturn:
        while True:
            if problem := self._why_absent():
                self._report(PollResult(problem=problem))
            elif await self._run_child():
                continue
            await asyncio.sleep(self._config.every_seconds * 2)

    async def _run_child(self) -> bool:
        """Tells whether the next one should start at once."""
        child = self._child = await asyncio.create_subprocess_exec(
            *(sys.executable, "-P", "-m", "nodeagent.devices.child"),
            stdin=PIPE,
            stdout=PIPE,
            limit=_LONGEST_LINE,
            start_new_session=True,
        )
        assert child.stdin
        assert child.stdout
        try:
            self._send(msgspec.structs.replace(self._config, skipped=tuple(self._skipped)))
            self._send(self._caps)
            return await self._listen(child.stdout)
        finally:
            child.stdin.close()
            with contextlib.suppress(ProcessLookupError):
                # With amdsmi's process, if that is running.
                if child.returncode is None:
                    os.killpg(child.pid, signal.SIGKILL)
            # One that is stuck in the kernel cannot be killed. Starting more would pile them up.
            if not _stopping():
                await self._await_end(child)

    async def _listen(self, lines: asyncio.StreamReader) -> bool:
        reading, failing_rounds, patience = "", 0, _FIRST_LINE_SECONDS
        while failing_rounds < _RETRY_ROUNDS:
            try:
                async with asyncio.timeout(patience):
                    line = await lines.readline()
                message, patience = _messages.decode(line), _SILENCE_SECONDS
            except TimeoutError:
                self._report(PollResult(problem="the driver does not answer"))
                return False
            except (ValueError, msgspec.DecodeError):
                # The line is cut off by a crash, is too long, or holds what no field can.
                return self._blame(reading)
            if isinstance(message, str):
                reading = message
                continue
            reading = ""
            self._report(message)
            if message.problem:
                return False
            failing = not message.gpus or any(isinstance(c, str) for c in message.gpus.values())
            failing_rounds = failing_rounds + 1 if failing else 0
        self._skipped.clear()
        return True

    def _blame(self, key: str) -> bool:
        log.warning("the process that reads %s GPUs has crashed", self._config.backend)
        if key:
            self._skipped.add(key)
        else:
            self._report(PollResult(problem="the driver's library crashed"))
        return bool(key)

    async def _await_end(self, child: asyncio.subprocess.Process) -> None:
        try:
            async with asyncio.timeout(_SILENCE_SECONDS):
                await child.wait()
        except TimeoutError:
            self._report(PollResult(problem="the driver does not answer"))
            await child.wait()


def _stopping() -> bool:
    task = asyncio.current_task()
    return bool(task and task.cancelling())
