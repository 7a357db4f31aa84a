"""Child processes that cannot outlive this one."""

import asyncio
import ctypes
import os
import signal
import socket
import subprocess
import sys
import time
from collections.abc import Awaitable, Callable, Mapping, Sequence
from pathlib import Path
from typing import Self

from gpuslice.runtime.errors import Failure

_PR_SET_PDEATHSIG = 1
_POLL_SECONDS = 0.05
_START_SECONDS = 300


def python_module(module: str, *arguments: object) -> list[object]:
    # Without -P, a folder named extender in the working directory would be run instead.
    return [sys.executable, "-P", "-m", module, *arguments]


def flags(values: Mapping[str, object]) -> list[str]:
    return [f"--{name}={value}" for name, value in values.items()]


class Ports:
    """Free loopback ports that stay ours: a bound, idle socket keeps others off but not us."""

    def __init__(self) -> None:
        self._sockets: list[socket.socket] = []

    def take(self) -> int:
        reserved = socket.socket()
        self._sockets.append(reserved)
        reserved.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        reserved.bind(("127.0.0.1", 0))
        return int(reserved.getsockname()[1])

    def close(self) -> None:
        for reserved in self._sockets:
            reserved.close()


class Process:
    def __init__(
        self,
        name: str,
        command: Sequence[object],
        log: Path,
        environment: Mapping[str, str] | None = None,
    ) -> None:
        self.name = name
        self.command = [str(word) for word in command]
        self.log = log
        self.environment = dict(environment or {})
        self._child: subprocess.Popen[bytes] | None = None

    async def __aenter__(self) -> Self:
        self.start()
        return self

    async def __aexit__(self, *_: object) -> None:
        self.kill()

    @property
    def pid(self) -> int:
        assert self._child
        return self._child.pid

    @property
    def status(self) -> int | None:
        """Returns None while it runs."""
        assert self._child
        return self._child.poll()

    def start(self, *more_arguments: str) -> None:
        parent, prctl = os.getpid(), ctypes.CDLL(None).prctl

        def die_with_parent() -> None:
            prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
            if os.getppid() != parent:
                os._exit(1)

        with self.log.open("ab") as log:
            try:
                self._child = subprocess.Popen(
                    [*self.command, *more_arguments],
                    stdin=subprocess.DEVNULL,
                    stdout=log,
                    stderr=log,
                    env=os.environ | self.environment,
                    # Its own session, so that Ctrl-C reaches only us.
                    start_new_session=True,
                    preexec_fn=die_with_parent,
                )
            except OSError as error:
                raise Failure(f"cannot run {self.command[0]}: {error.strerror}") from None

    def kill(self) -> None:
        if self._child:
            self._child.kill()
            self._child.wait()

    async def wait(self) -> int:
        while (status := self.status) is None:
            await asyncio.sleep(_POLL_SECONDS)
        return status

    async def until(self, ready: Callable[[], Awaitable[bool]]) -> None:
        """Waits for ready(), unless the process ends first."""
        deadline = time.monotonic() + _START_SECONDS
        while not await ready():
            if self.status is not None or time.monotonic() > deadline:
                raise Failure(self.last_words())
            await asyncio.sleep(_POLL_SECONDS)

    def last_words(self) -> str:
        fate = "did not get ready" if self.status is None else f"ended with status {self.status}"
        lines = self.log.read_text(errors="replace").splitlines()[-6:]
        return "\n".join([f"{self.name} {fate}:", *(f"  {line[:400]}" for line in lines)])
