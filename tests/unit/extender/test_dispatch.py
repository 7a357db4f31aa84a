"""Handing out free room comes to an end."""

import itertools

from gpuslice.scheduling.actions.place import dispatch
from tests.builders import pod
from tests.unit.extender.test_resizes import Resizing


def test_a_growth_behind_a_pod_that_still_does_not_fit_gets_its_turn():
    cluster = Resizing()
    running, neighbour = (cluster.run(pod(gpumem=2000)) for _ in range(2))
    cluster.pending(pod(gpumem=1000, gpucores=100))
    edited = cluster.edit(running, gpumem=3000)
    cluster.end(neighbour)
    assert len(list(itertools.islice(dispatch(cluster.placer, 0), 100))) < 100
    assert cluster.next(edited) == (3000, 0)
