"""Finding Prometheus, and asking it."""

import asyncio
import contextlib
import functools
import re
import sys
import time
from collections.abc import Awaitable, Mapping
from typing import Annotated, Protocol
from urllib.parse import urlsplit

import aiohttp
import msgspec
import typer

from gpuslice.kube import paths, relay
from gpuslice.kube.client import Api, ApiError
from gpuslice.kube.watch import list_all
from gpuslice.objects import names
from gpuslice.objects.pod import Object
from gpuslice.runtime.errors import Failure
from gpuslice_cli.terminal import printable

_SECONDS = 120
# The extender, and the simulated agents.
_LOCAL_TARGETS = 2

Where = Annotated[
    str,
    typer.Option(
        envvar="GPUSLICE_PROMETHEUS",
        metavar="WHERE",
        help="A URL, or NAMESPACE/SERVICE:PORT. Default: the Prometheus Operator's.",
    ),
]


class Ask(Protocol):
    def __call__(self, query: str, /, **times: str) -> Awaitable[bytes]:
        """The times are either time, or start, end and step. With none, it asks about now."""


class Series(msgspec.Struct, gc=False):
    metric: dict[str, str]
    value: tuple[float, float] = 0, 0
    values: list[tuple[float, float]] = []


class _Data(msgspec.Struct):
    result: list[Series]


class _Reply(msgspec.Struct):
    data: _Data
    # Thanos says here that some of its stores have not answered.
    warnings: list[str] | None = None


def is_url(where: str) -> bool:
    return bool(where.strip()) and not re.fullmatch(r"[a-z0-9-]+/[a-z0-9-]+:\w+", where.strip())


def at_url(typed: str) -> Ask:
    url = (typed.strip() if "://" in typed else f"http://{typed.strip()}").rstrip("/")
    url = re.sub(r"/(graph|query|api/v1(/query)?)(\?.*)?$", "", url)
    shown = urlsplit(url).netloc.rpartition("@")[2]
    may_use_proxy = not shown.startswith("127.0.0.1:")

    async def ask(query: str, /, **times: str) -> bytes:
        timeout = aiohttp.ClientTimeout(total=_SECONDS)
        try:
            async with (
                aiohttp.ClientSession(timeout=timeout, trust_env=may_use_proxy) as session,
                session.get(
                    url + _route(times),
                    params={"query": query, **times},
                    # Compressing a large answer takes Prometheus longer than working it out.
                    headers={"Accept-Encoding": "identity"},
                ) as response,
            ):
                if not response.ok:
                    said = " ".join((await response.text(errors="replace")).split())[:200]
                    raise Failure(f"Prometheus at {shown} answers {response.status}: {said}")
                return await response.read()
        except (aiohttp.ClientError, TimeoutError, ValueError) as error:
            raise Failure(f"no answer from Prometheus at {shown}: {type(error).__name__}") from None

    return ask


async def find_prometheus(api: Api, where: str) -> Ask:
    """Takes a URL or NAMESPACE/NAME:PORT. The default is the Operator's or a local cluster's."""
    if is_url(where):
        return at_url(where)
    if not (service := where.strip()):
        found: list[Object] = []
        with contextlib.suppress(ApiError):
            found = await list_all(
                api, "/api/v1/services", Object, {"labelSelector": "operated-prometheus=true"}
            )
        if not found and (local := await _of_local_cluster(api)):
            return local
        if len(found) != 1:
            raise Failure("name your Prometheus: --prometheus URL, or NAMESPACE/SERVICE:PORT")
        service = f"{found[0].metadata.namespace}/{found[0].metadata.name}:9090"
    address = service.replace("/", "/services/", 1)

    async def ask(query: str, /, **times: str) -> bytes:
        return await relay.fetch(api, address, _route(times), {"query": query, **times})

    return ask


async def _of_local_cluster(api: Api) -> Ask | None:
    """Waits for its first scrapes, since the cluster is ready before them."""
    deadline, is_told = time.monotonic() + _SECONDS, False
    while True:
        annotations = {}
        with contextlib.suppress(ApiError):
            annotations = (await api.get(paths.WEBHOOKS, Object)).metadata.annotations
        url = annotations.get(names.LOCAL_PROMETHEUS, "")
        if not re.fullmatch(r"http://127[.]0[.]0[.]1:[0-9]+", url):
            return None
        ask = at_url(url)
        with contextlib.suppress(Failure):
            # The report ends at a whole second, and needs two samples to tell their interval.
            if len(await series_of(ask, "sum_over_time(up[1h] offset 1s) > 1")) == _LOCAL_TARGETS:
                return ask
        if time.monotonic() > deadline:
            return ask
        if not is_told:
            print("Waiting for the local cluster's Prometheus to start", file=sys.stderr)
            is_told = True
        await asyncio.sleep(0.5)


async def series_of(ask: Ask, query: str, **times: str) -> list[Series]:
    try:
        reply = msgspec.json.decode(await ask(query, **times), type=_Reply, strict=False)
    except msgspec.DecodeError:
        raise Failure("what answers at that address is not Prometheus") from None
    for warning in reply.warnings or ():
        _warn_once(warning[:300])
    return reply.data.result


@functools.cache
def _warn_once(warning: str) -> None:
    print(f"warning: Prometheus may have left data out: {printable(warning)}", file=sys.stderr)


def quoted(text: str) -> str:
    """Writes it as a string of PromQL."""
    return msgspec.json.encode(text.encode(errors="replace").decode()).decode()


def _route(times: Mapping[str, str]) -> str:
    return "/api/v1/query_range" if "step" in times else "/api/v1/query"
