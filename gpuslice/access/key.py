"""The cluster's one GPUAccessKey, with which passes are signed and checked."""

import asyncio
import contextlib
import math
import time

import msgspec

from gpuslice.access import passes
from gpuslice.kube import paths
from gpuslice.kube.client import Api, ApiError
from gpuslice.objects.pod import Fields, Object

# Every agent is scraped, and must not read the key each time.
_KEPT_SECONDS = 600
# However many false passes come.
_RETRY_SECONDS = 30
_MISSING_SECONDS = 2
_READING_SECONDS = 3


class _Spec(Fields):
    key: str = ""


class StoredKey(Object):
    spec: _Spec = msgspec.field(default_factory=_Spec)


def manifest(annotations: dict[str, str], key: str = "") -> dict[str, object]:
    about = {"name": paths.ACCESS_KEY.rpartition("/")[2], "annotations": annotations}
    kind = {"apiVersion": "gpuslice.io/v1alpha1", "kind": "GPUAccessKey"}
    return {**kind, "metadata": about, "spec": {"key": key}}


class AccessKey:
    """Reads the key only when it is needed, and keeps it while the API server is away."""

    def __init__(self, api: Api) -> None:
        self._api = api
        self._reading = asyncio.Lock()
        self._read_at = -math.inf
        self.value = ""

    def take(self, value: str) -> None:
        self.value, self._read_at = value, time.monotonic()

    async def issue(self, scope: str) -> str:
        """Returns a pass, or nothing if the key cannot be read."""
        await self._read_after(_KEPT_SECONDS)
        return self.value and passes.issue(self.value, scope)

    async def scope_of(self, text: str) -> str | None:
        if not passes.is_pass(text):
            return None
        # The key may have been replaced.
        is_valid = passes.scope_of(self.value, text) is not None
        await self._read_after(_KEPT_SECONDS if is_valid else _RETRY_SECONDS)
        return passes.scope_of(self.value, text)

    async def _read_after(self, seconds: float) -> None:
        async with self._reading:
            if time.monotonic() - self._read_at < (seconds if self.value else _MISSING_SECONDS):
                return
            value = self.value
            with contextlib.suppress(ApiError, TimeoutError):
                async with asyncio.timeout(_READING_SECONDS):
                    stored = await self._api.find(paths.ACCESS_KEY, StoredKey)
                value = stored.spec.key if stored else ""
            self.take(value)
