"""What the API server refuses. Every pod here is a dry run."""

from collections.abc import AsyncIterator
from typing import Any

from gpuslice.kube import paths
from gpuslice.kube.client import Api, ApiError
from gpuslice.objects import names
from gpuslice_cli.doctor.findings import Finding, finding

_GPU_POD = {
    "metadata": {"annotations": {names.GPUMEM: "1Gi"}},
    "spec": {"containers": [{"name": "probe", "image": "probe"}]},
}


async def gpu_pod_findings(api: Api, namespace: str) -> AsyncIterator[Finding]:
    """Mutation comes first, so a refusal by Pod Security or a quota shows that it went well."""
    refusal = await _refusal(api, namespace, _GPU_POD)
    if 'failed calling webhook "pods.gpuslice.io"' in refusal:
        cause = refusal.partition("failed to call webhook: ")[2] or refusal
        yield finding("webhook", f"no GPU pod can be created, as the webhook fails: {cause}")
    elif "RuntimeClass" in refusal:
        yield finding("runtime-class", f"no GPU pod can be created: {refusal}")


async def own_pod_findings(api: Api, namespace: str) -> AsyncIterator[Finding]:
    """Tries gpuslice's own pods even while they run, since the next restart would fail."""
    for kind, name in (("deployment", "gpuslice-scheduler"), ("daemonset", "gpuslice-agent")):
        collection = paths.namespaced(namespace, f"{kind}s", "/apis/apps/v1")
        if not (workload := await api.find(paths.named(collection, name), dict[str, Any])):
            continue
        refusal = await _refusal(api, namespace, workload["spec"]["template"])
        subject = f"{kind}/{namespace}/{name}"
        if "insufficient quota to match these scopes" in refusal:
            problem = "the cluster allows the system priority classes only under a ResourceQuota"
            yield finding("priority-quota", problem, subject)
        elif "violates PodSecurity" in refusal:
            problem = "Pod Security refuses the pods"
            yield finding("pod-security", problem, subject, namespace=namespace)


async def _refusal(api: Api, namespace: str, pod: dict[str, Any]) -> str:
    named = pod | {"metadata": pod["metadata"] | {"name": "gpuslice-doctor"}}
    try:
        await api.call("POST", paths.namespaced(namespace, "pods"), named, query={"dryRun": "All"})
    except ApiError as error:
        if error.status in (0, 401, 404) or "cannot create resource" in str(error):
            raise
        return str(error)
    return ""
