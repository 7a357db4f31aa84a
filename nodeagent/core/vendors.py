"""How the vendors differ in what the agent decides. host/drivers.py has how they differ in I/O."""

import re
from collections.abc import Mapping
from typing import NamedTuple

from gpuslice.gpus.inventory import Vendor


class Traits(NamedTuple):
    name: Vendor
    pci_id: str
    # Those under which the vendor's own device plugin offers GPUs.
    gpu_resources: re.Pattern[str]
    # Containers take turns through a file that their limiters share.
    has_fair_queue: bool = False
    # A container with cores gets its own compute units, and never more.
    masks_compute: bool = False
    # Containers get the driver's user space from the host.
    mounts_driver: bool = False
    # Programs need the variables of Device.environment.
    needs_environment: bool = False


_NVIDIA = Traits(
    name="nvidia",
    pci_id="0x10de",
    # Not every nvidia.com/ resource is a GPU: network GPUs have the same prefix.
    gpu_resources=re.compile(r"nvidia\.com/gpu(\.shared)?"),
    has_fair_queue=True,
    mounts_driver=True,
)
_AMD = Traits(
    name="amd",
    pci_id="0x1002",
    gpu_resources=re.compile(r"amd\.com/(gpu|[a-z]px_nps[0-9]+)"),
    masks_compute=True,
    needs_environment=True,
)

TRAITS: Mapping[str, Traits] = {each.name: each for each in (_NVIDIA, _AMD)}


def vendor_read_by(backend: str) -> Vendor:
    """Serves a GPU that has never answered. The simulated backend has no vendor of its own."""
    return TRAITS.get(backend, _NVIDIA).name
