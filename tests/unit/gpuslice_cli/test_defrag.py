"""The plan of gpuslice defrag."""

import itertools
import random
from collections import Counter

import pytest

from gpuslice.gpus.allocation import Load
from gpuslice.objects.node import NodeLimits, Taint
from gpuslice.objects.node_rules import NodeConstraints
from gpuslice.requests.parsing import read_request
from gpuslice_cli.defrag.planning import plan_defrag
from gpuslice_cli.defrag.room import FleetNode, Occupant, Place
from tests.builders import inventory, pod
from tests.seeds import seeds

_uids = itertools.count()


def node(name, gpus=1, taints=(), cpu=0):
    limits = NodeLimits(taints, {"cpu": 8000})
    return FleetNode(name, inventory(*[10000] * gpus).cards, {"name": name}, limits, {"cpu": cpu})


def on(name, mib, *gpus, cores=0, is_movable=True, **fields):
    ids = [f"gpu-{n}" for n in gpus or [0]]
    request = read_request(pod(gpumem=mib, gpucores=cores, gpus=len(ids))) if is_movable else None
    return Occupant(
        str(next(_uids)), Place(name, dict.fromkeys(ids, Load(mib, cores, 1))), request, **fields
    )


def moves_of(nodes, pods, most=100):
    return [(each.pod.place.node, each.to.node) for each in plan_defrag(nodes, pods, most).moves]


def test_each_pod_moves_once_and_straight_to_where_it_stays():
    pods = [on("a", 1000), on("b", 2000), on("c", 3000), on("d", 4000)]
    plan = plan_defrag([node(name) for name in "abcde"], pods, 100)
    assert (len(plan.moves), plan.gpus_freed, plan.nodes_freed) == (3, 3, ["a", "b", "c"])
    assert {each.to.node for each in plan.moves} == {"d"}


def test_a_whole_gpu_moves_if_that_frees_a_node():
    nodes = [node("a", 2), node("b", 2), node("empty", 2)]
    plan = plan_defrag(nodes, [on("a", 10000), on("b", 10000, is_movable=False)], 100)
    assert (len(plan.moves), plan.gpus_freed, plan.nodes_freed) == (1, 0, ["a"])


@pytest.mark.parametrize(
    ("target", "mover"),
    [
        (node("b", taints=(Taint("t", effect="NoSchedule"),)), {}),
        (node("b", cpu=7500), {"node_requests": {"cpu": 1000}}),
        (node("b"), {"node_requests": {"example.com/fpga": 1}}),
        (node("b"), {"constraints": NodeConstraints({"name": "a"})}),
        (node("b"), {"stays_on_its_node": True}),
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
                    node_requests={"cpu": asked},
                )
            )
    plan = plan_defrag([node(name, n, cpu=cpu[name]) for name, n in counts.items()], pods, 100)

    places = {each: each.place for each in pods}
    before = {(place.node, gpu) for place in places.values() for gpu in place.loads}
    assert len({move.pod for move in plan.moves}) == len(plan.moves)
    for move in plan.moves:
        assert move.pod.request
        assert sorted(move.to.loads.values(), key=str) == sorted(
            move.pod.place.loads.values(), key=str
        )
        places[move.pod] = move.to
        cpu[move.to.node] += move.pod.node_requests["cpu"] * (move.to.node != move.pod.place.node)
        for gpu, load in move.to.loads.items():
            taken.update(
                {
                    (move.to.node, gpu, "mib"): load.memory_mib,
                    (move.to.node, gpu, "cores"): load.cores * 100,
                }
            )
    after = {(place.node, gpu) for place in places.values() for gpu in place.loads}
    assert max(taken.values()) <= 10000
    assert max(cpu.values()) <= 8000
    assert plan.gpus_freed == len(before) - len(after) >= 0
    assert set(plan.nodes_freed) == {name for name, _ in before} - {name for name, _ in after}
    assert bool(plan.moves) == bool(plan.gpus_freed or plan.nodes_freed)
