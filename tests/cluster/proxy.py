"""A way to the API server that a test can break."""

import asyncio
import contextlib
import ssl

import aiohttp
import yaml
from aiohttp import web

from gpuslice.runtime.serving import Address, serve


class Proxy:
    def __init__(self, cluster, session, kubeconfig):
        self.kubeconfig = kubeconfig
        self._upstream, self._session = cluster.plane.api_url, session
        # Each takes over one Binding. It gets a function that sends it on.
        self.binding_faults = []
        self.bindings = 0
        # The same for each write of the moves that are under way.
        self.progress_faults = []
        # The same for every call but a watch.
        self.meddle = lambda send: send()
        self._event_holds, self._call_holds = set(), set()
        self.pod_lists = asyncio.Event()
        self.pod_lists.set()
        self._refuses_pod_watch = False
        self._expired = set()
        self._watches = {}

    def holding_events(self):
        return _holding(self._event_holds)

    def holding_everything(self):
        return _holding(self._event_holds, self._call_holds)

    def break_pod_watch(self):
        self._refuses_pod_watch = True
        self.cut_watches("/api/v1/pods")

    def cut_watches(self, prefix):
        for task, path in self._watches.items():
            if path.startswith(prefix):
                task.cancel()

    def expire_watches(self):
        self._expired = set(self._watches.values())
        self.cut_watches("/")

    def mend_pod_watch(self, *, history_lost):
        self._refuses_pod_watch = False
        if history_lost:
            self._expired.add("/api/v1/pods")

    async def handle(self, request):
        body = await request.read()

        async def send():
            await _released(self._call_holds)
            try:
                async with self._forward(request, body) as reply:
                    return web.Response(status=reply.status, body=await reply.read())
            except aiohttp.ClientError:
                return web.Response(status=502)

        if request.path.endswith("/binding"):
            self.bindings += 1
            if self.binding_faults:
                return await self.binding_faults.pop(0)(send)
        if self.progress_faults and "/configmaps/" in request.path and b'"progress"' in body:
            return await self.progress_faults.pop(0)(send)
        of_pods = request.path == "/api/v1/pods"
        if "watch" not in request.query:
            if of_pods:
                await self.pod_lists.wait()
            return await self.meddle(send)
        if of_pods and self._refuses_pod_watch:
            return web.Response(status=503)
        if request.path in self._expired:
            self._expired.remove(request.path)
            return web.Response(text='{"type":"ERROR","object":{"code":410,"message":"old"}}\n')
        return await self._stream(request)

    async def _stream(self, request):
        response = web.StreamResponse()
        self._watches[asyncio.current_task()] = request.path
        asyncio.current_task().add_done_callback(self._watches.pop)
        with contextlib.suppress(ConnectionError, aiohttp.ClientError):
            async with self._forward(request, None) as reply:
                response.set_status(reply.status)
                await response.prepare(request)
                async for chunk in reply.content.iter_any():
                    await _released(self._event_holds)
                    await response.write(chunk)
        return response if response.prepared else web.Response(status=502)

    def _forward(self, request, body):
        headers = {key: request.headers[key] for key in ("Authorization", "Content-Type")}
        url = self._upstream + request.path
        return self._session.request(
            request.method, url, params=request.query, data=body, headers=headers
        )


@contextlib.contextmanager
def _holding(*kinds):
    over = asyncio.Event()
    for holds in kinds:
        holds.add(over)
    try:
        yield
    finally:
        over.set()
        for holds in kinds:
            holds.remove(over)


async def _released(holds):
    while holds:
        await next(iter(holds)).wait()


@contextlib.asynccontextmanager
async def faulty_proxy(cluster):
    trust = ssl.create_default_context(cafile=cluster.plane.certificate)
    session = aiohttp.ClientSession(connector=aiohttp.TCPConnector(ssl=trust))
    address = Address("127.0.0.1", cluster.ports.take())
    proxy = Proxy(cluster, session, cluster.folder / f"proxied-{address.port}.kubeconfig")
    config = yaml.safe_load((await cluster.kubeconfig_of("gpuslice-extender")).read_text())
    config["clusters"][0]["cluster"] = {"server": f"http://{address}"}
    proxy.kubeconfig.write_text(yaml.safe_dump(config))
    app = web.Application()
    app.router.add_route("*", "/{path:.*}", proxy.handle)
    async with session, serve(app, address):
        yield proxy
        proxy.cut_watches("/")
