"""Changing a test's nodes, and waiting until the extender and the scheduler know of it."""

import itertools

from msgspec.structs import replace

from gpuslice.allocations.claims import ResourceClaim
from gpuslice.gpus.inventory import GPUNode
from gpuslice.kube import paths
from gpuslice.kube.watch import list_all
from gpuslice.objects.node import Node
from gpuslice.objects.pod import Pod
from gpuslice.scheduling.loading import state_of
from gpuslice.scheduling.overview import overview_later
from gpuslice_cli.fleet.source import Source
from tests.waiting import eventually

_marks = itertools.count()


def taint(key, effect="NoSchedule", value=""):
    return {"key": key, "value": value, "effect": effect}


def on_node(name):
    return {"nodeSelector": {"kubernetes.io/hostname": name}}


async def change_node(env, name, *, allocatable=None, labels=None, **spec):
    path = paths.named(paths.NODES, name)
    await env.api.patch(path, {"metadata": {"labels": labels or {}}, "spec": spec})
    if allocatable:
        written = {key: None if each is None else str(each) for key, each in allocatable.items()}
        await env.api.patch(
            f"{path}/status", {"status": {"allocatable": written, "capacity": written}}
        )


async def change_gpus(env, name, *changes):
    """The fields to change on each of the node's GPUs."""
    inventory = env.publisher.wanted[name]
    pairs = zip(inventory.gpus, changes, strict=True)
    inventory = replace(inventory, gpus=tuple(replace(gpu, **new) for gpu, new in pairs))
    env.publisher.publish(name, inventory)
    # A change of the Node has its ResourceSlices written too.
    await change_node(env, name, labels={"changed": str(next(_marks))})

    async def is_published():
        stored = await env.api.get(paths.named(paths.GPU_NODES, name), GPUNode)
        return stored.inventory() == inventory

    await eventually(is_published)


async def scheduler_knows_nodes(env):
    """Its watch keeps order, so it knows of all changes once it knows of a later Node."""
    name = f"mark-{next(_marks)}"
    node = {
        "metadata": {"name": name, "labels": {"kubernetes.io/hostname": name}},
        "status": {"allocatable": {"pods": "1"}},
    }
    await env.api.call("POST", paths.NODES, node)
    try:
        await env.run(name, spec=on_node(name))
        await env.delete(name)
    finally:
        await env.api.call("DELETE", paths.named(paths.NODES, name))


async def extender_knows_all(env):
    """Until its overview is what the API server's objects give."""

    async def agrees():
        stored = state_of(
            await list_all(env.api, paths.PODS, Pod, {"fieldSelector": paths.UNFINISHED}),
            await list_all(env.api, paths.NODES, Node),
            await list_all(env.api, paths.GPU_NODES, GPUNode),
            await list_all(env.api, paths.CLAIMS, ResourceClaim),
        )
        return overview_later(stored)() == await Source(env.api).nodes()

    await eventually(agrees)


async def all_know(env):
    await scheduler_knows_nodes(env)
    await extender_knows_all(env)


async def device_class(env, name, expression):
    classes = f"{paths.DRA}/deviceclasses"
    spec = {"selectors": [{"cel": {"expression": expression}}]}
    await env.api.call("POST", classes, {"metadata": {"name": name}, "spec": spec})
    env.stack.push_async_callback(env.api.call, "DELETE", paths.named(classes, name))


def choice(device_class="gpu.gpuslice.io", **amounts):
    capacity = {"capacity": {"requests": {key: str(each) for key, each in amounts.items()}}}
    return {"deviceClassName": device_class} | (capacity if amounts else {})


def claim_of(*choices):
    """A claim's spec, with one request that any of them meets."""
    ways = [{"name": f"way-{index}"} | each for index, each in enumerate(choices)]
    request = {"firstAvailable": ways} if len(ways) > 1 else {"exactly": choices[0]}
    return {"devices": {"requests": [{"name": "gpu"} | request]}}
