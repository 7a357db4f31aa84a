"""Manifests, as users write them."""

import itertools

import msgspec

from gpuslice.gpus.inventory import Gpu, Inventory
from gpuslice.objects.pod import Pod
from gpuslice.teams.quota import ResourceQuota

_uids = itertools.count()


def container(name="app", limits=None, **fields):
    resources = {"resources": {"limits": {k: str(v) for k, v in limits.items()}}} if limits else {}
    return {"name": name, "image": "test", **resources, **fields}


def sidecar(name, limits=None, **fields):
    return container(name, limits, restartPolicy="Always", **fields)


def manifest(name="pod", annotations=None, *, limits=None, spec=None, **asks):
    """Keywords are gpuslice.io/ annotations: gpumem=4000, exclude_model="T4"."""
    asked = {f"gpuslice.io/{key.replace('_', '-')}": value for key, value in asks.items()}
    written = {key: str(value) for key, value in (asked | (annotations or {})).items()}
    return {
        "apiVersion": "v1",
        "kind": "Pod",
        "metadata": {"name": name, "annotations": written},
        "spec": {"containers": [container(limits=limits)], **(spec or {})},
    }


def pod(*args, **kwargs):
    content = manifest(*args, **kwargs)
    content["metadata"] |= {"namespace": "test", "uid": f"u{next(_uids)}", "resourceVersion": "1"}
    return msgspec.convert(content, Pod)


def make_gpu(memory=24000, **fields):
    return {"vendor": "nvidia", "model": "NVIDIA A10", "memory_mib": memory} | fields


def inventory(*gpus, **fields):
    """Each GPU is a size or the result of GPU()."""
    described = (each if isinstance(each, dict) else make_gpu(each) for each in gpus)
    return Inventory(
        gpus=tuple(Gpu(id=f"gpu-{n}", **each) for n, each in enumerate(described)), **fields
    )


def prefers(node, weight=100):
    on_node = {"key": "kubernetes.io/hostname", "operator": "In", "values": [node]}
    term = {"weight": weight, "preference": {"matchExpressions": [on_node]}}
    return {
        "affinity": {"nodeAffinity": {"preferredDuringSchedulingIgnoredDuringExecution": [term]}}
    }


def asking(*selectors, **amounts):
    """A claim's spec. In the selectors, `gpu` is a device's attributes and `size` its memory."""
    expressions = (
        each.replace("gpu.", "device.attributes['gpu.gpuslice.io'].") for each in selectors
    )
    request = {
        "deviceClassName": "gpu.gpuslice.io",
        "selectors": [
            {
                "cel": {
                    "expression": each.replace(
                        "size.", "device.capacity['gpu.gpuslice.io'].memory."
                    )
                }
            }
            for each in expressions
        ],
    }
    if amounts:
        request["capacity"] = {"requests": {key: str(value) for key, value in amounts.items()}}
    return {"devices": {"requests": [{"name": "gpu", "exactly": request}]}}


def on_claim(*claims, app=None):
    """The part of a pod's spec that gives its container those claims."""
    return {
        "resourceClaims": [{"name": name, "resourceClaimName": name} for name in claims],
        "containers": [
            (app or container()) | {"resources": {"claims": [{"name": n} for n in claims]}}
        ],
    }


def quota(namespace="team", name="gpus", hard=None, scopes=(), **stated):
    """The other keywords are gpuslice.io/ annotations. In gpumem_a100, the amount is guaranteed."""
    keys = {key: f"guaranteed-{key}" if key.startswith("gpu") else key for key in stated}
    annotations = {f"gpuslice.io/{keys[key].replace('_', '.')}": str(stated[key]) for key in stated}
    about = {"namespace": namespace, "name": name, "annotations": annotations}
    spec = {"hard": hard or {}, "scopes": list(scopes)}
    return msgspec.convert({"metadata": about, "spec": spec}, ResourceQuota)
