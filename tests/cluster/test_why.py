"""gpuslice why and fit."""

import json

import yaml

from gpuslice.kube import paths
from tests.builders import asking, container, manifest, on_claim
from tests.cluster.environment import gpus
from tests.waiting import eventually


async def why(env, name, *args, **kwargs):
    await env.create(name, *args, **kwargs)
    await env.refusal(name)
    return await env.answer("why", name)


def deployment(replicas, **asks):
    template = manifest(**asks)
    template["metadata"]["labels"] = {"app": "serve"}
    spec = {
        "replicas": replicas,
        "selector": {"matchLabels": {"app": "serve"}},
        "template": template,
    }
    del template["kind"], template["apiVersion"], template["metadata"]["name"]
    return {
        "apiVersion": "apps/v1",
        "kind": "Deployment",
        "metadata": {"name": "serve"},
        "spec": spec,
    }


async def test_the_nearest_gpus_and_a_change_that_does_fit(env):
    await env.add_nodes(a=gpus(2), t4=gpus(1, 15000, "Tesla T4"))
    await env.running("big", gpumem=20000, gpu_id="gpu-0", model="A10")
    await env.running("busy", gpumem=14000, gpucores=80, gpu_id="gpu-1")
    answer = await why(env, "pod", gpumem=12000, gpucores=30, model="A10")
    assert [(c["gpu"], c["shortMiB"], c["shortCores"]) for c in answer["nearest"]] == [
        ("gpu-1", 2000, 10),
        ("gpu-0", 8000, 0),
    ]
    assert answer["changes"][:2] == [
        "allow other models",
        'set gpuslice.io/gpumem: 10000Mi and gpuslice.io/gpucores: "20"',
    ]

    user = await env.user()
    assert await env.answer("why", "pod", kubeconfig=user) == answer
    assert "20000Mi" in await env.gpuslice("why", "pod/big", kubeconfig=user)
    assert "there is no pod 'gone'" in await env.gpuslice("why", "gone", status=1)

    await env.stop_extender()
    shown = await env.gpuslice("why", "pod", kubeconfig=user)
    assert "no GPU has 12000 MiB of memory free" in shown
    assert "GPUs are left out: no extender answers" in shown
    assert (await env.answer("why", "pod"))["nearest"] == answer["nearest"]
    (judged,) = (await env.answer("fit", "-f-", stdin=json.dumps(deployment(3, gpumem=5000))))[
        "items"
    ]
    assert (judged["replicasThatFit"], "Judged as written" in judged["remarks"][0]) == (5, True)
    await env.restart_extender()
    smaller = {"gpuslice.io/gpumem": "10000Mi", "gpuslice.io/gpucores": "20"}
    await env.api.patch(f"{env.pods}/pod", {"metadata": {"annotations": smaller}})
    await env.bound("pod")
    assert (await env.answer("why", "pod"))["cards"][0]["memoryMiB"] == 10000


async def test_a_selector_a_taint_cpu_a_model_and_a_quota(env):
    await env.add_nodes(a=gpus())

    async def in_the_way(name, **asks):
        answer = await why(env, name, **{"gpumem": 4000} | asks)
        await env.delete(name)
        return [(each["kind"], each["text"]) for each in answer["obstacles"]], answer["changes"]

    assert await in_the_way("selector", spec={"nodeSelector": {"zone": "b"}}) == (
        [("selector", "the nodeSelector zone=b keeps it off 1 node with room")],
        ["remove zone from the nodeSelector"],
    )
    greedy = {"containers": [container(resources={"requests": {"cpu": "65"}})]}
    assert (await in_the_way("cpu", spec=greedy))[1] == ["request at most 64000m of cpu"]
    assert await in_the_way("model", model="<i>H100") == (
        [("cards", "no GPU is of the kind asked for; there are NVIDIA A10")],
        ["allow other models"],
    )
    assert (await in_the_way("many", gpus=2))[1] == ['set gpuslice.io/gpus: "1"']

    await env.quota("team", {"limits.gpuslice.io/gpumem": "10Gi"})
    await env.run("first", gpumem="8Gi")
    assert await in_the_way("quota") == (
        [
            (
                "quota",
                "the ResourceQuota team has 2Gi of its 10Gi limits.gpuslice.io/gpumem left, "
                "and the pod needs 4000Mi",
            )
        ],
        ["set gpuslice.io/gpumem: 2Gi", "raise limits.gpuslice.io/gpumem of team to 12192Mi"],
    )

    taint = {"key": "team", "value": "vision", "effect": "NoSchedule"}
    await env.api.patch(paths.named(paths.NODES, "a"), {"spec": {"taints": [taint]}})
    await env.create("probe", gpumem=30000)
    await env.refusal("probe", "taint")
    assert await in_the_way("taint", gpumem=1000) == (
        [("taint", "the taint team=vision:NoSchedule keeps it off 1 node with room")],
        ["add the toleration {key: team, operator: Exists}"],
    )


async def test_a_claim_that_waits(env):
    await env.add_nodes("dra", a=gpus())
    for name in ("first", "second"):
        await env.claim(name, memory="16000Mi")
    await env.run("first", spec=on_claim("first"))
    await env.metric_reaches(16000 << 20, "gpu_memory_allocated_bytes")
    assert (await why(env, "second", spec=on_claim("second")))["nearest"][0]["shortMiB"] == 8000

    each = deployment(
        3,
        spec=on_claim("x")
        | {"resourceClaims": [{"name": "x", "resourceClaimTemplateName": "each"}]},
    )
    template = {
        "kind": "ResourceClaimTemplate",
        "metadata": {"name": "each"},
        "spec": {"spec": asking(memory="3000Mi")},
    }
    for documents, verdict in (
        ([each], "each does not exist"),
        ([each, template], "room for 2 replicas of 3"),
    ):
        assert verdict in await env.gpuslice(
            "fit", "-f-", "-n", env.namespace, stdin=yaml.safe_dump_all(documents), status=3
        )


async def test_as_many_replicas_run_as_fit_said(env, kubectl, tmp_path):
    await env.add_nodes(a=gpus(2), b=gpus(1, 15000))
    await env.run("first", gpumem=10000, model="A10", gpu_id="gpu-1")
    wanted = deployment(9, gpumem="7000", gpucores=40)
    text = yaml.safe_dump_all([{"kind": "Service", "spec": {"ports": []}}, wanted])
    (tmp_path / "windows.yaml").write_bytes(text.replace("\n", "\r\n").encode("utf-16"))
    shown = await env.gpuslice(
        "fit", "-n", env.namespace, "-f", tmp_path / "windows.yaml", status=3
    )
    assert shown.startswith("deployment/serve fits in part: there is room for 6 replicas of 9")
    assert len(await env.all()) == 1

    await kubectl("create", "-f-", stdin=wanted)
    env.stack.push_async_callback(kubectl, "delete", "deployment", "serve", "--cascade=foreground")
    await env.settled(bound=7, waiting=3)

    async def does_not_fit():
        return (await env.answer("fit", "-f-", stdin=text, status=3))["items"][0]["nearest"]

    await eventually(does_not_fit)
    for content, cause in (
        (json.dumps(manifest(gpumem="4000m")), "would be refused: gpuslice.io/gpumem"),
        (text.replace("'40'", "40"), "put it in quotes"),
        ("kind: Service", "has no Pod"),
        ("a: [", "line 1"),
    ):
        assert cause in await env.gpuslice("fit", "-f-", stdin=content, status=1)


async def test_advice_is_in_the_pod_s_own_spelling(env):
    await env.add_nodes(a=gpus())
    await env.run("neighbour", gpumem=21000)
    behind_a_proxy = {"containers": [container("istio-proxy"), container()]}
    for asks, advice in (
        ({"limits": {"nvidia.com/gpumem": 8000}}, "the limit nvidia.com/gpumem: 3000"),
        ({"limits": {"nvidia.com/gpu": 1}}, "the limit nvidia.com/gpumem: 3000"),
        ({"limits": {"nvidia.com/gpumem-percentage": 50}}, "the limit nvidia.com/gpumem: 3000"),
        ({"limits": {"gpuslice.io/gpumem": "8Gi"}}, "the limit gpuslice.io/gpumem: 3000Mi"),
        ({"annotations": {"nvidia.com/gpumem": 8000}}, "nvidia.com/gpumem: 3000Mi"),
        ({"gpumem": 8000, "spec": behind_a_proxy}, "gpuslice.io/gpumem: 3000Mi"),
    ):
        await env.create("p", **asks)
        await env.refusal("p")
        assert f"set {advice}" in (await env.answer("why", "p"))["changes"], asks
        await env.delete("p")
