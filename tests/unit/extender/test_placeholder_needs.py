"""A placeholder asks for a node that can run all of its pods."""

import msgspec
import pytest

from extender.autoscaling.planning.placeholders import changes_for
from gpuslice.objects.node import NodeLimits
from gpuslice.objects.pod import Pod, Port
from tests.unit.extender.pools import stored
from tests.unit.extender.test_scale_up import REQUIRED, Scaling, affinity, pool
from tests.unit.gpuslice.test_volumes import ZONE, bind, in_zones

HOST = "kubernetes.io/hostname"
DISK, NIC = "ephemeral-storage", "rdma/hca"


def submit(scaling, count, requests, **asks):
    pods = scaling.submit(count, gpumem=1000, **asks)
    for pod in pods:
        pod.spec.containers[0].resources.requests |= requests
    return pods


def amounts(scaling, name):
    resources = (spec["containers"][0]["resources"] for spec in scaling.specs())
    return sorted(resource["requests"].get(name, "") for resource in resources)


def zones(scaling):
    """For each placeholder, the zones whose nodes it would accept."""
    selectors = (node.constraints for node in scaling.plan().wanted)
    return sorted(
        "".join(
            zone
            for zone in "abc"
            if rules.admit("new", rules.selector | {ZONE: zone}, NodeLimits((), {}))
        )
        for rules in selectors
    )


@pytest.mark.parametrize(
    ("resources", "requests", "name", "asked"),
    [
        ({}, {DISK: "200Gi"}, DISK, ["614400Mi"]),
        ({DISK: "450Gi"}, {DISK: "200Gi"}, DISK, ["204800Mi", "409600Mi"]),
        ({NIC: "1"}, {NIC: "1"}, NIC, ["1", "1", "1"]),
        (
            {"hugepages-1Gi": "4Gi"},
            {"hugepages-1Gi": "2Gi"},
            "hugepages-1Gi",
            ["2147483648", "4294967296"],
        ),
        ({"pods": "2"}, {"cpu": "1"}, "cpu", ["1000m", "2000m"]),
        ({DISK: "100Gi"}, {DISK: "200Gi"}, DISK, []),
    ],
)
def test_every_resource_is_added_up_within_what_the_pool_has(resources, requests, name, asked):
    submit(scaling := Scaling(pool(resources=resources)), 3, requests)
    assert amounts(scaling, name) == asked


def test_a_runtimes_overhead_counts():
    submit(scaling := Scaling(), 2, {"cpu": "1"}, spec={"overhead": {"cpu": "250m"}})
    assert amounts(scaling, "cpu") == ["2500m"]


def test_a_device_goes_to_the_pool_that_has_it():
    scaling = Scaling(pool("small") | pool("large", 80000, resources={NIC: "4"}))
    submit(scaling, 1, {NIC: "1"})
    assert [node.pool for node in scaling.plan().wanted] == ["large"]


def test_a_device_that_no_pool_states_holds_back_no_other_pod():
    submit(scaling := Scaling(), 1, {NIC: "1"})
    submit(scaling, 1, {}, namespace="other")
    assert amounts(scaling, NIC) == ["", "1"]


def test_a_gang_does_not_count_on_a_node_that_lacks_its_device():
    scaling = Scaling(pool(resources={NIC: "1"}))
    scaling.add_node("fixed", 1000, labels={})
    submit(scaling, 2, {NIC: "1"}, gang="g", gang_size=2)
    assert amounts(scaling, NIC) == ["1", "1"]


def test_a_placeholder_is_replaced_when_a_pod_needs_another_resource():
    submit(scaling := Scaling(), 1, {})
    present = msgspec.convert(changes_for(scaling.plan(), scaling.pools, [], ()).created, list[Pod])
    submit(scaling, 1, {DISK: "200Gi"})
    scaling.plan()
    changes = changes_for(scaling.plan(60), scaling.pools, present, ())
    assert (changes.withdrawn, len(changes.created)) == (present, 1)


def with_volumes(scaling, *claims, spec=None):
    volumes = [{"name": name, "persistentVolumeClaim": {"claimName": name}} for name in claims]
    submit(scaling, 1, {}, namespace="team", spec={"volumes": volumes, **(spec or {})})


@pytest.mark.parametrize(
    ("claims", "spec", "asked"),
    [
        (["ab"], {}, ["ab"]),
        (["ab", "bc"], {}, ["b"]),
        (["ab", "labelled-a"], {}, ["a"]),
        (["ab"], affinity([(ZONE, "NotIn", ["a"])]), ["b"]),
        (["bc"], affinity([(ZONE, "In", ["a"])], [(ZONE, "In", ["c"])]), ["c"]),
        (["bc"], affinity([(ZONE, "In", ["a"])]), []),
        (["bc", "labelled-a"], {}, []),
    ],
)
def test_the_node_is_where_all_of_the_pods_volumes_are(claims, spec, asked):
    volumes = (scaling := Scaling()).placer.facts.volumes
    for name in ("ab", "bc"):
        bind(volumes, name, spec=in_zones(*name))
    bind(volumes, "labelled-a", {ZONE: "a"})
    with_volumes(scaling, *claims, spec=spec)
    assert zones(scaling) == asked
    assert scaling.reasons() == ([] if asked else ["NoPool"])


def test_a_volume_that_is_bound_later_chooses_the_pool():
    zonal = {zone: pool(zone, nodeSelector={ZONE: zone})[zone] for zone in "ab"}
    with_volumes(scaling := Scaling(zonal), "data")
    assert [node.pool for node in scaling.plan().wanted] == ["a"]
    bind(scaling.placer.facts.volumes, "data", {ZONE: "b"})
    assert [node.pool for node in scaling.plan().wanted] == ["b"]


@pytest.mark.parametrize(
    ("other", "nodes"),
    [
        (Port(host_port=80), 2),
        (Port(host_port=80, host_ip="10.0.0.1"), 2),
        (Port(host_port=80, protocol="UDP"), 1),
        (Port(host_port=81), 1),
    ],
)
def test_only_ports_that_clash_take_another_node_in_any_namespace(other, nodes):
    scaling = Scaling()
    for namespace, port in (("one", Port(host_port=80)), ("other", other)):
        (pod,) = submit(scaling, 1, {}, namespace=namespace)
        pod.spec.containers[0].ports = [port]
    ports = [spec["containers"][0]["ports"] for spec in scaling.specs()]
    assert len(ports) == nodes
    assert sorted(port["hostPort"] for own in ports for port in own) == [80, other.host_port]


def rule(kind, key, app):
    term = {"topologyKey": key, "labelSelector": {"matchLabels": {"app": app}}}
    return {"affinity": {kind: {REQUIRED: [term]}}}


@pytest.mark.parametrize("order", [1, -1])
def test_a_pod_shares_a_node_with_all_but_those_that_it_avoids(order):
    scaling = Scaling()
    for owner, spec in [("shy", rule("podAntiAffinity", HOST, "loud")), ("loud", {})][::order]:
        submit(scaling, 2, {}, owner=owner, spec=spec)
    submit(scaling, 1, {}, owner="quiet")
    owners = [[demand.owner for demand in node.pods] for node in scaling.plan().wanted]
    first, second = ["test/shy", "test/loud"][::order]
    assert owners == [[first, first, "test/quiet"], [second, second]]


SPREAD = {
    "whenUnsatisfiable": "DoNotSchedule",
    "topologyKey": ZONE,
    "labelSelector": {"matchLabels": {"app": "web"}},
}


@pytest.mark.parametrize(
    ("running", "its_spec", "spec", "asked"),
    [
        ("db", {}, rule("podAffinity", ZONE, "db"), "a"),
        ("db", {}, rule("podAffinity", ZONE, "web"), "abc"),
        ("db", {}, rule("podAntiAffinity", ZONE, "db"), "bc"),
        ("db", {}, rule("podAntiAffinity", HOST, "db"), "abc"),
        ("db", rule("podAntiAffinity", ZONE, "web"), {}, "bc"),
        ("web", {}, {"topologySpreadConstraints": [SPREAD]}, "bc"),
        ("web", {}, {"topologySpreadConstraints": [SPREAD | {"maxSkew": 2}]}, "abc"),
    ],
)
def test_the_node_is_in_a_zone_that_the_running_pods_leave(running, its_spec, spec, asked):
    scaling = Scaling()
    for zone in "ab":
        scaling.add_node(zone, labels={ZONE: zone, HOST: zone})
    scaling.placer.facts.put_pod(stored(running, spec=its_spec | {"nodeName": "a"}))
    submit(scaling, 1, {}, owner="web", spec=spec)
    assert zones(scaling) == [asked]


@pytest.mark.parametrize(("kind", "asked"), [("podAffinity", "b"), ("podAntiAffinity", "ac")])
def test_later_replicas_keep_their_rule_towards_a_node_that_is_starting(kind, asked):
    scaling = Scaling()
    scaling.submit(2, gpumem=10000, owner="web", spec=rule(kind, ZONE, "web"))
    assert zones(scaling) == ["abc", "abc"]
    scaling.add_node("first", labels={"pool": "p", ZONE: "b"})
    scaling.plan(1, landed={"first"})
    assert zones(scaling) == [asked]
