import numpy as np
import pytest

from gpuslice.gpus.allocation import IDLE, Load
from gpuslice.objects.resources import Footprint
from gpuslice.scheduling.state.table import Table
from tests.builders import inventory


def put(table, node, count=2, load=IDLE, **more):
    gpus = inventory(*[16000] * count).gpus
    table.put(node, gpus, [load] * count, Footprint(0, 0), Footprint(0, 0), **more)


def test_a_gpu_is_reserved_until_its_node_is_put_without_the_reservation():
    table = Table({})
    put(table, "a")
    put(table, "b", reserved_for=[0, 7])
    assert table.gpu_arrays().reserved_for.tolist() == [0, 0, 0, 7]
    assert table.gpu_arrays(["b"]).reserved_for.tolist() == [0, 7]
    put(table, "b")
    assert table.gpu_arrays().reserved_for.tolist() == [0, 0, 0, 0]


@pytest.mark.parametrize("sizes", [[1], [2], [4], [8], [3], [8, 4], [4, 8]])
def test_it_counts_gpus_by_node(sizes):
    table, chance = Table({}), np.random.default_rng(0)
    for number, size in enumerate(sizes * 5):
        put(table, f"n{number}", size)
    for gpus in table.gpu_arrays(), table.gpu_arrays(["n3", "n0"]), table.gpu_arrays([]):
        chosen = chance.random(len(gpus.node)) < 0.5
        counts = [chosen[gpus.of_node(n)].sum() for n in range(len(gpus.starts))]
        assert gpus.count_by_node(chosen).tolist() == counts


def test_its_totals_follow_nodes_that_change_and_leave():
    table = Table({})
    for node in "abc":
        put(table, node)
    put(table, "a", load=Load(1000, 0, 1))
    put(table, "b", 4)
    table.remove("c")
    assert (table.gpus, table.untouched) == (6, 4)


def test_nodes_are_alike_only_while_their_state_is_the_same():
    def groups():
        rows, sample_of = table.equivalent.samples()
        return sorted("".join(np.array(table.names)[sample_of == n]) for n in range(len(rows)))

    table = Table({})
    for node in "abcd":
        put(table, node)
    assert groups() == ["abcd"]
    put(table, "a", load=Load(1000, 0, 1))
    put(table, "b", reserved_for=[1, 0])
    assert groups() == ["a", "b", "cd"]
    put(table, "b", load=Load(1000, 0, 1))
    assert groups() == ["ab", "cd"]
