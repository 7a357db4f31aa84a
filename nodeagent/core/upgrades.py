"""How the vendors' operators announce, on the Node, that they need the driver to themselves."""

import enum
from collections.abc import Collection, Mapping

_NVIDIA_STATE = "nvidia.com/gpu-driver-upgrade-state"
# Also while the driver's pod restarts with the same version, and for a new MIG layout.
_NVIDIA_CLIENTS = ("nvidia.com/gpu.deploy.client", "nvidia.com/gpu.deploy.device-plugin")
_AMD_TAINT = "amd-gpu-driver-upgrade"


class Step(enum.IntEnum):
    """Each includes the ones before it."""

    CORDON = 1
    LET_GO = 2
    # The operators know GPU pods by their vendor's resource, which ours do not have.
    EVICT = 3


_NVIDIA_STEPS = {
    "cordon-required": Step.CORDON,
    "wait-for-jobs-required": Step.CORDON,
    "pod-deletion-required": Step.EVICT,
    "drain-required": Step.EVICT,
    "pod-restart-required": Step.EVICT,
}


def steps_due(labels: Mapping[str, str], taints: Collection[str]) -> dict[str, Step]:
    """Returns them by vendor."""
    nvidia = [_NVIDIA_STEPS.get(labels.get(_NVIDIA_STATE, ""))]
    nvidia += [Step.LET_GO for key in _NVIDIA_CLIENTS if "paused-for" in labels.get(key, "")]
    steps = {
        "nvidia": max(filter(None, nvidia), default=None),
        "amd": Step.EVICT if _AMD_TAINT in taints else None,
    }
    return {vendor: step for vendor, step in steps.items() if step}
