"""A pod with Kueue's marks cannot escape its charge. tests/kueue has the real Kueue."""

import json

import pytest

from gpuslice.kube import paths
from gpuslice.kube.client import ApiError
from gpuslice.objects import names
from gpuslice.teams import kueue
from tests.builders import manifest
from tests.cluster.environment import gpus, grants
from tests.cluster.other_webhook import ORDERS, add, annotate, mutated

GATED = {"schedulingGates": [{"name": kueue.GATE}]}
OF_A_JOB = {kueue.POD_SET: "main"}
HAMI = {"nvidia.com/gpu": 2, "nvidia.com/gpumem": 4096}


def labelled(pod, labels):
    return pod | {"metadata": pod["metadata"] | {"labels": labels}}


def limits_of(pod):
    return pod["spec"]["containers"][0]["resources"]["limits"]


async def test_a_pod_that_a_later_webhook_gates_has_limits_and_is_placed(env, injector):
    await env.add_nodes(a=gpus(2))
    gate = add("/spec/schedulingGates", GATED["schedulingGates"])
    stored = await env.submit(mutated(manifest("p", limits=HAMI), "after", gate))
    assert limits_of(stored) == {names.GPUMEM: "4Gi", names.GPUS: "2", names.SLOT: "1"}
    await env.api.patch(f"{env.pods}/p", {"spec": {"schedulingGates": None}})
    assert [each["memoryMiB"] for each in grants(await env.bound("p"))] == [4096, 4096]


async def test_a_queued_pod_s_manifest_can_be_applied_twice(env, kubectl):
    pod = manifest("p", limits=HAMI, spec=GATED)
    await kubectl("apply", "-f-", stdin=pod)
    await kubectl("apply", "-f-", stdin=pod)
    assert limits_of(await env.get("p"))[names.GPUMEM] == "4Gi"


async def test_a_size_that_fills_a_gpu_takes_no_cores_unasked(env):
    await env.add_nodes(a=gpus(size=4096))
    pod = await env.run("p", limits={names.GPUMEM: "4Gi"}, labels=OF_A_JOB)
    assert limits_of(pod) == {names.SLOT: "1"}
    assert grants(pod) == [{"gpu": "gpu-0", "memoryMiB": 4096, "cores": 0}]


@pytest.mark.parametrize("labels", [{kueue.MANAGED: "true"}, OF_A_JOB], ids=str)
async def test_a_share_is_not_rounded_up_to_an_instance(env, labels):
    await env.add_nodes(a=gpus(2, 9984, isolation="mig"))
    await env.create("rounded", limits={names.GPUMEM: "6Gi"}, labels=labels)
    await env.refusal("rounded", kueue.NO_EXACT_INSTANCE)
    (near, _) = (await env.answer("why", "rounded"))["nearest"]
    assert "exactly 9984Mi and 100 cores" in near["other"]

    whole = {names.GPUMEM: "9984Mi", names.GPUCORES: 100}
    (grant,) = grants(await env.run("exact", limits=whole, labels=labels, isolation="required"))
    assert (grant["memoryMiB"], grant["cores"]) == (9984, 100)
    await env.add_nodes(b=gpus())
    assert grants(await env.bound("rounded")) == [{"gpu": "gpu-0", "memoryMiB": 6144, "cores": 0}]


@pytest.mark.parametrize("order", ORDERS)
async def test_no_webhook_adds_to_what_a_template_was_charged(env, injector, order):
    pod = labelled(manifest("p", limits=HAMI), OF_A_JOB)
    assert await env.admits(mutated(pod, order, annotate("team", "vision")))
    cores = add("/spec/containers/0/resources/limits/gpuslice.io~1gpucores", "30")
    with pytest.raises(ApiError, match="60 cores, but Kueue has charged 8192 MiB and 0 cores"):
        await env.submit(mutated(pod, order, cores))


async def test_a_template_can_neither_bring_its_own_record_nor_opt_out(env):
    honest = json.loads(await env.admits(labelled(manifest(limits=HAMI), OF_A_JOB)))
    with pytest.raises(ApiError, match="Kueue has charged 0 MiB"):
        await env.create("p", honest["metadata"]["annotations"], labels=OF_A_JOB)
    with pytest.raises(ApiError, match="a share that the webhook has not seen"):
        await env.create(
            "p", limits={names.SLOT: 1}, labels=OF_A_JOB | {"hami.io/webhook": "ignore"}
        )


@pytest.mark.parametrize("labels", [{kueue.MANAGED: "true"}, OF_A_JOB], ids=str)
async def test_neither_the_request_nor_kueue_s_labels_can_be_edited(env, labels):
    await env.create("p", limits=HAMI, labels=labels)
    path = paths.named(env.pods, "p")
    annotations = {
        names.GPUCORES: "50",
        f"{names.GPUS}.app": "2",
        names.GPUMEM_LIMIT: "8Gi",
        "nvidia.com/gpucores": "50",
        "nvidia.com/vgpu-mode": "mig",
        names.ISOLATION: "required",
        names.MOVED_LIMITS: None,
        names.ADMISSION: None,
    }
    edits = [{"annotations": {key: text}} for key, text in annotations.items()]
    for edit in (*edits, {"labels": dict.fromkeys(labels)}):
        for target in (path, f"{path}/status"):
            with pytest.raises(ApiError, match="Kueue charges a pod only once"):
                await env.api.patch(target, {"metadata": edit})
    harmless = {"annotations": {names.MODEL: "A10", names.WOKEN: "1"}, "labels": OF_A_JOB}
    await env.api.patch(path, {"metadata": harmless})
