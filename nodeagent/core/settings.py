"""The agent's settings, and which of them apply to a node."""

from collections.abc import Mapping
from typing import Annotated, Any, TypeVar

import msgspec
from msgspec.structs import astuple

from gpuslice.gpus.inventory import DEFAULT_MAX_CONTAINERS
from gpuslice.objects.units import parse_memory
from gpuslice.simulation.fleet import GpuGroup, simulated_gpus

T = TypeVar("T")

# One amount for every GPU, or amounts by GPU.
PerGpu = str | dict[str, str]
Texts = str | list[str]

_CHOICES = {
    "mode": ("shares", "dra"),
    "limiter": ("optional", "required", "off"),
    "watchdog": ("evict", "observe"),
    "driver_upgrade": ("evict", "wait"),
}


class NodeSettings(msgspec.Struct, frozen=True, rename="camel", forbid_unknown_fields=True):
    """These go under the chart value `agent.settings`, or in the file that `--config` names.

    Name a GPU by its id, by its PCI address, or by words from its vendor and model. Write memory as
    in a request, either as one amount for all GPUs or as a map from GPU to amount. All paths are
    the host's. If the settings are invalid, a running agent logs that and keeps its old ones.

    The key `overrides` has more settings by any name. Each applies to a node that has all of its
    `labels` and is listed in its `nodes`, and needs at least one of the two. Overrides apply in the
    order of their names, those with `nodes` last, and each replaces a setting completely.
    """

    # `dra` offers the GPUs to ResourceClaims instead of shares.
    mode: str = "shares"
    # GPUs that gpuslice must leave alone.
    hide: Texts = []
    # The most containers on one GPU, up to 1024. In the mode `dra`, only the value 1 has an effect:
    # each GPU then takes one claim.
    containers_per_card: Annotated[int, msgspec.Meta(ge=1, le=1024)] = DEFAULT_MAX_CONTAINERS
    # Memory to subtract from a GPU's size and never allocate, for example for a desktop.
    reserved_memory: PerGpu = {}
    # A GPU's size, in place of what the driver reports. It is capped at what the GPU has, or at the
    # RAM for unified memory.
    card_memory: PerGpu = {}
    # The RAM that a GPU with unified memory leaves to the host. The default is 8Gi, or 25% if that
    # is less.
    host_reserve: str | None = None
    # More Xid errors that do not count as a fault, besides those that NVIDIA's catalogue blames on
    # a program or calls harmless.
    ignored_xids: list[int] = []
    # How long a GPU stays unhealthy after an Xid error.
    fault_seconds: Annotated[float, msgspec.Meta(ge=0, le=1e9)] = 300
    # Whether containers get `HSA_XNACK=1` on MI300A and Strix Halo, and
    # `HSA_OVERRIDE_GFX_VERSION=11.5.1` on Strix Halo. A value in the pod or the image overrides
    # these. A static or musl program sees them only with the prefix `GPUSLICE_DEFAULT_`.
    default_environment: bool = True
    # Also advertise `nvidia.com/gpu` or `amd.com/gpu`, with no device behind it, since an
    # autoscaler takes a GPU node without it for broken. The chart sets this on the pools' nodes.
    advertise_gpu_count: bool = False
    # GPUs in MIG mode on which the agent creates and destroys instances.
    dynamic_mig: Texts = []
    # GPUs to offer instead of the real ones, written as in a fleet file.
    simulated_gpus: list[GpuGroup] = []

    # With `required`, pods cannot turn off the limiter. With `off`, no container gets it.
    limiter: str = "optional"
    # With `observe`, the watchdog only records Events.
    watchdog: str = "evict"
    # How long a cause for eviction must last before the watchdog acts.
    grace_seconds: Annotated[float, msgspec.Meta(ge=0, le=86400)] = 10
    # How far a container may pass its limit, since some memory is seen only after it is taken.
    tolerance: str = "256"
    # With `wait`, the agent evicts nobody when a vendor's operator changes the driver.
    driver_upgrade: str = "evict"

    # The folder for the agent's own files. Nothing else may use it, and programs must be allowed to
    # run from it.
    state_dir: str = "/var/lib/gpuslice"
    # The folder for the agent's CDI specs, which the container runtime must read.
    cdi_dir: str = "/var/run/cdi"
    # Where to look for NVIDIA's CDI specs. If none matches the driver, the agent makes one with
    # `nvidia-ctk` 1.20 or later.
    vendor_cdi_dirs: list[str] = msgspec.field(default_factory=lambda: ["/var/run/cdi", "/etc/cdi"])
    # The folder with the sockets of device plugins.
    device_plugin_dir: str = "/var/lib/kubelet/device-plugins"
    # The folder with the kubelet's PodResources socket.
    pod_resources_dir: str = "/var/lib/kubelet/pod-resources"
    # The folder with the sockets for claims and tickets.
    plugin_registry_dir: str = "/var/lib/kubelet/plugins_registry"
    # The socket on which the agent asks whether CDI is on. The default is k3s's or containerd's.
    runtime_socket: str | None = None
    # The root of NVIDIA's libraries. The default is `/run/nvidia/driver`,
    # `/home/kubernetes/bin/nvidia` or `/`.
    nvidia_driver_root: str | None = None
    # The folder whose `dev` has the GPUs' device files. The default is the driver's root if that
    # has any, and otherwise `/`.
    device_root: str | None = None
    # The folder with amdsmi, which is optional.
    rocm_dir: str = "/opt/rocm"
    # Where sysfs is mounted.
    sys_dir: str = "/sys"
    # Where procfs is mounted.
    proc_dir: str = "/proc"

    def __post_init__(self) -> None:
        for field, choices in _CHOICES.items():
            # Helm reads an unquoted off as false.
            word = getattr(self, field).strip().lower().replace("false", "off")
            if word not in choices:
                key = self.__struct_encode_fields__[self.__struct_fields__.index(field)]
                raise ValueError(f"{key} is {word[:80]!r}; write {' or '.join(choices)}")
            msgspec.structs.force_setattr(self, field, word)
        amounts = {
            "reservedMemory": self.reserved_memory,
            "cardMemory": self.card_memory,
            "hostReserve": self.host_reserve or {},
            "tolerance": self.tolerance,
        }
        for field, written in amounts.items():
            for text in [written] if isinstance(written, str) else written.values():
                try:
                    if field == "cardMemory" or not is_zero(text):
                        parse_memory(text)
                except ValueError as error:
                    example = "write for example 512, 4Gi or 10%"
                    raise ValueError(f"{field} is {text[:80]!r}: {error}; {example}") from None
        for field, written in zip(self.__struct_encode_fields__, astuple(self), strict=True):
            if field.endswith(("Dir", "Dirs", "Root", "Socket")) and written is not None:
                for path in listed(written):
                    if not path.startswith("/") or not path.isprintable():
                        raise ValueError(
                            f"{field} is {path[:80]!r}; write a path that starts with /"
                        )
        simulated_gpus(self.simulated_gpus)


def listed(written: Texts) -> list[str]:
    return [written] if isinstance(written, str) else written


def is_zero(amount: str) -> bool:
    return amount.strip().lower().rstrip("kmgtib% ") == "0"


class _Choice(msgspec.Struct):
    nodes: Texts = []
    labels: dict[str, str] = {}


class _Overrides(msgspec.Struct):
    overrides: dict[str, dict[str, Any]] = {}


class SettingsFile:
    """Checks every override at once, so that a slip shows on all nodes and not on a later one."""

    def __init__(self, content: Mapping[str, Any]) -> None:
        self._defaults = _without(content, "overrides")
        _convert(self._defaults, NodeSettings)
        self._overrides: list[tuple[_Choice, dict[str, Any]]] = []
        for name, override in sorted(_convert(content, _Overrides).overrides.items()):
            choice = _convert(override, _Choice, name)
            if not choice.nodes and not choice.labels:
                raise ValueError(f"override {name} has neither nodes nor labels")
            values = _without(override, "nodes", "labels")
            _convert(values, NodeSettings, name)
            self._overrides.append((choice, values))
        # One that names the node is the more particular, so it comes last.
        self._overrides.sort(key=lambda override: bool(override[0].nodes))

    def for_node(self, name: str, labels: Mapping[str, str]) -> NodeSettings:
        merged = dict(self._defaults)
        for choice, values in self._overrides:
            named = not choice.nodes or name in (
                each.strip().lower() for each in listed(choice.nodes)
            )
            if named and choice.labels.items() <= labels.items():
                merged |= values
        return _convert(merged, NodeSettings)


def _without(mapping: Mapping[str, Any], *keys: str) -> dict[str, Any]:
    return {key: value for key, value in mapping.items() if key not in keys}


def _convert(content: Mapping[str, Any], kind: type[T], override: str = "") -> T:
    try:
        return msgspec.convert(content, kind, strict=False)
    except msgspec.ValidationError as error:
        raise ValueError(f"override {override}: {error}" if override else str(error)) from None
