"""The pods that have shares, as possible victims."""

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
        self._priorities[pod.priority] += 1
        if pod.is_leaving:
            self.leaving.add(pod.uid)
        if pod.is_movable:
            self.opted_in.add(pod.uid)

    def remove(self, uid: str) -> None:
        if pod := self.by_uid.pop(uid, None):
            self.leaving.discard(uid)
            self.opted_in.discard(uid)
            self._priorities[pod.priority] -= 1
            if not self._priorities[pod.priority]:
                del self._priorities[pod.priority]

    @property
    def least_priority(self) -> float:
        return min(self._priorities, default=math.inf)
