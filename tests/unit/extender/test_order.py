"""Pending pods get free room by priority, then by age."""

import random

import msgspec
import pytest

from gpuslice.objects.node import Node
from gpuslice.requests import reasons
from gpuslice.scheduling.actions.place import dispatch
from gpuslice.scheduling.commit import Commitment
from gpuslice.scheduling.state.cluster_state import Rules
from gpuslice.scheduling.state.pending import LONG_QUEUE, Changes
from gpuslice.scheduling.state.records import DENIED_SECONDS, Stage, Write
from tests.builders import container, inventory, make_gpu, pod
from tests.seeds import seeds
from tests.unit.extender.cluster import ServedCluster, uids
from tests.unit.extender.test_quota import MEMORY, limits


def created(second, **asks):
    made = pod(**asks)
    made.metadata.creation_timestamp = f"2026-01-01T00:00:{second:02}Z"
    return made


def test_the_scheduler_may_retry_in_any_order():
    cluster = ServedCluster(a=inventory(10000))
    first = cluster.run(pod(gpus=1))
    young, old = (cluster.pending(created(second, gpumem=6000)) for second in (9, 1))
    important = cluster.pending(created(30, gpumem=6000, spec={"priority": 1}))
    for leaving, next_in_turn, others in (
        (first, important, [young, old]),
        (important, old, [young]),
    ):
        cluster.end(leaving)
        for other in [*others, pod(gpumem=6000, spec={"priority": -1})]:
            cluster.pending(other)
        assert cluster.run(next_in_turn)


def test_a_pod_may_leave_the_queue_before_a_scan_has_taken_its_first():
    cluster = ServedCluster(a=inventory(10000))
    cluster.run(pod(gpus=1))
    gone, stays = (cluster.pending(pod(gpus=1)) for _ in range(2))
    scan = cluster.placer.scan(Changes(nodes={"a"}))
    cluster.placer.forget(gone.metadata.uid)
    assert [pending.pod.metadata.uid for pending in scan] == [stays.metadata.uid]


def test_a_younger_pod_gets_what_no_older_one_can_use():
    cluster = ServedCluster(a=inventory(10000), b=inventory(10000))
    _, small = (cluster.run(pod(gpumem=size), ["a"]) for size in (6000, 4000))
    cluster.run(pod(gpus=1))
    cluster.pending(pod(gpumem=5000))
    cluster.pending(pod(gpumem=1000), ["b"])
    cluster.pending(pod(gpumem=1000, model="H100"))
    fitting = [cluster.pending(pod(gpumem=size)) for size in (3000, 2000, 1000)]
    cluster.end(small)
    assert cluster.granted() == uids(fitting[0], fitting[2])


def test_a_newcomer_overtakes_a_grant_only_if_it_is_ahead_and_then_fits():
    cluster = ServedCluster(a=inventory(10000))
    cluster.run(pod(gpumem=2000))
    leaving = cluster.run(pod(gpumem=8000))
    low = cluster.pending(pod(gpumem=8000))
    cluster.end(leaving)
    cluster.pending(pod(gpumem=8000))
    cluster.pending(pod(gpumem=9000, spec={"priority": 5}))
    assert cluster.granted() == uids(low)
    assert cluster.run(pod(gpumem=8000, spec={"priority": 5}))
    assert cluster.granted() == set()


def test_room_is_not_kept_for_a_pod_that_lacks_cpu_there_by_now():
    cluster = ServedCluster(a=inventory(10000, cpu_milli=4000, ram_mib=1000))
    hungry = {"containers": [container() | {"resources": {"requests": {"cpu": "3"}}}]}
    leaving = cluster.run(pod(gpumem=9000))
    older, younger = (
        cluster.pending(pod(gpumem=4000, spec=hungry)),
        cluster.pending(pod(gpumem=6000)),
    )
    other = cluster.run(pod(gpumem=1000, spec=hungry))
    cluster.end(leaving)
    assert cluster.granted() == uids(younger)
    cluster.end(other)
    assert cluster.granted() == uids(older, younger)


def test_the_room_of_a_drained_node_is_not_granted_on_the_strength_of_old_offers():
    cluster = ServedCluster(a=inventory(10000))
    node = msgspec.convert({"metadata": {"name": "a"}}, Node)
    cluster.placer.facts.put_node(node, 0)
    leaving = cluster.run(pod(gpus=1))
    cluster.pending(pod(gpus=1))
    node.spec.unschedulable, cluster.now = True, 10
    cluster.placer.facts.put_node(node, 10)
    tolerant = cluster.pending(pod(gpus=1))
    cluster.end(leaving)
    assert cluster.granted() == uids(tolerant)


def test_a_pod_whose_binding_was_denied_is_passed_over_for_a_while():
    cluster = ServedCluster(a=inventory(10000))
    placer, denied = cluster.placer, pod(gpus=1)
    placer.commit(denied, "a", 0)
    placer.denied(denied.metadata.uid, 0)
    assert placer.records.denied_until == {denied.metadata.uid: DENIED_SECONDS}
    leaving = cluster.run(pod(gpus=1))
    cluster.pending(denied)
    cluster.end(leaving)
    assert cluster.granted() == set()
    placer.records.end_denial(denied.metadata.uid)
    assert cluster.granted() == uids(denied)


def test_a_record_refuses_a_transition_that_makes_no_sense():
    cluster = ServedCluster(a=inventory(10000))
    cluster.run(pod(gpus=1))
    pending_pod = cluster.placer.waiting[cluster.pending(pod(gpus=1)).metadata.uid]
    cluster.placer.records.send(Write(pending_pod.pod.metadata, 0), None)
    with pytest.raises(AssertionError, match="cannot go from"):
        cluster.placer.records.refuse(pending_pod)
    assert cluster.placer.records.stage_of(pending_pod.pod.metadata.uid) is Stage.BINDING


def test_in_a_long_queue_a_reason_stays_the_same_as_pods_come_and_go():
    cluster = ServedCluster(a=inventory(10000), b=inventory(make_gpu(model="T4")))
    cluster.run(pod(gpumem=1000, gpucores=90, model="A10"))
    filler = cluster.run(pod(gpumem=9000, model="A10"))
    for _ in range(LONG_QUEUE):
        last = cluster.pending(pod(gpumem=5000, gpucores=50, model="A10"))
    before = cluster.filter(last).refusals
    cluster.end(filler)
    assert (
        cluster.filter(last).refusals
        == before
        == {"a": reasons.NO_ROOM, "b": "no GPU with model a10"}
    )


def test_the_work_for_a_freed_share_does_not_grow_with_the_backlog():
    chance, names = random.Random(1), [f"n{n}" for n in range(8)]
    cluster = ServedCluster(**dict.fromkeys(names, inventory(24000)))
    full = [cluster.run(pod(gpumem=12000, gpucores=50)) for _ in range(16)]
    cluster.placer.ledger.teams.set_limits("over", limits({MEMORY: "10"}))
    for _ in range(1500):
        asking = pod(gpumem=chance.randrange(7000, 24000), gpucores=chance.randrange(100))
        asking.metadata.namespace = chance.choice(["test", "over"])
        cluster.pending(asking, chance.choice([names, names[1:], names[2:3]]))
    cluster.end(next(each for each in full if each.spec.node_name == "n0"))
    assert cluster.serve() < 30
    assert len(cluster.placer.grants) == 1


@pytest.mark.parametrize("seed", seeds(12, quick=2))
def test_the_queue_grants_what_trying_every_pod_in_order_would(seed):
    chance = random.Random(seed)
    nodes = {
        "a": inventory(8000),
        "b": inventory(16000),
        "c": inventory(make_gpu(12000, model="T4")),
    }
    cluster = ServedCluster(Rules(is_fair=bool(seed % 2)), **nodes)
    placer, running, grants = cluster.placer, [], 0
    placer.ledger.teams.set_limits("team", limits({MEMORY: "9000"}))
    for _ in range(150):
        asks = {"gpumem": chance.choice([1000, 3000, 5000, 8000, "25%", "60%", "100%"])}
        asks |= chance.choice([{}, {"gpucores": chance.choice([0, 40, 70, 100])}])
        asks |= chance.choice([{}, {}, {"model": "A10"}])
        asking = created(chance.randrange(5), spec={"priority": chance.randrange(2)}, **asks)
        asking.metadata.namespace = chance.choice(["test", "team"])
        if cluster.run(asking, chance.sample(list(nodes), chance.randint(1, 3))):
            running.append(asking)
        if chance.random() < 0.4 and running:
            cluster.end(running.pop(chance.randrange(len(running))))
            known = set()
            for _ in dispatch(placer, 0):
                # Whenever a pod has been served, none ahead of it could have used that room.
                for uid in placer.grants.keys() - known:
                    known.add(uid)
                    with placer.ledger.set_aside(uid):
                        assert not fitting(placer, ahead_of=placer.waiting[uid].position)
            assert not fitting(placer)
            for uid in list(placer.grants):
                pending_pod, grants = placer.waiting[uid], grants + 1
                running.append(cluster.run(pending_pod.pod, [placer.ledger.assignment(uid).node]))
                assert running[-1]
    assert grants > 10


def fitting(placer, ahead_of=None):
    return [
        uid
        for uid, pending_pod in list(placer.waiting.items())
        if uid not in placer.grants
        and (not ahead_of or pending_pod.position.outranks(ahead_of))
        and placer.has_room_for(pending_pod, list(pending_pod.nodes))
    ]


def test_only_a_more_important_pod_takes_the_room_that_victims_have_left():
    cluster = ServedCluster(a=inventory(10000))
    low = cluster.run(pod(gpus=1))
    older, urgent, higher = (pod(gpus=1, spec={"priority": level}) for level in (5, 5, 6))
    urgent.metadata.creation_timestamp = "2000-01-01T00:00:00Z"
    cluster.pending(urgent)
    assert cluster.next_plan()
    cluster.end(low)
    assert cluster.granted() == uids(urgent)
    cluster.pending(older)
    assert cluster.run(higher)


def test_a_preemptor_plans_again_if_the_free_room_of_its_plan_goes_to_another():
    cluster = ServedCluster(a=inventory(10000), b=inventory(10000))
    ending, staying = (cluster.run(pod(gpus=1), [node]) for node in "ab")
    cluster.pending(pod(gpus=1, spec={"priority": 5}))
    ahead = cluster.pending(pod(gpus=1, spec={"priority": 6, "preemptionPolicy": "Never"}))
    steps = cluster.cycle.run()
    next(steps)
    cluster.end(ending)
    list(steps)
    assert cluster.run(ahead)
    (plan,) = filter(lambda step: isinstance(step, Commitment), cluster.run_cycle())
    assert {victim.uid for victim in plan.victims} == uids(staying)
