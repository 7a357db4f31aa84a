"""A folder laid out like the root of a machine with GPUs."""

import itertools
import json
import os
import re
import shutil
import stat

from tests.standins.compiler import HERE, PACKAGES, library, stand_in
from tests.standins.machine import MIB, Machine

GIB = 1 << 30
CONTAINER_LIBRARIES = "/usr/lib"
CONTROL_FILES = "nvidiactl", "nvidia-uvm"

# What real GPUs report: KFD's properties, then files of the PCI device.
STRIX_HALO = (
    {"device_id": 5510, "gfx_target_version": 110501, "simd_count": 80, "simd_per_cu": 2},
    {"mem_info_vram_total": 512 * MIB, "mem_info_gtt_total": 103079215104},
)
MI300X = (
    {"device_id": 29857, "gfx_target_version": 90402, "simd_count": 1216, "simd_per_cu": 4},
    {"mem_info_vram_total": 206141652992, "mem_info_vram_used": 297611264},
)
MI300A = (
    {"device_id": 29856, "gfx_target_version": 90402, "simd_count": 912, "simd_per_cu": 4},
    {},
)
RX_7900_XTX = (
    {"device_id": 29772, "gfx_target_version": 110000, "simd_count": 192, "simd_per_cu": 2},
    {"mem_info_vram_total": 25753026560, "mem_info_gtt_total": 64 * GIB},
)

# What ROCr needs of a GPU besides.
_FOR_ROCR = {
    "io_links_count": 1,
    "caches_count": 1,
    "capability": 0x2A280,
    "vendor_id": 0x1002,
    "fw_version": 550,
    "max_waves_per_simd": 8,
    "wave_front_size": 64,
    "lds_size_in_kb": 64,
    "num_cp_queues": 24,
    "array_count": 4,
    "simd_arrays_per_engine": 1,
    "cu_per_simd_array": 10,
    "max_slots_scratch_cu": 32,
    "max_engine_clk_fcompute": 2000,
}


def capabilities_of(instance):
    first = 3 + instance.minor * 135 + instance.gpu_instance * 9
    return [f"nvidia-caps/nvidia-cap{n}" for n in (first, first + 1 + instance.compute_instance)]


class StandInHost:
    """`prefix` is what the host calls the folder: nothing, if it is the agent's --host-root."""

    def __init__(self, root, prefix="", ram_kib=512 << 20):
        self.root, self.prefix = root, prefix
        self._kfd_nodes = self._render_nodes = 0
        self.write("proc/meminfo", f"MemTotal:       {ram_kib} kB\nMemFree:  1024 kB")

    def write(self, name, content):
        path = self.root / name
        path.parent.mkdir(parents=True, exist_ok=True)
        # A reader never sees a file of the kernel's half written.
        temporary = self.root / "writing"
        temporary.write_text(f"{content}\n")
        temporary.replace(path)
        return path

    def device_file(self, name):
        """As root a device that only root may open, and that is no more than /dev/zero."""
        path = self.write(f"dev/{name}", "")
        if os.geteuid() == 0:
            path.unlink()
            os.mknod(path, stat.S_IFCHR | 0o600, os.makedev(1, 5))

    def pci_device(self, bus, numa_node=-1, port=None):
        address = f"0000:{bus:02x}:00.0"
        folder = f"devices/pci0000:00/0000:00:{port or bus % 32:02x}.0/{address}"
        self.write(f"sys/{folder}/numa_node", numa_node)
        link = self.root / "sys/bus/pci/devices" / address
        link.parent.mkdir(parents=True, exist_ok=True)
        link.unlink(missing_ok=True)
        link.symlink_to(f"../../../{folder}")
        return f"sys/{folder}"

    def install_nvidia(self, folder="usr/lib64", version="580.82.07"):
        self.libraries = self.root / folder
        self.libraries.mkdir(parents=True, exist_ok=True)
        self.nvidia = Machine.beside(self.libraries)
        self.nvidia.version = version.encode()
        for old in self.libraries.glob("lib*"):
            old.unlink()
        for name, source in (("libcuda", "cuda.c"), ("libnvidia-ml", "nvml.c")):
            shutil.copy(library(source, f"{name}.so.1"), self.libraries / f"{name}.so.{version}")
            (self.libraries / f"{name}.so.1").symlink_to(f"{name}.so.{version}")
        for name in CONTROL_FILES:
            self.device_file(name)
        return self.nvidia

    def add_nvidia(self, *arguments, count=1, **fields):
        gpus = [self.nvidia.add(*arguments, **fields) for _ in range(count)]
        for gpu in gpus:
            self.device_file(f"nvidia{gpu.minor}")
        self.write_nvidia_spec()
        return gpus

    def cut_nvidia(self, index, *profiles):
        """As NVIDIA's MIG manager does, which also writes the CDI spec anew."""
        table = itertools.product(range(16), range(15), ["", *(f"/ci{n}" for n in range(8))])
        rows = (f"gpu{gpu}/gi{gi}{ci}/access {n}" for n, (gpu, gi, ci) in enumerate(table, 3))
        self.write("proc/driver/nvidia-caps/mig-minors", "config 1\nmonitor 2\n" + "\n".join(rows))
        instances = self.nvidia.cut(index, *profiles)
        self.describe_instances(instances)
        return instances

    def describe_instances(self, instances):
        for name in (name for each in instances for name in capabilities_of(each)):
            self.device_file(name)
        self.write_nvidia_spec()

    def write_nvidia_spec(self):
        """In the shape that nvidia-ctk gives it."""
        gpus = self.nvidia.gpus[: self.nvidia.count]

        def nodes(*names):
            paths = (f"/dev/{name}" for name in names)
            return {"deviceNodes": [{"path": p, "hostPath": self.prefix + p} for p in paths]}

        def mount(file):
            name = re.sub(r"\.so\..*", ".so.1", file.name)
            return {
                "hostPath": f"{self.prefix}/{file.relative_to(self.root)}",
                "containerPath": f"{CONTAINER_LIBRARIES}/{name}",
                "options": ["rbind", "rprivate"],
            }

        devices = {"all": nodes(*(f"nvidia{gpu.minor}" for gpu in gpus))}
        for index, gpu in enumerate(gpus):
            devices[str(index)] = devices[gpu.id] = nodes(f"nvidia{gpu.minor}")
        for each in self.nvidia.gpus:
            if each.parent:
                devices[each.id] = nodes(f"nvidia{each.minor}", *capabilities_of(each))
        files = [file for file in sorted(self.libraries.iterdir()) if not file.is_symlink()]
        spec = {
            "cdiVersion": "0.5.0",
            "kind": "nvidia.com/gpu",
            "devices": [{"name": name, "containerEdits": edits} for name, edits in devices.items()],
            "containerEdits": nodes(
                *(each for each in CONTROL_FILES if (self.root / "dev" / each).exists())
            )
            | {"env": ["NVIDIA_VISIBLE_DEVICES=void"], "mounts": list(map(mount, files))},
        }
        return self.write("etc/cdi/nvidia.json", json.dumps(spec))

    def add_amd(self, model, bus=0xC4, partitions=1, bank=None, hive_id=0, **files):
        """Returns the folder of its PCI device."""
        properties, files = model[0], model[1] | files
        if not self._kfd_nodes:
            self.write("sys/class/kfd/kfd/topology/generation_id", 1)
            self.write("sys/class/kfd/kfd/topology/system_properties", "platform_id 0")
            self._kfd_node({"cpu_cores_count": 1, "simd_count": 0, "simd_per_cu": 0}, 64 * GIB)
            self.device_file("kfd")
        pci = self.pci_device(bus)
        for name, content in files.items():
            self.write(f"{pci}/{name}", content)
        for partition in range(partitions):
            minor, self._render_nodes = 128 + self._render_nodes, self._render_nodes + 1
            self.device_file(f"dri/renderD{minor}")
            own = {
                "simd_count": properties["simd_count"] // partitions,
                "location_id": bus << 8 | partition,
                "domain": 0,
                "drm_render_minor": minor,
                "hive_id": hive_id,
                "unique_id": 0xABCD << 48 | bus,
                "num_xcc": 8 // partitions if properties["gfx_target_version"] == 90402 else 1,
            }
            size = files.get("mem_info_vram_total", 0) // partitions if bank is None else bank
            self._kfd_node(_FOR_ROCR | properties | own, size)
        return pci

    def add_drm_client(self, pid, cgroups="0::/", client=None, render=128, gfx_ns=0, **pools):
        """As amdgpu writes it. Pools are bytes: vram, gtt, shared_vram and shared_gtt."""
        lines = ["pos:\t0", "drm-driver:\tamdgpu", f"drm-client-id:\t{client or pid}"]
        for pool in ("vram", "gtt"):
            lines.append(f"drm-resident-{pool}:\t{pools.get(pool, 0) >> 10} KiB")
            lines.append(f"drm-shared-{pool}:\t{pools.get(f'shared_{pool}', 0) >> 10} KiB")
        self.write(f"proc/{pid}/cgroup", cgroups)
        self.write(
            f"proc/{pid}/fdinfo/{render}", "\n".join([*lines, f"drm-engine-gfx:\t{gfx_ns} ns"])
        )
        (link := self.root / f"proc/{pid}/fd/{render}").parent.mkdir(exist_ok=True)
        if not link.is_symlink():
            link.symlink_to(f"/dev/dri/renderD{render}")

    def unload_amdgpu(self):
        (self.root / "sys/class/kfd").rename(self.root / "unloaded")
        shutil.rmtree(self.root / "unloaded")
        self._kfd_nodes = self._render_nodes = 0

    def install_amdsmi(self, name, vram=0, render=128, complete=True):
        """The real Python package binds every symbol at import; the rest answer "unsupported"."""
        source = (HERE / "amd_smi.c").read_text()
        wrapper = (PACKAGES / "amdsmi/amdsmi_wrapper.py").read_text()
        symbols = set(re.findall(r"_libraries\['libamd_smi.so'\]\.(\w+)", wrapper))
        rest = sorted(each for each in symbols if f" {each}(" not in source) if complete else []
        stubs = [f"-Wl,--defsym={each}=unsupported" for each in rest]
        (folder := self.root / "opt/rocm/lib").mkdir(parents=True)
        values = f'-DNAME="{name}"', f"-DVRAM={vram}ull", f"-DRENDER={render}"
        built = stand_in("libamd_smi.so", "-shared", "-fPIC", *values, HERE / "amd_smi.c", *stubs)
        shutil.copy(built, folder)

    def _kfd_node(self, properties, bank):
        folder = f"sys/class/kfd/kfd/topology/nodes/{self._kfd_nodes}"
        is_gpu = int(properties["simd_count"] > 0)
        self.write(f"{folder}/gpu_id", 4000 + self._kfd_nodes if is_gpu else 0)
        tables = {
            "mem_banks/0": {"heap_type": is_gpu, "size_in_bytes": bank},
            "caches/0": {"level": 1, "size": 32, "type": 9},
            "io_links/0": {"type": 2, "node_from": self._kfd_nodes, "node_to": 0, "flags": 1},
            ".": {"mem_banks_count": 1} | properties,
        }
        for name, table in tables.items():
            lines = (f"{key} {value}" for key, value in table.items())
            self.write(f"{folder}/{name}/properties", "\n".join(lines))
        self._kfd_nodes += 1
