"""Which container gets the share, whatever other webhooks do before ours and after it."""

import copy
import json

import pytest

from gpuslice.kube import paths
from gpuslice.kube.client import ApiError
from gpuslice.objects import names
from tests.builders import container, manifest, on_claim
from tests.cluster.environment import gpus, shares, slots
from tests.cluster.other_webhook import ORDERS, add, annotate, first, last, mutated
from tests.cluster.shapes import DEFAULT_CONTAINER, SHAPES
from tests.waiting import eventually

pytestmark = pytest.mark.usefixtures("injector")

COUNT = {"nvidia.com/gpu": 1}
SLOT = {names.SLOT: 1}
DRY_RUN = {"dryRun": "All"}


def with_apps(*apps, **asks):
    containers = [container(each) if isinstance(each, str) else each for each in apps]
    return manifest("p", spec={"containers": containers}, **asks)


def restored(pod):
    backup = copy.deepcopy(pod)
    del backup["spec"]["nodeName"], backup["metadata"]["resourceVersion"], backup["status"]
    return backup


async def test_the_container_that_works_gets_the_share_in_each_tool_s_pod(env):
    await env.add_nodes(a=gpus())
    for name, (works, pod, injection) in SHAPES.items():
        for order in ORDERS if injection else ORDERS[:1]:
            got = await env.shares_of(mutated(pod, order, *injection))
            assert got == {works: [4000]}, (name, order)


CHANGES = {
    "an unknown proxy, first": (
        with_apps("app", gpumem=4000),
        [first(container("mesh"))],
        {"app": [4000]},
    ),
    "a sidecar with a GPU of its own": (
        with_apps("app", gpumem=4000),
        [first(container("profiler", COUNT))],
        {"app": [4000], "profiler": [24000]},
    ),
    "a sidecar with a slot of its own": (
        with_apps("app", gpumem=4000),
        [first(container("profiler", SLOT))],
        {"app": [4000], "profiler": [24000]},
    ),
    "a proxy, where only a model is stated": (
        with_apps("app", model="A10"),
        [first(container("mesh"))],
        {"app": [24000]},
    ),
    "the whole request": (
        with_apps("app"),
        [annotate(names.GPUMEM, 4000), first(container("mesh"))],
        {"app": [4000]},
    ),
    "the whole request, as limits": (
        with_apps("app"),
        [add("/spec/containers/0", container("gpu", {"nvidia.com/gpumem": 3000}))],
        {"gpu": [3000]},
    ),
    "the container's name": (
        with_apps("app", "worker", gpumem=4000),
        [annotate(names.CONTAINER, "worker")],
        {"worker": [4000]},
    ),
    "the container that is named": (
        with_apps("app", gpumem=4000, container="model"),
        [last(container("model"))],
        {"model": [4000]},
    ),
    "the container that a suffix names": (
        with_apps("app", annotations={"gpuslice.io/gpumem.model": 4000}),
        [last(container("model"))],
        {"model": [4000]},
    ),
    "the count on the second container": (
        with_apps("app", "worker", gpumem=4000),
        [add("/spec/containers/1/resources", container(limits=COUNT)["resources"])],
        {"worker": [4000]},
    ),
    "the memory for the second container's count": (
        with_apps("app", container("worker", COUNT)),
        [annotate(names.GPUMEM, 4000)],
        {"worker": [4000]},
    ),
}


async def test_the_answer_is_the_same_in_either_order_and_for_a_backup(env):
    await env.add_nodes(a=gpus(2))
    for name, (pod, change, expected) in CHANGES.items():
        for order in ORDERS:
            await env.submit(mutated(pod, order, *change))
            placed = await env.bound("p")
            assert shares(placed) == expected, (name, order)
            await env.delete("p")
        assert await env.shares_of(restored(placed)) == expected, name


async def test_a_count_on_another_container_draws_the_plain_amounts(env, kubectl):
    await env.add_nodes(a=gpus(2))
    worker = container("worker", {"nvidia.com/gpu": 2})
    for key, text, size in (
        ("nvidia.com/gpumem", 4000, 4000),
        ("nvidia.com/gpumem-percentage", 25, 6000),
    ):
        pod = with_apps("logs", worker, annotations={key: text})
        assert "goes to container worker" in (await kubectl("create", "-f-", stdin=pod))[1]
        assert shares(await env.bound("p")) == {"worker": [size, size]}
        await env.delete("p")
    alone = manifest("p", {"nvidia.com/gpumem-percentage": "50"})
    assert await env.shares_of(alone) == {"app": [12000]}
    with pytest.raises(ApiError, match=r"container worker or other.*gpuslice.io/container"):
        await env.submit(with_apps("logs", worker, container("other", COUNT), gpumem=4000))


async def test_a_container_that_does_not_exist_is_refused_with_those_that_do(env):
    for pod in (
        with_apps("app", "logs", gpumem=4000, container="ap"),
        with_apps(container("app", SLOT), "logs", container="ap"),
    ):
        with pytest.raises(ApiError, match=r"no such container\. Write one of app, logs"):
            await env.submit(pod)


async def test_kubectl_s_default_container_draws_a_warning_if_it_is_another(env, kubectl):
    async def warning(default, **asks):
        pod = with_apps("logs", "app", annotations={DEFAULT_CONTAINER: default}, **asks)
        return (await kubectl("create", "--dry-run=server", "-f-", stdin=pod))[1]

    assert 'write gpuslice.io/container: "app"' in await warning("app", gpumem=4000)
    assert await warning("logs", gpumem=4000) == ""
    assert await warning("app", gpumem=4000, container="app") == ""


async def test_wait_is_passed_over_only_in_a_workflow(env):
    assert slots(await env.submit(with_apps("wait", "main", gpumem=4000))) == {"wait"}


async def test_the_app_keeps_its_part_of_a_claim_behind_a_proxy(env):
    await env.claim("c", memory="8Gi")
    for order in ORDERS:
        pod = mutated(manifest(gpumem=4000, spec=on_claim("c")), order, first(container("mesh")))
        annotations = (await env.submit(pod, **DRY_RUN))["metadata"]["annotations"]
        assert json.loads(annotations[names.ADMISSION]) == {"container": "app"}


async def test_a_pod_that_release_0_1_0_admitted_keeps_its_meaning(env):
    """Its first container has the slot. Restored from a backup, it is a new pod."""
    await env.add_nodes(a=gpus())
    old = with_apps(container("istio-proxy", SLOT), "app", gpumem=4000)
    old["metadata"]["annotations"]["nvidia.com/gpumem-percentage"] = "50"
    old["spec"]["schedulerName"] = names.SCHEDULER
    old["metadata"]["labels"] = {"hami.io/webhook": "ignore"}
    assert await env.shares_of(old) == {"istio-proxy": [4000]}
    del old["metadata"]["labels"]
    assert await env.shares_of(old) == {"app": [4000]}


async def test_settings_name_sidecars_and_schedulers(env):
    def on(scheduler, **asks):
        pod = with_apps("envoy-1", "log-shipper", "notebook", **asks)
        return pod | {"spec": pod["spec"] | {"schedulerName": scheduler}}

    await env.add_nodes(a=gpus())
    await env.restart_extender(
        "--sidecar-containers=envoy-*, Log-Shipper", "--take-over-schedulers=*-user-scheduler"
    )
    assert await env.shares_of(on("hub-user-scheduler", gpumem=4000)) == {"notebook": [4000]}
    for kept in (on("volcano", gpumem=4000), on("hub-user-scheduler", policy="spread")):
        admitted = await env.submit(kept, **DRY_RUN)
        assert admitted["spec"]["schedulerName"] == kept["spec"]["schedulerName"]


async def test_the_last_webhook_belongs_to_the_first_and_is_made_again(env):
    original = await env.api.get(paths.WEBHOOKS, dict)
    copied = await env.api.get(paths.LAST_WEBHOOKS, dict)
    assert [each["uid"] for each in copied["metadata"]["ownerReferences"]] == [
        original["metadata"]["uid"]
    ]
    await env.api.call("DELETE", paths.LAST_WEBHOOKS)
    await env.restart_extender()
    late = mutated(with_apps("app"), "after", annotate(names.GPUMEM, 4000))

    async def is_back():
        return slots(await env.submit(late, **DRY_RUN))

    await eventually(is_back)
