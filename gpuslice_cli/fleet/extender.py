"""Reaches the extender through the API server, with a pass for what the user may see."""

import asyncio
import re
import secrets
import time
from typing import Any

from gpuslice.access import passes
from gpuslice.access.key import manifest
from gpuslice.kube import paths, relay
from gpuslice.kube.client import Api, ApiError, Query
from gpuslice.objects import names

_EXTENDER_SECONDS = 6
# Rights that have been taken away then end soon, and the replicas' clocks may differ.
_RENEWAL_SECONDS = 60
# The webhook was not called, and so the update went on to fail its validation.
_NO_RIGHTS = 422


class Extender:
    def __init__(self, api: Api, namespace: str = "") -> None:
        """The namespace is asked for if the user may not see the whole fleet."""
        self._api, self._namespace = api, namespace
        self._address = self._pass = ""
        # Its namespace, once it has been asked.
        self.home = ""
        self._renew_at = 0.0
        self._preparing = asyncio.Lock()

    async def ask(self, route: str, query: Query | None = None) -> bytes:
        try:
            async with asyncio.timeout(_EXTENDER_SECONDS):
                await self._prepare()
                return await relay.fetch(self._api, self._address, route, query, self._pass)
        except TimeoutError:
            raise ApiError(0, "the extender does not answer") from None
        except ApiError as error:
            if error.status == 401:
                self._renew_at = 0
            raise

    async def _prepare(self) -> None:
        async with self._preparing:
            if not self._address:
                configuration = await self._api.get(paths.WEBHOOKS, dict[str, Any])
                local = configuration["metadata"].get("annotations", {}).get(names.LOCAL_PAGE)
                self.home = home_in(configuration)
                self._address = local or f"{self.home}/services/gpuslice-extender:metrics"
            if time.time() >= self._renew_at:
                self._pass = await self._widest_pass()
                self._renew_at = time.time() + _RENEWAL_SECONDS

    async def _widest_pass(self) -> str:
        """Returns nothing if none is given out, since the extender may not need one."""
        # The audit log has the webhook's answer, which is of no use without this.
        secret = secrets.token_hex(16)
        for namespace in dict.fromkeys(("", self._namespace)):
            asked = {passes.NAMESPACE: namespace, passes.HOLDER: passes.holder_of(secret)}
            try:
                await self._api.call(
                    "PUT", paths.ACCESS_KEY, manifest(asked), query={"dryRun": "All"}
                )
            except ApiError as error:
                if granted := re.search(rf"{passes.GRANTED}(\S+)$", str(error)):
                    return granted[1] + secret
                if error.status != _NO_RIGHTS:
                    return ""
        raise ApiError(403, "you may not list the pods")


def home_in(webhooks: dict[str, Any]) -> str:
    """On a local cluster the webhook has a URL, and no Service."""
    service = webhooks["webhooks"][0]["clientConfig"].get("service", {})
    return str(service.get("namespace", "gpuslice-system"))
