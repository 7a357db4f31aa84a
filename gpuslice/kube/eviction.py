"""The Eviction API, which honours disruption budgets."""

from gpuslice.kube import paths
from gpuslice.kube.client import Api, Query
from gpuslice.objects.pod import Metadata


async def evict(api: Api, pod: Metadata, query: Query, grace_seconds: int | None = None) -> None:
    grace = {} if grace_seconds is None else {"gracePeriodSeconds": grace_seconds}
    eviction = {
        "apiVersion": "policy/v1",
        "kind": "Eviction",
        "metadata": {"name": pod.name, "namespace": pod.namespace},
        "deleteOptions": {"preconditions": {"uid": pod.uid}, **grace},
    }
    await api.call("POST", f"{paths.pod(pod.namespace, pod.name)}/eviction", eviction, query=query)
