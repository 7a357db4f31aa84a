"""The objects that a test creates."""

import inspect
import json
from typing import Any, NamedTuple

from gpuslice.allocations.overview import GpuView
from gpuslice.objects import names
from gpuslice_cli.selftest import probe
from gpuslice_cli.selftest.checks import Share

Json = dict[str, Any]

LABELS = {"app.kubernetes.io/name": "gpuslice-selftest"}
# Not under gpuslice.io/, where an unknown key is refused as misspelt.
STOP = "selftest.gpuslice.io/stop"
_LOWEST_PRIORITY = -(2**31)


class Options(NamedTuple):
    namespace: str
    # Empty: the agent's.
    image: str
    rocm_dir: str
    seconds: float
    timeout: float


def priority_class(name: str) -> Json:
    """Any other pod may preempt the test's pods, and they preempt nobody."""
    about = {"name": name, "labels": LABELS}
    return {"metadata": about, "value": _LOWEST_PRIORITY, "preemptionPolicy": "Never"}


def claim(name: str, gpu: GpuView) -> Json:
    same_id = f"device.attributes['{names.DRIVER}'].id == {json.dumps(gpu.id)}"
    wanted = {"deviceClassName": names.DRIVER, "selectors": [{"cel": {"expression": same_id}}]}
    requests = [{"name": "gpu", "exactly": wanted}]
    return {
        "metadata": {"name": name, "labels": LABELS},
        "spec": {"devices": {"requests": requests}},
    }


def pod(
    name: str, node: str, gpu: GpuView, share: Share, agent_image: str, options: Options
) -> Json:
    """It meets the restricted Pod Security level, unless it mounts the node's ROCm."""
    annotations = {
        names.GPUMEM: str(share.memory),
        names.GPUCORES: str(share.cores),
        names.GPU_ID: gpu.id,
        "linkerd.io/inject": "disabled",
    }
    stop = {"path": "stop", "fieldRef": {"fieldPath": f"metadata.annotations['{STOP}']"}}
    volumes: dict[str, Json] = {
        "/orders": {"name": "orders", "downwardAPI": {"items": [stop]}},
        "/tmp": {"name": "tmp", "emptyDir": {}},
    }
    if gpu.vendor == "amd" and options.rocm_dir:
        folder = {"path": options.rocm_dir, "type": "Directory"}
        volumes[probe.NODE_ROCM] = {"name": "rocm", "hostPath": folder}
    arguments = gpu.vendor, share.memory, share.cores, "/orders/stop", "/dev/termination-log"
    container = {
        "name": "probe",
        "image": options.image or agent_image,
        "imagePullPolicy": "IfNotPresent",
        "command": ["python3", "-c", inspect.getsource(probe), *map(str, arguments)],
        "env": [{"name": "HOME", "value": "/tmp"}],
        "resources": {
            "requests": {"cpu": "250m", "memory": "256Mi"},
            # An APU's GPU memory may be charged here too.
            "limits": {"cpu": "2", "memory": "4Gi"},
        },
        "securityContext": {
            "runAsNonRoot": True,
            "allowPrivilegeEscalation": False,
            "readOnlyRootFilesystem": True,
            "capabilities": {"drop": ["ALL"]},
            "seccompProfile": {"type": "RuntimeDefault"},
            # Ours names its user, and OpenShift would refuse a fixed one.
            **({"runAsUser": 65532} if options.image else {}),
        },
        "terminationMessagePolicy": "FallbackToLogsOnError",
        "volumeMounts": [
            {"name": each["name"], "mountPath": path, "readOnly": path != "/tmp"}
            for path, each in volumes.items()
        ],
    }
    on_node = {"matchFields": [{"key": "metadata.name", "operator": "In", "values": [node]}]}
    required = {"requiredDuringSchedulingIgnoredDuringExecution": {"nodeSelectorTerms": [on_node]}}
    return {
        "metadata": {
            "name": f"{name}-{share.memory}",
            "labels": LABELS | {"sidecar.istio.io/inject": "false"},
            "annotations": annotations,
        },
        "spec": {
            "containers": [container],
            "volumes": list(volumes.values()),
            "affinity": {"nodeAffinity": required},
            "tolerations": [{"operator": "Exists", "effect": "NoSchedule"}],
            "priorityClassName": name,
            "restartPolicy": "Never",
            "automountServiceAccountToken": False,
            "terminationGracePeriodSeconds": 1,
            # If the command is killed, the pods give their shares back by themselves.
            "activeDeadlineSeconds": lifetime(options),
        },
    }


def lifetime(options: Options) -> int:
    """The pods' start, the agent's first reading and their end can each take the timeout."""
    return int(3 * options.timeout + options.seconds)


def on_claim(name: str, made: Json) -> Json:
    for key in (names.GPUCORES, names.GPU_ID):
        del made["metadata"]["annotations"][key]
    made["spec"]["resourceClaims"] = [{"name": "gpu", "resourceClaimName": name}]
    made["spec"]["containers"][0]["resources"]["claims"] = [{"name": "gpu"}]
    return made
