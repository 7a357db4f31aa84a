"""The vendor's resource for whole GPUs, which a node advertises only for an autoscaler to see."""

from collections import Counter

from gpuslice.gpus.inventory import Inventory
from gpuslice.gpus.mig import layout
from gpuslice.objects.vendors import VENDORS

# Of the devices, which stand for nothing.
ID_PREFIX = "gpuslice-placeholder-"


def gpu_counts(inventory: Inventory) -> Counter[str]:
    """By resource. A placeholder must not land where the pods that it stands for could not."""
    gpus = () if inventory.problem else layout(inventory.cards, ())
    return Counter(VENDORS[gpu.vendor].count for gpu in gpus if gpu.is_open)
