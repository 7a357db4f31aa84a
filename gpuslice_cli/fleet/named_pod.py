"""Finds the pod that a user has named."""

from gpuslice.errors import Failure
from gpuslice.kube import paths
from gpuslice.kube.client import Api
from gpuslice.kube.watch import list_all
from gpuslice.model.pod_details import PodDetails


async def find_pod(api: Api, typed: str, namespace: str) -> PodDetails:
    first, slash, name = typed.strip().rpartition("/")
    namespace = first if slash and first not in ("pod", "pods", "po") else namespace
    if name and namespace:
        found = list(filter(None, [await api.find(paths.pod(namespace, name), PodDetails)]))
    else:
        found = await list_all(
            api, paths.PODS, PodDetails, {"fieldSelector": f"metadata.name={name}"}
        )
    if len(found) > 1:
        raise Failure(
            f"there are {', '.join(each.full_name for each in found[:8])}; choose with -n"
        )
    if not found:
        raise Failure(
            f"there is no pod {name!r}" + f" in the namespace {namespace}" * bool(namespace)
        )
    return found[0]
