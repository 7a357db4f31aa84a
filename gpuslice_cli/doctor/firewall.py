"""Whether the API server can relay the commands' calls to the extender and the agents."""

import asyncio

from gpuslice.kube import paths, relay
from gpuslice.kube.client import Api, ApiError
from gpuslice.kube.watch import FROM_CACHE, list_all
from gpuslice_cli.doctor.findings import Finding, finding
from gpuslice_cli.doctor.objects import APP, Pod

_LOSSES = {"extender": "gpuslice ui fails", "agent": "the commands and the page show no GPU use"}
# A firewall keeps out all of them. One that has just died must not pass for that.
_PODS_TRIED = 3
_SECONDS = 5


async def firewall_findings(api: Api, namespace: str) -> list[Finding]:
    found = await asyncio.gather(*(_try(api, namespace, service) for service in _LOSSES))
    return list(filter(None, found))


async def _try(api: Api, namespace: str, service: str) -> Finding | None:
    query = {"labelSelector": f"{APP}=gpuslice-{service}", **FROM_CACHE}
    pods = await list_all(api, paths.namespaced(namespace, "pods"), Pod, query)
    ready = [
        (pod, port.container_port)
        for pod in pods
        if not pod.why_not_ready and not pod.metadata.deletion_timestamp
        for container in pod.spec.containers
        for port in container.ports
        if port.name == "metrics"
    ][:_PODS_TRIED]
    if not ready or any(await asyncio.gather(*(_is_reached(api, *each) for each in ready))):
        return None
    problem = (
        f"the API server cannot reach port {ready[0][1]} of the {service}'s ready pods, "
        f"so {_LOSSES[service]}"
    )
    return finding("firewall", problem, *(pod.subject for pod, _ in ready))


async def _is_reached(api: Api, pod: Pod, port: int) -> bool:
    address = f"{pod.metadata.namespace}/pods/{pod.metadata.name}:{port}"
    try:
        async with asyncio.timeout(_SECONDS):
            await relay.fetch(api, address, "/healthz")
    except TimeoutError:
        return False
    except ApiError as error:
        if error.status == 403:
            raise
        return "error trying to reach service" not in str(error)
    return True
