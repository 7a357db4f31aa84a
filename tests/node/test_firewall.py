"""doctor, where the real API server cannot reach gpuslice's pods. All in the private network."""

import contextlib
import json
import socket

from aiohttp import web

from gpuslice.kube import paths
from gpuslice.runtime.serving import Address, serve, status_routes
from tests.running import run

PODS = paths.namespaced("gpuslice-system", "pods")
# The API server relays nothing to 127.0.0.0/8.
ADDRESS, OTHER = "10.99.0.1", "10.99.0.2"


async def ready_pod(env, name, service, address, port):
    ports = [{"name": "metrics", "containerPort": port}]
    pod = {
        "metadata": {"name": name, "labels": {"app.kubernetes.io/name": f"gpuslice-{service}"}},
        "spec": {
            "schedulerName": "nobody",
            "containers": [{"name": service, "image": "any", "ports": ports}],
        },
    }
    await env.api.call("POST", PODS, pod)
    env.stack.push_async_callback(env.api.call, "DELETE", paths.named(PODS, name))
    status = {"podIP": address, "conditions": [{"type": "Ready", "status": "True"}]}
    await env.api.patch(f"{paths.named(PODS, name)}/status", {"status": status})


async def test_doctor_names_the_firewall(env):
    async def findings():
        found = json.loads(await env.gpuslice("doctor", "-o", "json", status=None))["findings"]
        return [each for each in found if each["check"] == "firewall"]

    for address in (ADDRESS, OTHER):
        change = f"{address}/32", "dev", "lo"
        await run(env.node.busybox, "ip", "address", "add", *change)
        env.stack.push_async_callback(run, env.node.busybox, "ip", "address", "del", *change)
    await ready_pod(env, "extender", "extender", ADDRESS, 9400)
    await ready_pod(env, "agent", "agent", ADDRESS, 9401)
    await ready_pod(env, "dead-agent", "agent", OTHER, 9401)

    # One port never answers, as when packets are dropped, and the other refuses.
    with socket.create_server((ADDRESS, 9400)):
        extender, agent = await findings()
    assert ("port 9400" in extender["problem"], "port 9401" in agent["problem"]) == (True, True)
    assert extender["subjects"] == ["pod/gpuslice-system/extender"]
    assert "firewall" in extender["fix"]

    async with contextlib.AsyncExitStack() as servers:
        for port in (9400, 9401):
            application = web.Application()
            application.add_routes(status_routes(str, None, None))
            await servers.enter_async_context(serve(application, Address(ADDRESS, port)))
        assert await findings() == []
