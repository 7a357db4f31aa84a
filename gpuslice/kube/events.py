"""Events, sent in the background so that nothing waits for the API server."""

import asyncio
import contextlib
import hashlib
import logging
from datetime import UTC, datetime
from typing import Any, NoReturn

from gpuslice.kube import paths
from gpuslice.kube.client import Api, ApiError
from gpuslice.objects.pod import Metadata

log = logging.getLogger(__name__)

_BACKLOG = 1000


class Events:
    def __init__(self, api: Api, component: str, host: str = "") -> None:
        self._api = api
        self._source = {"component": component, "host": host}
        self._queue = asyncio.Queue[tuple[str, dict[str, Any]]](_BACKLOG)

    def record(
        self, kind: str, about: Metadata, reason: str, message: str, *, warning: bool = True
    ) -> None:
        log.log(logging.WARNING if warning else logging.INFO, "%s: %s", about.name, message)
        naming = {"generateName": _prefix(about)}
        severity = "Warning" if warning else "Normal"
        self._send(about, self._event("v1", kind, about, naming, reason, message, severity))

    async def record_now(self, kind: str, about: Metadata, reason: str, message: str) -> bool:
        """A warning that must come before an action. False if it is worth another try."""
        log.warning("%s: %s", about.name, message)
        naming = {"generateName": _prefix(about)}
        event = self._event("v1", kind, about, naming, reason, message, "Warning")
        return await self._settled(about.namespace or "default", event)

    def record_once(
        self, api_version: str, kind: str, about: Metadata, reason: str, message: str
    ) -> None:
        """A warning that is named by its content, so that no replica or restart repeats it."""
        digest = hashlib.sha256(f"{about.uid} {reason} {message}".encode()).hexdigest()
        naming = {"name": _prefix(about) + digest[:16]}
        self._send(about, self._event(api_version, kind, about, naming, reason, message, "Warning"))

    def _send(self, about: Metadata, event: dict[str, Any]) -> None:
        with contextlib.suppress(asyncio.QueueFull):
            self._queue.put_nowait((about.namespace or "default", event))

    def _event(
        self,
        api_version: str,
        kind: str,
        about: Metadata,
        naming: dict[str, str],
        reason: str,
        message: str,
        severity: str,
    ) -> dict[str, Any]:
        now = datetime.now(UTC).replace(microsecond=0)
        subject = {"kind": kind, "name": about.name, "namespace": about.namespace, "uid": about.uid}
        return {
            "metadata": naming,
            "involvedObject": {"apiVersion": api_version, **subject},
            "type": severity,
            "reason": reason,
            "message": message,
            "source": self._source,
            "firstTimestamp": now,
            "lastTimestamp": now,
            "count": 1,
        }

    async def run(self) -> NoReturn:
        while True:
            namespace, event = await self._queue.get()
            while not await self._settled(namespace, event):
                await asyncio.sleep(5)

    async def _settled(self, namespace: str, event: dict[str, Any]) -> bool:
        try:
            await self._api.call("POST", paths.namespaced(namespace, "events"), event)
        except ApiError as error:
            if error.status != 409:
                log.warning("cannot record an event: %s", error)
            return error.refused and error.status != 429
        return True


def _prefix(about: Metadata) -> str:
    return f"{about.name[:200].rstrip('.-')}-"
