"""Finding Prometheus, and asking it."""

import contextlib
import functools
import re
import sys
from collections.abc import Awaitable, Mapping
from typing import Annotated, Protocol
from urllib.parse import urlsplit

import aiohttp
import msgspec
import typer

from gpuslice.kube import relay
from gpuslice.kube.client import Api, ApiError
from gpuslice.kube.watch import list_all
from gpuslice.objects.pod import Object
from gpuslice.runtime.errors import Failure
from gpuslice_cli.terminal import printable

_SECONDS = 120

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
        """times: either time, or start, end and step. With none, it asks about now."""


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

    async def ask(query: str, /, **times: str) -> bytes:
        timeout = aiohttp.ClientTimeout(total=_SECONDS)
        try:
            async with (
                aiohttp.ClientSession(timeout=timeout, trust_env=True) as session,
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
    """where: a URL, or NAMESPACE/NAME:PORT. With neither, the Prometheus Operator's."""
    if is_url(where):
        return at_url(where)
    if not (service := where.strip()):
        found: list[Object] = []
        with contextlib.suppress(ApiError):
            found = await list_all(
                api, "/api/v1/services", Object, {"labelSelector": "operated-prometheus=true"}
            )
        if len(found) != 1:
            raise Failure("name your Prometheus: --prometheus URL, or NAMESPACE/SERVICE:PORT")
        service = f"{found[0].metadata.namespace}/{found[0].metadata.name}:9090"
    address = service.replace("/", "/services/", 1)

    async def ask(query: str, /, **times: str) -> bytes:
        return await relay.fetch(api, address, _route(times), {"query": query, **times})

    return ask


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
    """As a string of PromQL."""
    return msgspec.json.encode(text.encode(errors="replace").decode()).decode()


def _route(times: Mapping[str, str]) -> str:
    return "/api/v1/query_range" if "step" in times else "/api/v1/query"
