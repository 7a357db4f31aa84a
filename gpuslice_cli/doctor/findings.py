"""Each kind of finding, and its fix."""

from collections.abc import Iterable

import msgspec

FIXES = {
    "not-installed": "Run helm install gpuslice deploy/chart, as docs/tasks/install.md says.",
    "selftest": (
        "gpuslice selftest --last NODE gives the figures and the remedy. Then run the test again."
    ),
    "not-checked": "Run gpuslice doctor as a user with that right.",
    "webhook": (
        "If an extender pod is ready, let the API server reach its port: open the firewall or the "
        "NetworkPolicy, or set the value scheduler.webhookPort to one that is open."
    ),
    "firewall": (
        "Let the control plane reach TCP ports 9400 and 9401 of gpuslice's pods, in the firewall "
        "and in any NetworkPolicy. docs/tasks/platforms/gke.md has the rule for a private GKE "
        "cluster."
    ),
    "runtime-class": (
        "Install the operator that makes this RuntimeClass, or set the value "
        'gpuPods.runtimeClassName to "": a runtime with CDI needs none.'
    ),
    "priority-quota": "Set the value priorityQuota=true.",
    "pod-security": (
        "Run kubectl label --overwrite namespace NAMESPACE "
        "pod-security.kubernetes.io/enforce=privileged"
    ),
    "scheduler-down": (
        "See kubectl describe pod. For an image that cannot be pulled, check the values image, "
        "scheduler.image and imagePullSecrets."
    ),
    "scheduler-settings": (
        "Restore the setting, which docs/tasks/scheduler.md explains, and restart the scheduler. "
        "helm upgrade does both for the chart's."
    ),
    "scheduler-version": "Run helm upgrade with no scheduler.image.tag, which takes the cluster's.",
    "unbooked-pod": (
        "Delete the pod, and make its scheduler call the extender with bindVerb: bind and "
        "ignorable: false, or name that scheduler in the value takeOverSchedulers."
    ),
    "unread-request": (
        "Correct the manifest as this says, and apply it again. docs/reference/requests.md has "
        "each spelling."
    ),
    "unreadable-guarantee": (
        "Correct the annotation with kubectl annotate --overwrite. A namespace with a value that "
        "cannot be read neither reclaims room nor is reclaimed from."
    ),
    "unreadable-weight": (
        "Correct the annotation with kubectl annotate --overwrite. Until then the namespace has "
        "the weight 1, and takes no part in evening out."
    ),
    "unreadable-parent": (
        "Correct the annotation with kubectl annotate --overwrite. Until then the namespace stands "
        "at the top of the tree."
    ),
    "bad-parent": "Correct gpuslice.io/parent on its ResourceQuota, or create that namespace.",
    "guaranteed-room-is-held": (
        'Give each of these a ResourceQuota with gpuslice.io/weight: "1", which lets it borrow and '
        "be reclaimed from. Until then its running pods stay, and it starts no more."
    ),
    "guarantee-above-ceiling": (
        "Lower the guarantee, or raise that key in spec.hard. No pod gets past the ceiling."
    ),
    "guarantees-exceed-fleet": (
        "Lower some guarantees, which gpuslice quota -A lists, or add GPUs. Until then a pod "
        "within its guarantee may find no borrower to evict."
    ),
    "bad-pools": (
        "Correct that field of the value autoscaling. docs/reference/settings.md describes each."
    ),
    "no-autoscaler": (
        "See the autoscaler's Events on the pods with the label gpuslice.io/placeholder. It must "
        "be able to make a node with their nodeSelector, GPUs, CPU and RAM."
    ),
    "pool-full": "Raise the pool's maxNodes in the value autoscaling, or run gpuslice defrag.",
    "useless-node": (
        "gpuslice why POD says what else is in the way. Check that the pool's gpus and taints in "
        "the value autoscaling are those of its nodes."
    ),
    "unprotected-node": (
        "If this lasts, read the extender's log: a policy may refuse its placeholder pods, or the "
        "node has no place for one more pod."
    ),
    "no-gpu-count": (
        "Set the agent's setting advertiseGpuCount on the pool's nodes, as the chart does. Without "
        "it an autoscaler takes them for broken."
    ),
    "pool-mismatch": "Write that amount as the pool's memoryMiB in the value autoscaling.",
    "no-agent": (
        "Give the node the labels of the value agent.nodeSelector, and check agent.tolerations. "
        "If it has an agent pod, read that pod's Events and log."
    ),
    "no-driver": "Install the vendor's driver. The agent finds it with no restart.",
    "driver-root": (
        "Set the value agent.settings.nvidiaDriverRoot to the folder that has the driver's "
        "libraries, or remove it to have the usual places searched."
    ),
    "cdi-off": (
        "In containerd's CRI settings write enable_cdi = true, have cdi_spec_dirs include the "
        "value agent.settings.cdiDir (/var/run/cdi), and restart containerd."
    ),
    "rival-plugin": (
        "Turn off the vendor's or HAMi's device plugin on the node, as the platform's page in "
        "docs/ says."
    ),
    "open-runtime": (
        "Any pod whose image sets NVIDIA_VISIBLE_DEVICES or AMD_VISIBLE_DEVICES gets GPUs without "
        "asking. Make runc the default runtime: gpuslice uses CDI."
    ),
    "compute-mode": (
        "To share the GPU, run nvidia-smi --compute-mode=DEFAULT on the node. To keep it "
        "exclusive, set the agent's setting containersPerCard to 1."
    ),
    "dynamic-mig": "See docs/tasks/mig.md for what dynamic MIG needs, and what can be in its way.",
    "unhealthy-card": "Mend the cause. The GPU returns by itself, as docs/concepts/nodes.md says.",
    "unasked-access": (
        "Take privileged or the runtimeClassName out of the pod, and have it ask for a share if it "
        "needs a GPU. Under a vendor's runtime, NVIDIA_VISIBLE_DEVICES=void in env does too."
    ),
}


class Finding(msgspec.Struct):
    check: str
    problem: str
    fix: str
    # Such as node/gpu-1 or pod/team/trainer.
    subjects: list[str]


def finding(check: str, problem: str, *subjects: str, namespace: str = "") -> Finding:
    fix = FIXES.get(check, "Upgrade the gpuslice command, which is older than the agent.")
    return Finding(check, problem, fix.replace("NAMESPACE", namespace), list(subjects))


def grouped(findings: Iterable[Finding]) -> list[Finding]:
    """The same fault on a thousand nodes is one finding."""
    alike: dict[tuple[str, str], Finding] = {}
    for each in findings:
        first = alike.setdefault((each.check, each.problem), each)
        if first is not each:
            first.subjects += each.subjects
    return list(alike.values())
