"""MIG instances and AMD partitions."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from gpuslice.gpus.request import RequestError
from tests.builders import container, inventory, make_gpu, pod
from tests.unit.extender.cluster import Cluster

SIZES = {1: 9984, 2: 20096, 3: 40448, 7: 80896}


def mig(slices):
    return make_gpu(
        SIZES[slices], model="H100 MIG", isolation="mig", compute_percent=100 * slices // 7
    )


@given(
    st.lists(
        st.lists(st.sampled_from(list(SIZES)), min_size=1, max_size=5), min_size=1, max_size=3
    ),
    st.lists(st.integers(200, 81000), max_size=8),
    st.sampled_from(["packed", "binpack", "spread"]),
)
def test_a_request_takes_the_smallest_free_instance_whole(layouts, requests, policy):
    cluster = Cluster(**{f"n{n}": inventory(*map(mig, each)) for n, each in enumerate(layouts)})
    free = sorted(SIZES[slices] for each in layouts for slices in each)
    for mib in requests:
        asking = pod(gpumem=mib, policy=policy)
        if smallest := next((size for size in free if size >= mib), None):
            assert cluster.place(asking)[1]["app"][0][1:] == (smallest, 100)
            free.remove(smallest)
        else:
            assert cluster.filter(asking).nodes == []


@pytest.mark.parametrize(
    ("asks", "gpu"),
    [
        ({"gpumem": 9000}, "gpu-2"),
        ({"gpumem": 1000}, "gpu-0"),
        ({"gpumem": 1000, "isolation": "Required "}, "gpu-2"),
        ({"gpumem": 9000, "isolation": "excluded"}, "gpu-0"),
        ({"gpumem": 9000, "gpucores": 30, "isolation": "required"}, "gpu-1"),
        ({"gpumem": 1000, "annotations": {"nvidia.com/vgpu-mode": "mig"}}, "gpu-2"),
        ({"isolation": "required"}, "gpu-2"),
        ({"gpus": 1}, "gpu-0"),
        ({"gpu_id": "gpu-1"}, "gpu-1"),
    ],
)
def test_beside_a_whole_gpu(asks, gpu):
    assert Cluster(a=inventory(81000, mig(3), mig(1))).gpu_of(**asks) == ("a", gpu)


def test_each_container_takes_its_own_smallest():
    cluster = Cluster(a=inventory(mig(3), mig(2), mig(1)))
    asking = pod(
        annotations={"gpuslice.io/gpumem.b": 1000},
        gpumem=30000,
        spec={"containers": [container(), container("b")]},
    )
    assert [each[0][0] for each in cluster.place(asking)[1].values()] == ["gpu-0", "gpu-2"]


def test_an_instance_does_not_pass_for_a_whole_gpu():
    cluster = Cluster(a=inventory(mig(3), mig(3)))
    for asks in (
        {"gpus": 1},
        {"gpumem": "10%"},
        {"gpumem": 1000, "gpus": 2},
        {"gpumem": 1000, "gpucores": 50},
    ):
        assert "only MIG instances" in cluster.refusal(pod(**asks))
    assert cluster.refusal(pod(gpumem=1000, isolation="no")) == "no GPU with isolation excluded"
    with pytest.raises(RequestError, match="neither required nor excluded"):
        cluster.placer.request_of(pod(isolation="none"))


def test_a_partition_is_shared_unless_isolation_is_required():
    cluster = Cluster(a=inventory(*[make_gpu(vendor="amd", isolation="partition")] * 2))
    assert cluster.gpu_of(gpumem=1000) == cluster.gpu_of(gpumem=1000)
    assert cluster.place(pod(gpumem=1000, isolation="required"))[1] == {
        "app": [("gpu-1", 24000, 100)]
    }
