"""gpuslice ui"""

import asyncio
import webbrowser
from typing import Annotated

import typer
from aiohttp import web

from gpuslice.kube.client import Api, ApiError
from gpuslice.runtime.errors import Failure
from gpuslice.runtime.page import FILES, HEADERS
from gpuslice.runtime.program import forever
from gpuslice.runtime.serving import Address, serve
from gpuslice_cli import kubectl
from gpuslice_cli.fleet.extender import Extender
from gpuslice_cli.fleet.source import NotAllowed

_TYPES = {route: kind for route, (_, kind) in FILES.items()} | {"/fleet": "application/json"}


@kubectl.command
async def ui(
    api: Api,
    port: Annotated[
        int, typer.Option(min=0, max=65535, help="The port on loopback. Default: a free one.")
    ] = 0,
    browser: Annotated[bool, typer.Option(help="Open the page.")] = True,
    namespace: kubectl.Namespace = "",
) -> None:
    """Open the web page: of the whole fleet if you may see that, or else of your namespace.

    The address holds the whole view. q, namespace and model filter it. sort is free or allocated,
    and pendingSort is newest, name, priority or largest. page and pendingPage choose a page of the
    nodes and of the pending pods.
    """
    extender = Extender(api, namespace)

    async def pass_on(request: web.Request) -> web.Response:
        # Another site could otherwise read it, under a name of its own that leads here.
        if request.url.host not in ("127.0.0.1", "localhost"):
            raise web.HTTPForbidden
        try:
            body = await extender.ask(request.path, request.query)
        except ApiError as error:
            raise web.HTTPBadGateway(text=str(error), headers=HEADERS) from None
        return web.Response(body=body, headers=HEADERS | {"Content-Type": _TYPES[request.path]})

    try:
        await extender.ask("/")
    except ApiError as error:
        if error.status == 403:
            raise NotAllowed from None
        raise Failure(f"no extender serves the page ({error}); try gpuslice doctor") from None
    app = web.Application()
    app.add_routes([web.get(route, pass_on) for route in _TYPES])
    async with serve(app, Address("127.0.0.1", port)) as address:
        print(f"http://{address}/ is served until you press Ctrl-C", flush=True)
        if browser:
            await asyncio.to_thread(webbrowser.open, f"http://{address}/")
        await forever()
