"""What users see when they create or change a GPU pod."""

import asyncio
import json
import os
import signal
import ssl

import pytest

from gpuslice.kube import paths
from gpuslice.kube.client import ApiError
from gpuslice.objects import names
from gpuslice_cli.localcluster import manifests
from tests.builders import container, manifest
from tests.cluster.environment import gpus, grants
from tests.waiting import eventually

PRIVILEGED = {"securityContext": {"privileged": True}}
FORGED = '{"version":1,"containers":{"app":[{"gpu":"gpu-7","memoryMiB":1,"cores":0}]}}'
DRY_RUN = {"dryRun": "All"}


async def test_each_gpu_container_gets_a_slot_and_the_pod_our_scheduler(env):
    containers = [
        container("app", {"cpu": 1}),
        container("logs"),
        container("hami", {"nvidia.com/gpu": 2, "nvidia.com/gpumem": 4000}),
    ]
    pod = await env.create("p", gpumem=4000, spec={"containers": containers})
    assert pod["spec"]["schedulerName"] == "gpuslice"
    assert [each["resources"].get("limits") for each in pod["spec"]["containers"]] == [
        {"cpu": "1", "gpuslice.io/share": "1"},
        None,
        {"gpuslice.io/share": "1"},
    ]
    moved = json.loads(pod["metadata"]["annotations"][names.MOVED_LIMITS])
    assert moved == {"hami": {"nvidia.com/gpu": "2", "nvidia.com/gpumem": "4k"}}


async def test_a_waiting_hami_pod_is_placed_when_a_node_arrives(env):
    await env.add_nodes(cpu=gpus(0))
    await env.create("p", limits={"nvidia.com/gpu": 1, "nvidia.com/gpumem": 4000})
    await env.refusal("p", "Insufficient gpuslice.io/share")
    await env.add_nodes(a=gpus())
    await env.bound("p")


@pytest.mark.parametrize(
    "asks",
    [
        *({"annotations": {key: 50}} for key in names.AMOUNT_ALIASES),
        *({"limits": {key: 50}} for key in (*names.COUNT_LIMITS, *names.SHARE_LIMITS, names.SLOT)),
        {"spec": {"initContainers": [container("init", {"amd.com/gpumem": 500})]}},
    ],
    ids=str,
)
async def test_the_webhook_is_called_for_every_spelling(env, asks):
    assert (await env.create("p", **asks))["spec"]["schedulerName"] == "gpuslice"


async def test_a_hami_manifest_can_be_applied_twice_and_restored_from_a_backup(env, kubectl):
    await env.add_nodes(a=gpus(2))
    hami = manifest("p", limits={"nvidia.com/gpu": 2, "nvidia.com/gpumem": 4000})
    await kubectl("apply", "-f-", stdin=hami)
    backup = await env.bound("p")
    await kubectl("apply", "-f-", stdin=hami)
    await kubectl("apply", "--server-side", "--force-conflicts", "-f-", stdin=hami)

    hami["spec"]["containers"][0]["resources"]["limits"]["nvidia.com/gpu"] = "1"
    assert "may not change" in (await kubectl("apply", "-f-", stdin=hami, fails=True))[1]

    await env.delete("p")
    del backup["spec"]["nodeName"], backup["metadata"]["resourceVersion"]
    await kubectl("create", "-f-", stdin=backup)
    assert len(grants(await env.bound("p"))) == 2


async def test_an_unclear_request_is_refused(env, kubectl):
    _, errors = await kubectl("create", "-f-", stdin=manifest(gpumem="1,5Gi"), fails=True)
    assert 'gpuslice.io/gpumem: "1,5Gi": a comma can be read two ways' in errors
    assert '"4Gi"' in errors


async def test_a_request_spoilt_after_admission_waits_with_the_cause(env):
    await env.add_nodes(a=gpus())
    await env.create("p", gpumem="64Gi")
    await env.refusal("p")
    path = f"{env.pods}/p"
    await env.api.patch(path, {"metadata": {"annotations": {"gpuslice.io/gpumem": "4000m"}}})
    await env.refusal("p", 'unclear GPU request: gpuslice.io/gpumem: "4000m"')
    await env.api.patch(path, {"metadata": {"annotations": {"gpuslice.io/gpumem": "4000"}}})
    assert grants(await env.bound("p"))[0]["memoryMiB"] == 4000


async def test_node_name_is_refused_with_what_to_do_instead(env):
    with pytest.raises(ApiError, match=r"nodeName.*nodeSelector: \{kubernetes.io/hostname: a\}"):
        await env.create("p", gpumem=4000, spec={"nodeName": "a"})


async def test_another_scheduler_is_kept(env, kubectl):
    asking = manifest("p", gpumem=4000, spec={"schedulerName": "volcano"})
    assert "keeps the scheduler volcano" in (await kubectl("create", "-f-", stdin=asking))[1]
    assert (await env.get("p"))["spec"]["schedulerName"] == "volcano"


async def test_privileged_containers_are_placed_and_counted(env, kubectl):
    await env.add_nodes(a=gpus())
    itself = manifest("itself", gpumem=4000, spec={"containers": [container(**PRIVILEGED)]})
    beside = manifest(
        "beside", gpumem=4000, spec={"containers": [container(), container("vpn", **PRIVILEGED)]}
    )
    assert "can see every GPU" in (await kubectl("create", "-f-", stdin=itself))[1]
    assert (await kubectl("create", "-f-", stdin=beside))[1] == ""
    await env.settled(bound=2, waiting=0)
    assert await env.allocated() == {("a", "gpu-0"): 8000}


async def test_users_can_neither_supply_nor_change_an_allocation(env, kubectl):
    await env.add_nodes(a=gpus())
    _, warning = await kubectl("create", "-f-", stdin=manifest("p", gpumem=4000, allocation=FORGED))
    assert "gpuslice.io/allocation was dropped" in warning
    assert grants(await env.bound("p")) == [{"gpu": "gpu-0", "memoryMiB": 4000, "cores": 0}]

    plain = await env.create("plain", allocation=FORGED, spec={"nodeName": "a"})
    assert "annotations" not in plain["metadata"]
    for target, annotations in [
        ("p", {names.ALLOCATION: FORGED}),
        ("p/status", {names.ALLOCATION: FORGED}),
        ("p", {names.ALLOCATION: None}),
        ("p", None),
        ("plain", {names.ALLOCATION: FORGED}),
    ]:
        with pytest.raises(ApiError, match="cannot be set, changed or removed"):
            await env.api.patch(f"{env.pods}/{target}", {"metadata": {"annotations": annotations}})
    await env.api.patch(f"{env.pods}/p", {"metadata": {"annotations": {"team": "vision"}}})


async def test_with_the_extender_down_only_gpu_pods_are_refused(env):
    await env.add_nodes(a=gpus())
    await env.run("running", limits={"nvidia.com/gpu": 1})
    extender = env.cluster.processes["extender"]
    os.kill(extender.pid, signal.SIGTERM)
    assert await extender.wait() == 0
    env.stack.push_async_callback(env.restart_extender)
    await env.run("plain")
    await env.api.patch(f"{env.pods}/running", {"metadata": {"labels": {"still": "editable"}}})
    with pytest.raises(ApiError, match=r"failed calling webhook \"pods\.gpuslice\.io"):
        await env.create("gpu", gpumem=4000)


async def test_with_the_counts_taken_out_a_vendor_plugins_pods_never_reach_the_webhook(env):
    (shipped,) = [each for each in manifests.load_folder("base") if "webhooks" in each]
    path = "/webhooks/0/matchConditions"
    local = (await env.api.get(paths.WEBHOOKS, dict))["webhooks"][0]["matchConditions"]

    async def use(conditions, scheduler):
        await env.api.patch(paths.WEBHOOKS, [{"op": "add", "path": path, "value": conditions}])

        async def in_effect():
            whole = manifest(limits={"nvidia.com/gpu": 1})
            pod = json.loads(await env.api.call("POST", env.pods, whole, query=DRY_RUN))
            return pod["spec"]["schedulerName"] == scheduler

        await eventually(in_effect)

    env.stack.push_async_callback(use, local, "gpuslice")
    (asks,) = shipped["webhooks"][0]["matchConditions"]
    await use([asks], "gpuslice")
    without = asks["expression"].replace("'nvidia.com/gpu', 'amd.com/gpu', ", "")
    await use([asks | {"expression": without}], "default-scheduler")
    shared = await env.create("p", limits={"nvidia.com/gpu": 1, "nvidia.com/gpumem": 4000})
    assert shared["spec"]["schedulerName"] == "gpuslice"


async def served_certificate(env):
    address = env.cluster.webhook_url.removeprefix("https://").split(":")
    return await asyncio.to_thread(ssl.get_server_certificate, (address[0], int(address[1])))


async def admits(env):
    try:
        return await env.api.call("POST", env.pods, manifest(gpumem=4000), query=DRY_RUN)
    except ApiError:
        return False


async def test_the_certificate_outlives_a_restart_and_renews_with_no_failed_call(env):
    first = await served_certificate(env)
    await env.restart_extender()
    assert await served_certificate(env) == first

    secret = paths.named(paths.namespaced("gpuslice-system", "secrets"), "gpuslice-webhook")
    env.cluster.processes["extender"].kill()
    await env.api.patch(secret, {"data": None})
    env.stack.push_async_callback(eventually, lambda: admits(env))
    # A certificate is replaced a quarter of this before it expires, which must outlast any stall.
    await env.restart_extender("--certificate-seconds=40")
    await eventually(lambda: admits(env))
    seen = {await served_certificate(env)}
    assert first not in seen

    async def renewed():
        assert await admits(env)
        seen.add(await served_certificate(env))
        return len(seen) == 2

    await eventually(renewed)
    assert await admits(env)
