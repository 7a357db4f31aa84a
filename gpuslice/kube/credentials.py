"""Credentials that are renewed, as kubectl's are, when they expire or the server refuses them."""

import asyncio
import contextlib
import math
import ssl
import time
from collections.abc import Awaitable, Callable
from pathlib import Path
from typing import Any, NamedTuple

from gpuslice.runtime.errors import Failure

# Well within the two minutes or more by which the kubelet replaces a token before its end.
_REREAD_SECONDS = 60


class Credential(NamedTuple):
    authorization: str = ""
    # With a client certificate. True is the connection pool's own.
    tls: ssl.SSLContext | bool = True
    # On the wall clock, which goes on while a laptop sleeps.
    expires: float = math.inf


# Raises Failure.
Source = Callable[[], Awaitable[Credential]]


class Credentials:
    def __init__(self, source: Source, patience: float | None = None) -> None:
        """A caller waits `patience` seconds for the source. None lets a person log in."""
        self._source = source
        self._patience = patience
        self._current: Credential | None = None
        self._renewal: asyncio.Task[Credential | Failure] | None = None

    async def get(self) -> Credential:
        if self._current and time.time() < self._current.expires:
            return self._current
        # Callers share one renewal, and it outlasts one who gives up.
        if not self._renewal or self._renewal.done():
            self._renewal = asyncio.create_task(self._renew())
        try:
            async with asyncio.timeout(self._patience):
                outcome = await asyncio.shield(self._renewal)
        except TimeoutError:
            raise Failure("the credential plugin does not answer") from None
        if isinstance(outcome, Failure):
            raise Failure(str(outcome))
        return outcome

    async def replace(self, refused: Credential) -> bool:
        """Tells whether there is another one to try."""
        if self._current is refused:
            self._current = None
        new = await self.get()
        return (new.authorization, new.tls) != (refused.authorization, refused.tls)

    async def aclose(self) -> None:
        if self._renewal:
            self._renewal.cancel()
            await asyncio.wait([self._renewal])

    async def _renew(self) -> Credential | Failure:
        """A failure is returned, since asyncio would log one that nobody waits for any more."""
        try:
            self._current = await self._source()
        except Failure as failure:
            return failure
        return self._current


def configured(configuration: Any) -> Source:
    """Whatever kubernetes-asyncio has loaded."""

    async def read() -> Credential:
        header = (await configuration.auth_settings()).get("BearerToken", {}).get("value")
        return Credential(header or "", expires=time.time() + _REREAD_SECONDS)

    return read


def token_file(path: Path, token: str = "") -> Source:
    """While the file is missing or empty, as it may be in a rotation, the last token serves."""

    async def read() -> Credential:
        nonlocal token
        with contextlib.suppress(OSError, UnicodeError):
            token = path.read_text().strip() or token
        if not token:
            raise Failure(f"there is no token in {path}")
        return Credential(f"Bearer {token}", expires=time.time() + _REREAD_SECONDS)

    return read


def tls_for(configuration: Any, certificate_and_key: str = "") -> ssl.SSLContext:
    """Does what kubernetes-asyncio does privately. The file, if any, is the client's."""
    context = ssl.create_default_context(cafile=configuration.ssl_ca_cert)
    if configuration.disable_strict_ssl_verification:
        context.verify_flags &= ~ssl.VERIFY_X509_STRICT
    if not configuration.verify_ssl:
        context.check_hostname, context.verify_mode = False, ssl.CERT_NONE
    if certificate_and_key:
        context.load_cert_chain(certificate_and_key)
    elif configuration.cert_file:
        context.load_cert_chain(configuration.cert_file, configuration.key_file)
    return context
