"""Makes and renews the webhook's certificate, and tells the API server to trust it.

A Secret holds the certificate in use and, for a while, its successor. The successor is trusted
long before it is served, so no call fails over a renewal.
"""

import asyncio
import logging
import ssl
import tempfile
from collections.abc import Sequence
from datetime import UTC, datetime, timedelta
from typing import NoReturn

from extender.admission.registration import keep_last_webhook, register
from gpuslice.kube import paths
from gpuslice.kube.client import Api, ApiError
from gpuslice.objects.pod import Object
from gpuslice.runtime.certificates import KeyPair, issue

log = logging.getLogger(__name__)

SECRET = "gpuslice-webhook"
_CHECK_EVERY = timedelta(seconds=10)


class Secret(Object):
    data: dict[str, bytes] = {}


def rotate(
    stored: Sequence[KeyPair], hosts: Sequence[str], now: datetime, lifetime: timedelta
) -> list[KeyPair]:
    """The pairs to trust; the first is to be served."""
    left = {pair: life for pair in stored if (life := pair.life_left(hosts, now))}
    if not any(life > lifetime / 2 for life in left.values()):
        left[issue(hosts, now, lifetime)] = lifetime
    pairs = sorted(left, key=left.__getitem__)[-2:]
    return pairs[::-1] if left[pairs[0]] < lifetime / 4 else pairs


class CertificateKeeper:
    def __init__(self, api: Api, namespace: str, hosts: Sequence[str], lifetime: timedelta) -> None:
        self._api = api
        self._secret = paths.named(paths.namespaced(namespace, "secrets"), SECRET)
        self._hosts = hosts
        self._lifetime = lifetime
        self._served: KeyPair | None = None
        self.tls = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
        self.trusted = False
        self.has_last_webhook = False

    async def run(self) -> NoReturn:
        pause = min(_CHECK_EVERY, self._lifetime / 20).total_seconds()
        while True:
            try:
                pairs = await self._stored_pairs()
                self._serve(pairs[0])
                await register(self._api, b"".join(sorted(pair.certificate for pair in pairs)))
            except ApiError as error:
                log.warning("cannot keep the webhook's certificate: %s", error)
                await asyncio.sleep(min(pause, 1))
            else:
                self.has_last_webhook = await keep_last_webhook(self._api)
                self.trusted = True
                await asyncio.sleep(pause)

    async def _stored_pairs(self) -> list[KeyPair]:
        secret = await self._api.get(self._secret, Secret)
        stored = [
            KeyPair(secret.data.get(f"{slot}.crt", b""), secret.data.get(f"{slot}.key", b""))
            for slot in ("tls", "other")
        ]
        pairs = rotate(stored, self._hosts, datetime.now(UTC), self._lifetime)
        data = {
            f"{slot}.{suffix}": content
            for slot, pair in zip(("tls", "other"), pairs, strict=False)
            for suffix, content in zip(("crt", "key"), pair, strict=True)
        }
        if data != secret.data:
            await self._api.update(self._secret, secret.metadata.resource_version, {"/data": data})
            log.info("stored the webhook's certificate")
        return pairs

    def _serve(self, pair: KeyPair) -> None:
        if pair != self._served:
            with tempfile.NamedTemporaryFile() as file:
                file.write(pair.certificate + pair.key)
                file.flush()
                self.tls.load_cert_chain(file.name)
            self._served = pair
