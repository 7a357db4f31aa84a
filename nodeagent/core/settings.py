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
    mode: str = "shares"
    hide: Texts = []
    containers_per_card: Annotated[int, msgspec.Meta(ge=1, le=1024)] = DEFAULT_MAX_CONTAINERS
    reserved_memory: PerGpu = {}
    card_memory: PerGpu = {}
    host_reserve: str | None = None
    ignored_xids: list[int] = []
    fault_seconds: Annotated[float, msgspec.Meta(ge=0, le=1e9)] = 300
    default_environment: bool = True
    advertise_gpu_count: bool = False
    dynamic_mig: Texts = []
    simulated_gpus: list[GpuGroup] = []

    limiter: str = "optional"
    watchdog: str = "evict"
    grace_seconds: Annotated[float, msgspec.Meta(ge=0, le=86400)] = 10
    tolerance: str = "256"
    driver_upgrade: str = "evict"

    state_dir: str = "/var/lib/gpuslice"
    cdi_dir: str = "/var/run/cdi"
    vendor_cdi_dirs: list[str] = msgspec.field(default_factory=lambda: ["/var/run/cdi", "/etc/cdi"])
    device_plugin_dir: str = "/var/lib/kubelet/device-plugins"
    pod_resources_dir: str = "/var/lib/kubelet/pod-resources"
    plugin_registry_dir: str = "/var/lib/kubelet/plugins_registry"
    runtime_socket: str | None = None
    nvidia_driver_root: str | None = None
    device_root: str | None = None
    rocm_dir: str = "/opt/rocm"
    sys_dir: str = "/sys"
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
