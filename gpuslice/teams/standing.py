"""What the commands and the page show of the teams and of the queue."""

import msgspec

from gpuslice.objects.words import mib
from gpuslice.teams.demand import Demand
from gpuslice.teams.quota import MEMORY, Limit, meaning_of


class Amounts(msgspec.Struct, rename="camel"):
    """None: not stated."""

    memory_mib: int | None = msgspec.field(name="memoryMiB", default=None)
    cores: int | None = None


class OtherLimit(msgspec.Struct):
    """On one vendor's GPUs or one model, on the pods of a scope, or on the number of shares."""

    quota: str
    key: str
    most: int
    scoped: bool

    def __str__(self) -> str:
        meaning = meaning_of(self.key)
        most = mib(self.most) if meaning and meaning[1] == MEMORY else self.most
        return f"{self.key}: {most}{' for some pods' if self.scoped else ''} in {self.quota}"


class Team(msgspec.Struct, rename="camel"):
    """A department's amounts include those of all beneath it."""

    namespace: str
    parent: str
    # How many departments are above it.
    depth: int
    weight: float | None
    guarantee: Amounts
    model_guarantees: dict[str, Amounts]
    ceiling: Amounts
    # It is reached when either amount is. Both are None if the other teams are unknown.
    fair_share: Amounts
    allocated: Amounts
    borrowed: Amounts
    pending: Demand
    other_limits: list[OtherLimit]
    # Which of its annotations do not count, and why.
    problem: str


class Standings(msgspec.Struct, rename="camel"):
    # Each department comes before those beneath it.
    teams: list[Team]
    # Each with what is left of it. These are the limits that one namespace shares with others,
    # and the limits on all the namespaces that state no guarantee or weight.
    joint_limits: list[tuple[Limit, int]] = []
    left_to_outsiders: list[tuple[Limit, int]] = []


class Turn(msgspec.Struct, rename="camel"):
    """A pending pod or gang."""

    # It counts from 1. None: it is not in line.
    place: int | None
    namespace: str
    name: str
    is_gang: bool = msgspec.field(name="gang")
    pods: list[str]
    priority: int
    asks: Demand
    created: str
    note: str


class Queue(msgspec.Struct):
    items: list[Turn]
    # How many of all namespaces are in line.
    length: int

    def within(self, namespace: str) -> "Queue":
        return Queue([turn for turn in self.items if turn.namespace == namespace], self.length)
