"""Dynamic MIG in fleet files and GPUNodes, and the check for overlaps that other tests rely on."""

import json

import msgspec
import pytest

from benchmarks.recount import count
from gpuslice.autoscaling.pools import Pools
from gpuslice.gpus.inventory import GPUNode, UnreadableInventory
from gpuslice.simulation.fleet import Fleet, simulated_gpus
from tests.builders import manifest, quota
from tests.mig import WHOLE_MIB, h100s
from tests.unit.gpuslice_cli.test_teams import findings_of

GPU = {"vendor": "nvidia", "model": "H100", "memoryMiB": 81920, "isolation": "dynamic-mig"}


def gpus_of(mode="shares", **fields):
    fleet = msgspec.convert({"nodes": [{"name": "a", "mode": mode, "gpus": [GPU | fields]}]}, Fleet)
    return simulated_gpus(fleet.nodes[0].gpus)


def stored(spec):
    return msgspec.convert({"metadata": {"name": "a"}, "spec": msgspec.to_builtins(spec)}, GPUNode)


@pytest.mark.parametrize("model", ["A100", "NVIDIA A100-SXM4-40GB", " nvidia h100 PCIe", "H100NVL"])
def test_models_as_people_write_them(model):
    gpus = gpus_of(model=model, memoryMiB=40960, isolation=" Dynamic-MIG")
    assert (len(gpus), gpus[0].id, gpus[-1].id) == (18, "gpu-0/1g.5gb@6-6", "gpu-0/7g.40gb@0-7")


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"model": "Tesla T4"}, "needs an NVIDIA A100 or H100.*'Tesla T4'"),
        ({"model": "RTX A1000"}, "needs an NVIDIA A100 or H100"),
        ({"vendor": "amd"}, "the vendor is amd"),
        ({"memoryMiB": 80}, "memoryMiB is 80"),
        ({"memoryMiB": 5120}, "memoryMiB is 5120; with dynamic-mig"),
        ({"count": 33}, "at most 32 GPUs"),
        ({"mode": "dra"}, "needs the mode shares"),
    ],
)
def test_what_a_fleet_file_cannot_have(fields, cause):
    with pytest.raises(msgspec.ValidationError, match=cause):
        gpus_of(**fields)


def test_a_pool_refuses_it():
    with pytest.raises(ValueError, match="pool a: a pool cannot have isolation dynamic-mig"):
        Pools({"pools": {"a": {"nodeSelector": {"a": "b"}, "gpus": [GPU]}}})


def test_a_reader_of_cards_alone_sees_no_placement():
    spec = (inventory := h100s(32)).spec()
    assert spec["cards"] == ()
    assert stored(spec).inventory() == inventory


def test_a_placement_that_is_listed_twice_spoils_the_object():
    spec = h100s().spec()
    with pytest.raises(UnreadableInventory, match="same id"):
        stored(spec | {"migPlacements": spec["migPlacements"] * 2}).inventory()


@pytest.mark.parametrize(
    ("one", "other", "is_overbooked"),
    [
        ("gpu-0/3g.40gb@4-7", "gpu-0/1g.10gb@6-6", True),
        ("gpu-0/1g.10gb@6-6", "gpu-0/1g.10gb@6-6", True),
        ("gpu-0/3g.40gb@4-7", "gpu-0/4g.40gb@0-3", False),
        ("gpu-0/3g.40gb@4-7", "gpu-1/3g.40gb@4-7", False),
    ],
)
def test_the_recount_sees_an_overlap(one, other, is_overbooked):
    def holding(gpu):
        record = {"containers": {"app": [{"gpu": gpu, "memoryMiB": 1, "cores": 100}]}}
        return manifest(allocation=json.dumps(record), spec={"nodeName": "a"})

    node = {"metadata": {"name": "a"}, "spec": msgspec.to_builtins(h100s(2).spec())}
    assert bool(count([node], [holding(one), holding(other)]).overbooked()) == is_overbooked


@pytest.mark.parametrize(("amount", "most"), [("gpumem", WHOLE_MIB), ("gpucores", 700)])
def test_doctor_adds_up_what_can_be_allocated_at_once(amount, most):
    def findings(guaranteed):
        return findings_of([quota(**{amount: guaranteed})], [h100s()])

    assert (len(findings(most)), len(findings(most + 1))) == (0, 1)
