"""The scheduler's calls come while a gang's attempt is being repaired."""

from gpuslice.scheduling.gangs import attempts
from gpuslice.scheduling.gangs.planning import Trial
from tests.builders import inventory
from tests.unit.extender.teams import TeamCluster


def test_a_bind_does_not_count_on_the_room_of_an_unfinished_plan():
    cluster = TeamCluster(a=inventory(10000, 10000))
    first, _ = cluster.gang("g", 2, gpus=1)
    cluster.try_pod(first)
    placer, uid = cluster.placer, first.metadata.uid
    gang = placer.gangs.waiting_gang_of(uid)
    assert uid in gang.attempt.uids
    placer.forget(uid)
    with Trial(placer, gang) as trial:
        assert trial.place(gang.pending[uid])
        assert attempts.hold_on(placer, gang, uid, "a", 0) is None
    assert not placer.ledger.assignment(uid)
