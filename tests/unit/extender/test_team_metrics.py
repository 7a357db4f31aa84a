"""What the metrics say of the tree, and of what each namespace borrows."""

import pytest

from extender.metrics.teams import TeamMetrics
from gpuslice.teams.entitlements import Entitlement
from gpuslice.teams.guarantees import Guarantee
from tests.builders import inventory, make_gpu
from tests.unit.extender.teams import TeamCluster


def values(metrics, name, *labels):
    (family,) = (family for family in metrics.collect() if family.name == f"gpuslice_{name}")
    return {tuple(map(sample.labels.get, labels)): sample.value for sample in family.samples}


def test_a_namespace_borrows_what_is_above_the_nearest_guarantee_for_that_model():
    cluster = TeamCluster(
        a=inventory(make_gpu(10000, model="H100")), b=inventory(make_gpu(10000, model="Tesla T4"))
    )
    for namespace in ("vision", "speech", "weighted", "outsider"):
        for node in "ab":
            cluster.add(namespace, on=[node], gpumem=2000)
    cluster.schedule()
    for namespace, stated in {
        "research": Entitlement({"": Guarantee(6000)}),
        "vision": Entitlement({"h100": Guarantee(1000)}, parent="research"),
        "speech": Entitlement({"": Guarantee(4000)}, parent="research"),
        "weighted": Entitlement(weight=2),
    }.items():
        cluster.placer.ledger.teams.set_entitlement(namespace, stated)
    (metrics := TeamMetrics(cluster.placer)).snapshot(leads=True)
    labels = "department", "namespace", "model"
    held = values(metrics, "namespace_allocated_ratio", *labels)
    assert list(held.values()) == pytest.approx([0.1] * 8)
    borrowed = values(metrics, "namespace_borrowed_ratio", *labels)
    assert {key: part / held[key] for key, part in borrowed.items() if part} == pytest.approx(
        {
            ("research", "vision", "H100"): 0.5,
            ("research", "vision", "Tesla T4"): 0.25,
            ("weighted", "weighted", "H100"): 1,
            ("weighted", "weighted", "Tesla T4"): 1,
        }
    )
    assert values(metrics, "borrowed_memory_bytes", "namespace")["weighted",] == 4000 << 20
    assert values(metrics, "team_allocated_ratio", "namespace")["research",] == pytest.approx(0.4)
    metrics.snapshot(leads=False)
    assert not values(metrics, "namespace_allocated_ratio")
