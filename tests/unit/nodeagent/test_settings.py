"""The settings file, and what it does to the GPUs on offer."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from gpuslice.runtime.errors import Failure
from gpuslice.runtime.yamlfile import FollowedFile
from nodeagent.core.device import Device
from nodeagent.core.offer import find_conflict, offer
from nodeagent.core.settings import NodeSettings, SettingsFile


def device(gpu, model, mib, address, vendor="nvidia", **fields):
    return Device(
        id=gpu, vendor=vendor, model=model, memory_bytes=mib << 20, pci_address=address, **fields
    )


A10 = device("GPU-a1", "NVIDIA A10", 24000, "0000:1a:00.0", files=("/dev/nvidia1",))
A100 = device("GPU-b2", "NVIDIA A100", 80000, "0000:1b:00.0", files=("/dev/nvidia10",))
HALO = device("amd-0000:c4:00.0", "AMD Strix Halo", 120000, "0000:c4:00.0", "amd", unified=True)
ALL = [A10, A100, HALO]


@pytest.fixture
def read(tmp_path):
    def settings(text, node="node", **labels):
        (tmp_path / "agent.yaml").write_text(text)
        return FollowedFile.of(tmp_path / "agent.yaml", SettingsFile).content.for_node(node, labels)

    return settings


@pytest.mark.parametrize(
    ("text", "sizes"),
    [
        ("", [24000, 80000, 119808]),
        ("hide: [a10]", [80000, 119808]),
        ("hide: [gpu-B2, amd]", [24000]),
        ("hide: ['00000000:1A:00.0', 'c4:00.0']", [80000]),
        ("hide: A10", [80000, 119808]),
        ("reservedMemory: 1Gi", [22976, 78976, 118784]),
        ("reservedMemory: {nvidia: 10%, GPU-a1: 0}", [24000, 72000, 119808]),
        ("reservedMemory: 30000", [0, 50000, 89808]),
        ("cardMemory: {halo: 61Gi}", [24000, 80000, 62464]),
        ("cardMemory: 200Gi", [24000, 80000, 128000]),
        ("hostReserve: 0", [24000, 80000, 120000]),
        ("hostReserve: 50%", [24000, 80000, 64000]),
    ],
)
def test_sizes(read, text, sizes):
    assert [gpu.memory_mib for gpu in offer(ALL, read(text), 128000)] == sizes


def test_overrides_by_label_and_then_by_name(read):
    text = """
    containersPerCard: 8
    overrides:
      a-box: {nodes: [Box], containersPerCard: 2}
      pool: {labels: {gpu: on, zone: 01}, containersPerCard: 4, stateDir: /home/gpuslice}
    """
    assert read(text, gpu="on").containers_per_card == 8
    assert read(text, gpu="on", zone="01").containers_per_card == 4
    both = read(text, "box", gpu="on", zone="01")
    assert (both.containers_per_card, both.state_dir) == (2, "/home/gpuslice")
    assert offer(ALL, both, 1)[0].max_containers == 2


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("driverRoot: /", "unknown field `driverRoot`"),
        ("stateDir: gpuslice", "stateDir is 'gpuslice'; write a path that starts with /"),
        ("reservedMemory: 1,5Gi", "reservedMemory is '1,5Gi': a comma"),
        ("cardMemory: {a10: 0}", "cardMemory is '0': must be more than 0"),
        ("containersPerCard: 0", "containersPerCard"),
        ("overrides: {pool: {hide: [a]}}", "override pool has neither nodes nor labels"),
        ("overrides: {far: {nodes: [x], hidden: [a]}}", "override far: .* unknown field `hidden`"),
        ("- hide", "Expected `object`"),
    ],
)
def test_a_bad_setting_is_named(read, text, cause):
    with pytest.raises(Failure, match=cause):
        read(text)


@given(
    st.lists(st.tuples(st.integers(0, 300000), st.booleans()), max_size=8),
    st.integers(1, 600000),
    st.sampled_from([{}, "50%", "100%", "1Ti"]),
)
def test_no_setting_offers_memory_that_does_not_exist(gpus, ram, override):
    devices = [device(f"g{n}", "", mib, "", unified=one) for n, (mib, one) in enumerate(gpus)]
    offered = offer(devices, NodeSettings(card_memory=override), ram)
    assert sum(gpu.memory_mib for gpu in offered if gpu.unified) <= ram
    for gpu, (mib, unified) in zip(offered, gpus, strict=True):
        assert unified or gpu.memory_mib <= mib


@pytest.mark.parametrize(
    ("resource", "device_id", "is_conflict"),
    [
        ("nvidia.com/gpu", "GPU-a1", True),
        ("nvidia.com/gpu.shared", "GPU-a1::3", True),
        ("volcano.sh/vgpu-number", "GPU-a1-7", True),
        ("nvidia.com/gpu", "nvidia1/vgpu0", True),
        ("nvidia.com/gpu", "0", True),
        ("amd.com/gpu", "0000:c4:00.0", True),
        ("amd.com/cpx_nps4", "amdgpu_xcp_3", True),
        ("nvidia.com/gpu", "GPU-b2", False),
        ("nvidia.com/gpu", "nvidia10", False),
        ("nvidia.com/hostdev", "0000:3b:00.2", False),
    ],
)
def test_a_competing_plugin_plugin_may_have_the_hidden_gpu(resource, device_id, is_conflict):
    assert bool(find_conflict([(resource, device_id)], ALL, {A10.id, HALO.id})) == is_conflict


async def test_simulated_gpus_appear_only_when_asked_for(discover):
    assert (await discover()).inventory.gpus == ()
    asked = [{"vendor": "amd", "model": "MI210", "memoryMiB": 65536, "count": 2}]
    gpus = (await discover(simulatedGpus=asked)).inventory.gpus
    assert [(gpu.memory_mib, gpu.healthy) for gpu in gpus] == [(65536, True)] * 2


def test_a_choice_in_any_case_and_one_that_is_none():
    assert SettingsFile({"watchdog": "Observe "}).for_node("a", {}).watchdog == "observe"
    with pytest.raises(ValueError, match="limiter is 'on'; write optional or required or off"):
        SettingsFile({"limiter": "on"})
