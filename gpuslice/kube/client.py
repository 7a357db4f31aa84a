"""A thin API client. kubernetes-asyncio supplies the settings; its models are slow."""

import asyncio
import contextlib
import copy
import functools
import os
import re
import time
from collections.abc import AsyncGenerator, AsyncIterator, Awaitable, Callable, Iterator, Mapping
from pathlib import Path
from typing import Any, TypeVar
from urllib.parse import urlsplit

import aiohttp
import msgspec

from gpuslice.kube.credentials import Credential, Credentials, tls_for
from gpuslice.kube.kubeconfig import BAD_CONFIG, Target, from_files, from_pod
from gpuslice.kube.proxies import proxy_for
from gpuslice.objects.decoding import decode
from gpuslice.runtime.errors import Failure

T = TypeVar("T")
Query = Mapping[str, str]
_Send = Callable[[Credential, float], Awaitable[aiohttp.ClientResponse]]

MERGE_PATCH = "application/merge-patch+json"
JSON_PATCH = "application/json-patch+json"
_TIMEOUT_SECONDS = 30
# A burst would otherwise begin with dozens of handshakes. Load balancers allow a minute or more.
_IDLE_SECONDS = 55
# As in client-go.
_RETRIES = 10
_SOCKS = ("socks5://", "socks5h://")


class ApiError(Failure):
    """A call failed. Status 0 means that no answer came."""

    def __init__(self, status: int, message: str, retry_after: int | None = None) -> None:
        super().__init__(message)
        self.status = status
        # The seconds after which a busy server asks to be called again.
        self.retry_after = retry_after

    @property
    def refused(self) -> bool:
        """Tells whether the call surely changed nothing, and never will."""
        return 400 <= self.status < 500 and self.status != 408


@contextlib.contextmanager
def ignoring(*statuses: int) -> Iterator[None]:
    """Leaves the block quietly if a call fails with one of those statuses."""
    try:
        yield
    except ApiError as error:
        if error.status not in statuses:
            raise


class _Status(msgspec.Struct):
    message: str


class Api:
    def __init__(
        self, settings: Any, session: aiohttp.ClientSession, credentials: Credentials, retries: int
    ) -> None:
        """A call waits out a busy server's Retry-After `retries` times, within the timeout."""
        self._configuration = settings
        self._session = session
        self._credentials = credentials
        self._retries = retries
        self._fallback: Callable[[str], Awaitable[bytes]] | None = None
        proxy = _proxy_of(self._configuration)
        # A SOCKS proxy is the business of the session's connector.
        self._proxy = proxy if proxy and not proxy.startswith(_SOCKS) else None
        self.timeout: float = _TIMEOUT_SECONDS
        # By path, since when each has been broken.
        self.broken_watches: dict[str, float] = {}
        self.is_on_loopback = urlsplit(self._configuration.host).hostname == "127.0.0.1"

    async def call(
        self,
        method: str,
        path: str,
        body: object = None,
        *,
        query: Query | None = None,
        content_type: str = "application/json",
        headers: Mapping[str, str] = {},
    ) -> bytes:
        headers = {"Content-Type": content_type, **headers}
        try:
            async with self._request(method, path, query, body, headers) as response:
                return await response.read()
        except ApiError as error:
            may_fall_back = (method, error.status) == ("GET", 403)
            if may_fall_back and self._fallback and (reply := await self._fallback(path)):
                return reply
            raise

    def with_fallback(self, read: Callable[[str], Awaitable[bytes]]) -> "Api":
        """Returns a client that tries a forbidden path with read, which may give nothing."""
        other = copy.copy(self)
        other._fallback = read
        return other

    async def get(self, path: str, kind: type[T], query: Query | None = None) -> T:
        try:
            return decode(await self.call("GET", path, query=query), kind)
        except msgspec.DecodeError as error:
            raise ApiError(0, f"unreadable reply to GET {path}: {error}") from None

    async def find(self, path: str, kind: type[T]) -> T | None:
        with ignoring(404):
            return await self.get(path, kind)
        return None

    async def patch(self, path: str, body: object, query: Query | None = None) -> bytes:
        content_type = JSON_PATCH if isinstance(body, list) else MERGE_PATCH
        return await self.call("PATCH", path, body, query=query, content_type=content_type)

    async def update(self, path: str, version: str, fields: Mapping[str, object]) -> None:
        """Fails if someone else has written since that version. Bytes travel as base64."""
        values = {**fields, "/metadata/resourceVersion": version}
        await self.patch(
            path, [{"op": "add", "path": field, "value": value} for field, value in values.items()]
        )

    async def lines(self, path: str, query: Query, silence: float) -> AsyncGenerator[bytes, None]:
        try:
            async with self._request("GET", path, query, silence=silence) as response:
                self.broken_watches.pop(path, None)
                # Not readline: it fails on an object larger than its buffer.
                partial: list[bytes] = []
                async for chunk in response.content.iter_any():
                    *complete, rest = chunk.split(b"\n")
                    for line in complete:
                        yield b"".join([*partial, line])
                        partial.clear()
                    partial.append(rest)
        except ApiError:
            self.broken_watches.setdefault(path, time.monotonic())
            raise

    @contextlib.asynccontextmanager
    async def _request(
        self,
        method: str,
        path: str,
        query: Query | None,
        body: object = None,
        more_headers: Mapping[str, str] = {},
        silence: float | None = None,
    ) -> AsyncIterator[aiohttp.ClientResponse]:
        """With silence, the reply may go on for as long as it never pauses for longer."""

        def send(credential: Credential, seconds: float) -> Awaitable[aiohttp.ClientResponse]:
            # Compressing a large list costs both sides more than sending it does.
            headers = {"Content-Type": "application/json", "Accept-Encoding": "identity"}
            headers |= more_headers
            if credential.authorization:
                headers["Authorization"] = credential.authorization
            return self._session.request(
                method,
                self._configuration.host + path,
                params=query,
                data=None if body is None else msgspec.json.encode(body),
                headers=headers,
                timeout=aiohttp.ClientTimeout(total=seconds)
                if silence is None
                else aiohttp.ClientTimeout(connect=seconds, sock_read=silence),
                ssl=credential.tls,
                proxy=self._proxy,
                server_hostname=self._configuration.tls_server_name,
            )

        # An eviction's 429 is a disruption budget's, which its caller reports and waits out.
        is_eviction = method == "POST" and path.endswith("/eviction")
        try:
            async with await self._accepted(send, 0 if is_eviction else self._retries) as response:
                yield response
        except (aiohttp.ClientError, TimeoutError) as error:
            raise ApiError(0, f"no answer from the API server: {_cause(error)}") from None

    async def _accepted(self, send: _Send, retries: int) -> aiohttp.ClientResponse:
        """The time that a credential plugin takes is not the call's."""
        seconds, has_renewed = self.timeout, False
        while True:
            credential = await _or_unauthorized(self._credentials.get())
            deadline = time.monotonic() + seconds
            response = await send(credential, seconds)
            if response.status < 300:
                return response
            async with response:
                error = await _error_of(response)
            pause = error.retry_after or 0
            seconds = deadline - time.monotonic() - pause
            if seconds <= 0:
                raise error
            if error.status == 401 and not has_renewed:
                has_renewed = True
                if not await _or_unauthorized(self._credentials.replace(credential)):
                    raise error
            elif error.retry_after is not None and retries:
                retries -= 1
                await asyncio.sleep(pause)
            else:
                raise error


async def _or_unauthorized(renewal: Awaitable[T]) -> T:
    try:
        return await renewal
    except Failure as failure:
        raise ApiError(401, str(failure)) from None


async def _error_of(response: aiohttp.ClientResponse) -> ApiError:
    try:
        message = msgspec.json.decode(await response.read(), type=_Status).message
    except msgspec.DecodeError:
        message = f"the API server answered {response.status} {response.reason}"
    is_busy = response.status == 429 or response.status >= 500
    seconds = re.fullmatch("[0-9]{1,9}", response.headers.get("Retry-After", ""))
    return ApiError(response.status, message, int(seconds[0]) if is_busy and seconds else None)


def _cause(error: Exception) -> str:
    # Its own text has the proxy's URL, with any password.
    if isinstance(error, aiohttp.ClientHttpProxyError):
        return f"the proxy answered {error.status} {error.message}"
    return str(error) or "timed out"


def _proxy_of(configuration: Any) -> str | None:
    return configuration.proxy or proxy_for(configuration.host, os.environ)


@contextlib.asynccontextmanager
async def connect(kubeconfig: Path | None, connections: int = 0) -> AsyncIterator[Api]:
    """Uses the given file, or else the pod's service account; never the user's own context.


    No call waits out a busy server. A service's loops try again with fresh facts,
    whereas a late Binding or lease could act on stale ones, and holds up the scheduler meanwhile.
    """
    async with contextlib.AsyncExitStack() as stack:
        try:
            target = await from_files(str(kubeconfig), None) if kubeconfig else from_pod()
            if connections:
                target.configuration.connection_pool_maxsize = connections
            api = await _open(stack, target, retries=0, patience=_TIMEOUT_SECONDS)
        except BAD_CONFIG as error:
            if kubeconfig:
                raise Failure(f"cannot use the kubeconfig {kubeconfig}: {error}") from None
            raise Failure(f"not in a pod ({error}); pass --kubeconfig") from None
        yield api


@contextlib.asynccontextmanager
async def connect_as_user(
    kubeconfig: Path | None, context: str | None
) -> AsyncIterator[tuple[Api, str]]:
    """Connects as kubectl would. Also gives the context's namespace."""
    files = str(kubeconfig or os.environ.get("KUBECONFIG") or Path.home() / ".kube/config")
    if not any(Path(file).is_file() for file in files.split(os.pathsep)):
        raise Failure(f"there is no kubeconfig {files}")
    async with contextlib.AsyncExitStack() as stack:
        try:
            target = await from_files(files, context)
            api = await _open(stack, target, _RETRIES, patience=None)
        except BAD_CONFIG as error:
            raise Failure(
                f"cannot use the kubeconfig {files}: {' '.join(str(error).split())}"
            ) from None
        yield api, target.namespace


async def _open(
    stack: contextlib.AsyncExitStack, target: Target, retries: int, patience: float | None
) -> Api:
    credentials = Credentials(target.source, patience)
    stack.push_async_callback(credentials.aclose)
    await credentials.get()
    settings = target.configuration
    make: Callable[..., aiohttp.BaseConnector] = aiohttp.TCPConnector
    if (proxy := _proxy_of(settings)) and proxy.startswith(_SOCKS):
        # Few need it, and every command would pay for the import.
        from gpuslice.kube.socks import connector_for

        make = functools.partial(connector_for, proxy)
    most = settings.connection_pool_maxsize
    connector = make(ssl=tls_for(settings), limit=most, keepalive_timeout=_IDLE_SECONDS)
    # The library's own session reads the environment and .netrc anew, in threads, for every call.
    session = aiohttp.ClientSession(connector=connector, read_bufsize=1 << 21)
    return Api(settings, await stack.enter_async_context(session), credentials, retries)
