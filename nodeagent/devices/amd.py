"""AMD GPUs. KFD lists them, amdsmi names and sizes them, and sysfs answers the rest."""

import logging
import os
import subprocess
import sys
import time
from pathlib import Path
from typing import NamedTuple

import msgspec

from gpuslice.objects.units import MIB
from nodeagent.core.device import Device, Gauges, Units
from nodeagent.core.plausibility import MOST_BYTES, Checker
from nodeagent.devices.amd_processes import AmdProcesses, Target
from nodeagent.devices.protocol import DriverError
from nodeagent.host.cgroups import Cgroups
from nodeagent.host.sysfs import (
    KFD_TOPOLOGY,
    number_in,
    pci_folder,
    pcie_root_of,
    ram_bytes,
    table_in,
    text_in,
)

log = logging.getLogger(__name__)

_STRIX_HALO = 110501
_MI300A = 0x74A0
# gfx902, 909, 90c, 1013, 1033, 1035 to 1037, 1103, and 1150 to 1153.
_APUS = {90002, 90009, 90012, 100103, 100303, 100305, 100306, 100307, 110003} | {
    *range(110500, 110504)
}
# The graphics in a desktop CPU have 2, and would otherwise be offered with half of the RAM.
_FEWEST_UNITS = 3
_MODELS = {
    0x1586: "AMD Strix Halo Radeon 8060S",
    0x740C: "AMD Instinct MI250",
    0x740F: "AMD Instinct MI210",
    _MI300A: "AMD Instinct MI300A",
    0x74A1: "AMD Instinct MI300X",
}
_SMI_SECONDS = 3


class _Smi(msgspec.Struct):
    name: str = ""
    vram: int = 0


class _Memory(NamedTuple):
    size: int | None
    # The one that programs allocate from.
    pool: str
    # A partition's processes can reach the whole GPU's memory, and an APU's the RAM.
    physical: int


class _Node(NamedTuple):
    folder: Path
    facts: dict[str, int]

    @property
    def address(self) -> str:
        """The function digit numbers partitions; the GPU itself is always function 0."""
        bus, rest = divmod(self.facts.get("location_id", 0), 256)
        return f"{self.facts.get('domain', 0):04x}:{bus:02x}:{rest >> 3:02x}.0"

    @property
    def units(self) -> int:
        return self.facts.get("simd_count", 0) // (self.facts.get("simd_per_cu") or 1)

    @property
    def mask_step(self) -> int:
        """RDNA takes units in pairs, and a GPU with several dies deals them out in turn."""
        is_rdna = self.facts.get("gfx_target_version", 0) >= 100000
        return (2 if is_rdna else 1) * (self.facts.get("num_xcc") or 1)

    @property
    def dmem_region(self) -> str:
        return f"drm/{self.address}/vram"


class AmdBackend:
    slow_keys = ()

    def __init__(self, sys: Path, rocm: Path, proc: Path) -> None:
        self._sys = sys
        self._rocm = rocm
        self._proc = proc
        self._ram_bytes = ram_bytes(proc)
        self._cgroups = Cgroups(sys)
        self._processes: dict[str, AmdProcesses] = {}
        self._nodes: dict[str, _Node] = {}
        self._smi: dict[int, _Smi] = {}

    def list_devices(self) -> dict[str, str]:
        folders = sorted((self._sys / KFD_TOPOLOGY).glob("[0-9]*"), key=lambda each: int(each.name))
        if not folders:
            raise DriverError("the amdgpu module is not loaded")
        by_address: dict[str, list[_Node]] = {}
        for folder in folders:
            node = _Node(folder, table_in(folder / "properties"))
            if node.units >= _FEWEST_UNITS and node.facts.get("drm_render_minor"):
                by_address.setdefault(node.address, []).append(node)
        # Not the UUID: partitions share one, and so do all Strix Halos.
        nodes = {
            f"amd-{address}" + (f"-p{index}" if len(partitions) > 1 else ""): node
            for address, partitions in by_address.items()
            for index, node in enumerate(partitions)
        }
        if not nodes.keys() <= self._nodes.keys():
            self._smi = self._ask_smi()
        self._nodes = nodes
        return dict.fromkeys(nodes, "")

    def read(self, key: str) -> Device:
        node = self._nodes[key]
        facts, pci = node.facts, pci_folder(self._sys, node.address)
        if not pci.exists():
            raise DriverError("it is not on the PCI bus")
        smi = self._smi.get(facts["drm_render_minor"], _Smi())
        target, device_id = facts.get("gfx_target_version", 0), facts.get("device_id", 0)
        partitions = sum(each.address == node.address for each in self._nodes.values())
        checker = Checker()
        size, pool, physical = self._memory(node, smi, partitions, checker)
        gauges = _gauges(pci, pool if partitions == 1 else "")
        gauges = self._with_processes(key, pool, physical, gauges, checker)
        model = smi.name or text_in(pci / "product_name")
        if not model or model == "AMD Radeon Graphics":
            model = _MODELS.get(device_id, f"AMD {_gfx(target)}")
        # The kernel has one region for a whole GPU, and none for GTT.
        is_whole_vram = pool == "vram" and partitions == 1
        has_dmem = is_whole_vram and self._cgroups.has_dmem_region(node.dmem_region)
        return Device(
            id=key,
            vendor="amd",
            model=model,
            memory_bytes=size,
            physical_bytes=physical,
            unified=pool != "vram",
            driver_version=text_in(self._sys / "module/amdgpu/version"),
            architecture=_gfx(target),
            isolation="partition" if partitions > 1 else "",
            pci_address=node.address,
            pcie_root=pcie_root_of(pci),
            numa_node=number_in(pci / "numa_node"),
            links=(f"hive-{facts['hive_id']}",) if facts.get("hive_id") else (),
            files=(f"/dev/dri/renderD{facts['drm_render_minor']}", "/dev/kfd"),
            environment=_environment(target, device_id),
            units=Units(node.units, node.mask_step, int(node.folder.name)),
            runtime_name=f"{node.address[:-1]}{facts.get('location_id', 0) % 8}",
            cgroup_limit="dmem" if has_dmem else "",
            problem=_problem(pci),
            gauges=gauges,
            dropped=tuple(checker.dropped),
        )

    def limit(self, key: str, cgroup: Path, size: int) -> None:
        self._cgroups.set_dmem_max(cgroup, self._nodes[key].dmem_region, size)

    def _with_processes(
        self, key: str, pool: str, most_bytes: int, gauges: Gauges, checker: Checker
    ) -> Gauges:
        node, at = self._nodes[key], time.monotonic()
        if key not in self._processes:
            self._processes[key] = AmdProcesses(self._proc, self._sys)
        kfd_id = number_in(node.folder / "gpu_id") or 0
        gpu = Target(
            node.facts["drm_render_minor"], kfd_id, node.units, pool, gauges.memory_used, most_bytes
        )
        return msgspec.structs.replace(
            gauges, processes=self._processes[key].read(gpu, checker), at=at
        )

    def _memory(self, node: _Node, smi: _Smi, partitions: int, checker: Checker) -> _Memory:
        """Two pools never add up."""

        def size(figure: int | None) -> int:
            return checker.within("memory_size", figure or None, MOST_BYTES, MIB) or 0

        pci = pci_folder(self._sys, node.address)
        bank = size(table_in(node.folder / "mem_banks/0/properties").get("size_in_bytes"))
        ram = self._ram_bytes or MOST_BYTES
        if node.facts.get("device_id") == _MI300A:
            return _Memory(bank or None, "ram", max(bank, ram))
        is_apu, dropped = node.facts.get("gfx_target_version") in _APUS, len(checker.dropped)
        vram = size(number_in(pci / "mem_info_vram_total"))
        gtt = size(number_in(pci / "mem_info_gtt_total")) if is_apu else 0
        if is_apu and len(checker.dropped) > dropped:
            # It takes both to tell the pool.
            return _Memory(None, "vram", MOST_BYTES)
        if vram < gtt:
            pages = number_in(self._sys / "module/ttm/parameters/pages_limit") or 0
            # A very large limit on pages is a way to say that there is none.
            bounds = gtt, size(min(pages * 4096, gtt)), bank if bank > vram else 0
            least = min(filter(None, bounds))
            return _Memory(least, "gtt", max(least, ram))
        if not (sizes := list(filter(None, (size(smi.vram), vram // partitions, bank)))):
            if checker.dropped:
                return _Memory(None, "vram", MOST_BYTES)
            raise DriverError("the driver gives no memory size")
        return _Memory(min(sizes), "vram", max(vram, min(sizes) * partitions))

    def _ask_smi(self) -> dict[int, _Smi]:
        try:
            done = subprocess.run(
                [sys.executable, "-P", "-m", "nodeagent.devices.amd_smi"],
                env=os.environ | {"ROCM_HOME": str(self._rocm)},
                capture_output=True,
                timeout=_SMI_SECONDS,
                check=True,
            )
            return msgspec.json.decode(done.stdout, type=dict[int, _Smi])
        except (subprocess.SubprocessError, msgspec.DecodeError):
            log.info("no answer from amdsmi in %s (setting rocmDir); sysfs serves", self._rocm)
            return {}


def _gfx(target: int) -> str:
    return f"gfx{target // 10000}{target // 100 % 100}{target % 100:x}"


def _environment(target: int, device_id: int) -> dict[str, str]:
    if target == _STRIX_HALO:
        return {"HSA_OVERRIDE_GFX_VERSION": "11.5.1", "HSA_XNACK": "1"}
    return {"HSA_XNACK": "1"} if device_id == _MI300A else {}


def _problem(pci: Path) -> str:
    counters = [*pci.glob("ras/*_err_count"), *pci.glob("ras/aca_*")]
    if any(table_in(counter).get("ue") for counter in counters):
        return "uncorrectable ECC errors; reload the driver or reboot"
    return ""


def _gauges(pci: Path, pool: str) -> Gauges:
    """An empty pool is a partition, which has no memory or load figure of its own."""

    def sensor(names: tuple[str, ...], unit: float) -> float | None:
        readings = (number_in(file) for name in names for file in pci.glob(f"hwmon/*/{name}"))
        return next((reading / unit for reading in readings if reading is not None), None)

    busy = number_in(pci / "gpu_busy_percent") if pool else None
    return Gauges(
        memory_used=number_in(pci / f"mem_info_{pool}_used"),
        load=busy and busy / 100,
        celsius=sensor(("temp1_input", "temp2_input"), 1e3),
        watts=sensor(("power1_average", "power1_input"), 1e6),
    )
