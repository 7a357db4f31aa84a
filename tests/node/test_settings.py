"""A change of the agent's settings fails no pod."""

from tests.waiting import eventually


async def test_a_pod_that_arrives_while_the_gpus_are_read_again_starts(env):
    await env.give_pods_a_controller()
    env.host.install_nvidia()
    (gpu,) = env.host.add_nvidia()
    await env.start_agent(gpus=1)
    (socket,) = env.sockets()
    log = env.node.processes["agent"].log
    changes = log.read_text().count("the settings have changed")

    # A driver that is slow to answer draws the change out.
    env.host.nvidia.starts_slowly = 1
    env.write_settings(containersPerCard=40, reservedMemory="1000")
    await eventually(lambda: log.read_text().count("the settings have changed") > changes)
    await env.create("pod", gpumem=4000)
    checkpoint = env.node.file("/var/lib/kubelet/device-plugins/kubelet_internal_checkpoint")

    async def the_kubelet_has_decided():
        pod = await env.get("pod")
        assert pod["status"]["phase"] != "Failed", pod["status"]
        return pod["metadata"]["uid"] in checkpoint.read_text()

    await eventually(the_kubelet_has_decided)
    assert (await env.inventory())["cards"][0]["memoryMiB"] == 24000
    env.host.nvidia.starts_slowly = 0
    assert (await env.report("pod")).env["GPUSLICE_GPUS"] == gpu.id
    await env.has_slots(40)
    assert env.sockets() == {socket}

    await env.node.start_kubelet()
    await eventually(lambda: env.sockets() - {socket})
    await eventually(env.agent_is_ready)
    await env.has_slots(40)


async def test_bound_pods_keep_their_slots_when_the_node_is_given_fewer(env):
    await env.give_pods_a_controller()
    env.host.install_nvidia()
    env.host.add_nvidia()
    await env.start_agent(gpus=1)
    await env.create("earlier", gpumem=1000)
    await env.report("earlier")
    await env.end_pods()

    async def has_changed():
        return (await env.inventory())["cards"][0]["maxContainers"] == 1

    # The kubelet is kept from admitting them until the change has been made.
    async with env.hung_kubelet():
        for name in "ab":
            await env.create(name, gpumem=1000)
            await env.bound(name)
        env.write_settings(containersPerCard=1)
        await eventually(has_changed)
    await env.has_slots(2)
    await env.admitted()
    await env.api.call("DELETE", env.pods)
    await env.has_slots(1)
