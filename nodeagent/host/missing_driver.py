"""Why a node that has a GPU on its bus offers none."""

from collections.abc import Iterator, Mapping

from gpuslice.gpus.inventory import Finding
from nodeagent.core.settings import NodeSettings
from nodeagent.core.vendors import TRAITS
from nodeagent.host.drivers import drivers_on
from nodeagent.host.files import Host
from nodeagent.host.sysfs import text_in

_VENDORS = {each.pci_id: each.name for each in TRAITS.values()}
# Display controllers and accelerators. Both vendors make other devices too.
_CLASSES = ("0x03", "0x12")


class MissingDrivers:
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
