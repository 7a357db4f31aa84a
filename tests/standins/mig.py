"""An H100 in MIG mode on a stand-in host, as its administrator sees it."""

import uuid

from tests.standins.machine import MIB, Gpu

# Id, compute slices, memory slices and MiB, as nvml_mig.h has them.
_PROFILES = {
    "1g.10gb": (19, 1, 1, 9984),
    "1g.10gb+me": (20, 1, 1, 9984),
    "3g.40gb": (9, 3, 4, 40448),
}
CAPS_MAJOR = 240


class MigGpu:
    """It is the host's only GPU."""

    def __init__(self, host):
        self._host = host
        self._machine = host.install_nvidia()
        (self.gpu,) = host.add_nvidia(81559, "NVIDIA H100 80GB HBM3")
        host.write("proc/devices", f"Character devices:\n195 nvidia\n{CAPS_MAJOR} nvidia-caps")
        self.reboot()

    def reboot(self):
        self._host.write("proc/sys/kernel/random/boot_id", uuid.uuid4())
        self._host.cut_nvidia(0)

    def placement(self, name):
        return f"{self.gpu.id}/{name}"

    def instances(self):
        """Those that programs can use, by names such as 3g.40gb@4-7."""
        return {
            f"{each.name.decode().split()[-1]}@{each.start}-{each.start + each.width - 1}": each
            for each in self._machine.gpus
            if each.parent == 1 and not each.lacks_compute
        }

    def is_empty(self):
        return not any(each.parent for each in self._machine.gpus)

    def create(self, profile, start, *, with_compute=True):
        """As nvidia-smi would, with the id and UUID that the driver gives next."""
        id_, slices, width, mib = _PROFILES[profile]
        others = [each for each in self._machine.gpus if each.parent]
        number = min(set(range(1, 14)) - {each.gpu_instance for each in others})
        index = next(n for n in range(1, 16) if not self._machine.gpus[n].parent)
        self._machine.gpus[index] = Gpu(
            uuid=f"MIG-{self.gpu.bus:04x}{number:04x}-5ca1-ab1e-0000-00000000d1ce".encode(),
            name=self.gpu.name + f" MIG {profile}".encode(),
            total=mib * MIB,
            minor=self.gpu.minor,
            slot=min(set(range(7)) - {each.slot for each in others}),
            gpu_instance=number,
            slices=slices,
            profile=id_,
            start=start,
            width=width,
            lacks_compute=not with_compute,
        )
        (made := self._machine.gpus[index]).parent = 1
        self._host.describe_instances([made])
        return made
