"""The plan of gpuslice defrag."""

import random
from collections import Counter

import msgspec
import pytest

from gpuslice.gpus.allocation import Allocation, Grant
from gpuslice.objects import names
from gpuslice.objects.node import Node
from gpuslice.objects.node_rules import PodWithRules
from gpuslice.objects.resources import requests_of
from gpuslice.scheduling.actions import defrag
from gpuslice.scheduling.loading import add_holds, state_of
from gpuslice.scheduling.overview import overview_later
from gpuslice.scheduling.transaction import Snapshot
from tests.builders import container, inventory, manifest, pod
from tests.seeds import seeds
from tests.unit.extender.cluster import ServedCluster


def node(name, gpus=1, taints=(), cpu=8000, **others):
    allocatable = {"cpu": f"{cpu}m", "pods": "99", **others}
    about = {"name": name, "labels": {"name": name}}
    content = {
        "metadata": about,
        "spec": {"taints": taints},
        "status": {"allocatable": allocatable},
    }
    return msgspec.convert(content, Node), inventory(*[10000] * gpus)


def on(name, mib, *gpus, cores=0, is_movable=True, is_leaving=False, requests=None, spec=None):
    grants = [Grant(gpu=f"gpu-{n}", memory_mib=mib, cores=cores) for n in gpus or [0]]
    app = container(resources={"requests": requests or {}})
    content = manifest(
        annotations={names.ALLOCATION: Allocation(1, {"app": grants}).encode()},
        spec={"nodeName": name, "containers": [app]} | (spec or {}),
        gpumem=mib,
        gpucores=cores,
        gpus=len(grants),
        movable=str(is_movable).lower(),
    )
    uid = pod().metadata.uid
    content["metadata"] |= {"name": uid, "uid": uid, "ownerReferences": [{"controller": True}]}
    if is_leaving:
        content["metadata"]["deletionTimestamp"] = "2026-01-01T00:00:00Z"
    return msgspec.convert(content, PodWithRules)


def plan_defrag(nodes, pods, most, overview=()):
    state = state_of(pods, [described for described, _ in nodes])
    for described, gpus in nodes:
        state.ledger.set_inventory(described.metadata.name, gpus)
    add_holds(state, overview)
    obstacles = defrag.obstacles_to_defrag(state, pods, 0)
    movable = [bound for bound in pods if obstacles.get(bound.metadata.uid) == ""]
    return defrag.plan_defrag(Snapshot(state), movable, most)


def moves_of(nodes, pods, overview=()):
    return [(at.node, to.node) for at, to, _ in plan_defrag(nodes, pods, 100, overview).moves]


def test_each_pod_moves_once_and_straight_to_where_it_stays():
    pods = [on("a", 1000), on("b", 2000), on("c", 3000), on("d", 4000)]
    plan = plan_defrag([node(name) for name in "abcde"], pods, 100)
    assert (len(plan.moves), plan.gpus_freed, plan.nodes_freed) == (3, 3, ["a", "b", "c"])
    assert {planned.move.node for planned in plan.moves} == {"d"}


def test_a_whole_gpu_moves_if_that_frees_a_node():
    nodes = [node("a", 2), node("b", 2), node("empty", 2)]
    plan = plan_defrag(nodes, [on("a", 10000), on("b", 10000, is_movable=False)], 100)
    assert (len(plan.moves), plan.gpus_freed, plan.nodes_freed) == (1, 0, ["a"])


@pytest.mark.parametrize(
    ("target", "mover"),
    [
        (node("b", taints=[{"key": "t", "effect": "NoSchedule"}]), {}),
        (node("b", cpu=500), {"requests": {"cpu": "1"}}),
        (node("b"), {"requests": {"example.com/fpga": 1}}),
        (node("b"), {"spec": {"nodeSelector": {"name": "a"}}}),
        (node("b"), {"spec": {"volumes": [{"persistentVolumeClaim": {"claimName": "data"}}]}}),
        (node("b"), {"cores": 60}),
    ],
)
def test_a_pod_goes_only_where_it_may_run(target, mover):
    staying = on("b", 1000, cores=50, is_movable=False)
    assert moves_of([node("a"), target], [on("a", 1000, **mover), staying]) == []
    assert moves_of([node("a"), node("b")], [on("a", 1000), staying]) == [("a", "b")]


def test_nothing_moves_in_vain_or_onto_room_that_is_not_free_yet():
    nodes = [node("a"), node("b")]
    assert (
        moves_of(
            nodes, [on("a", 1000), on("a", 1000, is_movable=False), on("b", 1000, is_movable=False)]
        )
        == []
    )
    pinned = on("b", 1000, is_movable=False)
    assert (
        moves_of(nodes, [on("a", 5000), pinned, on("b", 5000, is_movable=False, is_leaving=True)])
        == []
    )
    assert plan_defrag([], [], 100).moves == []


def test_the_moves_together_take_no_more_of_a_resource_than_the_node_has():
    fpga = {"example.com/fpga": 1}
    pods = [on(name, 1000, requests=fpga) for name in "ab"] + [on("c", 5000, is_movable=False)]
    assert moves_of([node(name, **fpga) for name in "abc"], pods) == [("a", "c")]


@pytest.mark.parametrize("kept", ["nothing", "room", "gpu"])
def test_nothing_moves_onto_what_the_extender_keeps_for_a_pending_pod(kept):
    nodes, pods = [node("a"), node("b")], [on("a", 3000), on("b", 4000, is_movable=False)]
    extender = ServedCluster(b=inventory(10000))
    extender.placer.observe(pods[1])
    if kept == "room":
        assert extender.filter(pod(gpumem=4000)).nodes == ["b"]
    elif kept == "gpu":
        extender.placer.records.reserve_gpus(
            extender.pending(pod(gpus=1)).metadata.uid, {"b": ("gpu-0",)}
        )
    moves = moves_of(nodes, pods, overview_later(extender.placer)())
    assert moves == ([("a", "b")] if kept == "nothing" else [])


def test_a_plan_stops_at_its_limit():
    plan = plan_defrag([node(name) for name in "abc"], [on(name, 1000) for name in "abc"], 1)
    assert (len(plan.moves), plan.is_cut_short) == (1, True)


@pytest.mark.parametrize("seed", seeds(40, quick=10))
def test_all_moves_fit_at_once_and_free_what_the_plan_says(seed):
    chance = random.Random(seed)
    counts = {f"n{n}": chance.choice([1, 2, 4]) for n in range(8)}
    pods, taken, cpu = [], Counter(), Counter()
    for name in chance.choices(list(counts), k=30):
        gpus = chance.sample(range(counts[name]), min(chance.choice([1, 1, 1, 2]), counts[name]))
        mib, cores, asked = (
            chance.randrange(500, 6000),
            chance.choice([0, 30]),
            chance.choice([1000, 3000]),
        )
        amounts = Counter(
            {
                (name, f"gpu-{n}", kind): amount
                for n in gpus
                for kind, amount in (("mib", mib), ("cores", cores * 100))
            }
        )
        if max((taken + amounts).values()) <= 10000 and cpu[name] + asked <= 8000:
            taken, cpu[name] = taken + amounts, cpu[name] + asked
            pods.append(
                on(
                    name,
                    mib,
                    *gpus,
                    cores=cores,
                    is_movable=chance.random() < 0.9,
                    requests={"cpu": f"{asked}m"},
                )
            )
    plan = plan_defrag([node(name, n) for name, n in counts.items()], pods, 100)

    by_uid, ledger = {bound.metadata.uid: bound for bound in pods}, state_of(pods).ledger
    places = {uid: ledger.assignment(uid) for uid in by_uid}
    before = {(place.node, gpu) for place in places.values() for gpu in place.loads}
    assert len({move.uid for _, move, _ in plan.moves}) == len(plan.moves)
    for _, move, _ in plan.moves:
        moved, source = by_uid[move.uid], places[move.uid]
        assert moved.metadata.annotations[names.MOVABLE_POD] == "true"
        assert sorted(move.loads.values(), key=str) == sorted(source.loads.values(), key=str)
        places[move.uid] = move
        if move.node != source.node:
            cpu[move.node] += requests_of(moved)["cpu"]
        for gpu, load in move.loads.items():
            taken.update(
                {
                    (move.node, gpu, "mib"): load.memory_mib,
                    (move.node, gpu, "cores"): load.cores * 100,
                }
            )
    after = {(place.node, gpu) for place in places.values() for gpu in place.loads}
    assert max(taken.values()) <= 10000
    assert max(cpu.values()) <= 8000
    assert plan.gpus_freed == len(before) - len(after) >= 0
    assert set(plan.nodes_freed) == {name for name, _ in before} - {name for name, _ in after}
    assert bool(plan.moves) == bool(plan.gpus_freed or plan.nodes_freed)
