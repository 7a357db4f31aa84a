"""What an operator has asked of a node's GPUs, in the Node's annotations."""

from collections.abc import Mapping

from msgspec.structs import replace

from gpuslice.gpus.inventory import Gpu
from gpuslice.hami import options as hami_options
from gpuslice.objects import names

ALL = "all"


def listed_in(annotations: Mapping[str, str], key: str) -> list[str]:
    return annotations.get(key, "").replace(",", " ").split()


def is_meant(gpu: Gpu, name: str) -> bool:
    """An address means every part of that GPU, also after a new layout."""
    return name.casefold() in (ALL, gpu.id.casefold(), gpu.pci_address) or (
        bool(name) and name.casefold() == gpu.parent.casefold()
    )


def with_cordons(gpus: tuple[Gpu, ...], node_annotations: Mapping[str, str]) -> tuple[Gpu, ...]:
    closed = listed_in(node_annotations, names.CORDON)
    closed += listed_in(node_annotations, hami_options.CORDON)
    if names.DRAIN in node_annotations:
        closed.append(ALL)
    return tuple(replace(gpu, cordoned=any(is_meant(gpu, name) for name in closed)) for gpu in gpus)
