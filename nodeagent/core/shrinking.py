"""Which of a resized pod's limits are to fall, and whether its use allows that."""

import contextlib
from collections.abc import Sequence
from typing import NamedTuple

from gpuslice.allocations.records import OwnAllocation, record_of
from gpuslice.allocations.resizing import UnknownGpu, resized, smaller_of, unfinished_resize
from gpuslice.gpus.allocation import Grant
from gpuslice.gpus.inventory import Gpu
from gpuslice.gpus.request import RequestError
from gpuslice.objects.pod import Pod
from gpuslice.objects.units import MIB
from gpuslice.requests.parsing import read_request
from nodeagent.core.shares import limit_mib


class Shrink(NamedTuple):
    """One share, as it is allocated and as it is to be."""

    before: Grant
    after: Grant

    def allows(self, used: int | None) -> bool:
        """Takes bytes. A container whose use is unknown may hold anything."""
        before, after = self
        if after.memory_mib < before.memory_mib:
            return used is not None and used <= after.memory_mib * MIB
        if limit_mib(after) < limit_mib(before):
            return used is not None and used <= limit_mib(after) * MIB
        return True


def shrinks_of(pod: Pod, gpus: Sequence[Gpu]) -> dict[tuple[str, str], Shrink]:
    """Returns them by container and GPU."""
    if unfinished_resize(pod.metadata) and isinstance(own := record_of(pod), OwnAllocation):
        with contextlib.suppress(RequestError, UnknownGpu):
            has = own.allocation
            smaller = smaller_of(has, resized(read_request(pod), has, gpus))
            return {
                (name, before.gpu): Shrink(before, after)
                for name, grants in has.containers.items()
                for before, after in zip(grants, smaller.containers[name], strict=True)
                if before != after
            }
    return {}
