"""MIG through the real pynvml."""

from tests.waiting import eventually

H100 = 81559, "NVIDIA H100 80GB HBM3"


def offered(discovery):
    return {gpu.id: gpu for gpu in discovery.inventory.gpus if gpu.healthy}


async def test_instances_take_their_gpus_place_and_share_its_faults(host, discover):
    host.install_nvidia()
    (gpu,) = host.add_nvidia(*H100)
    discovery = await discover()
    large, small = host.cut_nvidia(0, "3g.40gb", "1g.10gb")
    small.used = 5 << 20
    await eventually(lambda: offered(discovery).keys() == {large.id, small.id})
    found = offered(discovery)[large.id]
    assert (found.model, found.memory_mib, found.compute_percent) == (
        f"{H100[1]} MIG 3g.40gb",
        40448,
        42,
    )
    assert (found.isolation, found.architecture, len(discovery.inventory.gpus)) == (
        "mig",
        "hopper",
        2,
    )
    await eventually(lambda: discovery.devices[small.id].gauges.memory_used == 5 << 20)

    for fault in ("ecc_errors", "error"):
        setattr(gpu, fault, 15)
        await eventually(lambda: not offered(discovery))
        assert len(discovery.inventory.gpus) == 2
        setattr(gpu, fault, 0)
        await eventually(lambda: len(offered(discovery)) == 2)
    gpu.mig = 0
    await eventually(lambda: [each.id for each in discovery.inventory.gpus] == [gpu.id])


async def test_the_memory_of_a_gpu_instance_is_offered_once(host, discover):
    host.install_nvidia()
    gpus = host.add_nvidia(*H100, count=2)
    one, other = host.cut_nvidia(0, "3g.40gb", "3g.40gb")
    one.gpu_instance, one.compute_instance = other.gpu_instance, 1
    host.cut_nvidia(1, "7g.80gb")
    assert list(offered(await discover(hide=gpus[1].id))) == [other.id]
