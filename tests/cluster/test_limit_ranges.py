"""A LimitRange's defaults, minimums and maximums work on shares as they do on CPU."""

import json

import pytest

from gpuslice.kube.client import ApiError
from gpuslice.objects import names
from tests.builders import container, manifest, on_claim
from tests.cluster.environment import gpus, grants, shares, slots
from tests.cluster.other_webhook import ORDERS, first, mutated
from tests.waiting import eventually

pytestmark = pytest.mark.usefixtures("injector")

MEMORY, CORES, COUNT = "nvidia.com/gpumem", "nvidia.com/gpucores", "nvidia.com/gpu"


async def limit_range(env, kind="Container", name="range", **fields):
    await env.add("v1", "LimitRange", name, spec={"limits": [{"type": kind, **fields}]})


def spellings(size, key=MEMORY):
    """Each with a container that asks for nothing."""
    for app, asks in ((container("app", {key: size}), {}), (container(), {"gpumem": size})):
        yield manifest("p", spec={"containers": [app, container("logs")]}, **asks)


async def is_refused(env, pod, words):
    with pytest.raises(ApiError, match=words):
        await env.submit(pod, dryRun="All")


@pytest.mark.parametrize("key", [MEMORY, "amd.com/gpumem", names.GPUMEM])
async def test_a_default_counts_only_where_the_pod_states_nothing(env, key):
    await env.add_nodes(a=gpus(2, vendor="amd" if "amd" in key else "nvidia"))
    await limit_range(env, default={key: 2000})
    for size in (8000, 2000):
        for pod in spellings(size, key):
            assert await env.shares_of(pod) == {"app": [size]}
    for order in ORDERS:
        for pod, got in ((manifest("p"), [2000]), (manifest("p", gpus=2), [2000, 2000])):
            meshed = mutated(pod, order, first(container("mesh")))
            assert await env.shares_of(meshed) == {"app": got}
    second = manifest("p", {"gpuslice.io/gpumem.logs": 500}, spec=next(spellings(0))["spec"])
    second["spec"]["containers"][0] = container()
    assert await env.shares_of(second) == {"logs": [500]}


async def test_defaults_for_both_vendors_tie_a_pod_to_neither(env):
    await env.add_nodes(a=gpus())
    await limit_range(env, default={MEMORY: 3000, "amd.com/gpumem": 2000})
    assert await env.shares_of(manifest("p", gpus=1)) == {"app": [2000]}
    assert await env.shares_of(manifest("p", limits={COUNT: 1})) == {"app": [3000]}


async def test_a_count_of_0_keeps_a_default_from_making_a_gpu_pod(env):
    await env.add_nodes(a=gpus())
    await limit_range(env, default={MEMORY: 2000, CORES: 10})
    apps = [container("app", {COUNT: 0}), container("logs")]
    plain = await env.run("plain", spec={"containers": apps})
    assert not slots(plain)
    assert names.ALLOCATION not in plain["metadata"]["annotations"]

    await limit_range(env, name="off", default={COUNT: 0})

    async def is_off():
        return not slots(await env.submit(manifest(), dryRun="All"))

    await eventually(is_off)
    (grant,) = grants(await env.run("p", gpumem=4000))
    assert (grant["memoryMiB"], grant["cores"]) == (4000, 10)


async def test_a_request_between_the_minimum_and_the_maximum_is_placed(env):
    await env.add_nodes(a=gpus())
    await limit_range(env, max={MEMORY: 10000, CORES: 50, COUNT: 1}, min={MEMORY: 1000})
    for size in (1000, 8000, 10000):
        for pod, order in zip(spellings(size), ORDERS, strict=True):
            meshed = mutated(pod, order, first(container("mesh")))
            assert await env.shares_of(meshed) == {"app": [size]}
    for size, side in ((12000, "max"), (10001, "max"), (999, "min")):
        for pod in spellings(size):
            await is_refused(env, pod, f"app asks for {size} MiB.* namespace has {side} {MEMORY}")
    await is_refused(env, manifest(gpumem=4000, gpucores=60), f"60%.*max {CORES}")
    await is_refused(env, manifest(gpumem=4000, gpus=2), f"2 GPUs.*max {COUNT}")
    await is_refused(env, manifest(gpumem=4000, gpumem_limit=12000), "12000 MiB")
    await is_refused(env, manifest(gpumem="10%"), "does not state its GPU memory as a size")
    await is_refused(env, manifest(limits={MEMORY: 0}), "does not state its GPU memory as a size")
    assert slots(await env.submit(manifest(gpumem=20000, vendor="amd"), dryRun="All"))

    assert await env.shares_of(manifest("p", limits={COUNT: 1})) == {"app": [10000]}
    assert not slots(await env.run("plain"))


async def test_a_minimum_alone_leaves_a_whole_gpu_whole(env):
    await env.add_nodes(a=gpus())
    await limit_range(env, min={MEMORY: 1000})
    assert await env.shares_of(manifest("p", limits={COUNT: 1})) == {"app": [24000]}
    for pod in spellings(1000):
        assert await env.shares_of(pod) == {"app": [1000]}


async def test_bounds_for_a_pod_apply_to_the_sum_of_its_containers(env):
    def asking(app, helper):
        apps = [container("app", {MEMORY: app}), container("helper", {MEMORY: helper})]
        return manifest("p", spec={"containers": apps})

    await env.add_nodes(a=gpus())
    await limit_range(env, "Pod", max={MEMORY: 10000}, min={MEMORY: 1000})
    await eventually(lambda: env.admits(asking(500, 9500)))
    assert await env.shares_of(asking(500, 9500)) == {"app": [500], "helper": [9500]}
    await is_refused(env, asking(501, 9500), "the pod asks for 10001 MiB")
    await is_refused(env, asking(400, 500), "the pod asks for 900 MiB")


async def test_a_ratio_bounds_borrowing(env):
    await limit_range(env, maxLimitRequestRatio={MEMORY: 2})
    await eventually(lambda: env.admits(manifest(gpumem=4000, gpumem_limit=8000)))
    await is_refused(env, manifest(gpumem=4000, gpumem_limit=10000), "2.5 times its share")


async def test_a_minimum_on_a_vendor_s_count_is_refused_with_what_to_write(env):
    await limit_range(env, min={COUNT: 1})
    await is_refused(env, manifest(gpumem=4000), f"write gpuslice.io/gpus for {COUNT}")


async def test_such_a_pod_can_be_applied_again_and_resized_but_not_edited_past_it(env, kubectl):
    await limit_range(env, max={MEMORY: 10000})
    hami = manifest("p", limits={MEMORY: 8000, "cpu": 1, "memory": "64Mi"})
    await kubectl("apply", "-f-", stdin=hami)
    await kubectl("apply", "-f-", stdin=hami)
    await kubectl("apply", "--server-side", "--force-conflicts", "-f-", stdin=hami)

    await env.create("edited", gpumem=4000)
    _, errors = await kubectl("annotate", "--overwrite", "pod/edited", "gpumem=12000")
    assert "will not be placed" in errors
    with pytest.raises(ApiError, match="12000 MiB"):
        await env.api.patch(
            f"{env.pods}/edited", {"metadata": {"annotations": {names.GPUMEM: None}}}
        )
    await env.delete("edited")

    cpu = [f"/spec/containers/0/resources/{field}/cpu" for field in ("limits", "requests")]
    await env.api.patch(
        f"{env.pods}/p/resize", [{"op": "add", "path": path, "value": "2"} for path in cpu]
    )
    await env.add_nodes(a=gpus())
    assert shares(await env.bound("p")) == {"app": [8000]}


async def test_a_default_gives_no_share_to_a_pod_on_a_claim(env):
    await env.claim("c", memory="8Gi")
    await limit_range(env, default={MEMORY: 2000})
    pod = await env.submit(manifest(gpumem=4000, spec=on_claim("c")), dryRun="All")
    assert not slots(pod)
    assert pod["spec"]["containers"][0]["resources"]["limits"] == {MEMORY: "0"}


async def test_nodes_and_fit_keep_within_it(env):
    await env.add_nodes(a=gpus(), small=gpus(size=900), amd=gpus(vendor="amd"))
    await limit_range(env, max={MEMORY: 10000, CORES: 50}, min={MEMORY: 1000})
    nodes = (await env.answer("nodes"))["items"]
    assert {node["name"]: tuple(node["cards"][0]["fits"].values()) for node in nodes} == {
        "a": (10000, 50),
        "small": (0, 0),
        "amd": (24000, 100),
    }
    pod = json.dumps(manifest(gpumem=10001))
    said = await env.gpuslice("fit", "-f-", "-n", env.namespace, stdin=pod, status=1)
    assert "10001 MiB" in said
