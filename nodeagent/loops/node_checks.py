"""What else on the node decides whether a GPU reaches the right container."""

import asyncio
import contextlib
import logging
from collections.abc import Callable, Iterator
from typing import NoReturn

from gpuslice.gpus.inventory import Finding
from gpuslice.runtime.errors import Failure
from nodeagent.core.settings import NodeSettings
from nodeagent.core.vendors import TRAITS
from nodeagent.host.files import Host
from nodeagent.kubelet.calls import RuntimeSetup, advertised_by_others, setup_of

log = logging.getLogger(__name__)

_SOCKETS = ("/run/k3s/containerd/containerd.sock", "/run/containerd/containerd.sock")


class NodeChecks:
    def __init__(self, host: Host, settings: NodeSettings, runtime_name: Callable[[], str]) -> None:
        self._host = host
        self._settings = settings
        self._runtime_name = runtime_name
        self._asked: object = None
        self._complained = False
        self.runtime_findings: list[Finding] = []
        # Other device plugins' resources and ids. None until everything has been looked at.
        self.advertised: set[tuple[str, str]] | None = None

    async def run(self, pause: float, changed: Callable[[], None]) -> NoReturn:
        while True:
            before = self.advertised, self.runtime_findings
            await self._look_at_runtime()
            await self._look_at_plugins()
            if (self.advertised, self.runtime_findings) != before:
                changed()
            await asyncio.sleep(pause)

    async def _look_at_plugins(self) -> None:
        folder = self._host.path(self._settings.pod_resources_dir)
        try:
            self.advertised, self._complained = await advertised_by_others(folder), False
        except Failure as error:
            if not self._complained:
                log.warning("cannot look for other plugins: %s (setting podResourcesDir)", error)
            self.advertised, self._complained = self.advertised or set(), True

    async def _look_at_runtime(self) -> None:
        named = self._settings.runtime_socket
        for socket in map(self._host.path, [named] if named else _SOCKETS):
            with contextlib.suppress(OSError, Failure):
                # A runtime reads its settings when it starts, and then makes its socket anew.
                start = socket, socket.stat().st_mtime_ns, self._runtime_name()
                if start == self._asked:
                    return
                if setup := await setup_of(socket, self._runtime_name()):
                    self._asked, self.runtime_findings = start, list(self._judge(setup))
                    return

    def _judge(self, setup: RuntimeSetup) -> Iterator[Finding]:
        ours, read = self._settings.cdi_dir, setup.cdi_dirs
        if setup.has_cdi is False:
            yield Finding("cdi-off", "containerd has CDI turned off")
        elif read and self._host.path(ours) not in map(self._host.path, read):
            yield Finding(
                "cdi-off", f"containerd reads CDI specs from {', '.join(read)}, not from {ours}"
            )
        if (default := setup.handlers.default_runtime_name).startswith(tuple(TRAITS)):
            yield Finding("open-runtime", f"containerd's default runtime is {default}")
