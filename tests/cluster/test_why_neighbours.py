"""gpuslice why, where other pods are the cause."""

import shlex

import pytest

from gpuslice.kube import paths
from gpuslice.objects.node_rules import HOSTNAME
from tests.builders import container, manifest
from tests.cluster.environment import gpus
from tests.cluster.fleets import extender_knows_all, on_node
from tests.cluster.test_fit import builtin, counts, fit, template
from tests.waiting import eventually

SURGE = {"updateStrategy": {"rollingUpdate": {"maxSurge": 1, "maxUnavailable": 0}}}


def kinds_in(answer):
    return [each["kind"] for each in answer["obstacles"]]


@pytest.mark.parametrize(
    ("kind", "fields", "size", "quota"),
    [
        ("Deployment", {}, 16000, None),
        ("Deployment", {}, 8000, "10000"),
        ("DaemonSet", SURGE, 16000, None),
    ],
)
async def test_a_rolling_update_that_waits_for_its_old_pod(env, kubectl, kind, fields, size, quota):
    await env.add_nodes(a=gpus())
    if quota:
        await env.quota("team", {"limits.gpuslice.io/gpumem": quota})
    pod, labels = manifest(gpumem=size), {"app": "serve"}
    about = {"annotations": pod["metadata"]["annotations"], "labels": labels}
    template = {"metadata": about, "spec": pod["spec"]}
    spec = {"selector": {"matchLabels": labels}, "template": template, **fields}
    await env.add("apps/v1", kind, "serve", spec=spec)
    env.stack.push_async_callback(kubectl, "delete", kind, "serve", "--cascade=foreground")
    await kubectl("rollout", "status", f"{kind}/serve")
    (old,) = (each["metadata"]["name"] for each in await env.all())

    async def new_pod(image):
        await kubectl("set", "image", f"{kind}/serve", f"app={image}")

        async def is_created():
            pods = await env.all()
            return [p for p in pods if p["spec"]["containers"][0]["image"] == image]

        name = (await eventually(is_created))[0]["metadata"]["name"]
        await env.refusal(name)
        return name

    new = await new_pod("second")
    answer = await env.answer("why", new)
    assert kinds_in(answer)[0] == "rollout"
    assert f"{kind.lower()}/serve keeps the old pod {old}" in answer["obstacles"][0]["text"]
    assert await env.answer("why", new, kubeconfig=await env.user()) == answer

    # The old pod is not the cause for a pod that would not fit in its place.
    too_large = {"metadata": {"annotations": {"gpuslice.io/gpumem": "30000"}}}
    await env.api.patch(f"{env.pods}/{new}", too_large)
    assert "rollout" not in kinds_in(await env.answer("why", new))
    await env.api.patch(f"{env.pods}/{new}", {"metadata": {"annotations": about["annotations"]}})

    if kind == "DaemonSet":
        await env.restart_extender("--no-page")
        await env.refusal(new)
        assert "may need its share" in await env.gpuslice("why", new, kubeconfig=await env.user())

    await kubectl(*shlex.split(answer["changes"][0].partition(": kubectl ")[2]))
    await kubectl("rollout", "status", f"{kind}/serve")
    assert old not in [each["metadata"]["name"] for each in await env.all()]


async def test_a_budget_that_protects_the_victims(env):
    await env.add_nodes(a=gpus())
    for name, size in (("kept", 14000), ("small", 1000)):
        await env.running(name, gpumem=size, labels={"app": name})
        spec = {"minAvailable": 1, "selector": {"matchLabels": {"app": name}}}
        budget = await env.add("policy/v1", "PodDisruptionBudget", name, spec=spec)

        async def is_counted(budget=budget):
            return (await env.api.get(budget, dict))["status"]["currentHealthy"]

        await eventually(is_counted)
    await env.running("free", gpumem=6000)
    await extender_knows_all(env)
    high, polite = await env.priority(10), await env.priority(20, preemptionPolicy="Never")

    async def why(name, size, spec, **options):
        await env.create(name, gpumem=size, spec=spec)
        await env.refusal(name)
        return await env.answer("why", name, **options)

    for name, size, spec in (
        ("equal", 20000, {}),
        ("polite", 20000, polite),
        ("huge", 30000, high),
    ):
        assert "budget" not in kinds_in(await why(name, size, spec))
        await env.delete(name)
    answer = await why("urgent", 20000, high, kubeconfig=await env.user("gpuslice-viewer"))
    kept = f"{env.namespace}/kept"
    assert answer["obstacles"][0] == {
        "kind": "budget",
        "text": f"it could preempt {kept}, but the PodDisruptionBudget {kept} does not allow that",
    }
    assert answer["changes"][0].startswith(f"lower minAvailable or raise maxUnavailable in {kept}")
    await env.api.patch(budget.replace("small", "kept"), {"spec": {"minAvailable": 0}})
    await env.bound("urgent")


async def test_host_ports_and_rules_between_pods(env):
    await env.add_nodes(a=gpus(), b=gpus())
    term = {"topologyKey": HOSTNAME, "labelSelector": {"matchLabels": {"app": "test"}}}
    required = {"requiredDuringSchedulingIgnoredDuringExecution": [term]}
    apart = {"affinity": {"podAntiAffinity": required}}
    port = {"containers": [container(ports=[{"containerPort": 80, "hostPort": 8080}])]}
    for spec in (apart, port):
        three = builtin("Deployment", 3, template(gpumem=1000, spec=spec))
        assert counts(await fit(env, three, status=3)) == {"": (3, 2)}

    for name in ("first", "second"):
        await env.run(name, gpumem=1000, labels={"app": "test"}, spec=port)
    for kind, spec in (("podAffinity", apart), ("ports", port)):
        await env.create(name := kind.lower(), gpumem=1000, spec=spec)
        await env.refusal(name)
        for user in (None, await env.user()):
            answer = await env.answer("why", name, kubeconfig=user)
            assert (answer["fitsOn"], kinds_in(answer)) == ([], [kind])


async def test_a_volume_that_only_a_full_node_can_mount(env):
    await env.add_nodes(a=gpus(), b=gpus())
    await env.run("neighbour", gpus=1, spec=on_node("a"))
    on_a = {"matchExpressions": [{"key": HOSTNAME, "operator": "In", "values": ["a"]}]}
    size, modes = {"storage": "1Gi"}, {"accessModes": ["ReadWriteOnce"]}
    spec = modes | {"capacity": size, "local": {"path": "/data"}}
    spec["nodeAffinity"] = {"required": {"nodeSelectorTerms": [on_a]}}
    await env.api.call("POST", paths.VOLUMES, {"metadata": {"name": env.namespace}, "spec": spec})
    env.stack.push_async_callback(env.api.call, "DELETE", paths.named(paths.VOLUMES, env.namespace))
    claim = modes | {"resources": {"requests": size}, "volumeName": env.namespace}
    await env.add("v1", "PersistentVolumeClaim", "data", spec=claim)
    volumes = [{"name": "data", "persistentVolumeClaim": {"claimName": "data"}}]
    await env.create("pod", gpumem=1000, spec={"volumes": volumes})
    await env.refusal("pod")

    answer = await env.answer("why", "pod")
    assert (answer["fitsOn"], kinds_in(answer)) == ([], ["volume", "room"])
    hers = await env.answer("why", "pod", kubeconfig=await env.user())
    assert (hers["fitsOn"], "volumes are not checked" in hers["remarks"][0]) == (["b"], True)
