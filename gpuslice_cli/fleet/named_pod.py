"""Finds the pod that a user has named."""

from gpuslice.kube import paths
from gpuslice.kube.client import Api, ignoring
from gpuslice.kube.watch import list_all
from gpuslice.objects.pod_details import PodDetails
from gpuslice.runtime.errors import Failure


async def find_pod(api: Api, typed: str, namespace: str) -> PodDetails:
    first, slash, name = typed.strip().rpartition("/")
    namespace = first if slash and first not in ("pod", "pods", "po") else namespace
    found = None
    if name and namespace:
        # The right to list pods is enough.
        with ignoring(403):
            found = list(filter(None, [await api.find(paths.pod(namespace, name), PodDetails)]))
    if found is None:
        path = paths.within(namespace, paths.PODS)
        found = await list_all(api, path, PodDetails, {"fieldSelector": f"metadata.name={name}"})
    if len(found) > 1:
        raise Failure(
            f"there are {', '.join(each.full_name for each in found[:8])}; choose with -n"
        )
    if not found:
        raise Failure(
            f"there is no pod {name!r}" + f" in the namespace {namespace}" * bool(namespace)
        )
    return found[0]
