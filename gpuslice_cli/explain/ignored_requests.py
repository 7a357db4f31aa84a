"""What a manifest has that looks like a GPU request and is not honoured."""

import contextlib

import msgspec

from gpuslice.explain import ignored_requests
from gpuslice.explain.controllers import Controller, why_never_complete
from gpuslice.objects.pod import Metadata, Pod
from gpuslice.requests.conventions import NO_CONVENTIONS, Conventions
from gpuslice_cli.explain.kinds import reader_for
from gpuslice_cli.explain.templates import (
    Template,
    Tree,
    UnclearTemplate,
    picked,
    tree_at,
    trees_at,
)


def ignored_requests_in(manifest: Tree, conventions: Conventions = NO_CONVENTIONS) -> list[str]:
    aliases = conventions.aliases
    kind, spec = str(manifest.get("kind")), tree_at(manifest, "spec")
    if kind == "ResourceQuota":
        written = map(str, tree_at(tree_at(manifest, "metadata"), "annotations"))
        in_hard = ignored_requests.in_policy(kind, map(str, tree_at(spec, "hard")), aliases)
        return in_hard + ignored_requests.on_quota(written)
    if kind == "LimitRange":
        keys = [key for item in trees_at(spec, "limits") for f in item for key in tree_at(item, f)]
        return ignored_requests.in_policy(kind, map(str, keys), aliases)
    group = str(manifest.get("apiVersion")).rpartition("/")[0]
    try:
        found = reader_for(group, kind).read(manifest)
        templates = [_as_pod(each) for each in found if isinstance(each, Template)]
        outer = [_metadata(each) for each in (manifest, tree_at(spec, "jobTemplate"))]
    except (msgspec.ValidationError, UnclearTemplate):
        # Whoever reads it as a workload says why it is none.
        return []
    if not templates and kind != "Namespace":
        return []
    warnings = ignored_requests.in_workload(kind, outer, templates, conventions)
    with contextlib.suppress(msgspec.ValidationError):
        warnings += why_never_complete(msgspec.convert(manifest, Controller))
    return warnings


def _metadata(holder: Tree) -> Metadata:
    about = picked(tree_at(holder, "metadata"), "annotations", "labels")
    return msgspec.convert({key: each or {} for key, each in about.items()}, Metadata)


def _as_pod(template: Template) -> Pod:
    spec = {
        field: [{"name": ""} | picked(each, "resources") for each in trees_at(template.spec, field)]
        for field in ("containers", "initContainers")
    }
    pod = msgspec.convert({"spec": picked(template.spec, "schedulerName") | spec}, Pod)
    pod.metadata = _metadata({"metadata": template.metadata})
    return pod
