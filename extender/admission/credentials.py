"""Makes the GPUAccessKey, and keeps a valid pass in the Secret that the ServiceMonitors name."""

import asyncio
import logging
import secrets
import time
from typing import NoReturn

from extender.admission.certificate import Secret
from gpuslice.access import passes
from gpuslice.access.key import AccessKey, StoredKey, manifest
from gpuslice.kube import paths
from gpuslice.kube.client import Api, ApiError, ignoring
from gpuslice.runtime.options import DAY

log = logging.getLogger(__name__)

_SECRET = "gpuslice-metrics"
_MONITORS = ("gpuslice-agent", "gpuslice-extender")
_CHECK_SECONDS = 10


def metrics_pass(key: str, now: float) -> str:
    """Every replica makes the same one, which is replaced a day before it ends."""
    return passes.issue(key, passes.METRICS, expires=(int(now) // DAY + 2) * DAY)


class CredentialKeeper:
    def __init__(self, api: Api, namespace: str, key: AccessKey) -> None:
        self._api, self._namespace, self._key = api, namespace, key
        self._announced = ""

    async def run(self) -> NoReturn:
        while True:
            try:
                await self._keep_key()
                await self._keep_metrics_pass()
            except ApiError as error:
                log.warning("cannot keep the GPUAccessKey and the pass for the metrics: %s", error)
            await asyncio.sleep(_CHECK_SECONDS if self._key.value else 1)

    async def _keep_key(self) -> None:
        if stored := await self._api.find(paths.ACCESS_KEY, StoredKey):
            self._key.take(stored.spec.key)
            return
        key = secrets.token_hex(32)
        await self._api.call("POST", paths.ACCESS_KEY.rpartition("/")[0], manifest({}, key))
        self._key.take(key)

    async def _keep_metrics_pass(self) -> None:
        path = paths.named(paths.namespaced(self._namespace, "secrets"), _SECRET)
        secret = await self._api.get(path, Secret)
        version, data = secret.metadata.resource_version, secret.data
        if data != (wanted := {"token": metrics_pass(self._key.value, time.time()).encode()}):
            await self._api.update(path, version, {"/data": wanted})
            version = (await self._api.get(path, Secret)).metadata.resource_version
        if version != self._announced:
            await self._announce(version)
            self._announced = version

    async def _announce(self, version: str) -> None:
        """The Prometheus Operator reads such a Secret again only when a ServiceMonitor changes."""
        monitors = paths.namespaced(
            self._namespace, "servicemonitors", "/apis/monitoring.coreos.com/v1"
        )
        change = {"metadata": {"annotations": {"gpuslice.io/secret-version": version}}}
        for name in _MONITORS:
            with ignoring(404):
                await self._api.patch(paths.named(monitors, name), change)
