"""The real pynvml over a stand-in libnvidia-ml.so.1."""

from types import SimpleNamespace

import pytest
from msgspec.structs import replace

from gpuslice_cli.doctor.findings import FIXES
from nodeagent.core.device import Process
from nodeagent.core.slices import slices_of
from nodeagent.devices.nvidia import backend as nvidia
from nodeagent.devices.nvidia import gauges
from tests.waiting import eventually


def problems(discovery):
    return [gpu.problem for gpu in discovery.inventory.gpus]


async def rounds(discovery, gpu):
    """Waits until a whole round of readings has begun and ended."""
    for _ in range(2):
        gpu.celsius += 1
        await eventually(lambda: discovery.devices[gpu.id].gauges.celsius == gpu.celsius)


@pytest.mark.parametrize(
    "folder",
    ["usr/lib64", "run/nvidia/driver/usr/lib64", "home/kubernetes/bin/nvidia/lib64"],
)
async def test_it_finds_the_driver_and_leaves_out_its_reserve(host, discover, folder):
    host.install_nvidia(folder)
    (t4,) = host.add_nvidia(15360, "Tesla T4", reserved_mib=448)
    host.pci_device(t4.bus, numa_node=1)
    (gpu,) = (await discover()).inventory.gpus
    assert (gpu.id, gpu.model, gpu.memory_mib, gpu.healthy) == (t4.id, "Tesla T4", 14912, True)
    assert (gpu.pci_address, gpu.numa_node, gpu.unified) == ("0000:1a:00.0", 1, False)


async def test_links_and_switches(host, discover):
    host.install_nvidia()
    gpus = host.add_nvidia(count=7)
    gpus[0].links[1], gpus[1].links[0] = gpus[1].bus, gpus[0].bus
    for gpu in gpus[2:5]:
        gpu.links[:] = [-1] * 4
    for gpu, port in zip(gpus, (1, 1, 2, 2, 3, 3, 4), strict=True):
        host.pci_device(gpu.bus, port=port)
    offered = (await discover()).inventory.gpus
    assert [gpu.fabric[5:7] for gpu in offered] == ["1a", "1a", "1c", "1c", "1c", "", ""]
    assert [gpu.pcie_root[-3] for gpu in offered] == list("1122334")


@pytest.mark.parametrize(
    "fields", [{"unified": 1}, {"mib": 0}, {"mib": 124610}], ids=["unsupported", "0", "all RAM"]
)
async def test_unified_memory(host, discover, fields):
    host.write("proc/meminfo", "MemTotal: 127600748 kB")
    host.install_nvidia()
    host.add_nvidia(name="NVIDIA GB10", **fields)
    (gpu,) = (await discover(hostReserve="16Gi")).inventory.gpus
    assert (gpu.memory_mib, gpu.unified) == (124610 - 16384, True)


async def test_it_waits_for_the_driver(host, discover):
    discovery = await discover()
    assert discovery.inventory.problem.startswith("waiting for a GPU. NVIDIA: no libnvidia-ml.so.1")
    driver = host.install_nvidia("staging")
    driver.error = 9
    host.add_nvidia()
    (host.root / "usr").mkdir()
    # As an installer leaves it: a link that makes sense only on the host.
    (host.root / "usr/lib64").symlink_to("/staging")
    await eventually(lambda: "NVIDIA: Driver Not Loaded" in discovery.inventory.problem)
    driver.error = 0
    await eventually(lambda: problems(discovery) == [""])
    assert discovery.inventory.problem == ""


@pytest.mark.parametrize(
    ("field", "value", "problem"),
    [
        ("error", 15, "GPU is lost"),
        ("error", 999, "Unknown Error"),
        ("ecc_errors", 1, "uncorrectable ECC errors; reset the GPU"),
        ("remapping_failed", 1, "its memory could not be remapped; replace the GPU"),
        ("fabric_state", 2, "its NVLink fabric is not ready; see the fabric manager's log"),
        ("fabric_status", 999, "its NVLink fabric is not ready; see the fabric manager's log"),
        ("recovery_action", 2, "the driver asks for a reboot"),
        (
            "compute_mode",
            2,
            "its compute mode is PROHIBITED; run nvidia-smi --compute-mode=DEFAULT",
        ),
        ("mig", 1, "MIG is on, and has no instance"),
        ("hangs", 1, "the driver does not answer"),
        ("crashes", 1, "reading it crashed the driver's library"),
    ],
)
async def test_a_bad_gpu_leaves_its_neighbours_alone(host, discover, field, value, problem):
    host.install_nvidia()
    gpus = host.add_nvidia(count=4)
    discovery = await discover()
    history = []
    discovery.on_update.append(lambda: history.append(problems(discovery)))
    setattr(gpus[1], field, value)
    await eventually(lambda: problems(discovery) == ["", problem, "", ""])
    await rounds(discovery, gpus[3])
    setattr(gpus[1], field, 0)
    await eventually(lambda: problems(discovery) == [""] * 4)
    assert {(first, *rest) for first, _, *rest in history} == {("", "", "")}


async def test_a_gpu_in_exclusive_process_mode_takes_one_container(host, discover):
    host.install_nvidia()
    exclusive, _ = host.add_nvidia(count=2)
    exclusive.compute_mode = 3
    assert not (await discover(containersPerCard=1)).inventory.findings
    discovery = await discover()
    inventory = discovery.inventory
    assert [(gpu.max_containers, gpu.healthy) for gpu in inventory.gpus] == [
        (1, True),
        (32, True),
    ]
    (finding,) = inventory.findings
    assert ("EXCLUSIVE_PROCESS" in finding.text, exclusive.id in finding.text) == (True, True)
    assert (finding.check in FIXES, inventory.problem) == (True, "")
    slices = slices_of(replace(inventory, mode="dra")).values()
    assert ["allowMultipleAllocations" in device for (device,) in slices] == [False, True]

    exclusive.compute_mode = 0
    await eventually(lambda: discovery.inventory.slots == 64)
    assert not discovery.inventory.findings


async def test_a_gpu_that_has_never_answered_is_listed(host, discover):
    host.install_nvidia()
    good, bad = host.add_nvidia(count=2)
    bad.error = 15
    discovery = await discover()
    sizes = {gpu.id: gpu.memory_mib for gpu in discovery.inventory.gpus}
    assert sizes == {good.id: 24000, "unreadable-nvidia-1": 0}
    bad.error = 0
    await eventually(lambda: list(discovery.devices) == [good.id, bad.id])


@pytest.mark.parametrize(
    "xids",
    [(8, 11, 25, 32, 39, 40, 41, 60, 69, 70, 71, 72, 75, 76, 77, 80), (83, 99, 135, 37, 44, 121)],
    ids=["channels and copy engines", "other engines and notices"],
)
async def test_an_xid_that_ends_only_a_program_leaves_the_gpu_in(host, discover, xids):
    driver = host.install_nvidia()
    host.add_nvidia(count=2)
    discovery = await discover()
    for xid in xids:
        driver.raise_xid(0, xid)
    # Events are read in order.
    driver.raise_xid(1, 62)
    await eventually(lambda: problems(discovery)[1])
    assert problems(discovery) == ["", "Xid 62: see the kernel log"]


async def test_only_hardware_xids_count_and_a_restart_remembers_them(host, discover):
    driver = host.install_nvidia()
    gpus = host.add_nvidia(count=3)
    discovery = await discover(ignoredXids=[62])
    for xid in (13, 31, 43, 45, 68, 109, 94, 62):
        driver.raise_xid(0, xid)
    driver.raise_xid(2, 74)
    await eventually(lambda: any(problems(discovery)))
    await rounds(discovery, gpus[0])
    assert problems(discovery) == ["", "", "Xid 74: NVLink error"]
    assert problems(await discover()) == ["", "", "Xid 74: NVLink error"]

    discovery = await discover(faultSeconds=0.5)
    await eventually(lambda: not any(problems(discovery)))


def test_a_burst_between_two_readings_that_are_far_apart_is_seen(monkeypatch, tmp_path):
    now, burst = 100, SimpleNamespace(pid=7, smUtil=40, encUtil=0, decUtil=0, timeStamp=101e6)

    def samples(_, since):
        return [burst] * (since < burst.timeStamp <= now * 1e6)

    for module in (nvidia, gauges):
        monkeypatch.setattr(
            module, "time", SimpleNamespace(time=lambda: now, monotonic=lambda: now)
        )
    monkeypatch.setattr(nvidia.pynvml, "nvmlDeviceGetProcessUtilization", samples)
    backend, seen = nvidia.NvidiaBackend(tmp_path, tmp_path, 0, (), tmp_path, None), []
    for _ in range(3):
        seen.append(gauges._work(None, backend._window_of("0")))
        now += 30
    assert seen == [{}, {7: Process(load=0.4)}, {}]
