import random

import msgspec
import pytest

from gpuslice.objects.names import GUARANTEED_GPUMEM
from gpuslice.teams.entitlements import entitlement_in
from gpuslice.teams.quota import ResourceQuota, fault_of, limits_of
from tests.builders import inventory, make_gpu, pod
from tests.seeds import seeds
from tests.unit.extender.cluster import Cluster

MEMORY = "limits.gpuslice.io/gpumem"


def limits(hard):
    content = {"metadata": {"name": "team"}, "spec": {"hard": hard}}
    return limits_of(msgspec.convert(content, ResourceQuota))


@pytest.mark.parametrize(
    ("stored", "mib"),
    [("0", 0), ("30001", 30001), ("30k", 30000), ("2M", 2_000_000), ("512Mi", 512),
     ("80Gi", 81920), ("1Ti", 1 << 20), ("80G", 76293)],
)  # fmt: skip
def test_memory_as_the_api_server_stores_it(stored, mib):
    (limit,) = limits({MEMORY: stored, "limits.memory": "1Gi", "requests.gpuslice.io/share": "9"})
    assert limit.most == mib


def quota_with(hard=None, guarantee=None):
    about = {"annotations": {GUARANTEED_GPUMEM: guarantee} if guarantee else {}}
    return msgspec.convert({"metadata": about, "spec": {"hard": hard or {}}}, ResourceQuota)


@pytest.mark.parametrize(
    "text", ["30k", "2000000", "512Mi", "0.5Gi", "160Gi", "80G", "1500M", "2T"]
)
def test_a_guarantee_means_what_the_same_ceiling_does(text):
    quota = quota_with({MEMORY: text}, text)
    (limit,) = limits_of(quota)
    assert entitlement_in([quota]).guarantees[""].memory_mib == pytest.approx(limit.most, abs=1)
    assert fault_of(quota) == ""


@pytest.mark.parametrize("text", ["2M", "2000k", "2e6"])
def test_a_guarantee_that_would_differ_from_the_same_ceiling_is_refused(text):
    guarantees, _, _, (slip,) = entitlement_in([quota_with(guarantee=text)])
    assert not guarantees
    assert "read as 2 MiB or, like a ceiling, as 2000000 MiB" in slip.cause


@pytest.mark.parametrize(
    ("quota", "fault"),
    [
        (quota_with({MEMORY: "160"}), "counts as 160 MiB. For GiB, write 160Gi"),
        (quota_with(guarantee="160"), "guaranteed-gpumem has no unit"),
        (quota_with({"limits.gpuslice.io/gpucores": "500m"}), "not whole, so it counts as 0"),
    ],
)
def test_an_amount_in_the_wrong_unit_is_named(quota, fault):
    assert fault in fault_of(quota)


@pytest.mark.parametrize("seed", seeds(10, quick=4))
def test_a_pod_is_held_exactly_when_some_kind_of_gpu_keeps_it_within_all_quotas(seed):
    chance, sizes = random.Random(seed), {"green": 40000, "red": 16000}
    cluster = Cluster(
        green=inventory(*[make_gpu(40000)] * 64),
        red=inventory(*[make_gpu(16000, vendor="amd")] * 64),
    )
    hard = {MEMORY: "90000", "limits.nvidia.com/gpumem": "50000", "limits.amd.com/gpu": "5"}
    cluster.placer.ledger.teams.set_limits("test", limits(hard))
    held, refusals = {}, 0

    def is_within(charges):
        def total(place, nodes):
            return sum(each[place] for each in charges if each[0] in nodes)

        return total(1, sizes) <= 90000 and total(1, ["green"]) <= 50000 and total(2, ["red"]) <= 5

    for _ in range(100):
        percent, gpus = chance.choice([10, 25, 50]), chance.choice([1, 1, 2, 3])
        charges = {n: (n, size * percent // 100 * gpus, gpus) for n, size in sizes.items()}
        asking = pod(gpumem=f"{percent}%", gpus=gpus)
        nodes = cluster.filter(asking).nodes
        assert set(nodes) == {n for n in sizes if is_within([*held.values(), charges[n]])}
        if nodes:
            held[asking.metadata.uid] = charges[nodes[0]]
        else:
            refusals += 1
            gone = chance.choice([*held])
            del held[gone]
            cluster.placer.forget(gone)
    assert refusals
