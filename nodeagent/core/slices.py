"""A node's GPUs as the devices of ResourceSlices."""

import hashlib
import re
from typing import Any

from gpuslice.allocations.claims import device_name
from gpuslice.gpus.inventory import Gpu, Inventory
from gpuslice.objects.units import ALL_CORES

_DEVICES_PER_SLICE = 128
_TEXT_BYTES = 64

SliceDevice = dict[str, Any]


def semver(version: str) -> str:
    """Drivers call themselves 1, nothing at all, 535.104.05 or 6.8.5-2009582.22.04."""
    found = re.search(r"[0-9]+(\.[0-9]+){0,2}", version)
    numbers = [*(found[0].split(".") if found else ()), "0", "0", "0"][:3]
    return ".".join(number.lstrip("0")[:18] or "0" for number in numbers)


def slices_of(inventory: Inventory) -> dict[str, list[SliceDevice]]:
    """Returns the devices by the end of their slice's name."""
    if inventory.mode != "dra" or inventory.problem:
        return {}
    gpus = [each for each in inventory.gpus if each.is_open and each.memory_mib > each.outside_mib]
    gpus = [each for each in gpus if not each.parent]
    # Kubernetes 1.34 never gets to the second device of a slice if the first can be shared.
    slices = {device_name(each.id): [_device(each)] for each in gpus if each.isolation != "mig"}
    # It takes the first device that fits, and keeps order only within a slice.
    instances = [each for each in gpus if each.isolation == "mig"]
    for index, gpu in enumerate(sorted(instances, key=lambda each: each.memory_mib)):
        slices.setdefault(f"mig-{index // _DEVICES_PER_SLICE}", []).append(_device(gpu))
    return slices


def _device(gpu: Gpu) -> SliceDevice:
    texts = {
        "id": gpu.id,
        "vendor": gpu.vendor,
        "model": gpu.model,
        "architecture": gpu.architecture,
        "pciAddress": gpu.pci_address,
        "isolation": gpu.isolation,
    }
    # None is left out, since a selector that names a missing attribute fails on the whole cluster.
    attributes: dict[str, Any] = {
        name: {"string": text.encode()[:_TEXT_BYTES].decode(errors="ignore")}
        for name, text in texts.items()
    }
    attributes["driverVersion"] = {"version": semver(gpu.driver_version)}
    attributes["numaNode"] = {"int": -1 if gpu.numa_node is None else gpu.numa_node}
    size = f"{gpu.memory_mib - gpu.outside_mib}Mi"
    memory: dict[str, Any] = {"value": size}
    cores: dict[str, Any] = {"value": str(gpu.compute_percent)}
    device = {
        "name": device_name(gpu.id),
        "attributes": attributes,
        "capacity": {"memory": memory, "cores": cores},
    }
    if gpu.isolation == "mig" or gpu.max_containers == 1:
        return device
    # A cluster with no consumable capacity drops these, and hands out whole GPUs.
    memory["requestPolicy"] = {"default": size, "validRange": {"min": "1Mi", "step": "1Mi"}}
    percent = {"min": "0", "max": str(ALL_CORES), "step": "1"}
    cores["requestPolicy"] = {"default": "0", "validRange": percent}
    return device | {"allowMultipleAllocations": True}


def shortened(name: str, most: int) -> str:
    """Cuts a node's name, which has up to 253 characters. Names that differ stay different."""
    if len(name) <= most:
        return name
    digest = hashlib.sha256(name.encode()).hexdigest()[:10]
    return f"{name[: most - len(digest) - 1].rstrip('.-')}-{digest}"
