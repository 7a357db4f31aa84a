"""The pods that a file of manifests would make."""

import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import msgspec

from gpuslice.kube import paths
from gpuslice.kube.client import Api, ApiError
from gpuslice.objects import names
from gpuslice.objects.node import DEFAULT_TOLERATIONS
from gpuslice.objects.pod import Fields
from gpuslice.objects.pod_details import PodDetails
from gpuslice.requests.pod_groups import API_GROUPS
from gpuslice.runtime.errors import Failure
from gpuslice_cli.explain.kinds import Reader, Unread, reader_for
from gpuslice_cli.explain.templates import (
    Tree,
    UnclearTemplate,
    gpu_key_in,
    picked,
    templates_in,
    tree_at,
    trees_at,
)

# By a webhook, an admission policy, a LimitRange, or a quota that demands a request.
_REFUSAL = re.compile(
    r"denied (?:the )?request: (.*)|forbidden: (.*(?: per (?:Container|Pod) |failed quota).*)", re.S
)
OVER_QUOTA = "exceeded quota: "
_FOR_A_DAEMON_SET = ("One of its pods is judged, not one for each node",)
# YAML's aliases can make a small file stand for far more.
_MOST_VALUES = 2_000_000
_MOST_DEPTH = 100
# A custom resource's controller may complete the other fields, so they could fail a dry run.
_OF_A_CONTAINER = "name", "image", "resources", "restartPolicy", "securityContext"


class _Metadata(Fields):
    name: str = ""
    generate_name: str = ""
    namespace: str = ""


class _Manifest(Fields):
    api_version: str = ""
    kind: str = ""
    metadata: _Metadata = msgspec.field(default_factory=_Metadata)


class Workload(NamedTuple):
    kind: str
    name: str
    namespace: str
    replicas: int
    template: dict[str, Any]
    # Which of its object's templates this is.
    part: str = ""
    remarks: tuple[str, ...] = ()
    # As for a Template.
    per_controller: int | None = None
    # False if it may have more pods than its replicas say.
    is_counted: bool = True


class Skipped(msgspec.Struct, rename="camel"):
    kind: str
    name: str
    part: str
    reason: str
    # It may make GPU pods, so the file cannot be said to fit.
    may_need_gpus: bool = False


class Contents(NamedTuple):
    objects: list[Tree]
    # The workloads of each group run at the same time.
    groups: list[list[Workload]]
    skipped: list[Skipped]


def contents_of(path: Path, documents: list[Any]) -> Contents:
    _check_size(path, documents)
    contents, subject = Contents([], [], []), ""
    try:
        contents.objects.extend(_objects_in(documents))
        for manifest in contents.objects:
            subject = ""
            about = msgspec.convert(manifest, _Manifest)
            subject = f"{label_of(about.kind, about.metadata.name)}: "
            if not is_pod_group(manifest):
                _read(manifest, about, contents)
    except (msgspec.ValidationError, UnclearTemplate) as error:
        hint = '; put it in quotes, as in "30"' if "Expected `str`" in str(error) else ""
        raise Failure(f"{path}: {subject}{error}{hint}") from None
    if not contents.groups:
        named = (f"{label_of(s.kind, s.name, s.part)} ({s.reason})" for s in contents.skipped)
        skipped = f". Skipped: {', '.join(named)}" if contents.skipped else ""
        raise Failure(f"{path} has no Pod, and nothing with a pod template{skipped}")
    return contents


def label_of(kind: str, name: str, part: str = "") -> str:
    return f"{kind.lower() or 'object'}/{name}".removesuffix("/") + (f" ({part})" if part else "")


def is_pod_group(manifest: Tree) -> bool:
    group = str(manifest.get("apiVersion")).partition("/")[0]
    return group in API_GROUPS and manifest.get("kind") == "PodGroup"


def _check_size(path: Path, documents: list[Any]) -> None:
    level, count = documents, 0
    for _ in range(_MOST_DEPTH):
        inner = [
            e.values() if isinstance(e, dict) else e for e in level if isinstance(e, dict | list)
        ]
        if (count := count + sum(map(len, inner))) > _MOST_VALUES:
            raise Failure(f"{path} has more than {_MOST_VALUES} values, once aliases are expanded")
        if not (level := [value for each in inner for value in each]):
            return
    raise Failure(f"{path} is nested more than {_MOST_DEPTH} levels deep")


def _objects_in(documents: list[Any]) -> Iterator[Tree]:
    for document in documents:
        if isinstance(document, list):
            yield from _objects_in(document)
            continue
        manifest = msgspec.convert(document, dict[Any, Any])
        kind = str(manifest.get("kind", "List"))
        if not (kind.endswith("List") and isinstance(manifest.get("items"), list)):
            yield manifest
            continue
        # The items of a DeploymentList need not say what they are.
        implied = picked(manifest, "apiVersion") | {"kind": kind.removesuffix("List")}
        yield from (implied | each for each in _objects_in(manifest["items"]))


def _read(manifest: Tree, about: _Manifest, contents: Contents) -> None:
    group, kind = about.api_version.rpartition("/")[0], about.kind
    name = about.metadata.name or about.metadata.generate_name
    is_custom = "." in group and not group.endswith(".k8s.io")
    reader = reader_for(group, kind) if is_custom else Reader(templates_in)
    gpu_key = gpu_key_in({key: each for key, each in manifest.items() if key != "status"})
    workloads, skipped = [], []
    try:
        for each in reader.read(manifest):
            if isinstance(each, Unread):
                skipped.append(Skipped(kind, name, *each))
                continue
            spec = _completed(each.spec) if is_custom else _with_volumes(each.spec, manifest, name)
            template = {"metadata": each.metadata, "spec": spec}
            _check(template)
            remarks = each.remarks + (_FOR_A_DAEMON_SET if kind == "DaemonSet" else ())
            named = kind, name, about.metadata.namespace
            counts = each.per_controller, reader.runs_together and kind != "DaemonSet"
            workloads.append(Workload(*named, each.replicas, template, each.part, remarks, *counts))
    except (msgspec.ValidationError, UnclearTemplate) as error:
        # A policy, for one, can hold patterns that only look like a pod.
        if gpu_key or not is_custom:
            raise
        workloads, skipped = [], [Skipped(kind, name, "", f"it cannot be read as a pod: {error}")]
    # A quota or a LimitRange names GPUs too, but makes no pods.
    may_make_pods = is_custom or kind == "Pod" or "template" in tree_at(manifest, "spec")
    if not (workloads or skipped):
        is_asking = bool(gpu_key) and may_make_pods
        reason = "it has no pod template" + (f", yet it names {gpu_key}" if is_asking else "")
        skipped = [Skipped(kind, name, "", reason, is_asking)]
    elif is_custom and gpu_key and not (skipped or gpu_key_in([w.template for w in workloads])):
        skipped = [Skipped(kind, name, "", f"it names {gpu_key} outside its pod templates", True)]
    contents.skipped.extend(skipped)
    groups = [workloads] if reader.runs_together else [[each] for each in workloads]
    contents.groups.extend(filter(None, groups))


def _check(template: Tree) -> None:
    msgspec.convert(template, PodDetails)
    try:
        msgspec.json.encode(template)
    except (TypeError, ValueError, OverflowError) as error:
        raise UnclearTemplate(f"it cannot be written as JSON: {error}") from None


def _completed(spec: Tree) -> Tree:
    def containers_at(key: str) -> list[Tree]:
        return [
            {"name": f"{key.lower()}-{index}", "image": "unknown"} | picked(each, *_OF_A_CONTAINER)
            for index, each in enumerate(trees_at(spec, key))
        ]

    return spec | {key: containers_at(key) for key in ("containers", "initContainers")}


def _with_volumes(spec: Tree, manifest: Tree, name: str) -> Tree:
    """Adds them as the StatefulSet's controller does."""
    claims = trees_at(tree_at(manifest, "spec"), "volumeClaimTemplates")
    if not (claimed := [tree_at(each, "metadata").get("name") for each in claims]):
        return spec
    volumes = [each for each in trees_at(spec, "volumes") if each.get("name") not in claimed]
    volumes += [
        {"name": n, "persistentVolumeClaim": {"claimName": f"{n}-{name}-0"}} for n in claimed
    ]
    return spec | {"volumes": volumes}


async def as_admitted(api: Api, workload: Workload, namespace: str) -> tuple[PodDetails, str]:
    """Tries a dry run, which adds defaults and tolerations. A remark says if there was none."""
    written = workload.template.get("metadata", {})
    about = {key: written.get(key, {}) for key in ("annotations", "labels")}
    pod = {
        "metadata": about | {"name": "gpuslice-fit", "namespace": namespace},
        "spec": workload.template["spec"],
    }
    try:
        reply = await api.call(
            "POST", paths.namespaced(namespace, "pods"), pod, query={"dryRun": "All"}
        )
    except ApiError as error:
        if refusal := _REFUSAL.search(str(error)):
            subject = workload.name + (f" ({workload.part})" if workload.part else "")
            raise Failure(f"{subject} would be refused: {refusal[1] or refusal[2]}") from None
        if error.status in (0, 401):
            raise
        remark = f"Judged as written, since a dry run failed: {error}"
        return _with_defaults(msgspec.convert(pod, PodDetails)), remark
    return msgspec.json.decode(reply, type=PodDetails), ""


def _with_defaults(pod: PodDetails) -> PodDetails:
    pod.spec.tolerations = [*pod.spec.tolerations, *DEFAULT_TOLERATIONS]
    for each in pod.all_containers:
        requests = each.resources.limits | each.resources.requests
        # Admission takes the vendors' counts out, so that the node need not have them.
        moved = (key for key in names.COUNT_LIMITS if key in each.resources.limits)
        each.resources.requests = picked(requests, *requests.keys() - set(moved))
        if any(str(each.resources.limits.get(key, 0)) != "0" for key in names.COUNT_LIMITS):
            each.resources.limits[names.SLOT] = 1
    return pod
