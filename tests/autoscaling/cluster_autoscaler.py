"""The rules of cluster-autoscaler 1.34.5 that the placeholders rely on, each with its source.

The paths are in its folder cluster-autoscaler. Each function takes objects as they are stored.
"""

from datetime import datetime

SAFE_TO_EVICT = "cluster-autoscaler.kubernetes.io/safe-to-evict"
# config/flags/flags.go: expendable-pods-priority-cutoff
CUTOFF = -10


def is_unschedulable(pod):
    """utils/kubernetes/listers.go: isUnschedulable"""
    conditions = [c for c in pod["status"].get("conditions", []) if c["type"] == "PodScheduled"]
    return (
        "nodeName" not in pod["spec"]
        and "deletionTimestamp" not in pod["metadata"]
        and [(c["status"], c.get("reason")) for c in conditions] == [("False", "Unschedulable")]
    )


def is_expendable(pod):
    """core/utils/expendable.go. Such a pod brings no node, and keeps none."""
    return pod["spec"]["priority"] < CUTOFF


def is_of_a_daemon_set(pod):
    """utils/pod/pod.go. Such a pod brings no node, keeps none, and is copied into templates."""
    about = pod["metadata"]
    return "cluster-autoscaler.kubernetes.io/daemonset-pod" in about.get("annotations", {}) or any(
        owner["kind"] == "DaemonSet" for owner in about.get("ownerReferences", [])
    )


def causes_scale_up(pod):
    """core/podlistprocessor: it passes every filter but that for room on the existing nodes."""
    is_nominated = "nominatedNodeName" in pod["status"]
    return is_unschedulable(pod) and not (
        is_expendable(pod) or is_nominated or is_of_a_daemon_set(pod)
    )


def created(pod):
    return datetime.fromisoformat(pod["metadata"]["creationTimestamp"]).timestamp()


def waits_for_more_pods(unschedulable, now):
    """core/static_autoscaler.go: allPodsAreNew. It then adds no node at all, and removes none."""
    with_gpus = [
        pod
        for pod in unschedulable
        if any(
            "nvidia.com/gpu" in c["resources"].get("requests", {})
            for c in pod["spec"]["containers"]
        )
    ]
    return any(
        now < min(map(created, pods)) + seconds
        for pods, seconds in ((unschedulable, 2), (with_gpus, 30))
        if pods
    )


def fits_a_template(pod, labels, allocatable):
    """cloudprovider/gce/templates.go: from zero, a node has only what its cloud knows."""
    (container,) = pod["spec"]["containers"]
    known = container["resources"]["requests"].keys() <= allocatable
    return known and pod["spec"]["nodeSelector"].items() <= labels.items()


def blocks_scale_down(pod):
    """simulator/drainability/rules/rules.go, whose first verdict counts."""
    about = pod["metadata"]
    is_drainable = (
        "kubernetes.io/config.mirror" in about.get("annotations", {})
        or is_of_a_daemon_set(pod)
        or pod["status"]["phase"] in ("Succeeded", "Failed")
    )
    return (
        not (is_expendable(pod) or is_drainable)
        and about["annotations"].get(SAFE_TO_EVICT) == "false"
    )


def has_ready_gpus(node):
    """processors/customresources/gpu_processor.go, for a node with its cloud's GPU label."""
    return int(node["status"]["allocatable"].get("nvidia.com/gpu", 0)) > 0
