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
        self._queue = asyncio.Queue[dict[str, Any]](_BACKLOG)

    def record(
        self, kind: str, about: Metadata, reason: str, message: str, *, warning: bool = True
    ) -> None:
        log.log(logging.WARNING if warning else logging.INFO, "%s: %s", about.name, message)
        self._send(self._event(kind, about, reason, message, "Warning" if warning else "Normal"))

    async def record_now(self, kind: str, about: Metadata, reason: str, message: str) -> bool:
        """Records a warning that must precede an action. False means it is worth another try."""
        log.warning("%s: %s", about.name, message)
        return await self._settled(self._event(kind, about, reason, message))

    def record_once(
        self, api_version: str, kind: str, about: Metadata, reason: str, message: str
    ) -> None:
        """Names the warning by its content, so that no replica or restart repeats it."""
        digest = hashlib.sha256(f"{about.uid} {reason} {message}".encode()).hexdigest()
        event = self._event(kind, about, reason, message)
        event["metadata"] = {"name": _prefix(about) + digest[:16]}
        event["involvedObject"]["apiVersion"] = api_version
        self._send(event)

    def _send(self, event: dict[str, Any]) -> None:
        with contextlib.suppress(asyncio.QueueFull):
            self._queue.put_nowait(event)

    def _event(
        self, kind: str, about: Metadata, reason: str, message: str, severity: str = "Warning"
    ) -> dict[str, Any]:
        now = datetime.now(UTC).replace(microsecond=0)
        subject = {"kind": kind, "name": about.name, "namespace": about.namespace, "uid": about.uid}
        return {
            "metadata": {"generateName": _prefix(about)},
            "involvedObject": {"apiVersion": "v1", **subject},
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
            event = await self._queue.get()
            while not await self._settled(event):
                await asyncio.sleep(5)

    async def _settled(self, event: dict[str, Any]) -> bool:
        namespace = event["involvedObject"]["namespace"] or "default"
        try:
            await self._api.call("POST", paths.namespaced(namespace, "events"), event)
        except ApiError as error:
            if error.status != 409:
                log.warning("cannot record an event: %s", error)
            return error.refused and error.status != 429
        return True


def _prefix(about: Metadata) -> str:
    return f"{about.name[:200].rstrip('.-')}-"
