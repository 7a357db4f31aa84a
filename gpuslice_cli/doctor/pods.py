"""Pods that can use a GPU on which they have allocated nothing."""

from collections.abc import Container, Iterator, Sequence

from gpuslice.objects import names
from gpuslice.objects.resources import number_in
from gpuslice_cli.doctor.findings import Finding, finding
from gpuslice_cli.doctor.objects import Pod, PodContainer

# Network, storage and driver pods are privileged on every cluster.
_INFRASTRUCTURE = ("DaemonSet", "Node")
_ASKING = {names.SLOT, *names.COUNT_LIMITS, *names.SHARE_LIMITS}


def pod_findings(
    pods: Sequence[Pod], gpu_nodes: Container[str], vendor_runtimes: Container[str]
) -> Iterator[Finding]:
    for pod in pods:
        if pod.has_slot and pod.spec.node_name and names.ALLOCATION not in pod.metadata.annotations:
            problem = "a scheduler has bound a GPU pod without the extender, so it cannot start"
            yield finding("unbooked-pod", problem, pod.subject)
        if pod.spec.node_name not in gpu_nodes or _is_infrastructure(pod):
            continue
        # An init container that has ended, such as JupyterHub's, can use nothing.
        lasting = pod.lasting()
        if any(
            each.security_context and each.security_context.privileged
            for each in pod.all_containers
            if each.name in lasting
        ):
            problem = "a privileged container can use every GPU of its node"
            yield finding("unasked-access", problem, pod.subject)
        elif (runtime := pod.spec.runtime_class_name) in vendor_runtimes and any(
            map(_may_get_gpus, pod.spec.init_containers + pod.spec.containers)
        ):
            problem = f"the runtime {runtime} gives GPUs to a container whose image names them"
            yield finding("unasked-access", problem, pod.subject)


def _is_infrastructure(pod: Pod) -> bool:
    return pod.metadata.namespace == "kube-system" or any(
        owner.kind in _INFRASTRUCTURE for owner in pod.metadata.owner_references
    )


def _may_get_gpus(container: PodContainer) -> bool:
    limits = container.resources.limits
    return (
        not container.resources.claims
        and not any(key.startswith(names.CLASS_RESOURCE) for key in limits)
        and not any(number_in(limits[key]) for key in _ASKING.intersection(limits))
        and not any(
            each.name == "NVIDIA_VISIBLE_DEVICES" and each.value in ("void", "none")
            for each in container.env
        )
    )
