"""Which pods move for a pending one, and what their replacements get."""

import dataclasses
import itertools
import random

import pytest

from extender.page.views.summaries import Summaries
from gpuslice.objects import names
from gpuslice.requests import reasons
from gpuslice.scheduling.actions.move import Mover
from gpuslice.scheduling.moves.outcomes import REPLACEMENT_SECONDS, finished_moves
from gpuslice.scheduling.moves.relocation import Relocation
from gpuslice.scheduling.overview import node_view_now, overview_later
from gpuslice.scheduling.plan import Workload
from gpuslice.scheduling.standings import standings_of
from gpuslice.scheduling.steps import result_of
from gpuslice.scheduling.transaction import Snapshot
from tests.seeds import seeds
from tests.unit.extender.pools import ClusterWithNodes, stored

MOVABLE = {"owner": "web", "movable": "true", "policy": "spread"}


class Moving(ClusterWithNodes):
    def __init__(self, nodes="ab", gpus=1):
        super().__init__()
        self.pods = {}
        for name in nodes:
            self.add_node(name, *[10000] * gpus, labels={"name": name})

    def put(self, node, gpumem, **asks):
        pod = self.run(stored(gpumem=gpumem, **asks), [node])
        self.pods[pod.metadata.uid] = pod
        return pod

    def propose(self, most=30, **asks):
        pending_pod = self.placer.waiting[self.pending(stored(**asks)).metadata.uid]
        self.placer.rules = dataclasses.replace(self.placer.rules, moves_per_minute=most)
        mover, before = Mover(self.placer), dict(self.placer.ledger.states())
        has_candidates, mover.details = result_of(mover.find_candidates(self.clock)), self.pods
        search = mover.plan(Snapshot(self.placer), Workload.of(pending_pod), {})
        found = has_candidates and result_of(search)
        assert self.placer.ledger.states() == before
        return {(move.uid, move.node) for move in found.moves} if found else None

    def begin(self, pod, node, gpu="gpu-0"):
        move = self.placer.moves.begin(
            Relocation(Snapshot(self.placer), pod).to(node, [gpu]), self.now
        )
        move.is_evicted = True
        return move

    def outcomes(self, after=0):
        self.now += after
        return [each.failure for each in finished_moves(self.placer, (), self.now)]


@pytest.mark.parametrize(
    "asks",
    [
        {"movable": "true"},
        {"owner": "web"},
        {**MOVABLE, "movable": "false"},
        {**MOVABLE, "kind": "DaemonSet"},
        {**MOVABLE, "gang": "g", "gang_size": 1},
        {**MOVABLE, "spec": {"nodeSelector": {"name": "a"}}},
        {**MOVABLE, "spec": {"volumes": [{"name": "v", "persistentVolumeClaim": {}}]}},
        {**MOVABLE, "cpu": 40},
    ],
)
def test_a_pod_that_may_not_or_cannot_go_stays(asks):
    moving = Moving()
    moving.put("a", 2000, **asks)
    moving.put("b", 2000, cpu=30)
    assert moving.propose(gpumem=10000) is None


def test_a_namespace_opts_in_and_a_replacement_rests():
    moving = Moving()
    uid = moving.put("a", 2000, owner="web").metadata.uid
    moving.put("b", 2000)
    moving.placer.moves.movable_namespaces = {"test"}
    assert moving.propose(gpumem=10000) == {(uid, "b")}
    moving.placer.moves.progress.resting[uid] = 1
    assert moving.propose(gpumem=10000) is None


def test_a_pod_whose_request_was_edited_stays():
    moving = Moving()
    moving.put("a", 2000, **MOVABLE).metadata.annotations[names.GPUMEM] = "1000"
    moving.put("b", 2000)
    assert moving.propose(gpumem=10000) is None


def test_a_pod_with_a_volume_moves_within_its_node():
    moving = Moving("a", gpus=2)
    spec = {"volumes": [{"name": "v", "persistentVolumeClaim": {}}]}
    pod = moving.put("a", 2000, **MOVABLE, cpu=60, spec=spec)
    moving.put("a", 2000, policy="spread")
    assert moving.propose(gpumem=10000) == {(pod.metadata.uid, "a")}


def test_two_small_pods_go_if_the_large_one_has_nowhere_to():
    moving = Moving("abc")
    small = [moving.put("a", 2000, **MOVABLE).metadata.uid for _ in range(2)]
    moving.put("a", 4000, **MOVABLE)
    for node in "bc":
        moving.put(node, 7000)
    found = moving.propose(gpumem=6000)
    assert ({uid for uid, _ in found}, {node for _, node in found}) == ({*small}, {"b", "c"})
    assert moving.propose(most=1, gpumem=6000) is None


@pytest.mark.parametrize("seed", seeds(40, quick=10))
def test_no_fewer_moves_would_do(seed):
    chance, moving = random.Random(seed), Moving("abcd")
    sizes, free = {}, dict.fromkeys("abcd", 10000)
    for node in "abcd" * 3:
        if (size := chance.choice([1000, 2000, 3000])) <= free[node]:
            free[node] -= size
            sizes[moving.put(node, size, **MOVABLE).metadata.uid] = node, size
    wanted = min(max(free.values()) + chance.choice([1000, 3000, 5000]), 10000)

    def works(moves, node):
        left = dict(free)
        for uid, target in moves:
            left[node] += sizes[uid][1]
            left[target] -= sizes[uid][1]
        return left[node] >= wanted and min(left.values()) >= 0

    counts = [
        count
        for node in free
        for count in (1, 2, 3)
        for uids in itertools.combinations([u for u in sizes if sizes[u][0] == node], count)
        for targets in itertools.product(free.keys() - {node}, repeat=count)
        if works(zip(uids, targets, strict=True), node)
    ]
    found = moving.propose(gpumem=wanted) or set()
    assert len(found) == min(counts, default=0)
    assert not found or works(found, sizes[min(found)[0]][0])


def test_only_the_replacement_gets_the_room_whatever_its_policy():
    moving = Moving("abc")
    old = moving.put("a", 4000, **MOVABLE)
    moving.put("b", 6000)
    moving.begin(old, "b")
    for other in (
        {"owner": "other"},
        {**MOVABLE, "namespace": "other"},
        {**MOVABLE, "gpumem": 3000},
    ):
        moving.pending(stored(**{"gpumem": 4000} | other), ["b"])
    new = stored(gpumem=4000, **MOVABLE)
    assert moving.filter(new, ["a", "c"]).refusals["c"] == reasons.REPLACES_A_MOVED_POD
    assert moving.filter(new).nodes == ["b"]
    # Its bind does not come, and a full list of the pods is read meanwhile.
    moving.placer.expire_holds(1000)
    moving.placer.keep_only(set(moving.pods))
    assert (moving.granted(), moving.outcomes()) == (set(), [])
    assert moving.run(new).spec.node_name == "b"
    assert moving.outcomes() == [""]
    assert moving.placer.ledger.states()["b"].promised[0].memory_mib == 10000


def test_two_replacements_fill_one_gpu_even_if_a_binding_must_be_sent_again():
    moving = Moving("abc", gpus=2)
    for old in [moving.put(node, 5000, **MOVABLE) for node in "ac"]:
        moving.begin(old, "b")
    first, second = (stored(gpumem=5000, **MOVABLE) for _ in range(2))
    assert moving.filter(first).nodes == moving.filter(second).nodes == ["b"]
    moving.placer.commit(first, "b", 0)
    moving.placer.refused(first.metadata.uid)
    allocations = [moving.placer.commit(each, "b", 0) for each in (first, second)]
    assert [each.containers["app"][0].gpu for each in allocations] == ["gpu-0"] * 2
    assert [each.memory_mib for each in moving.placer.ledger.states()["b"].promised] == [10000, 0]


def test_the_room_is_given_up_if_no_replacement_comes():
    moving = Moving()
    moving.begin(old := moving.put("a", 10000, **MOVABLE), "b")
    waiting = moving.pending(stored(gpumem=1000), ["b"])
    moving.end(old)
    assert moving.outcomes() == moving.outcomes(REPLACEMENT_SECONDS) == []
    assert moving.outcomes(1) == ["no replacement came"]
    assert moving.granted() == {waiting.metadata.uid}


def test_a_new_leader_sees_that_the_replacement_is_bound_already():
    moving = Moving()
    old = moving.put("a", 2000, **MOVABLE)
    moving.put("b", 2000, **MOVABLE)
    move = moving.begin(old, "b")
    moving.placer.step_down()
    assert moving.placer.ledger.states()["b"].promised[0].memory_mib == 2000
    moving.placer.moves.begin(move.stored, 0).is_inherited = True
    assert moving.outcomes() == []
    moving.put("b", 2000, **MOVABLE)
    assert moving.outcomes() == [""]


def test_the_room_for_a_replacement_is_not_shown_as_free_nor_as_a_second_share():
    moving = Moving()
    moving.begin(moved := moving.put("a", 2000, **MOVABLE), "b")
    fleet = overview_later(moving.placer)()
    assert fleet[1] == node_view_now(moving.placer, (), "b")
    (gpu,) = fleet[1].gpus
    assert [each.name for each in gpu.occupants] == [f"replacement of {moved.metadata.name}"]
    assert fleet[1].largest_on(gpu)[0] == 8000
    assert [each.most_free for each in result_of(Summaries(moving.placer).read())] == [8000, 8000]
    assert standings_of(moving.placer, ()).teams[0].allocated.memory_mib == 2000
