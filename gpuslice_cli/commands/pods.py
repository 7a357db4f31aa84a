"""gpuslice pods"""

import itertools
from collections.abc import Iterator

from gpuslice.kube import paths
from gpuslice.kube.client import Api
from gpuslice.kube.watch import list_all
from gpuslice.objects.pod_details import PodDetails
from gpuslice.objects.words import mib
from gpuslice_cli import kubectl
from gpuslice_cli.fleet.pod_gpus import (
    ContainerShare,
    PodGpu,
    gpu_containers_of,
    gpus_of,
    may_have_gpus,
)
from gpuslice_cli.fleet.source import Source
from gpuslice_cli.tables import Cell, percent, print_table, remark, short_id

_HEADING = (
    "NAMESPACE",
    "POD",
    "CONTAINER",
    "STATUS",
    "NODE",
    "GPU",
    "MODEL",
    "ALLOCATED",
    "USED",
    "CORES",
    "CLAIM",
)


@kubectl.command
async def pods(
    api: Api,
    namespace: kubectl.Namespace = "",
    all_namespaces: kubectl.AllNamespaces = False,
    output: kubectl.Output = kubectl.Format.TEXT,
) -> None:
    """List the pods that have or want a GPU, with what they have allocated and what they use."""
    only = "" if all_namespaces else namespace
    path = paths.within(only, paths.PODS)
    listed = await list_all(api, path, PodDetails, {"fieldSelector": paths.UNFINISHED})
    listed = list(filter(may_have_gpus, listed))
    gpus, note = await gpus_of(Source(api, only), listed) if listed else ({}, "")
    # A bound pod whose claims gave it no GPU has another kind of device.
    listed = [p for p in listed if gpus[p.full_name] or p.has_slot or not p.spec.node_name]
    if output is kubectl.Format.JSON:
        kubectl.print_json({"items": [_as_json(pod, gpus[pod.full_name]) for pod in listed]})
    elif not listed:
        subject = f"No pod in the namespace {only}" if only else "No pod"
        remark(f"{subject} asks for a GPU.")
    else:
        rows = [_HEADING, *(row for pod in listed for row in _rows(pod, gpus[pod.full_name]))]
        needed = {
            "NAMESPACE": not only,
            "CONTAINER": any(len(pod.all_containers) > 1 for pod in listed),
            "CLAIM": any(row[-1] for row in rows[1:]),
        }
        shown = [needed.get(title, True) for title in _HEADING]
        print_table((list(itertools.compress(row, shown)) for row in rows), _HEADING[7:10])
        remark(note)


def _rows(pod: PodDetails, gpus: list[PodGpu]) -> Iterator[list[Cell]]:
    status = pod.standing
    where: list[Cell] = [
        status if status == "Running" else (status, "yellow"),
        pod.spec.node_name or "-",
    ]
    asking = [ContainerShare(name=name) for name in gpu_containers_of(pod, gpus)]
    for gpu in gpus or [PodGpu(gpu="-", containers=asking)]:
        for each in gpu.by_container():
            allocated = "spare" if gpu.is_spare else mib(each.memory_mib)
            amounts = allocated, mib(each.used_mib), percent(each.cores)
            named = pod.metadata.namespace, pod.metadata.name, each.name
            yield [*named, *where, short_id(gpu.gpu), gpu.model or "-", *amounts, gpu.claim]


def _as_json(pod: PodDetails, gpus: list[PodGpu]) -> dict[str, object]:
    return {
        "namespace": pod.metadata.namespace,
        "name": pod.metadata.name,
        "status": pod.standing,
        "node": pod.spec.node_name,
        "reason": pod.refusal,
        "containers": gpu_containers_of(pod, gpus),
        "cards": gpus,
    }
