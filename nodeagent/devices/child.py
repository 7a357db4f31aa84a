"""The process in which a vendor's library lives. It prints a line for each round of readings.

Before each GPU it prints that GPU's key, so that the agent knows whom to blame for a crash.
Its first line of input is an Order, and each later one a list of Caps or WantedInstances.
"""

import contextlib
import logging
import os
import sys
import threading
import time
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import BinaryIO, Generic, TypeVar

import msgspec

from nodeagent.core.device import Device, PollResult
from nodeagent.devices.caps import CgroupLimiter
from nodeagent.devices.protocol import (
    Backend,
    Cap,
    DriverError,
    ReaderConfig,
    WantedInstance,
    WantedInstances,
)
from nodeagent.host.cgroups import Cgroups
from nodeagent.host.files import Host
from nodeagent.host.nvidia_root import find_driver
from nodeagent.host.sysfs import ram_bytes

T = TypeVar("T")

# A busy driver can stall a call for a second or two. Its first call can take far longer, and so
# can listing or changing MIG instances.
_HUNG_SECONDS = 4
_SLOW_SECONDS = 60
_HUNG = "the driver does not answer"


class _Call(Generic[T]):
    """A call on a thread of its own, so that one GPU that hangs holds up no other."""

    def __init__(self, function: Callable[[], T]) -> None:
        self._function = function
        self._thread: threading.Thread | None = None
        self._since = 0.0
        self._answer: T | str = ""

    def ask(
        self, wait: float, hung_after: Callable[[], float] = lambda: _HUNG_SECONDS
    ) -> T | str | None:
        """Returns the answer, the error, or None if it is too early to tell."""
        if not self._thread:
            self._since = time.monotonic()
            self._thread = threading.Thread(target=self._run, daemon=True)
            self._thread.start()
            self._thread.join(wait)
        if self._thread.is_alive():
            return _HUNG if time.monotonic() - self._since >= hung_after() else None
        self._thread = None
        return self._answer

    def _run(self) -> None:
        try:
            self._answer = self._function()
        except DriverError as error:
            self._answer = str(error)
        except Exception as error:
            logging.exception("reading a GPU")
            self._answer = repr(error)


class _Input:
    """What the agent has said last."""

    def __init__(self, wanted: WantedInstances | None) -> None:
        self.caps: list[Cap] = []
        self._wanted = wanted
        self.wants_other_instances = threading.Event()

    def wanted(self) -> Sequence[WantedInstance] | None:
        return self._wanted.instances if self._wanted else None

    def follow(self) -> None:
        decoder = msgspec.json.Decoder(list[Cap] | WantedInstances)
        for message in map(decoder.decode, sys.stdin.buffer):
            if isinstance(message, WantedInstances):
                self._wanted = message
                self.wants_other_instances.set()
            else:
                self.caps = message
        # The agent has ended, and the instances are its successor's to change.
        self._wanted = None


def _backend(config: ReaderConfig, told: _Input) -> Backend:
    """Imports only the one that is needed, which keeps the process small."""
    host, settings = Host(Path(config.host_root)), config.settings
    if config.backend == "amd":
        from nodeagent.devices.amd import AmdBackend

        return AmdBackend(*map(host.path, (settings.sys_dir, settings.rocm_dir, settings.proc_dir)))
    if config.backend == "nvidia":
        from nodeagent.devices.nvidia.backend import NvidiaBackend
        from nodeagent.devices.nvidia.mig import MigSetup

        driver = find_driver(host, settings)
        if isinstance(driver, str):
            sys.exit(driver)
        ram = ram_bytes(host.path(settings.proc_dir))
        folders = host.path(settings.sys_dir), host.path(settings.proc_dir)
        mig = MigSetup(settings, host.path(settings.state_dir, "mig"), told.wanted)
        return NvidiaBackend(driver.nvml, folders[0], ram, settings.ignored_xids, folders[1], mig)
    from nodeagent.devices.simulated import SimulatedBackend

    return SimulatedBackend(settings.simulated_gpus)


def _report(config: ReaderConfig, out: BinaryIO) -> None:
    """Returns when the driver is gone: only a new process can load another."""

    def say(message: PollResult | str) -> None:
        out.write(msgspec.json.encode(message) + b"\n")

    told = _Input(config.wanted)
    backend = _backend(config, told)
    cgroups = Cgroups(Host(Path(config.host_root)).path(config.settings.sys_dir))
    threading.Thread(target=told.follow, daemon=True).start()

    def read(key: str, limiter: CgroupLimiter) -> Device:
        return limiter.apply(backend.read(key), told.caps)

    def hung_after(key: str) -> float:
        return _SLOW_SECONDS if key in backend.slow_keys else _HUNG_SECONDS

    listing = _Call(backend.list_devices)
    readers: dict[str, _Call[Device]] = {}
    keys = listing.ask(_SLOW_SECONDS, lambda: _SLOW_SECONDS)
    patience = _HUNG_SECONDS
    while not isinstance(keys, str):
        start = time.monotonic()
        if keys is not None:
            gpus: dict[str, Device | str | None] = {}
            for key in keys:
                if key in config.skipped:
                    gpus[key] = "reading it crashed the driver's library"
                    continue
                say(key)
                if key not in readers:
                    readers[key] = _Call(partial(read, key, CgroupLimiter(backend, key, cgroups)))
                wait = max(0.1, start + patience - time.monotonic())
                gpus[key] = readers[key].ask(wait, partial(hung_after, key))
            say(PollResult(gpus, {key: text for key, text in keys.items() if text}))
            patience = 1
        told.wants_other_instances.wait(max(0, start + config.every_seconds - time.monotonic()))
        told.wants_other_instances.clear()
        keys = listing.ask(1)
    say(PollResult(problem=keys))


if __name__ == "__main__":
    logging.basicConfig(level="INFO", format="%(asctime)s %(levelname)s %(message)s")
    pipe = os.fdopen(os.dup(1), "wb", buffering=0)
    # Whatever a library prints goes to the log.
    os.dup2(2, 1)
    with contextlib.suppress(BrokenPipeError):
        _report(msgspec.json.decode(sys.stdin.buffer.readline(), type=ReaderConfig), pipe)
    # A library's own clean-up can hang as well.
    os._exit(0)
