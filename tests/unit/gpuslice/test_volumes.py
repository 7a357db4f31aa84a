"""The nodes on which a pod's claims can be mounted."""

import msgspec
import pytest

from gpuslice.objects.volumes import PersistentVolume, PersistentVolumeClaim, StorageClass, Volumes

ZONE, REGION = "topology.kubernetes.io/zone", "topology.kubernetes.io/region"
OLD_ZONE = "failure-domain.beta.kubernetes.io/zone"
NODES = {
    "a": {ZONE: "a", REGION: "north"},
    "b": {ZONE: "b", REGION: "north"},
    "c": {ZONE: "c", REGION: "south"},
    "old-a": {OLD_ZONE: "a"},
    "bare": {},
}


def in_zones(*zones):
    term = {"matchExpressions": [{"key": ZONE, "operator": "In", "values": zones}]}
    return {"nodeAffinity": {"required": {"nodeSelectorTerms": [term]}}}


def claim(name, **spec):
    about = {"name": name, "namespace": "team", "uid": f"claim-{name}"}
    return msgspec.convert({"metadata": about, "spec": spec}, PersistentVolumeClaim)


def bind(volumes, name, labels=None, spec=None):
    about = {"name": f"pv-{name}", "uid": f"pv-{name}", "labels": labels or {}}
    volume = msgspec.convert({"metadata": about, "spec": spec or {}}, PersistentVolume)
    volumes.volumes.changed(volume)
    volumes.claims.changed(claim(name, volumeName=f"pv-{name}", storageClassName="zonal"))
    return volume


def nodes_for(volumes, *claims, namespace="team", **options):
    selectors = volumes.selectors_for(namespace, claims, **options)
    return {
        name
        for name, labels in NODES.items()
        if all(selector.selects(name, labels) for selector in selectors)
    }


@pytest.mark.parametrize(
    ("labels", "spec", "nodes"),
    [
        ({}, {}, set(NODES)),
        ({}, in_zones("a"), {"a"}),
        ({ZONE: "a"}, {}, {"a", "bare"}),
        ({ZONE: "a__c"}, {}, {"a", "c", "bare"}),
        ({OLD_ZONE: "a"}, {}, {"a", "old-a", "bare"}),
        ({ZONE: "a__c", REGION: "north"}, {}, {"a", "bare"}),
        ({REGION: "north"}, in_zones("b", "c"), {"b"}),
        ({ZONE: ""}, {}, set(NODES)),
    ],
)
def test_a_bound_volume_keeps_its_pod_where_the_scheduler_would(labels, spec, nodes):
    bind(volumes := Volumes(), "data", labels, spec)
    assert nodes_for(volumes, "data") == nodes


def test_all_of_a_pods_volumes_count_and_no_other_namespaces():
    bind(volumes := Volumes(), "data", spec=in_zones("a", "b"))
    bind(volumes, "logs", spec=in_zones("b", "c"))
    assert nodes_for(volumes, "data", "logs", "missing") == {"b"}
    assert nodes_for(volumes, "data", namespace="other") == set(NODES)


def test_the_class_of_an_unbound_claim_counts_only_if_asked_for():
    volumes = Volumes()
    allowed = [{"matchLabelExpressions": [{"key": ZONE, "values": ["c"]}]}]
    zonal = {"metadata": {"name": "zonal"}, "allowedTopologies": allowed}
    volumes.classes.changed(msgspec.convert(zonal, StorageClass))
    volumes.claims.changed(claim("data", storageClassName="zonal"))
    assert nodes_for(volumes, "data") == set(NODES)
    assert nodes_for(volumes, "data", with_unbound=True) == {"c"}
    bind(volumes, "data", spec=in_zones("a"))
    assert nodes_for(volumes, "data", with_unbound=True) == {"a"}


def test_what_is_deleted_or_loses_its_zone_is_forgotten():
    volumes = Volumes()
    bound = {name: bind(volumes, name, {ZONE: "a"}) for name in ("gone", "unseen", "freed", "kept")}
    volumes.volumes.deleted(bound["gone"])
    volumes.claims.listed({"claim-gone", "claim-freed", "claim-kept"})
    bind(volumes, "freed")
    assert [name for name in bound if volumes.selectors_for("team", [name])] == ["kept"]
