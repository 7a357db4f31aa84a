"""Objects that look as if they ask for a GPU or limit one, and do not."""

from collections.abc import AsyncIterator, Iterator, Sequence

from gpuslice.explain import ignored_requests
from gpuslice.kube import paths
from gpuslice.kube.client import Api
from gpuslice.kube.watch import pages
from gpuslice.objects import names
from gpuslice.requests.conventions import Conventions
from gpuslice_cli.doctor.findings import Finding, finding
from gpuslice_cli.doctor.objects import Pod
from gpuslice_cli.explain.ignored_requests import ignored_requests_in
from gpuslice_cli.explain.templates import Tree, tree_at, trees_at

_CHECK = "unread-request"
_BUILT_IN = {
    ("v1", "Namespace"): "namespaces",
    ("v1", "ResourceQuota"): "resourcequotas",
    ("v1", "LimitRange"): "limitranges",
    ("v1", "ReplicationController"): "replicationcontrollers",
    ("apps/v1", "Deployment"): "deployments",
    ("apps/v1", "StatefulSet"): "statefulsets",
    ("apps/v1", "DaemonSet"): "daemonsets",
    ("apps/v1", "ReplicaSet"): "replicasets",
    ("batch/v1", "Job"): "jobs",
    ("batch/v1", "CronJob"): "cronjobs",
}

# An API version and a kind.
Kind = tuple[str, str]


def pod_request_findings(pods: Sequence[Pod], conventions: Conventions) -> Iterator[Finding]:
    for pod in pods:
        # Another scheduler has placed it, and so has understood its syntax.
        if pod.spec.node_name and pod.spec.scheduler_name not in (
            "default-scheduler",
            names.SCHEDULER,
            names.SCHEDULER + names.TICKET_PROFILE,
        ):
            continue
        for problem in ignored_requests.in_pod(pod, conventions, has_claims=pod.uses_claims):
            yield finding(_CHECK, problem, pod.subject)


class Workloads:
    """The built-in kinds, and then each custom kind that is found to own a pod or a workload."""

    def __init__(self, api: Api, namespace: str, conventions: Conventions) -> None:
        """An empty namespace stands for all."""
        self._api, self._namespace, self._conventions = api, namespace, conventions
        self._kinds = list(_BUILT_IN)

    def kinds(self, pods: Sequence[Pod]) -> Iterator[Kind]:
        """It grows while findings() reads the earlier ones."""
        for owner in (owner for pod in pods for owner in pod.metadata.owner_references):
            self._add((owner.api_version, owner.kind))
        return iter(self._kinds)

    async def findings(self, kind: Kind) -> AsyncIterator[Finding]:
        version, name = kind
        if not (path := await self._path(kind)):
            return
        async for page in pages(self._api, path, Tree):  # type: ignore[type-var]
            for item in page.items:
                about = tree_at(item, "metadata")
                owners = [
                    each for each in trees_at(about, "ownerReferences") if each.get("controller")
                ]
                for owner in owners:
                    self._add((owner["apiVersion"], owner["kind"]))
                if owners or (
                    self._namespace and name == "Namespace" and about["name"] != self._namespace
                ):
                    continue
                subject = "/".join(
                    filter(None, (name.lower(), about.get("namespace"), about["name"]))
                )
                manifest = item | {"apiVersion": version, "kind": name}
                for problem in ignored_requests_in(manifest, self._conventions):
                    yield finding(_CHECK, problem, subject)

    def _add(self, kind: Kind) -> None:
        group = kind[0].rpartition("/")[0]
        if "." in group and kind not in self._kinds:
            self._kinds.append(kind)

    async def _path(self, kind: Kind) -> str:
        group, _, version = kind[0].rpartition("/")
        root = paths.named(paths.named("/apis", group), version) if group else "/api/v1"
        if not (plural := _BUILT_IN.get(kind)):
            offered = trees_at(await self._api.find(root, Tree) or {}, "resources")
            found = (r for r in offered if r["kind"] == kind[1] and "list" in r["verbs"])
            plural = next((each["name"] for each in found if each["namespaced"]), "")
        if self._namespace and plural != "namespaces":
            return plural and paths.namespaced(self._namespace, plural, root)
        return plural and f"{root}/{plural}"
