"""What the engine plans for, and what it comes up with."""

import enum
from collections.abc import Container, Sequence, Set
from typing import NamedTuple

from gpuslice.allocations.assignment import Assignment
from gpuslice.allocations.disruption import AllocatedPod
from gpuslice.allocations.moves import StoredMove
from gpuslice.gpus.allocation import Allocation
from gpuslice.scheduling.state.gangs import Gang, Member
from gpuslice.scheduling.state.pending import PendingPod, QueuePosition
from gpuslice.scheduling.state.resizes import Resize
from gpuslice.teams.accounts import account_of
from gpuslice.teams.demand import Demand


class Cause(enum.StrEnum):
    """Why pods are evicted."""

    MOVE = "move"
    RECLAIM = "reclaim"
    PREEMPTION = "preemption"
    FAIR_SHARE = "fair share"
    DEFRAG = "defrag"
    GANG_TIMEOUT = "gang timeout"
    IDLE = "idle timeout"
    SPARE = "removal of spare pods"


class Workload(NamedTuple):
    """Pods of which a number must be placed together. A single pod is a workload of one."""

    # The hardest to place come first.
    members: Sequence[Member]
    needed: int
    position: QueuePosition
    gang: Gang | None = None
    # The uids of the members whose required affinity names another member.
    followers: Container[str] = ()
    # If set, the one member is a running pod, and asks for what it is to have in all.
    growth: Resize | None = None
    # The nodes on which victims are making room for the members that have a GPU.
    cleared: Set[str] = frozenset()

    @classmethod
    def of(cls, pod: PendingPod) -> "Workload":
        member = Member(pod.pod, pod.request, pod.footprint, nodes=pod.nodes, asked_at=pod.since)
        member.crowded = pod.crowded
        return cls([member], 1, pod.position)

    @property
    def namespace(self) -> str:
        return self.members[0].pod.metadata.namespace

    @property
    def priority(self) -> int:
        return -self.position.negative_priority

    @property
    def smallest(self) -> Sequence[Member]:
        """Returns the members that are needed, if the others are to wait."""
        return self.members[len(self.members) - self.needed :]

    @property
    def demand(self) -> Demand:
        return Demand.total(Demand.of(m.pod, m.request) for m in self.smallest if m.request)

    @property
    def may_evict(self) -> bool:
        return all(member.pod.spec.preemption_policy != "Never" for member in self.members)

    def pending_pod(self, member: Member) -> PendingPod | None:
        """Returns the member's entry for the queue. One with no GPU has none."""
        pod, request, nodes = member.pod, member.request, member.nodes or frozenset()
        if not request:
            return None
        account, since = account_of(pod), member.asked_at
        return PendingPod(
            pod, request, account, since, nodes, member.footprint, self.position, member.crowded
        )


class Placement(NamedTuple):
    member: Member
    assignment: Assignment
    # Only for free room, and only for a member with a GPU.
    allocation: Allocation | None = None


class Plan(NamedTuple):
    placements: Sequence[Placement]
    victims: Sequence[AllocatedPod] = ()
    # The pods that have some of the room, and are going already.
    leaving: Sequence[AllocatedPod] = ()
    # Where the victims' replacements go, if the victims are moved.
    moves: Sequence[StoredMove] = ()
