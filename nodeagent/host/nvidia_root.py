"""Where NVIDIA's driver is installed."""

import platform
from pathlib import Path
from typing import NamedTuple

from nodeagent.core.settings import NodeSettings
from nodeagent.host.files import Host

# The GPU Operator's, GKE's, and a plain installation's.
_ROOTS = ("/run/nvidia/driver", "/home/kubernetes/bin/nvidia", "/")
_TRIPLET = f"{platform.machine()}-linux-gnu"
_FOLDERS = (
    f"usr/lib/{_TRIPLET}",
    f"usr/lib/{_TRIPLET}/nvidia",
    "usr/lib64",
    "lib64",
    f"lib/{_TRIPLET}",
    "usr/lib",
    ".",
)


class NvidiaDriver(NamedTuple):
    root: str
    device_root: str
    nvml: Path


def find_driver(host: Host, settings: NodeSettings) -> NvidiaDriver | str:
    """The driver, or what to do about its absence."""
    roots = [settings.nvidia_driver_root] if settings.nvidia_driver_root else _ROOTS
    for root in roots:
        for folder in _FOLDERS:
            if (nvml := host.path(root, folder, "libnvidia-ml.so.1")).is_file():
                own_devices = host.path(root, "dev/nvidiactl").exists()
                device_root = settings.device_root or (root if own_devices else "/")
                return NvidiaDriver(root, device_root, nvml)
    return f"no libnvidia-ml.so.1 under {' or '.join(roots)} (setting nvidiaDriverRoot)"
