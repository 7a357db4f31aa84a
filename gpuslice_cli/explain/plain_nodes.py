"""The nodes that have no agent, where a gang's members without a GPU can go."""

from collections import defaultdict

from gpuslice.allocations.overview import NodeView
from gpuslice.kube import paths
from gpuslice.kube.client import Api
from gpuslice.objects.pod import Pod
from gpuslice.objects.resources import requests_of, total_of
from gpuslice_cli.explain.forecast import Forecast
from gpuslice_cli.fleet.source import list_if_allowed

_TAKEN_AS_EMPTY = "Nodes without GPUs are taken to be empty, since you may not list their pods"


async def add_plain_nodes(api: Api, forecast: Forecast) -> list[str]:
    """Gives remarks on what it could not take into account."""
    if not (plain := forecast.nodes.keys() - forecast.views.keys()):
        return []
    bound = {"fieldSelector": f"spec.nodeName!=,{paths.UNFINISHED}"}
    pods = await list_if_allowed(api, paths.PODS, Pod, bound)
    requests = defaultdict(list)
    for pod in (each for each in pods or () if each.spec.node_name in plain):
        requests[pod.spec.node_name].append(requests_of(pod))
    forecast.views |= {name: NodeView(name, requested=total_of(requests[name])) for name in plain}
    return [_TAKEN_AS_EMPTY] * (pods is None)
