"""What is put in the place of an object that cannot be decoded or handled.

Each errs on the side of holding too much or allowing too little, at the cost of its own tenant.
"""

import contextlib
from typing import Any, TypeVar

import msgspec

from gpuslice.allocations.claims import ResourceClaim
from gpuslice.gpus.inventory import GPUNode
from gpuslice.hami import options as hami_options
from gpuslice.objects import names
from gpuslice.objects.decoding import decode
from gpuslice.objects.pod import Fields, Metadata, Object, Pod
from gpuslice.teams.quota import ResourceQuota

T = TypeVar("T", bound=Object)

_ANNOTATIONS = (names.ALLOCATION, names.ADMISSION, names.WOKEN, *hami_options.WRITTEN)
_LIMITS = (names.SLOT, *names.COUNT_LIMITS, *names.SHARE_LIMITS)


class _Identity(Fields):
    name: str = ""
    namespace: str = ""
    uid: str = ""
    resource_version: str = ""


class _Identified(Fields):
    metadata: _Identity


def identity_of(content: bytes | msgspec.Raw) -> Metadata:
    """Reads only fields that the API server itself makes sure of."""
    return Metadata(**msgspec.structs.asdict(decode(content, _Identified).metadata))


def fallback_of(content: bytes | msgspec.Raw, kind: type[T]) -> T | None:
    """Returns None if nothing is safer than the version that was last seen."""
    fields: dict[str, Any] = {"metadata": msgspec.to_builtins(identity_of(content))}
    if issubclass(kind, Pod):
        pod = _essentials_of_pod(decode(content, dict[str, Any]))
        with contextlib.suppress(msgspec.ValidationError):
            return msgspec.convert(pod, kind)
        fields["metadata"]["annotations"] = pod["metadata"]["annotations"]
        fields["spec"] = _only(pod["spec"], "nodeName", "containers", "initContainers")
    elif issubclass(kind, ResourceClaim):
        fields["status"] = _whole_devices(decode(content, dict[str, Any]))
    elif issubclass(kind, ResourceQuota):
        fields["spec"] = {"hard": {names.GPUS: 0}}
    # With no spec, a GPUNode closes its node.
    elif not issubclass(kind, GPUNode):
        return None
    return msgspec.convert(fields, kind)


def _essentials_of_pod(pod: dict[str, Any]) -> dict[str, Any]:
    """Enough to count its allocation, to measure it, and to know who may preempt it."""
    about, spec, status = pod["metadata"], pod["spec"], pod.get("status")

    def containers(field: str) -> list[dict[str, Any]]:
        return [
            _only(each, "name", "restartPolicy") | {"resources": resources(each.get("resources"))}
            for each in spec.get(field) or ()
        ]

    def resources(written: Any) -> dict[str, Any]:
        return {"limits": _only(_at(written, "limits"), *_LIMITS)} | _only(written, "claims")

    return {
        "metadata": _only(about, "name", "namespace", "uid", "resourceVersion", "labels")
        | _only(about, "creationTimestamp", "deletionTimestamp")
        | {"annotations": _only(about.get("annotations"), *_ANNOTATIONS)},
        "spec": _only(spec, "nodeName", "schedulerName", "priority", "priorityClassName")
        | _only(spec, "activeDeadlineSeconds", "resourceClaims")
        | {field: containers(field) for field in ("containers", "initContainers")},
        "status": _only(status, "phase", "qosClass", "resourceClaimStatuses")
        | _only(status, "extendedResourceClaimStatus")
        | _only(status, "containerStatuses", "initContainerStatuses"),
    }


def _whole_devices(claim: dict[str, Any]) -> dict[str, Any]:
    results = _at(claim, "status", "allocation", "devices", "results") or ()
    whole = [_only(each, "request", "driver", "pool", "device", "adminAccess") for each in results]
    return {"allocation": {"devices": {"results": whole}}}


def _at(value: Any, *keys: str) -> Any:
    for key in keys:
        value = _only(value, key).get(key)
    return value


def _only(fields: Any, *keys: str) -> dict[str, Any]:
    if not isinstance(fields, dict):
        return {}
    return {key: fields[key] for key in keys if fields.get(key) is not None}
