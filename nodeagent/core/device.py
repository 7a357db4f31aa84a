"""A card as its driver describes it, before any setting applies."""

import msgspec

from gpuslice.model.inventory import Vendor


class Gauges(msgspec.Struct, frozen=True):
    """None is unknown."""

    memory_used: int | None = None
    load: float | None = None
    celsius: float | None = None
    watts: float | None = None


class Device(msgspec.Struct, frozen=True, kw_only=True):
    id: str
    vendor: Vendor
    model: str
    # Less the driver's reserve. None: the driver sets no bound of its own on unified memory.
    memory_bytes: int | None
    # Whether the card's memory is the host's RAM.
    unified: bool = False
    driver_version: str = ""
    pci_address: str = ""
    pcie_root: str = ""
    numa_node: int | None = None
    # What its NVLinks or XGMI links lead to: PCI addresses, or the name of a switch or hive.
    links: tuple[str, ...] = ()
    # Its own device files, and then those that all of the vendor's cards share.
    files: tuple[str, ...] = ()
    # Variables that programs need on this card.
    environment: dict[str, str] = {}
    # A fault that the driver reports for as long as it lasts.
    problem: str = ""
    gauges: Gauges = Gauges()


class Round(msgspec.Struct, frozen=True):
    """One look at all of a vendor's cards, each under the key that the backend has for it."""

    # A text is why the card cannot be read; None is an answer that has not come yet.
    cards: dict[str, Device | str | None] = {}
    # Faults that were announced once, since the last round.
    incidents: dict[str, str] = {}
    # Why no card can be read.
    problem: str = ""
