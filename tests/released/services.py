"""What the running extender and agent answer on each port. They need no cluster for that."""

import ast
import contextlib
import re

import aiohttp
import msgspec
from aiohttp import web

from gpuslice.runtime.serving import Address, serve
from gpuslice_cli.localcluster.processes import Ports, Process, flags, python_module

from .facts import ROOT

_PORTS = {
    "extender": ("listen", "metrics-listen", "webhook-listen"),
    "agent": ("metrics-listen",),
}


def possible_routes():
    """To freeze them: each word that is quoted where routes are made."""
    files = [
        ROOT / "gpuslice/runtime/page.py",
        ROOT / "gpuslice/runtime/serving.py",
        ROOT / "nodeagent/service.py",
    ]
    words = {
        node.value
        for file in (*files, *ROOT.glob("extender/web/*.py"))
        for node in ast.walk(ast.parse(file.read_bytes()))
        if isinstance(node, ast.Constant) and re.fullmatch(r"/|/?[a-z][a-z./-]*", str(node.value))
    }
    paths = sorted({"/" + word.lstrip("/") for word in words})
    return [f"{method}:{path}" for method in ("GET", "POST") for path in paths]


async def routes(urls, candidates):
    """By port, those that are served. An empty body may be refused, but not as unknown."""
    facts = {}
    async with aiohttp.ClientSession() as session:
        for port, url in urls.items():
            facts[port] = []
            for route in candidates:
                method, _, path = route.partition(":")
                async with session.request(method, url + path, ssl=False) as response:
                    facts[port] += [route] * (response.status not in (404, 405))
    return facts


async def scraped(urls):
    """Each metric's type, in the form of metrics.current()."""
    facts = {}
    for program in _PORTS:
        url = urls[f"{program} --metrics-listen"]
        async with aiohttp.request("GET", f"{url}/metrics") as response:
            for name, kind in re.findall(r"# TYPE (\S+) (\S+)", await response.text()):
                facts[f"{program} {name}"] = [f"({kind})"]
    return facts


@contextlib.asynccontextmanager
async def started(folder):
    """Gives the URL of each port."""
    async with contextlib.AsyncExitStack() as stack:
        ports = stack.enter_context(contextlib.closing(Ports()))
        kubeconfig = await stack.enter_async_context(_api_server(folder))
        commands = {
            "extender": python_module("extender"),
            "agent": python_module("nodeagent", "--node=node", f"--host-root={folder}"),
        }
        urls, processes = {}, {}
        for program, command in commands.items():
            addresses = {option: f"127.0.0.1:{ports.take()}" for option in _PORTS[program]}
            command += [
                "--hami-metrics",
                "--open-metrics",
                f"--kubeconfig={kubeconfig}",
                *flags(addresses),
            ]
            process = Process(program, command, folder / f"{program}.log")
            await stack.enter_async_context(process)
            for option, address in addresses.items():
                url = f"{'https' if 'webhook' in option else 'http'}://{address}"
                urls[f"{program} --{option}"], processes[url] = url, process
        for url, process in processes.items():
            await process.until(lambda url=url: _answers(url))
        yield urls


async def _answers(url):
    with contextlib.suppress(aiohttp.ClientError):
        async with aiohttp.ClientSession() as session, session.get(url, ssl=False):
            return True
    return False


@contextlib.asynccontextmanager
async def _api_server(folder):
    """It has only the Secret, without which the webhook has no certificate."""

    async def answer(request):
        return web.json_response({}, status=200 if "/secrets/" in request.path else 503)

    application = web.Application()
    application.router.add_route("*", "/{path:.*}", answer)
    async with serve(application, Address("127.0.0.1", 0)) as address:
        config = {
            "current-context": "stub",
            "clusters": [{"name": "stub", "cluster": {"server": f"http://{address}"}}],
            "users": [{"name": "stub", "user": {}}],
            "contexts": [{"name": "stub", "context": {"cluster": "stub", "user": "stub"}}],
        }
        (folder / "kubeconfig").write_bytes(msgspec.yaml.encode(config))
        yield folder / "kubeconfig"
