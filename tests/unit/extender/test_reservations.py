"""GPUs are closed to later pods for one that has waited long."""

import random

import pytest

from gpuslice.requests import reasons
from gpuslice.scheduling.actions.reserve import Outcome
from gpuslice.scheduling.placer import CannotPlace
from gpuslice.scheduling.state.cluster_state import Rules
from tests.builders import inventory, make_gpu, pod
from tests.seeds import seeds
from tests.unit.extender.cluster import ServedCluster, uids
from tests.unit.extender.test_placement import several
from tests.unit.extender.test_quota import MEMORY, limits

LONG = Rules.reserve_after_seconds + 1


def on(cluster, node, gpu, mib, **asks):
    return cluster.run(pod(gpumem=mib, gpu_id=f"gpu-{gpu}", **asks), [node])


def outcomes(notices):
    return [notice.outcome for notice in notices]


def test_the_nearest_gpu_is_closed_to_later_pods_until_the_pod_fits():
    cluster = ServedCluster(a=inventory(10000, 10000))
    on(cluster, "a", 0, 10000)
    last = on(cluster, "a", 1, 2000)
    large = cluster.pending(pod(gpus=1))
    assert cluster.wait(LONG - 2) == []
    assert outcomes(cluster.wait(2)) == [Outcome.MADE]
    assert cluster.reserved() == {("a", "gpu-1")}

    small = pod(gpumem=1000)
    assert cluster.refusal(small) == reasons.RESERVED
    with pytest.raises(CannotPlace, match="reserved"):
        cluster.placer.commit(pod(gpumem=1000), "a", 0)
    important = cluster.run(pod(gpumem=1000, spec={"priority": 1}))
    cluster.end(last, important)
    assert cluster.granted() == uids(large)
    assert cluster.run(large)
    assert cluster.reserved() == set()


def test_later_pods_get_the_gpu_when_the_pod_is_deleted():
    cluster = ServedCluster(a=inventory(10000))
    on(cluster, "a", 0, 2000)
    large = cluster.pending(pod(gpus=1))
    cluster.wait(LONG)
    small = cluster.pending(pod(gpumem=1000))
    cluster.end(large)
    assert cluster.granted() == uids(small)


def test_a_later_pod_does_not_preempt_on_a_reserved_gpu():
    cluster = ServedCluster(a=inventory(10000))
    on(cluster, "a", 0, 8000, spec={"priority": -1})
    cluster.pending(pod(gpus=1, spec={"preemptionPolicy": "Never"}))
    cluster.wait(LONG)
    for priority, may in ((0, False), (1, True)):
        cluster.pending(pod(gpumem=5000, spec={"priority": priority}))
        assert bool(cluster.next_plan()) == may


@pytest.mark.parametrize(("gpus", "reserved"), [(5, 2), (20, 2), (39, 2), (40, 4), (60, 6)])
def test_a_tenth_of_the_gpus_is_reserved_or_one_pods(gpus, reserved):
    cluster = ServedCluster(a=inventory(*[10000] * gpus))
    for gpu in range(gpus):
        on(cluster, "a", gpu, 1000)
    waiting = [cluster.pending(pod(gpus=2)) for _ in range(8)]
    cluster.wait(LONG)
    assert len(cluster.reserved()) == reserved
    assert cluster.placer.reservations.keys() == uids(*waiting[: reserved // 2])

    important = cluster.pending(pod(gpus=2, spec={"priority": 1, "preemptionPolicy": "Never"}))
    cluster.wait(1)
    assert len(cluster.reserved()) == reserved
    holders = uids(important, *waiting[: reserved // 2 - 1])
    assert cluster.placer.reservations.keys() == holders


@pytest.mark.parametrize(
    "asking",
    [
        pod(gpumem=10001),
        pod(gpus=3),
        pod(model="H100"),
        several(6000, 6000, 6000),
        pod(gpumem=9500, gpus=2),
    ],
    ids=["too-large", "too-many", "other-model", "not-together", "over-quota"],
)
def test_a_pod_that_could_not_use_them_reserves_nothing(asking):
    cluster = ServedCluster(a=inventory(10000, 10000))
    cluster.placer.ledger.teams.set_limits("test", limits({MEMORY: "20500"}))
    on(cluster, "a", 0, 1000), on(cluster, "a", 1, 1000)
    cluster.pending(asking)
    assert cluster.wait(LONG) == []
    behind = cluster.pending(pod(gpumem=9500))
    assert [notice.pending_pod.pod for notice in cluster.wait(1)] == [behind]


@pytest.mark.parametrize("change", ["quota", "health", "node"])
def test_a_reservation_ends_when_it_is_of_no_more_use(change):
    cluster = ServedCluster(a=inventory(10000))
    on(cluster, "a", 0, 1000)
    cluster.pending(pod(gpus=1))
    assert cluster.wait(LONG)
    if change == "quota":
        cluster.placer.ledger.teams.set_limits("test", limits({MEMORY: "5000"}))
    else:
        broken = inventory(make_gpu(10000, healthy=False)) if change == "health" else None
        cluster.placer.ledger.set_inventory("a", broken)
    assert cluster.wait(1) == []
    assert cluster.reserved() == set()


def test_a_service_does_not_keep_room_idle_however_many_pods_wait():
    cluster = ServedCluster(a=inventory(10000))
    service, job = on(cluster, "a", 0, 1000), on(cluster, "a", 0, 1000)
    first, _ = (cluster.pending(pod(gpus=1)) for _ in range(2))
    cluster.wait(LONG)
    small = cluster.pending(pod(gpumem=1000))
    cluster.wait(500)
    cluster.end(job)
    assert cluster.wait(1) == cluster.wait(599) == []
    assert outcomes(cluster.wait(1)) == [Outcome.LAPSED]
    assert cluster.run(small)
    assert cluster.wait(100 * LONG) == []
    cluster.end(service)
    assert [notice.pending_pod.pod for notice in cluster.wait(1)] == [first]
    assert cluster.wait(LONG) == []
    assert outcomes(cluster.wait(LONG)) == [Outcome.LAPSED]


@pytest.mark.parametrize("seed", seeds(5, quick=5))
@pytest.mark.parametrize("asks", [{"gpus": 1}, {"gpus": 4}, {"gpumem": 2000, "gpucores": 100}])
def test_a_large_pod_runs_among_a_stream_of_small_ones_of_any_length(seed, asks):
    chance, cluster = random.Random(seed), ServedCluster(a=inventory(*[10000] * 4))
    ends, large = {}, pod(**asks)

    def top_up():
        while small := cluster.run(newest := pod(gpumem=2500)):
            ends[small.metadata.uid] = cluster.now + chance.randrange(60, 3000)
        cluster.end(newest)

    top_up()
    cluster.pending(large)
    while not cluster.granted():
        assert cluster.now < 20_000
        cluster.wait(60)
        for uid in [uid for uid, at in ends.items() if at <= cluster.now]:
            del ends[uid]
            cluster.placer.forget(uid)
            top_up()
    assert cluster.run(large)
