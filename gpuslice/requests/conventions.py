"""What the administrator has told us of the cluster's other tools."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from gpuslice.hami import options as hami_options
from gpuslice.objects import names
from gpuslice.requests.main_container import matches

DEFAULT_SCHEDULERS = ("", "default-scheduler", hami_options.SCHEDULER)


class Conventions(NamedTuple):
    # Patterns of names.
    sidecars: Sequence[str] = ()
    taken_over_schedulers: Sequence[str] = ()
    # By another name for a resource, that resource.
    aliases: Mapping[str, str] = {}
    # By a resource that counts GPUs, the gpumem of a container that states none.
    time_slices: Mapping[str, str] = {}
    scheduler: str = names.SCHEDULER

    def is_ours(self, scheduler: str) -> bool:
        return scheduler in (self.scheduler, self.scheduler + names.TICKET_PROFILE)

    def replaces(self, scheduler: str) -> bool:
        return matches(scheduler, (*DEFAULT_SCHEDULERS, *self.taken_over_schedulers))

    def takes(self, scheduler: str) -> bool:
        """Tells whether a GPU pod that names that scheduler is placed by ours."""
        return self.is_ours(scheduler) or self.replaces(scheduler)


NO_CONVENTIONS = Conventions()
