"""gpuslice why"""

import contextlib

import msgspec

from gpuslice.explain.ignored_requests import in_pod
from gpuslice.gpus.request import RequestError
from gpuslice.kube import paths
from gpuslice.kube.client import Api
from gpuslice.kube.watch import list_all
from gpuslice.objects.pod_details import PodDetails
from gpuslice.requests.syntax import wants_limiter
from gpuslice_cli import kubectl
from gpuslice_cli.explain.inquire import inquire
from gpuslice_cli.explain.printing import headline, show_answer, show_placed
from gpuslice_cli.fleet.pod_gpus import PodGpu, gpu_containers_of, gpus_of
from gpuslice_cli.fleet.resizing import why_unfinished
from gpuslice_cli.fleet.source import Source, conventions_of, find_pod


@kubectl.command
async def why(
    api: Api,
    name: kubectl.PodName,
    namespace: kubectl.Namespace = "",
    all_namespaces: kubectl.AllNamespaces = False,
    output: kubectl.Output = kubectl.Format.TEXT,
) -> None:
    """Say why a pod is pending and what would fit, or which GPUs and limits it has."""
    pod = await find_pod(api, name, "" if all_namespaces else namespace)
    source = Source(api, pod.metadata.namespace)
    about = {
        "namespace": pod.metadata.namespace,
        "name": pod.metadata.name,
        "status": pod.standing,
    }
    if pod.spec.node_name or pod.finished:
        gpus, note = await _gpus_of(source, pod)
        resize = await why_unfinished(api, pod)
        if output is kubectl.Format.JSON:
            containers = gpu_containers_of(pod, gpus)
            placed = {"node": pod.spec.node_name, "containers": containers, "cards": gpus}
            kubectl.print_json(about | placed | ({"pendingResize": resize} if resize else {}))
        else:
            show_placed(pod, gpus, note, resize)
    else:
        answer, said = await inquire(source, pod), pod.schedulers_words
        answer.remarks += in_pod(pod, await conventions_of(api), has_claims=pod.uses_claims)
        if output is kubectl.Format.JSON:
            pending = {"containers": gpu_containers_of(pod, []), "scheduler": said}
            kubectl.print_json(about | pending | msgspec.to_builtins(answer))
        else:
            headline(pod.full_name, " is pending")
            show_answer(answer, said)


async def _gpus_of(source: Source, pod: PodDetails) -> tuple[list[PodGpu], str]:
    namespace, pods = pod.metadata.namespace, [pod]
    if pod.uses_claims:
        # Its part of a claim depends on the others.
        beside = {"fieldSelector": f"spec.nodeName={pod.spec.node_name}"}
        pods = await list_all(source.api, paths.namespaced(namespace, "pods"), PodDetails, beside)
    gpus, note = await gpus_of(source, pods)
    own = gpus.get(pod.full_name, [])
    with contextlib.suppress(RequestError):
        for gpu in own:
            if gpu.enforcement == "limiter" and not wants_limiter(pod.metadata.annotations):
                gpu.enforcement = "watchdog"
    return own, note
