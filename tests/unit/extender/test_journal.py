"""What a new leader learns of the moves that are under way."""

import msgspec
import pytest

from extender.execution.journal import Journal
from gpuslice.allocations.moves import PROGRESS
from gpuslice.kube.client import ApiError
from gpuslice.objects import names
from gpuslice.scheduling.state.cluster_state import ClusterState, Rules


@pytest.mark.parametrize(("status", "request_id"), [(401, "7"), (429, "7"), (404, "")])
async def test_it_changes_the_record_to_read_it_and_outlasts_a_passing_refusal(status, request_id):
    errors = [ApiError(status, "no")]

    class Api:
        async def patch(self, _, change):
            assert change["metadata"]["annotations"][names.WOKEN]
            if errors:
                raise errors.pop()
            return msgspec.json.encode({"metadata": {}, "data": {PROGRESS: '{"request": "7"}'}})

    journal = Journal(Api(), "gpuslice-system", ClusterState(Rules()).moves, None)
    assert (await journal.take_over()).progress.request == request_id
