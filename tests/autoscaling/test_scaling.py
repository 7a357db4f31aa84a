"""Placeholders on a real control plane. tests/karpenter has a real autoscaler."""

import pytest

from gpuslice.kube import paths
from gpuslice.kube.client import ApiError, connect
from gpuslice.objects import names
from gpuslice_cli.localcluster import manifests
from nodeagent.simulation.kubelets import NEVER_START
from tests.autoscaling import cluster_autoscaler as rules
from tests.autoscaling.environment import HOME, OWN_PODS, POOLS
from tests.builders import container, manifest
from tests.waiting import eventually

QUARTER = {"gpumem": "25%"}
ZONE = "topology.kubernetes.io/zone"
REQUIRED = "requiredDuringSchedulingIgnoredDuringExecution"


def requests(placeholder):
    return placeholder["spec"]["containers"][0]["resources"]["requests"]


async def test_shares_bring_nodes_from_zero_and_give_them_back(env):
    for n in range(10):
        await env.create(f"p{n}", **QUARTER)
    asked = await env.asks_for(3)
    assert [requests(each) for each in asked] == [{"nvidia.com/gpu": "1"}] * 3
    assert await env.told("p9", "Requested") == "A node of the pool t4 has been asked for"
    assert (await env.answer("why", "p9"))["nodeRequest"]["requested"]
    assert "pool t4 has been asked for" in await env.gpuslice("why", "p9", "-n", env.namespace)
    await eventually(lambda: env.events("p9", "GPUNodeRequested"))
    assert await env.metric("pool_nodes_requested", pool="t4") == 3

    names_asked = {each["metadata"]["uid"] for each in asked}
    first = await env.bare_node()
    await env.settled(4, 6)
    assert {each["metadata"]["uid"] for each in await env.asks_for(2)} <= names_asked
    nodes = [first, await env.bare_node(), await env.bare_node()]
    await env.settled(10, 0)
    await env.asks_for(0)
    await env.keeps(*nodes)

    for n in range(10, 13):
        await env.create(f"p{n}", **QUARTER)
    # The scheduler finds no node for it, though no pod takes the GPU resource of any.
    await env.asks_for(1)
    await env.settled(12, 1)

    await env.delete("p12")
    for pod in await env.all():
        if pod["spec"]["nodeName"] == first:
            await env.delete(pod["metadata"]["name"])
    await env.asks_for(0)
    await env.keeps(*nodes[1:])


async def test_the_objects_meet_the_rules_of_the_cluster_autoscaler(env):
    await env.create("a", **QUARTER)
    (asking,) = await env.asks_for(1)
    assert rules.causes_scale_up(asking)
    cloud = {"cpu", "memory", "nvidia.com/gpu"}
    assert rules.fits_a_template(asking, {"pool": "t4"}, cloud)
    assert not rules.fits_a_template(asking, {"pool": "two"}, cloud)
    # Its own scheduler's plugins, which the autoscaler runs too, judge whether it fits.
    assert asking["spec"]["schedulerName"] == "default-scheduler"

    node = await env.bare_node()
    await env.keeps(node)
    await env.asks_for(0)
    (keeping,) = await env.placeholders()
    assert rules.blocks_scale_down(keeping)
    assert not rules.causes_scale_up(keeping)
    assert rules.has_ready_gpus(await env.api.get(paths.named(paths.NODES, node), dict))
    assert keeping["metadata"]["annotations"]["karpenter.sh/do-not-disrupt"] == "true"

    await env.api.call("DELETE", paths.named(OWN_PODS, keeping["metadata"]["name"]))
    await env.keeps(node)


async def test_later_shares_do_not_restart_the_cluster_autoscalers_wait(env):
    spec = {"containers": [container(resources={"requests": {"cpu": "1"}})]}
    await env.create("first", **QUARTER, spec=spec)
    (asking,) = await env.asks_for(1)
    for name in ("second", "third"):
        await env.create(name, **QUARTER, spec=spec)
        await env.told(name, "Requested")
    pending = [*await env.asks_for(1), *await env.all()]
    waits = [rules.waits_for_more_pods(pending, rules.created(asking) + age) for age in (29, 30)]
    assert waits == [True, False]


async def test_a_placeholder_carries_what_its_pods_require_and_then_makes_way(env):
    zone = {"key": "zone", "operator": "In", "values": ["a", "b"]}
    required = {"nodeSelectorTerms": [{"matchExpressions": [zone]}]}
    taint = {"key": "gpu", "value": "on", "effect": "NoSchedule"}
    spec = {
        "nodeSelector": {"pool": "two"},
        "affinity": {"nodeAffinity": {"requiredDuringSchedulingIgnoredDuringExecution": required}},
        "tolerations": [taint],
        "containers": [container(resources={"requests": {"cpu": "2", "memory": "1Gi"}})],
    }
    for n in range(3):
        await env.create(f"p{n}", gpumem=12000, spec=spec)

    async def asks_for_all():
        return [each for each in await env.asks_for(1) if requests(each)["cpu"] == "6"]

    (asking,) = await eventually(asks_for_all)
    assert requests(asking) == {"nvidia.com/gpu": "2", "cpu": "6", "memory": "3Gi"}
    assert asking["spec"]["nodeSelector"] == {"pool": "two"}
    assert asking["spec"]["affinity"]["nodeAffinity"] == spec["affinity"]["nodeAffinity"]
    assert taint in asking["spec"]["tolerations"]

    # The placeholder lands before the node has GPUs, and takes most of its CPU.
    has = {"cpu": "8", "memory": "8Gi", "pods": "10", "nvidia.com/gpu": "2"}
    node = await env.bare_node(
        "two",
        {NEVER_START: ""},
        {"zone": "b"},
        spec={"taints": [taint]},
        status={"allocatable": has},
    )
    await env.keeps(node)
    await env.asks_for(0)
    await env.api.patch(paths.named(paths.NODES, node), {"metadata": {"annotations": None}})
    await env.settled(3, 0)
    assert len(await env.placeholders()) == 1


async def test_the_node_that_comes_has_the_pods_disk_devices_and_huge_pages(env):
    devices = {"rdma/hca": "1", "hugepages-2Mi": "64Mi"}
    resources = {"limits": devices, "requests": {"ephemeral-storage": "200Gi", "cpu": "0"}}
    for number in range(3):
        await env.create(
            f"p{number}", **QUARTER, spec={"containers": [container(resources=resources)]}
        )

    async def asks_for_all():
        asked = [requests(placeholder) for placeholder in await env.asks_for(2)]
        needs = ("ephemeral-storage", *devices)
        amounts = sorted([amounts[name] for name in needs] for amounts in asked)
        return amounts == [["200Gi", "1", str(64 << 20)], ["400Gi", "2", str(128 << 20)]]

    await eventually(asks_for_all)
    await env.told("p2", "Requested")
    has = {"status": {"allocatable": {"hugepages-2Mi": "1Gi"}}}
    await env.bare_node("rdma", **has)
    await env.settled(2, 1)
    await env.asks_for(1)
    await env.bare_node("rdma", **has)
    await env.settled(3, 0)


async def test_the_node_that_comes_is_in_the_zone_of_the_pods_volume(env):
    in_b = {"matchExpressions": [{"key": ZONE, "operator": "In", "values": ["b"]}]}
    size = {"accessModes": ["ReadWriteOnce"], "storageClassName": ""}
    volume = size | {
        "capacity": {"storage": "1Gi"},
        "csi": {"driver": "disk.example.com", "volumeHandle": "data"},
        "nodeAffinity": {"required": {"nodeSelectorTerms": [in_b]}},
    }
    await env.api.call("POST", paths.VOLUMES, {"metadata": {"name": "data"}, "spec": volume})
    # The local cluster has no controller that would bind them.
    claim = {
        "metadata": {"name": "data", "annotations": {"pv.kubernetes.io/bind-completed": "yes"}},
        "spec": size | {"volumeName": "data", "resources": {"requests": {"storage": "1Gi"}}},
    }
    await env.api.call("POST", paths.namespaced(env.namespace, "persistentvolumeclaims"), claim)
    spec = {"volumes": [{"name": "data", "persistentVolumeClaim": {"claimName": "data"}}]}
    await env.ready_node(labels={ZONE: "a"})
    await env.create("reader", **QUARTER, spec=spec)
    await env.create("astray", **QUARTER, spec=spec | {"nodeSelector": {ZONE: "a"}})
    (asking,) = await env.asks_for(1)
    assert asking["spec"]["affinity"]["nodeAffinity"] == {REQUIRED: {"nodeSelectorTerms": [in_b]}}
    assert "its volumes" in await env.told("astray", "NoPool")
    node = await env.bare_node(labels={ZONE: "b"})
    assert (await env.bound("reader"))["spec"]["nodeName"] == node
    await env.asks_for(0)


def by_zone(kind):
    term = {"topologyKey": ZONE, "labelSelector": {"matchLabels": {"app": "web"}}}
    return {"labels": {"app": "web"}, "spec": {"affinity": {kind: {REQUIRED: [term]}}}}


async def unfinished_node(env, zone):
    """The scheduler binds to it any placeholder that it suits, as an autoscaler would plan to."""
    has = {"cpu": "8", "memory": "8Gi", "pods": "10", "nvidia.com/gpu": "1"}
    return await env.bare_node("t4", {NEVER_START: ""}, {ZONE: zone}, status={"allocatable": has})


async def test_replicas_that_avoid_one_another_ask_for_zones_of_their_own(env):
    await env.ready_node(labels={ZONE: "a"})
    for number in range(3):
        await env.create(f"p{number}", **QUARTER, **by_zone("podAntiAffinity"))
    await env.settled(1, 2)

    async def avoid_the_first():
        asked = await env.asks_for(2)
        return all("nodeAffinity" in pod["spec"]["affinity"] for pod in asked) and asked

    one, other = await eventually(avoid_the_first)
    not_in_a = {"matchExpressions": [{"key": ZONE, "operator": "NotIn", "values": ["a"]}]}
    assert one["spec"]["affinity"]["nodeAffinity"] == {REQUIRED: {"nodeSelectorTerms": [not_in_a]}}
    _, apart = one["spec"]["affinity"]["podAntiAffinity"][REQUIRED]
    assert apart["topologyKey"] == ZONE
    assert apart["labelSelector"]["matchLabels"].items() <= other["metadata"]["labels"].items()
    for zone in "bc":
        await env.bare_node(labels={ZONE: zone})
    await env.settled(3, 0)


async def test_a_gang_that_needs_one_zone_asks_for_nodes_in_one_zone(env):
    for number in range(2):
        await env.create(f"p{number}", gpus=1, gang="g", gang_size=2, **by_zone("podAffinity"))
    one, other = await env.asks_for(2)
    (near,) = one["spec"]["affinity"]["podAffinity"][REQUIRED]
    assert near["topologyKey"] == ZONE
    assert near["labelSelector"]["matchLabels"].items() <= other["metadata"]["labels"].items()
    # The first of them may land anywhere.
    await env.keeps(await unfinished_node(env, "b"))

    async def follows_the_first():
        (asking,) = await env.asks_for(1)
        return asking["spec"]["affinity"].get("nodeAffinity")

    in_b = {"matchExpressions": [{"key": ZONE, "operator": "In", "values": ["b"]}]}
    assert await eventually(follows_the_first) == {REQUIRED: {"nodeSelectorTerms": [in_b]}}


async def test_a_placeholder_gives_its_host_port_up_to_its_pod(env):
    spec = {"containers": [container(ports=[{"containerPort": 80, "hostPort": 8080}])]}
    for name in ("first", "second"):
        await env.create(name, **QUARTER, spec=spec)
    asked = await env.asks_for(2)
    assert [pod["spec"]["containers"][0]["ports"][0]["hostPort"] for pod in asked] == [8080] * 2
    await env.keeps(node := await unfinished_node(env, "a"))
    await env.api.patch(paths.named(paths.NODES, node), {"metadata": {"annotations": None}})
    await env.settled(1, 1)
    await env.asks_for(1)


async def test_pods_that_no_node_would_help_ask_for_none(env):
    await env.quota("team", {"limits.gpuslice.io/gpumem": "30000"})
    await env.create("gated", **QUARTER, spec={"schedulingGates": [{"name": "example.com/x"}]})
    await env.create("huge", gpumem=25000)
    await env.create("elsewhere", **QUARTER, spec={"nodeSelector": {"pool": "other"}})
    await env.create("half-a-gang", **QUARTER, gang="g", gang_size=2)
    await env.create("within", gpumem=15360)
    await env.create("beyond", gpumem=15000)
    assert "of the ResourceQuota team" in await env.told("beyond", "OverQuota")
    assert "GPUs, CPU and RAM" in await env.told("huge", "NoPool")
    assert "labels" in await env.told("elsewhere", "NoPool")
    await env.told("half-a-gang", "GangIncomplete")
    await env.told("within", "Requested")
    await env.asks_for(1)
    assert "No node is asked for" in await env.gpuslice("why", "huge", "-n", env.namespace)
    assert await env.metric("pods_without_node_request", reason="NoPool") == 2


async def test_a_gang_gets_all_its_nodes_and_keeps_the_first_meanwhile(env):
    for n in range(3):
        await env.create(f"p{n}", gpumem=15360, gang="g", gang_size=3)
    await env.asks_for(3)
    first = await env.bare_node()
    await env.keeps(first)
    await env.asks_for(2)
    await env.settled(0, 3)
    await env.keeps(first, await env.bare_node(), await env.bare_node())
    await env.settled(3, 0)


async def test_the_cap_holds_and_doctor_says_so(env):
    for n in range(6):
        await env.create(f"p{n}", gpumem=15360, spec={"nodeSelector": {"pool": "t4"}})
    assert "maxNodes of 5" in await env.told("p5", "PoolFull")
    await env.asks_for(5)
    report = await env.answer("doctor", status=None)
    assert [each["check"] for each in report["findings"]] == ["pool-full"]


async def test_placeholders_follow_a_new_leader_and_go_with_their_owner(env):
    node = await env.ready_node()
    await env.run("first", gpumem=15360)
    await env.create("second", gpumem=15360)
    await env.create("third", gpumem=15360)
    before = {each["metadata"]["uid"] for each in await env.asks_for(2)}
    await env.keeps(node)
    extender = env.cluster.processes["extender"]
    extender.kill()
    await env.delete("third")
    await env.restart_extender()
    assert {each["metadata"]["uid"] for each in await env.asks_for(1)} < before

    # As in an uninstall.
    extender.kill()
    await env.api.call("DELETE", paths.config_map(HOME, names.AUTOSCALING_CONFIG_MAP))

    async def none_is_left():
        return not await env.placeholders()

    await eventually(none_is_left)
    await manifests.create(env.api, manifests.for_autoscaling({"pools": POOLS})[:1])
    await env.restart_extender()
    await env.keeps(node)


async def test_the_extender_can_make_nothing_but_placeholders(env):
    await env.create("a", **QUARTER)
    (real,) = await env.asks_for(1)
    about = {"name": "forged", "labels": real["metadata"]["labels"]}
    (pause,) = real["spec"]["containers"]
    secret = {"name": "S", "valueFrom": {"secretKeyRef": {"name": "s", "key": "k"}}}
    await env.api.call("POST", OWN_PODS, manifest("bystander", spec={"schedulerName": "none"}))
    async with connect(await env.cluster.kubeconfig_of("gpuslice-extender")) as api:

        async def create(metadata=about, path=OWN_PODS, **spec):
            pod = {"metadata": metadata, "spec": real["spec"] | spec}
            await api.call("POST", path, pod, query={"dryRun": "All"})

        await create()
        for refused in (
            create({"name": "unlabelled", "labels": {"hami.io/webhook": "ignore"}}),
            create(path=env.pods),
            create(serviceAccountName="gpuslice-agent"),
            create(automountServiceAccountToken=True),
            create(hostPID=True),
            create(volumes=[{"name": "root", "hostPath": {"path": "/"}}]),
            create(containers=[pause | {"securityContext": {"privileged": True}}]),
            create(containers=[pause | {"env": [secret]}]),
            api.call("DELETE", paths.named(OWN_PODS, "bystander")),
        ):
            with pytest.raises(ApiError) as refusal:
                await refused
            assert refusal.value.status == 403
    await env.api.call("DELETE", paths.named(OWN_PODS, "bystander"))
