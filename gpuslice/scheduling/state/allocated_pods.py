"""The pods that have shares or spare memory, as possible victims."""

import math
from collections import Counter

from gpuslice.allocations.disruption import AllocatedPod


class AllocatedPods:
    def __init__(self) -> None:
        self.by_uid: dict[str, AllocatedPod] = {}
        self.leaving: set[str] = set()
        self.opted_in: set[str] = set()
        self._priorities = Counter[int]()

    def put(self, pod: AllocatedPod) -> None:
        self.remove(pod.uid)
        self.by_uid[pod.uid] = pod
        if not pod.is_spare:
            self._priorities[pod.priority] += 1
        if pod.is_leaving:
            self.leaving.add(pod.uid)
        if pod.is_movable:
            self.opted_in.add(pod.uid)

    def remove(self, uid: str) -> None:
        if pod := self.by_uid.pop(uid, None):
            self.leaving.discard(uid)
            self.opted_in.discard(uid)
            self._priorities[pod.priority] -= not pod.is_spare
            if not self._priorities[pod.priority]:
                del self._priorities[pod.priority]

    @property
    def with_a_share(self) -> int:
        return sum(list(self._priorities.values()))

    @property
    def least_priority(self) -> float:
        """Returns that of the pods with a share."""
        return min(self._priorities, default=math.inf)
