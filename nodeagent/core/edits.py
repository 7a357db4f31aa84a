"""What a container gets with its GPUs."""

from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

from gpuslice.gpus.allocation import Grant
from nodeagent.core.cdi import DeviceNode, Edits
from nodeagent.core.device import Device
from nodeagent.core.shares import limit_mib
from nodeagent.core.vendors import TRAITS

# CUDA images set this to "all", and NVIDIA's runtime would then add every GPU.
NO_OTHER_GPUS = Edits(env=("NVIDIA_VISIBLE_DEVICES=void",))


class Access(NamedTuple):
    """What it takes to use one GPU."""

    gpu: Edits
    driver: Edits = Edits()


def access_by_files(device: Device, device_root: str) -> Access:
    nodes = Edits(device_nodes=tuple(map(DeviceNode, device.files)))
    return Access(nodes.relocated(lambda path: device_root.rstrip("/") + path))


def common_environment(devices: Iterable[Device]) -> dict[str, str]:
    """Returns what all of these need, of those whose vendor has such variables."""
    needs = [
        set(each.environment.items()) for each in devices if TRAITS[each.vendor].needs_environment
    ]
    return dict(sorted(set.intersection(*needs))) if needs else {}


def share_variables(grants: Sequence[Grant]) -> dict[str, str]:
    return {
        "GPUSLICE_GPUS": ",".join(grant.gpu for grant in grants),
        "GPUSLICE_MEMORY_MIB": ",".join(str(grant.memory_mib) for grant in grants),
        "GPUSLICE_MEMORY_LIMIT_MIB": ",".join(str(limit_mib(grant)) for grant in grants),
        "GPUSLICE_CORES": ",".join(str(grant.cores) for grant in grants),
    }


def setting(variables: Mapping[str, str]) -> Edits:
    return Edits(env=tuple(f"{name}={value}" for name, value in variables.items()))
