"""Events, sent in the background so that nothing waits for the API server."""

import asyncio
import contextlib
import logging
from datetime import UTC, datetime
from typing import Any, NoReturn

from gpuslice.kube import paths
from gpuslice.kube.client import Api, ApiError
from gpuslice.model.pod import Metadata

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
        now = datetime.now(UTC).replace(microsecond=0)
        subject = {"kind": kind, "name": about.name, "namespace": about.namespace, "uid": about.uid}
        event = {
            "metadata": {"generateName": f"{about.name[:200].rstrip('.-')}-"},
            "involvedObject": {"apiVersion": "v1", **subject},
            "type": "Warning" if warning else "Normal",
            "reason": reason,
            "message": message,
            "source": self._source,
            "firstTimestamp": now,
            "lastTimestamp": now,
            "count": 1,
        }
        with contextlib.suppress(asyncio.QueueFull):
            self._queue.put_nowait((about.namespace or "default", event))

    async def run(self) -> NoReturn:
        while True:
            namespace, event = await self._queue.get()
            while not await self._settled(namespace, event):
                await asyncio.sleep(5)

    async def _settled(self, namespace: str, event: dict[str, Any]) -> bool:
        try:
            await self._api.call("POST", paths.namespaced(namespace, "events"), event)
        except ApiError as error:
            log.warning("cannot record an event: %s", error)
            return error.refused and error.status != 429
        return True
