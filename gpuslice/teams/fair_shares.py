"""Divides the fleet among the teams that want some of it.

Every amount here is a part of the fleet: of its memory or of its cores, whichever is more. From the
top of the tree down, each team first gets what it wants of its guarantee. The rest goes by weight,
and what one team does not want goes to its siblings.
"""

import functools
import itertools
import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from gpuslice.teams.accounts import Use
from gpuslice.teams.quota import CORES, MEMORY, OUTSIDERS, ceiling_of
from gpuslice.teams.registry import Teams

# Amounts that differ by less count as the same, so that a trace of history evicts nobody.
_TOLERANCE = 1.001
_LEAST = 1e-9


@dataclass(eq=False, slots=True)
class Share:
    """That of a department, or of the pods of one namespace."""

    namespace: str = ""
    parent: "Share | None" = None
    children: list["Share"] = field(default_factory=list)
    stated_weight: float = 1
    # The stated one, lowered by what it has had in the past.
    weight: float = 1
    has: float = 0
    wants: float = 0
    past: float = 0
    guarantee: float = 0
    ceiling: float = math.inf
    # As much of the guarantee as it wants.
    floor: float = 0
    fair: float = 0

    @property
    def line(self) -> list["Share"]:
        """Returns this share and those above it, without the top of the tree."""
        return [self, *self.parent.line] if self.parent else []

    @property
    def is_empty(self) -> bool:
        return self.has < _LEAST

    def level(self, more: float = 0) -> float:
        """Returns what it has beyond its guarantee, for each unit of weight."""
        return (self.has + more - self.floor) / self.weight

    def is_above(self, more: float = 0) -> bool:
        return self.has + more > self.fair * _TOLERANCE + _LEAST

    def is_within_guarantee(self, more: float) -> bool:
        return self.has + more <= self.floor + _LEAST


class FairShares:
    def __init__(
        self,
        teams: Teams,
        pending: Mapping[str, Use],
        idle_mib: int,
        leaving: Mapping[str, Use] = {},
    ) -> None:
        """Divides what is allocated and the idle GPUs, since scraps may be of no use to anyone."""
        self._teams, self._tree, self.fleet = teams, teams.tree, teams.fleet()
        self.top, self.gpu_mib = Share(), teams.mean_gpu_mib
        # Each by namespace.
        self.of_pods: dict[str, Share] = {}
        self.departments: dict[str, Share] = {"": self.top}
        self._counted: dict[str, float] = {}
        for namespace in {*teams.own.by_holder, *pending}:
            share, use = self._add_pods(namespace), teams.own.use_of(namespace)
            share.has = self._counted[namespace] = self.part(use)
            if namespace in leaving:
                share.has = self.part(use.minus(leaving[namespace]))
            share.wants = share.has + self.part(pending.get(namespace, (0, 0)))
        for namespace, past in teams.past.items():
            shares = map(self.departments.get, self._tree.line_of(namespace))
            for found in filter(None, (self.of_pods.get(namespace), *shares)):
                found.past += self.part(past)
        self._sum_up(self.top)
        idle = self.part((idle_mib, 0))
        self._divide(self.top, max(self.top.has, min(self.top.has + idle, 1)))

    def part(self, use: Sequence[float]) -> float:
        memory, cores = self.fleet
        return max(use[MEMORY] / (memory or 1), use[CORES] / (cores or 1))

    def of(self, namespace: str) -> Share | None:
        return self.departments.get(namespace) or self.of_pods.get(namespace)

    @functools.cached_property
    def above(self) -> list[str]:
        """Returns the namespaces that are above their share, and whose weight is stated."""
        shares = filter(None, map(self.of_pods.get, self._tree.weighted))
        return [share.namespace for share in shares if share.is_above()]

    def add(self, namespace: str, more: float) -> None:
        """Its pods have got that much more. The shares stay, since they wanted it before."""
        for share in self.of_pods[namespace].line:
            share.has += more

    def recount(self, namespace: str) -> None:
        before, now = self._counted[namespace], self.part(self._teams.own.use_of(namespace))
        self._counted[namespace] = now
        self.add(namespace, now - before)

    def evens_out(self, taker: str, taken: float, lost: Mapping[str, float]) -> bool:
        """Tells whether the taker is below its share, and may have that from teams above theirs.

        It must end with no more than they, so the teams come closer with each eviction.
        """
        if not self.of_pods.keys() >= {taker, *lost}:
            return False
        losses = defaultdict[Share, float](float)
        for namespace, part in lost.items():
            for share in self.of_pods[namespace].line:
                losses[share] += part
        for namespace in lost:
            own, theirs = self._sides(taker, namespace)
            if not (
                theirs
                and all(share.is_above() for share in theirs)
                and all(share.has < share.fair for share in own)
                and own[-1].level() * _TOLERANCE**2 < theirs[-1].level()
                and own[-1].level(taken) <= theirs[-1].level(-losses[theirs[-1]]) * _TOLERANCE
            ):
                return False
        return True

    def must_yield(self, namespace: str, more: float, rival: str, wanted: float) -> bool:
        """Tells whether a team would pass its share, while its rival is short of its own."""
        if namespace == rival or not self.of_pods.keys() >= {namespace, rival}:
            return False
        own, theirs = (side[-1] for side in self._sides(namespace, rival))
        is_short = theirs.is_empty or not theirs.is_above(wanted)
        return is_short and not own.is_empty and own.is_above(more)

    def _sides(self, one: str, other: str) -> tuple[list[Share], list[Share]]:
        """Returns the shares above each namespace's pods, up to where the two lines meet."""
        first, second = self.of_pods[one].line, self.of_pods[other].line
        return [s for s in first if s not in second], [s for s in second if s not in first]

    def _add_pods(self, namespace: str) -> Share:
        if namespace in self._tree.departments:
            # A department's own pods are like one more of its teams.
            parent = self._department(namespace)
            parent.children.append(share := Share(namespace, parent))
        else:
            share = self._add_team(namespace)
        if self._tree.guaranteed and namespace not in self._tree.lenders:
            share.ceiling = min(share.ceiling, self._ceiling_of(OUTSIDERS))
        self.of_pods[namespace] = share
        return share

    def _department(self, namespace: str) -> Share:
        if namespace not in self.departments:
            self.departments[namespace] = self._add_team(namespace)
        return self.departments[namespace]

    def _add_team(self, namespace: str) -> Share:
        parent, stated = self._department(self._tree.parent_of(namespace)), self._tree.of(namespace)
        parent.children.append(share := Share(namespace, parent))
        if stated.weight is not None:
            share.stated_weight = max(stated.weight, _LEAST)
        if stated.guarantees:
            parts = {m: self.part([n or 0 for n in own]) for m, own in stated.guarantees.items()}
            share.guarantee = max(parts.pop("", 0), sum(parts.values()))
        if namespace in self._teams.limits:
            share.ceiling = self._ceiling_of(namespace)
        return share

    def _ceiling_of(self, holder: str) -> float:
        """A ceiling on cores alone does not keep a team from taking more memory."""
        ceiling = ceiling_of(self._teams.limits_on(holder), MEMORY)
        return self.part((ceiling.most, 0)) if ceiling else math.inf

    def _sum_up(self, share: Share) -> None:
        for child in share.children:
            self._sum_up(child)
            share.has += child.has
            share.wants += child.wants
            share.floor += child.floor
        share.wants = min(share.wants, max(share.ceiling, share.has))
        share.floor = min(share.wants, max(share.guarantee, share.floor))

    def _divide(self, share: Share, amount: float) -> None:
        share.fair, children = amount, share.children
        if not children:
            return
        floors = sum(child.floor for child in children)
        left, kept = max(amount - floors, 0), min(amount / floors, 1) if floors else 1
        each_unit = max(left, _LEAST) / sum(child.stated_weight for child in children)
        for child in children:
            # If it has always had just its part, its weight is halved, and so is each sibling's.
            borrowed = max(child.past - child.guarantee, 0) / (each_unit * child.stated_weight)
            child.weight = child.stated_weight / (1 + borrowed)
        children = sorted(children, key=lambda child: (child.wants - child.floor) / child.weight)
        # Summed from the end, since subtracting a large weight would lose the tiny ones.
        remaining = [*itertools.accumulate(child.weight for child in reversed(children))]
        for child in children:
            more = min(child.wants - child.floor, left * (child.weight / remaining.pop()))
            left -= more
            self._divide(child, child.floor * kept + more)
