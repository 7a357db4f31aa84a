"""The CDI specs that the agent writes. They are also its record of which pods have started."""

from pathlib import Path

import msgspec

from nodeagent.core.cdi import Edits, spec_of
from nodeagent.host.files import write_atomically

SHARE_KIND = "gpuslice.io/share"
# NVIDIA's driver takes some 60 mounts. Runtimes parse every spec for every container, so those
# stand once, here, and not in each container's spec.
DRIVER_DEVICE = "gpuslice.io/driver=nvidia"


class Specs:
    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self.pods = {file.name.split("_")[1] for file in folder.glob("gpuslice_*_*.json")}

    def write_driver(self, edits: Edits) -> None:
        self._write("gpuslice-driver.json", DRIVER_DEVICE, edits)

    def write(self, pod_uid: str, device_name: str, edits: Edits) -> None:
        self._write(f"gpuslice_{pod_uid}_{device_name}.json", f"{SHARE_KIND}={device_name}", edits)
        self.pods.add(pod_uid)

    def withdraw(self, pod_uid: str, device_name: str) -> None:
        (self._folder / f"gpuslice_{pod_uid}_{device_name}.json").unlink(missing_ok=True)

    def remove(self, pod_uid: str) -> None:
        for file in self._folder.glob(f"*gpuslice_{pod_uid}_*"):
            file.unlink(missing_ok=True)
        self.pods.discard(pod_uid)

    def _write(self, name: str, device: str, edits: Edits) -> None:
        write_atomically(self._folder / name, msgspec.json.encode(spec_of(device, edits)))
