"""Goes through the pending pods in their order of service."""

import functools
import math
from collections.abc import Callable, Collection, Iterable, Iterator, Set

import numpy as np

from gpuslice.objects.units import MILLION
from gpuslice.scheduling.state.pending import (
    AMOUNTS,
    Changes,
    PendingPod,
    PendingQueue,
    QueuePosition,
    created_by,
)
from gpuslice.scheduling.state.table import GpuArrays, Indexes
from gpuslice.teams.fair_order import FairOrder
from gpuslice.teams.fair_shares import FairShares


class QueueScan:
    """One pass over the pods that some changes may help. The queue may change between two pods."""

    def __init__(
        self,
        queue: PendingQueue,
        changes: Changes,
        fair_shares: Callable[[], FairShares],
        *,
        of_spare_pods: bool = False,
    ) -> None:
        self._queue, self._fair_shares = queue, fair_shares
        self._changed = queue.node_numbers.set_of(sorted(changes.nodes))
        self._length = len(queue.columns["is_served"])
        self._everywhere = np.full(self._length, changes.is_everywhere)
        self._everywhere[[queue.numbers.get(uid, 0) for uid in changes.uids]] = True
        if changes.namespaces:
            self._everywhere |= np.isin(self["namespace"], [*map(hash, changes.namespaces)])
        self._left = self["is_served"] & (self["is_spare"] == of_spare_pods)
        self._everywhere &= self._left
        self._current = 0

    def __getitem__(self, column: str) -> np.ndarray:
        return self._queue.columns[column][: self._length]

    def __iter__(self) -> Iterator[PendingPod]:
        self._keep_those_offered_a_node()
        while (numbers := np.flatnonzero(self._left & self["is_served"])).size:
            priorities = self["priority"].take(numbers)
            first = numbers[priorities == priorities.max()]
            oldest, teams = int(first[self["birth"].take(first).argmin()]), self["team"].take(first)
            if (teams == teams[0]).all() or self._queue.pods[oldest].position.is_urgent:
                yield self._take(oldest)
            else:
                yield from self._by_fair_share(first)

    @functools.cached_property
    def shares(self) -> FairShares:
        return self._fair_shares()

    @property
    def size(self) -> float:
        """Returns the part of the fleet that the current pod asks for."""
        return self._size_of(self._current)

    @property
    def is_anywhere(self) -> bool:
        """Tells whether some pod is to be judged on more than the nodes that changed."""
        return bool(self._everywhere.any())

    @property
    def count(self) -> int:
        return int(np.count_nonzero(self._left))

    def nodes_for(self, pending_pod: PendingPod) -> Set[str]:
        if self._everywhere[self._current]:
            return pending_pod.nodes
        return self._changed & pending_pod.nodes

    def keep_preemptors(self, least_priority: float, guaranteed: Collection[str] = ()) -> None:
        """The pods of the guaranteed namespaces may reclaim, whatever their priority."""
        has_cause = self["priority"] > least_priority
        if guaranteed:
            has_cause |= np.isin(self["namespace"], [*map(hash, guaranteed)])
        self._left &= self["may_preempt"] & has_cause

    def keep_namespaces(self, namespaces: Collection[str]) -> None:
        self._left &= np.isin(self["namespace"], [*map(hash, namespaces)])

    def keep_rivals_of(self, position: QueuePosition) -> None:
        """Keeps the other teams' pods that are no less important."""
        is_other = self["team"] != hash(position.team)
        self._left &= is_other & (self["priority"] >= -position.negative_priority)

    def keep_created_before(self, second: float) -> None:
        self._left &= created_by(self["birth"]) <= second

    def keep_no_larger_than_the_room_on(self, gpus: GpuArrays) -> None:
        usable = (gpus.free_slots > 0) & (gpus.healthy > 0) & (gpus.is_open > 0).take(gpus.node)
        memory = gpus.free_memory[usable].astype(np.int64)
        self._left &= (
            (np.maximum(self["mib"], 1) <= memory.max(initial=0))
            & (self["millionths"] <= ((memory + 1) * MILLION // gpus.size[usable]).max(initial=0))
            & (self["cores"] <= gpus.free_cores[usable].max(initial=0))
        )

    def leave_out(self, uids: Iterable[str]) -> None:
        numbers = filter(None, map(self._queue.numbers.get, uids))
        self._left[[number for number in numbers if number < self._length]] = False

    def skip_equivalent_pods(self, asked_before: float = math.inf) -> None:
        """The current pod got nothing, and so will those of its group that ask for no less."""
        number = self._current
        likes = self["group"] == self["group"][number]
        for amount in AMOUNTS:
            likes &= self[amount] >= self[amount][number]
        if not self._everywhere[number]:
            likes &= ~self._everywhere
        self._left &= ~(likes & (self["since"] < asked_before))

    def _take(self, number: int) -> PendingPod:
        self._current, self._left[number] = number, False
        return self._queue.pods[number]

    def _is_left(self, numbers: Indexes | int) -> bool:
        return bool((self._left[numbers] & self["is_served"][numbers]).any())

    def _size_of(self, number: int) -> float:
        return self.shares.part(self._queue.demand_of(number, self.shares.gpu_mib))

    def _by_fair_share(self, numbers: Indexes) -> Iterator[PendingPod]:
        """Takes pods of one priority. What a team gets counts before the next turn."""
        # By namespace, the oldest last.
        lines: dict[str, list[int]] = {}
        for number in numbers.take(np.argsort(-self["birth"].take(numbers))).tolist():
            lines.setdefault(self._queue.pods[number].account.namespace, []).append(number)
        if not self.shares.of_pods.keys() >= lines.keys():
            # A new team's pod has taken the number of one that has gone.
            del self.shares
        order, left, births = FairOrder(self.shares), self._left, self["birth"]

        def line_up(namespace: str) -> None:
            line = lines[namespace]
            while line and not left[line[-1]]:
                line.pop()
            if line:
                order.put(namespace, self._size_of(line[-1]), births.item(line[-1]))
            else:
                order.remove(namespace)

        for namespace in lines:
            line_up(namespace)
        while self._is_left(numbers) and (namespace := order.first()):
            while namespace and not self._is_left(number := lines[namespace].pop()):
                line_up(namespace)
                namespace = order.first()
            if namespace:
                yield self._take(number)
                self.shares.recount(namespace)
                line_up(namespace)

    def _keep_those_offered_a_node(self) -> None:
        numbers = np.flatnonzero(self._left & self["is_served"] & ~self._everywhere)
        _, firsts, inverse = np.unique(
            self["nodes"].take(numbers), return_index=True, return_inverse=True
        )
        offers = (self._queue.pods[each].nodes for each in numbers.take(firsts).tolist())
        is_offered = np.array([not offer.isdisjoint(self._changed) for offer in offers], np.bool_)
        self._left[numbers] = is_offered.take(inverse)
