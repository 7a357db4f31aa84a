"""A card that fails takes no new pods, and returns when it recovers."""

from tests.cluster.scene import grants
from tests.standins.host import RX_7900_XTX
from tests.waiting import eventually


async def test_one_of_four_cards_fails_and_recovers(stage):
    stage.host.install_nvidia()
    cards = stage.host.add_nvidia(count=4, used=5 << 20, load=40, celsius=61, milliwatts=70500)
    await stage.start_agent(cards=4)
    bad = cards[1]
    bad.error = 15
    await stage.offers(3)
    await stage.node_event("GPUUnhealthy", f"GPU {bad.id} takes no new pods: GPU is lost")
    assert await stage.agent_metric("gpu_healthy") == 3
    measured = {
        "memory_used_bytes": 5 << 20,
        "utilization_ratio": 0.4,
        "temperature_celsius": 61,
        "power_watts": 70.5,
    }
    for name, value in measured.items():
        assert await stage.agent_metric(f"gpu_{name}", gpu=cards[0].id, node="real") == value

    probe = await stage.create("probe", gpu_id=bad.id, gpumem=1, spec={"schedulerName": "nobody"})

    async def extender_knows():
        return "healthy" in str(await stage.verb("filter", Pod=probe, NodeNames=["real"]))

    await eventually(extender_knows)
    for name in "abc":
        await stage.create(name, gpus=1)
    for name in "abc":
        assert (await stage.report(name)).env["GPUSLICE_GPUS"] != bad.id
    await stage.create("fourth", gpus=1)
    await stage.refusal("fourth")

    bad.error = 0
    await stage.report("fourth")
    assert grants(await stage.get("fourth"))[0]["gpu"] == bad.id
    await stage.node_event("GPURecovered", bad.id)


async def test_the_amdgpu_module_is_unloaded_and_loaded(stage):
    stage.host.add_amd(RX_7900_XTX)
    await stage.start_agent(cards=1)
    stage.host.unload_amdgpu()
    assert "the amdgpu module is not loaded" in (await stage.offers(0))["problem"]
    await stage.has_slots(0)
    await stage.create("pod", gpumem=4000)
    await stage.refusal("pod")

    stage.host.add_amd(RX_7900_XTX)
    assert (await stage.report("pod")).devices == {"/dev/kfd", "/dev/dri/renderD128"}
    assert stage.node.processes["agent"].status is None
