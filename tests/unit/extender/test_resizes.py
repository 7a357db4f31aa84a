"""When a growth gets room, and when a shrink gives it back."""

import copy

from msgspec.structs import replace

from gpuslice.allocations.resizing import acknowledgement
from gpuslice.gpus.allocation import read_allocation
from gpuslice.objects import names
from gpuslice.scheduling.overview import overview_later
from gpuslice.scheduling.state.cluster_state import Rules
from gpuslice.teams.accounts import Use
from tests.builders import inventory, pod
from tests.unit.extender.cluster import ServedCluster, uids
from tests.unit.extender.teams import guaranteed


class Resizing(ServedCluster):
    def __init__(self, rules=None):
        super().__init__(rules, a=inventory(10000))

    def edit(self, running, at=100, **asks):
        edited = copy.deepcopy(running)
        edited.metadata.resource_version += "1"
        edited.metadata.annotations |= pod(**asks).metadata.annotations
        edited.metadata.annotations[names.RESIZE] = f"{at}-{edited.metadata.resource_version}"
        self.placer.observe(edited)
        return edited

    def next(self, edited):
        """The memory and the cores that would be written now."""
        self.serve()
        resizes = self.placer.resizes
        found = resizes.next_allocation(resizes.by_uid[edited.metadata.uid])
        return found and next((each.memory_mib, each.cores) for each in found.containers["app"])

    def acknowledge(self, edited):
        shrunk = (acknowledgement(edited.metadata),)
        self.placer.ledger.set_inventory("a", replace(inventory(10000), shrunk=shrunk))


def test_memory_grows_at_once_and_cores_fall_when_the_agent_says_so():
    cluster = Resizing()
    edited = cluster.edit(cluster.run(pod(gpumem=2000, gpucores=50)), gpumem=3000, gpucores=20)
    assert cluster.next(edited) == (3000, 50)
    cluster.acknowledge(edited)
    assert cluster.next(edited) == (3000, 20)


def test_the_agents_word_for_an_earlier_edit_frees_nothing():
    cluster = Resizing()
    first = cluster.edit(cluster.run(pod(gpumem=8000)), gpumem=4000)
    cluster.acknowledge(first)
    again = cluster.edit(cluster.edit(first, gpumem=8000), gpumem=4000)
    assert cluster.next(again) is None


def test_a_whole_gpu_is_exclusive_also_when_it_is_grown_into():
    cluster = Resizing()
    neighbour = cluster.run(pod(gpumem=1000))
    edited = cluster.edit(cluster.run(pod(gpumem=2000)), gpucores=100)
    assert cluster.next(edited) is None
    cluster.end(neighbour)
    assert cluster.next(edited) == (2000, 100)
    cluster.pending(pod(gpumem=1))


def test_a_growth_is_charged_and_kept_until_another_version_is_seen():
    cluster = Resizing()
    cluster.placer.ledger.teams.set_entitlement("test", guaranteed(3000))
    edited = cluster.edit(cluster.run(pod(gpumem=2000)), gpumem=9000)
    assert cluster.next(edited)
    assert cluster.placer.ledger.teams.use_of("test") == Use(9000, 0)
    waiting = cluster.pending(pod(gpumem=5000))
    cluster.placer.observe(edited)
    cluster.placer.keep_only(uids(edited))
    cluster.placer.step_down()
    cluster.pending(waiting)
    undone = cluster.edit(edited, gpumem=2000)
    assert cluster.granted() == uids(waiting)
    assert read_allocation(undone).containers["app"][0].memory_mib == 2000


def test_a_new_leader_keeps_the_room_that_the_last_may_be_writing():
    cluster = Resizing()
    edited = cluster.edit(cluster.run(pod(gpumem=2000)), gpumem=9000)
    cluster.placer.resizes.take_over()
    assert cluster.next(edited) is None
    cluster.pending(pod(gpumem=5000, spec={"priority": 10}))


def test_a_gpu_that_is_reserved_for_an_older_pod_is_closed_to_a_growth():
    cluster = Resizing(Rules(reserve_after_seconds=10))
    running = cluster.run(pod(gpumem=2000))
    cluster.pending(pod(gpumem=10000))
    cluster.wait(20)
    assert cluster.reserved()
    assert cluster.next(cluster.edit(running, gpumem=3000)) is None


def test_the_room_for_a_growth_is_not_shown_as_free():
    cluster = Resizing()
    assert cluster.next(cluster.edit(cluster.run(pod(gpumem=2000)), gpumem=9000))
    (node,) = overview_later(cluster.placer)()
    assert node.largest_on(node.gpus[0])[0] == 1000
