"""why, fit and nodes on what keeps a pod off a node that has room on its GPUs."""

import json

import pytest

from gpuslice.objects import names
from gpuslice_cli.fleet.extender import Extender
from tests.builders import container, manifest, on_claim, sidecar
from tests.cluster import fleets
from tests.cluster.environment import gpus
from tests.cluster.fleets import all_know, change_node, choice, claim_of, on_node, taint
from tests.waiting import eventually

UNREACHABLE, NIC = "node.kubernetes.io/unreachable", "example.com/nic"


async def pending(env, name, kubeconfig=None, **asks):
    await env.create(name, **asks)
    await env.refusal(name)
    answer = await env.answer("why", name, kubeconfig=kubeconfig)
    assert answer["fitsOn"] == []
    return answer


def texts(answer):
    return {each["text"].partition(" keeps it off")[0] for each in answer["obstacles"]}


async def largest(env, *arguments, field="fits"):
    nodes = json.loads(await env.gpuslice("nodes", "-ojson", *arguments))["items"]
    return {n["name"]: max(tuple(c[field].values()) for c in n["cards"]) for n in nodes}


async def test_each_key_and_effect_of_a_taint_counts(env):
    await env.add_nodes(dead=gpus(), team=gpus())
    await change_node(env, "dead", taints=[taint(UNREACHABLE), taint(UNREACHABLE, "NoExecute")])
    both = [taint("team", "NoExecute", "vision"), taint("team", "NoSchedule", "vision")]
    await change_node(env, "team", taints=[*both, taint("spot", "PreferNoSchedule")])
    await all_know(env)
    tolerations = [{"key": "team", "value": "vision", "effect": "NoSchedule"}]
    answer = await pending(env, "pod", gpumem=4000, spec={"tolerations": tolerations})
    assert texts(answer) == {
        f"the taint {UNREACHABLE}:NoSchedule",
        "the taint team=vision:NoExecute",
    }
    assert "add the toleration {key: team, operator: Exists}" in answer["changes"]
    advised = {"tolerations": [{"key": "team", "operator": "Exists"}]}
    assert (await env.run("advised", gpumem=4000, spec=advised))["spec"]["nodeName"] == "team"


async def test_a_viewer_is_told_of_every_resource_that_a_node_lacks(env):
    lacks = {"bare": {names.SLOT: None}, "slots": {names.SLOT: 2}, "pods": {"pods": 1}}
    lacks |= {"nic": {NIC: 3, "ephemeral-storage": "1Gi", "hugepages-2Mi": "4Mi"}}
    await env.add_nodes(**{name: gpus() for name in lacks})
    for name, allocatable in lacks.items():
        await change_node(env, name, allocatable=allocatable)
    two = {"containers": [container(), container("second")]}
    await env.run("two", {f"{names.GPUMEM}.second": 1000}, gpumem=1000, spec=two | on_node("slots"))
    await env.run("plain", spec=on_node("pods"))
    # Its init container runs beside the sidecar, so it takes 2 of the 3.
    phases = {"initContainers": [sidecar("first", {NIC: 1}), container("then", {NIC: 1})]}
    await env.run("no-gpu", spec=phases | on_node("nic"))
    await all_know(env)

    viewer = await env.user("gpuslice-viewer")
    greedy = {NIC: 2, "ephemeral-storage": "2Gi", "hugepages-2Mi": "8Mi", "memory": "1Gi"}
    for node, limits, causes in (
        ("bare", None, {"the lack of allocatable gpuslice.io/share"}),
        ("slots", None, {"the lack of free gpuslice.io/share"}),
        ("pods", None, {"the limit of 1 pods"}),
        ("nic", greedy, {f"the {name} request" for name in greedy if name != "memory"}),
    ):
        answer = await pending(env, node, viewer, gpumem=4000, limits=limits, spec=on_node(node))
        assert texts(answer) == causes | {f"the nodeSelector kubernetes.io/hostname={node}"}
    assert f"request at most 1 of {NIC}" in str(answer["changes"])

    one_nic = json.dumps(manifest(gpumem=1000, limits={NIC: 1}))
    (judged,) = (await env.answer("fit", "-f-", stdin=one_nic))["items"]
    assert (judged["fitsOn"], judged["replicasThatFit"]) == (["nic"], 1)
    with_extender = await largest(env)
    assert with_extender == dict.fromkeys(lacks, (0, 0)) | {"nic": (24000, 100)}
    await env.stop_extender()
    assert await largest(env) == with_extender


async def test_nodes_and_the_page_show_only_what_would_be_placed(env):
    await env.restart_extender("--tolerate=nvidia.com/gpu")
    await env.add_nodes("dra", claims=gpus())
    await env.add_nodes(cordoned=gpus(), tainted=gpus(), seats=gpus(), tolerated=gpus(1, 15000))
    await change_node(env, "cordoned", unschedulable=True)
    await change_node(env, "tainted", taints=[taint("team")])
    await change_node(env, "tolerated", taints=[taint("nvidia.com/gpu")])
    await fleets.change_gpus(env, "seats", {"max_containers": 1})
    for node in ("seats", "tolerated"):
        await env.run(node, gpumem=1000, spec=on_node(node))

    async def shows_one_node():
        shown = await largest(env)
        # All cores would make the request exclusive.
        return shown == dict.fromkeys(shown, (0, 0)) | {"tolerated": (14000, 99)}

    await eventually(shows_one_node)
    assert (await largest(env, field="fitsByClaim"))["claims"] == (24000, 100)
    page = json.loads(await Extender(env.api).ask("/fleet"))
    assert page["fleet"]["totals"]["largestFit"] == 14000
    shown = await env.gpuslice("nodes", "cordoned", "tainted")
    assert "cordoned: the Node is unschedulable" in shown
    assert "tainted: team:NoSchedule" in shown

    await env.quota("team", {"limits.gpuslice.io/gpumem": "5000"})
    assert (await largest(env, "-n", env.namespace))["tolerated"] == (3000, 99)
    assert (await largest(env, "-n", env.namespace, "-A"))["tolerated"] == (14000, 99)


async def test_a_reserved_gpu_takes_no_new_pod_of_the_same_priority(env):
    await env.restart_extender("--reserve-after-seconds=1")
    await env.add_nodes(a=gpus())
    await env.run("small", gpumem=6000)
    await env.create("large", gpus=1)
    await env.metric_reaches(1, "gpu_reserved")

    async def shows_nothing():
        return await largest(env) == {"a": (0, 0)}

    await eventually(shows_nothing)
    urgent = manifest("urgent", gpumem=1000, spec=await env.priority(10))
    pods = json.dumps([manifest("later", gpumem=1000), urgent])
    later, first = (await env.answer("fit", "-f-", stdin=pods, status=3))["items"]
    assert (later["replicasThatFit"], first["fitsOn"]) == (0, ["a"])
    assert "reserved" in later["nearest"][0]["other"]
    await env.run("urgent", gpumem=1000, spec=urgent["spec"])


@pytest.fixture
async def claimed(env):
    """One GPU, of which a claim has left 8000 MiB."""
    await env.add_nodes("dra", a=gpus())
    await fleets.device_class(env, "team.example.com", f"device.driver == '{names.DRIVER}'")
    await env.claim("first", memory="16000Mi")
    await env.run("first", spec=on_claim("first"))
    await fleets.extender_knows_all(env)
    return env


async def test_a_claim_with_a_custom_class_or_with_alternatives(claimed):
    env, viewer = claimed, await claimed.user("gpuslice-viewer")
    custom = choice("team.example.com", memory="9000Mi")
    for name, spec in (("custom", claim_of(custom)), ("either", claim_of(choice(), custom))):
        await env.add("resource.k8s.io/v1", "ResourceClaim", name, spec=spec)
        answer = await pending(env, name, spec=on_claim(name))
        assert answer["nearest"][0]["shortMiB"] == 1000
    assert answer["asks"] == ["a whole GPU, or else 9000Mi"]

    template = {
        "kind": "ResourceClaimTemplate",
        "metadata": {"name": "each"},
        "spec": {
            "spec": claim_of(choice(memory="5000Mi"), choice("team.example.com", memory="1500Mi"))
        },
    }
    spec = on_claim("x") | {"resourceClaims": [{"name": "x", "resourceClaimTemplateName": "each"}]}
    file = json.dumps([template, manifest(spec=spec)])
    (judged,) = (await env.answer("fit", "-f-", stdin=file, kubeconfig=viewer))["items"]
    assert judged["replicasThatFit"] == 3
    await env.add("resource.k8s.io/v1", template["kind"], "each", spec=template["spec"])
    for number in range(3):
        await env.run(f"replica-{number}", spec=spec)
    await env.create("fourth", spec=spec)
    await env.refusal("fourth", "cannot allocate all claims")

    await env.add("resource.k8s.io/v1", "ResourceClaim", "typo", spec=claim_of(choice("gpu")))
    assert texts(await pending(env, "typo", spec=on_claim("typo"))) == {
        "the DeviceClass gpu does not exist"
    }


async def test_a_pod_that_joins_a_claim_must_suit_its_node(claimed):
    await change_node(claimed, "a", unschedulable=True)
    await all_know(claimed)
    answer = await pending(claimed, "second", spec=on_claim("first"))
    assert answer["changes"] == ["kubectl uncordon a"]
