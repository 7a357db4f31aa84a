"""gpuslice simulate, on a small made-up workload."""

import csv
import json
import random
import subprocess
import sys
from collections import Counter
from pathlib import Path
from xml.etree import ElementTree

import pytest

NODES = {
    f"n{n}": (32000 * (1 + n % 3), 262144, (2, 8)[n % 2], ("T4", "A10")[n % 2]) for n in range(12)
}
GPUS = sum(node[2] for node in NODES.values())


@pytest.fixture
def simulate(tmp_path):
    chance = random.Random(1)
    shapes = [
        (0, 0, ""),
        (1, 250, ""),
        (1, 470, "T4"),
        (1, 333, "T4|A10"),
        (1, 1000, ""),
        (4, 1000, ""),
    ]
    with (tmp_path / "nodes.csv").open("w") as nodes, (tmp_path / "pods.csv").open("w") as pods:
        csv.writer(nodes).writerows(
            [
                ["sn", "cpu_milli", "memory_mib", "gpu", "model"],
                *([k, *v] for k, v in NODES.items()),
            ]
        )
        print(
            "name,cpu_milli,memory_mib,num_gpu,gpu_milli,gpu_spec,creation_time,deletion_time",
            file=pods,
        )
        for n in range(40):
            csv.writer(pods).writerow(
                [f"p{n}", chance.choice([2000, 8000]), 16384, *shapes[n % 6], n, n + 1]
            )

    def run(*arguments, status=0):
        command = [Path(sys.executable).with_name("gpuslice"), "simulate", "--nodes=nodes.csv"]
        done = subprocess.run(
            [*command, "--pods=pods.csv", *arguments], cwd=tmp_path, capture_output=True, text=True
        )
        assert done.returncode == status, done.stderr
        return done.stdout + done.stderr

    return run


@pytest.mark.parametrize("policy", ["packed", "binpack", "spread", "BestFit", "fgd"])
def test_the_placements_bear_out_the_figures(simulate, tmp_path, policy):
    result = json.loads(simulate("--json", f"--policy={policy}", "--placements=placed.csv"))
    assert list(result["allocated_percent"]) == ["100", "130"]
    with (tmp_path / "placed.csv").open() as file:
        rows = list(csv.DictReader(file))
    assert ",".join(rows[0]) == "pod,node,gpus,gpu_milli,cpu_milli,memory_mib,gpu_spec"
    assert (len(rows), sum(not row["node"] for row in rows)) == (result["pods"], result["failed"])
    gpus, cpu, ram = Counter(), Counter(), Counter()
    for row in filter(lambda row: row["node"], rows):
        *_, count, model = NODES[row["node"]]
        assert not row["gpu_spec"] or model in row["gpu_spec"].split("|")
        cpu[row["node"]] += int(row["cpu_milli"])
        ram[row["node"]] += int(row["memory_mib"])
        for gpu in filter(None, row["gpus"].split("|")):
            assert int(gpu) < count
            gpus[row["node"], gpu] += int(row["gpu_milli"])
    assert max(gpus.values()) <= 1000
    assert all(cpu[name] <= node[0] and ram[name] <= node[1] for name, node in NODES.items())
    assert result["peak_allocated_percent"] == pytest.approx(gpus.total() / GPUS / 10, abs=0.001)
    assert result["peak_allocated_percent"] > 50


def test_a_seed_repeats_a_run(simulate):
    assert simulate("--json", "--seed=1") == simulate("--json", "--seed=1", "--load=130%")
    assert (
        json.loads(simulate("--json"))["curve"]
        != json.loads(simulate("--json", "--seed=1"))["curve"]
    )


def test_policies_are_compared_and_drawn(simulate, tmp_path):
    shown = simulate("--policy=packed,fgd", "--plot=load.svg")
    assert shown.split("\n")[0].split()[-2:] == ["packed", "fgd"]
    assert "Allocated at 130% load" in shown
    assert len(ElementTree.parse(tmp_path / "load.svg").findall("{*}polyline")) == 2


def test_departures_give_gpus_back(simulate):
    result = json.loads(simulate("--json", "--departures", "--load=0.3", "--policy=binpack"))
    assert result["pods"] > 2000
    assert 25 < result["steady_allocated_percent"] <= 30
    result = json.loads(simulate("--json", "--timeline"))
    assert (result["pods"], result["failed"], result["peak_gpus_in_use"]) == (40, 0, 4)


@pytest.mark.parametrize(
    ("argument", "status", "cause"),
    [
        ("--load=130", 2, "130%"),
        ("--policy=tight", 2, "none of"),
        ("--placements=pods.csv", 2, "overwritten"),
        ("--pods=nodes.csv", 1, "the header lacks name, num_gpu, gpu_milli"),
        ("--nodes=missing.csv", 1, "cannot read missing.csv"),
    ],
)
def test_refusals(simulate, argument, status, cause):
    assert cause in simulate(argument, status=status)


def test_sizes_reach_the_placements(simulate, tmp_path):
    (tmp_path / "nodes.csv").write_text(
        "sn,cpu_milli,memory_mib,gpu,gpu_memory_mib\n"
        "small,8000,8000,1,16000\nlarge,8000,8000,1,80000"
    )
    (tmp_path / "pods.csv").write_text(
        "name,cpu_milli,memory_mib,num_gpu,gpu_memory_mib,creation_time\np,1000,1024,1,48000,0"
    )
    result = json.loads(simulate("--json", "--timeline", "--placements=placed.csv"))
    assert result["peak_allocated_percent"] == 50
    with (tmp_path / "placed.csv").open() as file:
        (row,) = csv.DictReader(file)
    assert (row["node"], row["gpu_memory_mib"]) == ("large", "48000")
