"""The order in which pods come and go."""

from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import msgspec
import numpy as np

from gpuslice.runtime.errors import Failure
from gpuslice.simulation.trace import TracePod

MAX_PODS = 2_000_000
# With departures, how many times over the cluster's pods are replaced, and how many at the least.
_TURNOVERS = 3
_FEWEST_TURNS = 2000


class Step(NamedTuple):
    pod: TracePod
    leaves: bool = False


class Draw:
    """More pods like those of the list."""

    def __init__(
        self, pods: Sequence[TracePod], seed: int, milli_of: Callable[[TracePod], float]
    ) -> None:
        """`milli_of` tells what a pod adds to the load."""
        self.milli_of = milli_of
        self.chance = np.random.default_rng(seed)
        self.pods = pods
        self._names = {pod.name for pod in pods}
        self._copies = 0

    def copy(self) -> TracePod:
        pod = self.pods[int(self.chance.integers(len(self.pods)))]
        while True:
            self._copies += 1
            if (name := f"{pod.name}-copy-{self._copies}") not in self._names:
                return msgspec.structs.replace(pod, name=name)


def filling(draw: Draw, goal_milli: float) -> list[TracePod]:
    """Follows the FGD paper: the list is shuffled, and padded or thinned to the goal."""
    pods = [draw.pods[index] for index in draw.chance.permutation(len(draw.pods))]
    if not (asked := sum(map(draw.milli_of, pods))):
        raise Failure("no pod asks for a GPU")
    if len(pods) * goal_milli / asked > MAX_PODS:
        raise Failure(f"that load takes more pods than the limit of {MAX_PODS}")
    if asked > goal_milli:
        while asked > goal_milli:
            asked -= draw.milli_of(pods.pop(draw.chance.integers(len(pods))))
        return pods
    while asked + draw.milli_of(pod := draw.copy()) / max(pod.num_gpu, 1) <= goal_milli:
        pods.append(pod)
        asked += draw.milli_of(pod)
    return pods


def churn(draw: Draw, present: list[TracePod], goal_milli: float) -> Iterator[Step]:
    """Pods leave at random, placed or not, so that the load stays at the goal as new ones come."""
    asked = sum(map(draw.milli_of, present))
    for _ in range(max(_TURNOVERS * len(present), _FEWEST_TURNS)):
        pod = draw.copy()
        while present and asked + draw.milli_of(pod) > goal_milli:
            index = draw.chance.integers(len(present))
            present[index], present[-1] = present[-1], present[index]
            asked -= draw.milli_of(present[-1])
            yield Step(present.pop(), leaves=True)
        present.append(pod)
        asked += draw.milli_of(pod)
        yield Step(pod)


def timeline(pods: Sequence[TracePod]) -> list[Step]:
    """At the list's own times. A pod with no deletion_time stays."""
    steps = []
    for number, pod in enumerate(pods):
        start, end = pod.creation_time, pod.deletion_time
        if start is None or (end is not None and end < start):
            raise Failure(f"pod {pod.name} needs a creation_time, no later than its deletion_time")
        steps.append((start, 1, number, Step(pod)))
        if end is not None:
            steps.append((end, 0 if end > start else 2, number, Step(pod, leaves=True)))
    return [step for *_, step in sorted(steps, key=lambda each: each[:3])]
