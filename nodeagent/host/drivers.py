"""Each vendor's driver on the host, behind one interface."""

from collections.abc import Iterator, Mapping

import msgspec

from gpuslice.gpus.inventory import Finding
from gpuslice.runtime.errors import Failure
from nodeagent.core.device import Device
from nodeagent.core.edits import Access, access_by_files
from nodeagent.core.settings import NodeSettings
from nodeagent.core.vendors import TRAITS
from nodeagent.host.files import Host
from nodeagent.host.nvidia_cdi import NvidiaCdi
from nodeagent.host.nvidia_root import find_driver
from nodeagent.host.sysfs import KFD_TOPOLOGY, text_in

_VENDORS = {each.pci_id: each.name for each in TRAITS.values()}
# Display controllers and accelerators. Both vendors make other devices too.
_CLASSES = ("0x03", "0x12")


class Driver:
    """As it is, that of simulated GPUs: always there, and used through device files alone."""

    label = "simulated"

    def __init__(self, host: Host, settings: NodeSettings) -> None:
        self._host = host
        self._settings = settings

    def why_absent(self) -> str:
        return ""

    def why_misplaced(self) -> str:
        """If it is installed, but not where the settings say."""
        return ""

    def forget_files(self) -> None:
        """Call this before a round of access(), since the files may have been replaced."""

    def access(self, device: Device, known: Access | None) -> Access:
        """`known` is the last answer for this GPU. Raises Failure."""
        access = access_by_files(device, self._settings.device_root or "/")
        for node in access.gpu.device_nodes:
            if not self._host.path(node.host_path).exists():
                raise Failure(f"there is no {node.host_path} (setting deviceRoot)")
        return access


class _Amd(Driver):
    label = "AMD"

    def why_absent(self) -> str:
        is_loaded = self._host.path(self._settings.sys_dir, KFD_TOPOLOGY).exists()
        return "" if is_loaded else "the amdgpu module is not loaded"


class _Nvidia(NvidiaCdi, Driver):
    label = "NVIDIA"

    def why_absent(self) -> str:
        found = find_driver(self._host, self._settings)
        return found if isinstance(found, str) else ""

    def why_misplaced(self) -> str:
        if not (lack := self.why_absent()):
            return ""
        anywhere = msgspec.structs.replace(self._settings, nvidia_driver_root=None)
        if not isinstance(usual := find_driver(self._host, anywhere), str):
            return f"{lack}, but there is one under {usual.root}"
        is_loaded = self._host.path(self._settings.sys_dir, "module/nvidia").exists()
        return f"the nvidia module is loaded, but there is {lack}" if is_loaded else ""


SIMULATED = "simulated"
_BY_VENDOR: dict[str, type[Driver]] = {"nvidia": _Nvidia, "amd": _Amd}


def drivers_on(host: Host, settings: NodeSettings) -> dict[str, Driver]:
    """Returns each by the name of the backend that reads its GPUs."""
    kinds = {SIMULATED: Driver} if settings.simulated_gpus else _BY_VENDOR
    return {name: kind(host, settings) for name, kind in kinds.items()}


class MissingDrivers:
    """Says why a node that has a GPU on its bus offers none."""

    def __init__(self, host: Host, settings: NodeSettings) -> None:
        self._drivers = drivers_on(host, settings)
        self._on_bus = {
            _VENDORS.get(text_in(device / "vendor"))
            for device in host.path(settings.sys_dir, "bus/pci/devices").glob("*")
            if text_in(device / "class").startswith(_CLASSES)
        }

    def findings(self, problems: Mapping[str, str]) -> Iterator[Finding]:
        """Takes, by vendor, why no GPU can be read."""
        for vendor, problem in sorted(problems.items()):
            if problem and (elsewhere := self._drivers[vendor].why_misplaced()):
                yield Finding("driver-root", elsewhere)
            elif problem and vendor in self._on_bus:
                yield Finding("no-driver", f"an {vendor.upper()} GPU is on the bus, but {problem}")
