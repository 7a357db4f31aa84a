"""The AMD backend over sysfs trees with real GPUs' values, and the real amdsmi package."""

import pytest

from tests.standins.host import GIB, MI300A, MI300X, MIB, RX_7900_XTX, STRIX_HALO
from tests.waiting import eventually


@pytest.mark.parametrize(
    ("vram", "gtt", "bank", "ram", "pages", "size"),
    [
        (512, 98304, 98304, 127000, 25165824, 98304),
        (512, 120000, 120000, 125000, 0, 125000 - 8192),
        (512, 117760, 62464, 127000, 0, 62464),
        (512, 120000, 512, 127000, 16 << 20, 65536),
        (98304, 15864, 98304, 31728, 0, 98304),
    ],
    ids=["GTT", "bound by RAM", "bound by KFD", "bound by TTM", "carve-out"],
)
async def test_strix_halo(host, discover, vram, gtt, bank, ram, pages, size):
    host.write("proc/meminfo", f"MemTotal: {ram << 10} kB")
    host.write("sys/module/ttm/parameters/pages_limit", pages)
    sizes = {"mem_info_vram_total": vram * MIB, "mem_info_gtt_total": gtt * MIB}
    host.add_amd(STRIX_HALO, bank=bank * MIB, mem_info_vram_used=1, mem_info_gtt_used=2, **sizes)
    discovery = await discover()
    (gpu,) = discovery.inventory.gpus
    assert (gpu.id, gpu.memory_mib, gpu.unified) == ("amd-0000:c4:00.0", size, vram < gtt)
    assert gpu.model == "AMD Strix Halo Radeon 8060S"
    device = discovery.devices[gpu.id]
    assert device.gauges.memory_used == (2 if vram < gtt else 1)
    assert (device.gauges.load, device.gauges.watts) == (None, None)


async def test_a_radeon_beside_a_desktop_cpus_graphics(host, discover):
    sensors = {"hwmon/hwmon3/temp1_input": 52000, "hwmon/hwmon3/power1_average": 31000000}
    host.add_amd(RX_7900_XTX, bus=3, gpu_busy_percent=7, mem_info_vram_used=9, **sensors)
    small = {"device_id": 0x164E, "gfx_target_version": 100306, "simd_count": 4, "simd_per_cu": 2}
    host.add_amd((small, STRIX_HALO[1]))
    discovery = await discover()
    (gpu,) = discovery.inventory.gpus
    assert (gpu.model, gpu.memory_mib, gpu.unified) == ("AMD gfx1100", 24560, False)
    device = discovery.devices[gpu.id]
    gauges = device.gauges
    assert (gauges.memory_used, gauges.load, gauges.celsius, gauges.watts) == (9, 0.07, 52, 31)
    assert device.environment == {}


async def test_mi300x_changes_from_spx_to_cpx(host, discover):
    for bus in (0x05, 0x26):
        host.add_amd(MI300X, bus=bus, hive_id=77)
    discovery = await discover()
    described = [(gpu.id, gpu.memory_mib, gpu.fabric) for gpu in discovery.inventory.gpus]
    assert described == [
        ("amd-0000:05:00.0", 196592, "0000:05:00.0"),
        ("amd-0000:26:00.0", 196592, "0000:05:00.0"),
    ]
    host.unload_amdgpu()
    for bus in (0x05, 0x26):
        host.add_amd(MI300X, bus=bus, partitions=8, hive_id=77)
    wanted = {f"amd-0000:{bus}:00.0-p{n}": (24574, True) for bus in ("05", "26") for n in range(8)}
    await eventually(
        lambda: {c.id: (c.memory_mib, c.healthy) for c in discovery.inventory.gpus} == wanted
    )
    assert discovery.devices["amd-0000:26:00.0-p1"].files == ("/dev/dri/renderD137", "/dev/kfd")


async def test_mi300a_gpus_together_stay_within_the_ram(host, discover):
    for bus in range(1, 5):
        host.add_amd(MI300A, bus=bus, bank=128 * GIB)
    discovery = await discover()
    assert [gpu.memory_mib for gpu in discovery.inventory.gpus] == [126 << 10] * 4
    assert discovery.devices["amd-0000:01:00.0"].environment == {"HSA_XNACK": "1"}


@pytest.mark.parametrize(
    ("library", "model", "size"),
    [
        ({"name": "Radeon RX 7900 XTX", "vram": 24000 * MIB}, "Radeon RX 7900 XTX", 24000),
        ({"name": "Radeon RX 7900 XTX"}, "Radeon RX 7900 XTX", 24560),
        ({"name": "", "vram": 24000 * MIB}, "AMD gfx1100", 24000),
        ({"name": "0x744c"}, "AMD gfx1100", 24560),
        ({"name": "another GPU", "render": 129}, "AMD gfx1100", 24560),
        ({"name": "too old", "complete": False}, "AMD gfx1100", 24560),
        ({"name": "no driver"}, "AMD gfx1100", 24560),
        ({"name": "crash"}, "AMD gfx1100", 24560),
        ({"name": "hang"}, "AMD gfx1100", 24560),
    ],
    ids=lambda value: value["name"] if isinstance(value, dict) else "",
)
async def test_amdsmi_present_and_broken(host, discover, library, model, size):
    host.add_amd(RX_7900_XTX)
    host.install_amdsmi(**library)
    (gpu,) = (await discover()).inventory.gpus
    assert (gpu.model, gpu.memory_mib, gpu.healthy) == (model, size, True)


async def test_uncorrectable_errors(host, discover):
    counter = host.add_amd(MI300X, bus=5) + "/ras/umc_err_count"
    host.write(host.add_amd(MI300X, bus=6) + "/ras/umc_err_count", "ue: 0\nce: 31")
    discovery = await discover()
    for uncorrectable in (1, 0):
        host.write(counter, f"ue: {uncorrectable}\nce: 0")
        wanted = [not uncorrectable, True]
        await eventually(lambda w=wanted: [c.healthy for c in discovery.inventory.gpus] == w)


async def test_a_missing_device_file_names_the_setting(host, discover):
    host.add_amd(RX_7900_XTX)
    (gpu,) = (await discover(deviceRoot="/elsewhere")).inventory.gpus
    assert gpu.problem == "there is no /elsewhere/dev/dri/renderD128 (setting deviceRoot)"
