"""The custom resources whose pods cannot be told from their shape alone."""

import re
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import yaml

from gpuslice.objects import names
from gpuslice_cli.explain.templates import (
    Template,
    Tree,
    count_at,
    merged_metadata,
    picked,
    templates_in,
    tree_at,
    trees_at,
)


class Unread(NamedTuple):
    """A part of an object that makes pods, and that cannot be judged."""

    part: str
    reason: str
    names_gpus: bool = False


Found = Iterator[Template | Unread]


class Reader(NamedTuple):
    read: Callable[[Tree], Found]
    # The steps of a workflow wait their turn, so each needs only to fit alone.
    runs_together: bool = True


def reader_for(group: str, kind: str) -> Reader:
    if group == "argoproj.io" and "Workflow" in kind:
        return Reader(_argo, runs_together=False)
    if group == "tekton.dev":
        return Reader(_tekton, runs_together=False)
    known = {
        ("jobset.x-k8s.io", "JobSet"): _job_set,
        ("leaderworkerset.x-k8s.io", "LeaderWorkerSet"): _leader_worker_set,
        ("serving.knative.dev", "Service"): _knative,
        ("serving.knative.dev", "Configuration"): _knative,
        ("serving.kserve.io", "InferenceService"): _kserve,
    }
    return Reader(known.get((group, kind), _any_kind))


def _any_kind(manifest: Tree) -> Found:
    return templates_in(manifest, by_resources=True)


def _job_set(manifest: Tree) -> Found:
    jobs = trees_at(tree_at(manifest, "spec"), "replicatedJobs")
    counts = {
        f"replicatedJobs.{job.get('name') or index}": count_at(job, "replicas", 1)
        for index, job in enumerate(jobs)
    }
    for each in templates_in(manifest, by_resources=True):
        yield each._replace(per_controller=each.replicas // (counts.get(each.part) or 1))


def _leader_worker_set(manifest: Tree) -> Found:
    groups = count_at(tree_at(manifest, "spec"), "replicas", 1)
    group = tree_at(manifest, "spec", "leaderWorkerTemplate")
    # The size includes the leader, which is a worker like any other unless it has a template.
    leaders = int("leaderTemplate" in group)
    sizes = {"leaderTemplate": 1, "workerTemplate": max(count_at(group, "size", 1) - leaders, 0)}
    # One StatefulSet has all leaders, and each group's workers have another.
    controlled = {
        "leaderTemplate": groups,
        "workerTemplate": count_at(group, "size", 1) - 1 or groups,
    }
    for part, size in sizes.items():
        for each in templates_in(tree_at(group, part)):
            yield each._replace(part=part, replicas=groups * size, per_controller=controlled[part])


def _knative(manifest: Tree) -> Found:
    annotations = tree_at(manifest, "spec", "template", "metadata", "annotations")
    scales = ("min-scale", "minScale", "initial-scale", "initialScale")
    count = max(1, *(count_at(annotations, f"autoscaling.knative.dev/{s}", 1) for s in scales))
    for each in templates_in(manifest):
        containers = trees_at(each.spec, "containers")
        named = [{"name": "user-container"} | containers[0]] if len(containers) == 1 else containers
        yield each._replace(replicas=count, spec=each.spec | {"containers": named})


_KSERVE_MODELS = (
    *("model", "sklearn", "xgboost", "tensorflow", "pytorch", "triton", "onnx", "huggingface"),
    *("pmml", "lightgbm", "paddle", "art"),
)


def _kserve(manifest: Tree) -> Found:
    for part in ("predictor", "transformer", "explainer"):
        component = tree_at(manifest, "spec", part)
        models = [tree_at(component, key) for key in _KSERVE_MODELS if key in component]
        served = [
            picked(each, "image", "resources") | {"name": "kserve-container"} for each in models
        ]
        if containers := served[:1] + trees_at(component, "containers"):
            replicas = max(count_at(component, "minReplicas", 1), 1)
            yield Template(
                part,
                replicas,
                merged_metadata(tree_at(manifest, "metadata"), component),
                component | {"containers": containers},
                ("What its ServingRuntime adds is not checked",) if served else (),
                per_controller=replicas,
            )
        if "workerSpec" in component:
            yield Unread(f"{part}.workerSpec", "KServe works out the number of its pods", True)


def _tekton(manifest: Tree) -> Found:
    spec = tree_at(manifest, "spec")
    pipeline = tree_at(spec, "pipelineSpec") or spec
    placement = tree_at(spec, "podTemplate") or tree_at(spec, "taskRunTemplate", "podTemplate")
    for task in trees_at(pipeline, "tasks") + trees_at(pipeline, "finally") or [spec]:
        part, own = str(task.get("name", "")), tree_at(task, "taskSpec") or task
        containers = [
            picked(step, "image")
            | {"name": f"{prefix}-{step.get('name', f'unnamed-{index}')}"}
            | {"resources": step.get("computeResources") or step.get("resources", {})}
            for prefix in ("step", "sidecar")
            for index, step in enumerate(trees_at(own, f"{prefix}s"))
        ]
        if containers:
            about = merged_metadata(tree_at(manifest, "metadata"), tree_at(own, "metadata"))
            yield Template(part, 1, about, placement | {"containers": containers})
        elif "taskRef" in task or "pipelineRef" in task:
            yield Unread(part, "its steps are in another object")


_ARGO_PLACEMENT = "nodeSelector", "affinity", "tolerations", "schedulerName", "priorityClassName"


def _argo(manifest: Tree) -> Found:
    spec = tree_at(manifest, "spec", "workflowSpec") or tree_at(manifest, "spec")
    if "workflowTemplateRef" in spec:
        yield Unread("workflowTemplateRef", "its templates are in another object")
    values = _parameters(tree_at(spec, "arguments"), "workflow")
    for written in trees_at(spec, "templates"):
        yield from _argo_template(spec, written, str(written.get("name", "")), values)


def _argo_template(spec: Tree, written: Tree, part: str, values: dict[str, str]) -> Found:
    rows = written.get("steps") if isinstance(written.get("steps"), list) else []
    steps = [step for row in rows or () for step in trees_at({"row": row}, "row")]
    for step in steps + trees_at(tree_at(written, "dag"), "tasks"):
        inner = f"{part}.{step.get('name', '')}"
        if "templateRef" in step:
            yield Unread(inner, "its template is in another object")
        elif inline := tree_at(step, "inline"):
            yield from _argo_template(spec, inline, inner, values)
    if "manifest" in tree_at(written, "resource"):
        yield Unread(part, "it creates another object", _names_gpus(written["resource"]))

    values = values | _parameters(tree_at(written, "inputs"), "inputs")
    own = _filled(tree_at(spec, "templateDefaults") | written, values)
    main = tree_at(own, "container") or tree_at(own, "script")
    containers = [main | {"name": "main"}] if main else []
    if not (containers := containers or trees_at(tree_at(own, "containerSet"), "containers")):
        return
    pod = picked(spec, *_ARGO_PLACEMENT[:-1]) | picked(own, *_ARGO_PLACEMENT, "initContainers")
    if "podPriorityClassName" in spec:
        pod.setdefault("priorityClassName", spec["podPriorityClassName"])
    pod["containers"] = containers + trees_at(own, "sidecars")
    about = merged_metadata(_filled(tree_at(spec, "podMetadata"), values), tree_at(own, "metadata"))
    for patch in (each["podSpecPatch"] for each in (spec, own) if "podSpecPatch" in each):
        if (changes := _patch_in(_filled(patch, values))) is None:
            reason = "its podSpecPatch is known only when the workflow runs"
            yield Unread(part, reason, _names_gpus([patch, pod, about]))
            return
        pod = _patched(pod, changes)
    yield Template(part, 1, about, _filled(pod, values))


def _names_gpus(content: object) -> bool:
    """Looks also in a text that is a manifest or a patch."""
    return any(key in str(content) for key in (names.PREFIX, *names.COUNT_LIMITS))


def _parameters(holder: Tree, scope: str) -> dict[str, str]:
    return {
        f"{scope}.parameters.{each.get('name')}": str(each.get("value", each.get("default")))
        for each in trees_at(holder, "parameters")
        if "value" in each or "default" in each
    }


def _filled(content: Any, values: dict[str, str]) -> Any:
    if isinstance(content, dict):
        return {key: _filled(each, values) for key, each in content.items()}
    if isinstance(content, list):
        return [_filled(each, values) for each in content]
    if isinstance(content, str):
        return re.sub(r"\{\{ *([\w.-]+) *\}\}", lambda m: values.get(m[1], m[0]), content)
    return content


def _patch_in(text: Any) -> Tree | None:
    try:
        patch = yaml.safe_load(text) if isinstance(text, str) and "{{" not in text else None
    except (yaml.YAMLError, RecursionError, ValueError):
        return None
    return patch if isinstance(patch, dict) else None


def _patched(tree: Tree, patch: Tree) -> Tree:
    """Merges strategically, as far as placement goes. Argo's own containers are left out."""
    merged = dict(tree)
    for key, value in patch.items():
        if key in ("containers", "initContainers"):
            by_name = {str(each.get("name")): each for each in trees_at(patch, key)}
            merged[key] = [
                _patched(each, by_name.get(str(each.get("name")), {}))
                for each in trees_at(tree, key)
            ]
        else:
            merged[key] = _patched(tree_at(tree, key), value) if isinstance(value, dict) else value
    return merged
