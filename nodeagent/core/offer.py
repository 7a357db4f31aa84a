"""Turns what the drivers report into the GPUs that the node offers."""

import re
from collections import Counter
from collections.abc import Collection, Iterable, Sequence

from gpuslice.gpus.inventory import Gpu, Inventory
from gpuslice.gpus.mig import is_placement, layout
from gpuslice.gpus.request import model_words
from gpuslice.objects.units import MIB, parse_memory
from gpuslice.objects.vendors import VENDORS
from nodeagent.core.device import Device
from nodeagent.core.settings import NodeSettings, PerGpu, is_zero, listed
from nodeagent.core.vendors import TRAITS

_HOST_RESERVE_MIB = 8192
# Of the whole GPUs that a node advertises only for an autoscaler to see. They stand for nothing.
ID_PREFIX = "gpuslice-placeholder-"


def is_named(device: Device, name: str) -> bool:
    """Matches an id, a PCI address as any tool prints it, or whole words of vendor and model."""
    name = name.strip().lower()
    if name and name in (device.id.lower(), device.parent.lower()):
        return True
    if ":" in name:
        short_domain = name[-12:] if name.count(":") == 2 else f"0000:{name}"
        return short_domain == device.pci_address
    words = model_words(name)
    return bool(words) and words <= model_words(f"{device.vendor} {device.model}")


def is_hidden(device: Device, settings: NodeSettings) -> bool:
    return any(is_named(device, name) for name in listed(settings.hide))


def offer(devices: Sequence[Device], settings: NodeSettings, ram_mib: int) -> tuple[Gpu, ...]:
    shown = [device for device in devices if not is_hidden(device, settings)]
    fabrics = _fabrics(devices)
    # GPUs with unified memory draw on the same RAM.
    sharing_ram = max(1, sum(device.unified for device in shown))
    reserve = amount(settings.host_reserve, ram_mib, min(_HOST_RESERVE_MIB, ram_mib // 4))
    ram_each, spare_each = ram_mib // sharing_ram, (ram_mib - reserve) // sharing_ram
    return tuple(
        Gpu(
            id=device.id,
            vendor=device.vendor,
            model=device.model,
            memory_mib=_size(device, settings, ram_each, spare_each),
            max_containers=1
            if device.is_exclusive or is_placement(device.id)
            else settings.containers_per_card,
            healthy=not device.problem,
            problem=device.problem,
            numa_node=device.numa_node,
            pci_address=device.pci_address,
            pcie_root=device.pcie_root,
            fabric=fabrics.get(device.id, ""),
            unified=device.unified,
            architecture=device.architecture,
            driver_version=device.driver_version,
            isolation=device.isolation,
            compute_percent=device.compute_percent,
            parent=device.parent if is_placement(device.id) else "",
        )
        for device in shown
    )


def _size(device: Device, settings: NodeSettings, ram_mib: int, spare_ram_mib: int) -> int:
    reported = ram_mib if device.memory_bytes is None else device.memory_bytes // MIB
    size = min(reported, spare_ram_mib) if device.unified else reported
    # No setting makes a GPU larger than the memory that exists.
    size = min(
        amount(_written_for(device, settings.card_memory), size, size),
        ram_mib if device.unified else reported,
    )
    return max(0, size - amount(_written_for(device, settings.reserved_memory), size, 0))


def reserved_mib(device: Device, gpu: Gpu, settings: NodeSettings) -> int:
    """Returns what the settings keep back. Unmanaged processes may use that much unnoticed."""
    if device.unified or device.memory_bytes is None:
        return amount(_written_for(device, settings.reserved_memory), gpu.memory_mib, 0)
    return device.memory_bytes // MIB - gpu.memory_mib


def _written_for(device: Device, amounts: PerGpu) -> str | None:
    if isinstance(amounts, str):
        return amounts

    def precision(name: str) -> tuple[bool, bool, int, str]:
        return name.strip().lower() == device.id.lower(), ":" in name, len(name), name

    names = [name for name in amounts if is_named(device, name)]
    return amounts[max(names, key=precision)] if names else None


def amount(text: str | None, whole_mib: int, default: int) -> int:
    if not text:
        return default
    return 0 if is_zero(text) else parse_memory(text).on(whole_mib)


def _fabrics(devices: Sequence[Device]) -> dict[str, str]:
    """Returns by GPU id the name of the set of GPUs that it reaches without PCIe."""
    groups: list[set[str]] = []
    for device in devices:
        ends = {device.pci_address or device.id, *device.links}
        joined = [group for group in groups if group & ends]
        groups = [group for group in groups if group not in joined] + [ends.union(*joined)]
    fabrics: dict[str, str] = {}
    for group in groups:
        members = [each for each in devices if (each.pci_address or each.id) in group]
        addresses = {each.pci_address for each in members}
        if len(addresses) > 1:
            fabrics |= dict.fromkeys((each.id for each in members), min(addresses))
    return fabrics


def find_conflict(
    advertised: Iterable[tuple[str, str]], devices: Sequence[Device], offered: Collection[str]
) -> str:
    """Says whether another device plugin hands out the same GPUs.

    It takes other plugins' (resource, device id) pairs, and all GPUs, hidden ones too.
    """
    marks = [(device, _marks(device)) for device in devices]
    for resource, device_id in sorted(advertised):
        meant = [device for device, mark in marks if mark.search(device_id)] or [
            # An id that tells nothing could be any GPU of that vendor.
            device
            for device in devices
            if TRAITS[device.vendor].gpu_resources.fullmatch(resource)
        ]
        if any(device.id in offered for device in meant):
            return (
                f"another device plugin advertises the same GPUs as {resource}; "
                "turn it off on this node, or list its GPUs in the setting hide"
            )
    return ""


def _marks(device: Device) -> re.Pattern[str]:
    """Plugins name a GPU by its UUID, its PCI address or, on GKE, its device file."""
    names = [device.id, device.pci_address, *(file.rpartition("/")[2] for file in device.files[:1])]
    either = "|".join(re.escape(name) for name in names if name)
    return re.compile(f"(?<![0-9a-z])({either})(?![0-9a-z])", re.IGNORECASE)


def gpu_counts(inventory: Inventory) -> Counter[str]:
    """Counts by resource. A placeholder must not land where its pods could not."""
    gpus = () if inventory.problem else layout(inventory.gpus, ())
    return Counter(VENDORS[gpu.vendor].count for gpu in gpus if gpu.is_open)
