"""The new GPU pods that the scheduler has yet to ask about, in the order in which it will."""

import itertools
from collections.abc import Iterator

from gpuslice.objects.pod import Pod


class Arrivals:
    def __init__(self) -> None:
        # By priority, and then by uid in the order of arrival.
        self._lines: dict[int, dict[str, Pod]] = {}

    def __len__(self) -> int:
        return sum(map(len, self._lines.values()))

    def __iter__(self) -> Iterator[Pod]:
        for priority in sorted(self._lines, reverse=True):
            yield from self._lines[priority].values()

    def __contains__(self, pod: Pod) -> bool:
        return pod.metadata.uid in self._lines.get(pod.spec.priority, ())

    def put(self, pod: Pod) -> None:
        """A new version of a pod keeps its place."""
        self._lines.setdefault(pod.spec.priority, {})[pod.metadata.uid] = pod

    def remove(self, pod: Pod) -> None:
        line = self._lines.get(pod.spec.priority, {})
        if line.pop(pod.metadata.uid, None) and not line:
            del self._lines[pod.spec.priority]

    def take(self, asked: Pod) -> list[Pod]:
        """Removes the pod, and removes and returns those that the scheduler has passed over."""
        if asked not in self:
            return []
        line = self._lines[asked.spec.priority]
        uids = itertools.takewhile(asked.metadata.uid.__ne__, line)
        passed = [line[uid] for uid in uids]
        if passed and all(asked.full_name <= pod.full_name for pod in line.values()):
            # A scheduler that has just listed the pods takes them by name.
            by_name = sorted(line.items(), key=lambda item: item[1].full_name)
            self._lines[asked.spec.priority], passed = dict(by_name), []
        for pod in (*passed, asked):
            self.remove(pod)
        return passed
