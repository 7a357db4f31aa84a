"""HAMi's annotations and labels: those that we follow, and words for those that we do not."""

from collections.abc import Mapping

from gpuslice.gpus.request import RequestError
from gpuslice.objects import names
from gpuslice.objects.vendors import VENDORS
from gpuslice.requests.statements import MAX_WARNINGS, Filter, Warn, quote

SCHEDULER = "hami-scheduler"
OPT_OUT = ("hami.io/webhook", "ignore")
CORDON = "hami.io/device-cordon"
BIND_PHASE = "hami.io/bind-phase"

_NUMA = "nvidia.com/numa-bind"
MODE = "nvidia.com/vgpu-mode"
_NODE_POLICY = "hami.io/node-scheduler-policy"
_GPU_POLICY = "hami.io/gpu-scheduler-policy"
# In the order of Vendor.selectors: the Selector's field, and our annotation that is most like it.
_MEANINGS = (
    ("model_parts", names.MODEL),
    ("excluded_model_parts", names.EXCLUDE_MODEL),
    ("ids", names.GPU_ID),
    ("excluded_ids", names.GPU_ID),
)
_FILTERS = {
    key: Filter(field, meaning, key, "", vendor.name)
    for vendor in VENDORS.values()
    for key, (field, meaning) in zip(vendor.selectors, _MEANINGS, strict=True)
}
SELECTOR_KEYS = tuple(_FILTERS)
# HAMi's scheduler writes these. On a new pod they come from a backup.
WRITTEN = (
    *(vendor.record for vendor in VENDORS.values()),
    *(vendor.unfinished_record for vendor in VENDORS.values()),
    *(f"hami.io/vgpu-{word}" for word in ("node", "time", "mig-allocations")),
    "hami.io/bind-time",
    BIND_PHASE,
)
_KNOWN = frozenset((_NUMA, MODE, _NODE_POLICY, _GPU_POLICY, *WRITTEN, *names.AMOUNT_ALIASES)).union(
    SELECTOR_KEYS
)
_OWN_PREFIXES = ("hami.io/", *{key.partition("-")[0] + "-" for key in SELECTOR_KEYS})

# Variables of HAMi's limiter, and what to use instead.
VARIABLES = {
    "CUDA_DISABLE_CONTROL": f'write the annotation {names.LIMITER}: "off"',
    "GPU_CORE_UTILIZATION_POLICY": "cores are throttled only while a neighbour wants them",
    "CUDA_TASK_PRIORITY": f"state {names.COMPUTE_PRIORITY}",
    "CUDA_OVERSUBSCRIBE": f"state {names.GPUMEM_LIMIT}",
    "CUDA_DEVICE_MEMORY_LIMIT": f"state {names.GPUMEM}",
    "CUDA_DEVICE_SM_LIMIT": f"state {names.GPUCORES}",
}


def demands_mig(annotations: Mapping[str, str]) -> bool:
    mode = annotations.get(MODE, "").lower()
    return "mig" in mode and "hami-core" not in mode


def check(annotations: Mapping[str, str], warn: Warn) -> None:
    mode = annotations.get(MODE, "hami-core")
    if "hami-core" not in mode.lower() and not demands_mig(annotations):
        raise RequestError(
            f"{quote(MODE, mode)}: gpuslice does not run MPS for a pod. "
            'Remove it, or write "hami-core", for an ordinary share'
        )
    unknown = [key for key in annotations if key.startswith(_OWN_PREFIXES) and key not in _KNOWN]
    for key in unknown[:MAX_WARNINGS]:
        warn(f"{key} is not supported by gpuslice, and has no effect")


def filters(annotations: Mapping[str, str]) -> tuple[Filter, ...]:
    stated = [key for key in _FILTERS if key in annotations]
    return tuple([_FILTERS[key]._replace(text=annotations[key]) for key in stated])


def binds_numa(annotations: Mapping[str, str], warn: Warn) -> bool:
    word = annotations.get(_NUMA, "").strip().lower()
    if word not in ("", "true", "t", "1", "false", "f", "0"):
        warn(f'{quote(_NUMA, annotations[_NUMA])} counts as "false". Write "true" or "false"')
    return word in ("true", "t", "1")


def policies(annotations: Mapping[str, str], own: str | None, warn: Warn) -> tuple[str | None, str]:
    """Returns those for GPUs and nodes. If the pod states one, the other is HAMi's default."""
    gpu, node = (_policy(annotations, key, warn) for key in (_GPU_POLICY, _NODE_POLICY))
    if own and (gpu or node):
        warn(f"{_GPU_POLICY if gpu else _NODE_POLICY} has no effect beside {names.POLICY}")
    if own or not (gpu or node):
        return own, ""
    return gpu or "spread", node or "binpack"


def _policy(annotations: Mapping[str, str], key: str, warn: Warn) -> str:
    if key not in annotations:
        return ""
    words = [word.strip() for word in dict.fromkeys(annotations[key].lower().split(","))]
    # Connections and NUMA nodes are always weighed.
    others = set(words) - {"", "binpack", "spread", "topology-aware", "numa"}
    if others:
        warn(f"{quote(key, min(others))} is not supported by gpuslice, and has no effect")
    return next((word for word in words if word in ("binpack", "spread")), "")
