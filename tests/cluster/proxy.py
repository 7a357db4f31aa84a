"""A way to the API server that a test can break."""

import asyncio
import contextlib
import ssl

import aiohttp
import yaml
from aiohttp import web

from gpuslice.serving import Address, serve


class Proxy:
    def __init__(self, cluster, session):
        self.kubeconfig = cluster.folder / "proxied.kubeconfig"
        self._upstream, self._session = cluster.plane.api_url, session
        # Each takes over one Binding. It gets a function that sends it on.
        self.binding_faults = []
        self.bindings = 0
        self.pod_lists = asyncio.Event()
        self.pod_lists.set()
        self._pod_watch_fault = None
        self._watches = {}

    def break_pod_watch(self, fault="refused"):
        self._pod_watch_fault = fault
        self.cut_watches("/api/v1/pods")

    def cut_watches(self, prefix):
        for task, path in self._watches.items():
            if path.startswith(prefix):
                task.cancel()

    def mend_pod_watch(self, *, history_lost):
        self._pod_watch_fault = "expired" if history_lost else None

    async def handle(self, request):
        body = await request.read()

        async def send():
            async with self._forward(request, body) as reply:
                return web.Response(status=reply.status, body=await reply.read())

        if request.path.endswith("/binding"):
            self.bindings += 1
            if self.binding_faults:
                return await self.binding_faults.pop(0)(send)
        if request.path != "/api/v1/pods":
            return await (self._stream(request) if "watch" in request.query else send())
        if "watch" not in request.query:
            await self.pod_lists.wait()
            return await send()
        if self._pod_watch_fault == "refused":
            return web.Response(status=503)
        if self._pod_watch_fault == "expired":
            self._pod_watch_fault = None
            return web.Response(text='{"type":"ERROR","object":{"code":410,"message":"old"}}\n')
        return await self._stream(request)

    async def _stream(self, request):
        response = web.StreamResponse()
        self._watches[asyncio.current_task()] = request.path
        with contextlib.suppress(ConnectionError, aiohttp.ClientError):
            async with self._forward(request, None) as reply:
                await response.prepare(request)
                async for chunk in reply.content.iter_any():
                    await response.write(chunk)
        return response

    def _forward(self, request, body):
        headers = {key: request.headers[key] for key in ("Authorization", "Content-Type")}
        url = self._upstream + request.path
        return self._session.request(
            request.method, url, params=request.query, data=body, headers=headers
        )


@contextlib.asynccontextmanager
async def faulty_proxy(cluster):
    trust = ssl.create_default_context(cafile=cluster.plane.certificate)
    session = aiohttp.ClientSession(connector=aiohttp.TCPConnector(ssl=trust))
    proxy, address = Proxy(cluster, session), Address("127.0.0.1", cluster.ports.take())
    config = yaml.safe_load((await cluster.kubeconfig_of("gpuslice-extender")).read_text())
    config["clusters"][0]["cluster"] = {"server": f"http://{address}"}
    proxy.kubeconfig.write_text(yaml.safe_dump(config))
    app = web.Application()
    app.router.add_route("*", "/{path:.*}", proxy.handle)
    async with session, serve(app, address):
        yield proxy
        proxy.cut_watches("/")
