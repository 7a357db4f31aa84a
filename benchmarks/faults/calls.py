"""Calls that go on through an outage."""

import asyncio
import time

from gpuslice.kube.client import Api, ApiError

_PATIENCE_SECONDS = 120


async def call_until_done(api: Api, method: str, path: str, body: object) -> None:
    """Tries again, as a controller would: a webhook that is killed fails its calls."""
    deadline = time.monotonic() + _PATIENCE_SECONDS
    while True:
        try:
            await (api.patch(path, body) if method == "PATCH" else api.call(method, path, body))
        except ApiError as error:
            if error.status == (409 if method == "POST" else 404):
                return
            if time.monotonic() > deadline:
                raise
            await asyncio.sleep(0.2)
        else:
            return
