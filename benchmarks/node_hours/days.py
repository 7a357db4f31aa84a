"""Days of arrivals and departures, and the node-hours that they take."""

import math
from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from benchmarks.node_hours.pool import SimulatedPool
from extender.simulation.arrivals import Draw
from gpuslice.scheduling.state.cluster_state import Rules
from gpuslice.simulation.trace import TraceNode, TracePod, read_rows

_HOUR = 3600
_STEP_SECONDS = 120
_DEFRAG_SECONDS = 600
_MEAN_LIFE_HOURS = 6
# Of the peak.
_LOWEST_LOAD = 0.4
# The pool starts empty, and better packed than it will be later.
_WARM_UP_HOURS = 12


class Trial(NamedTuple):
    traces: Path
    seed: int
    has_moves: bool
    # What the peak's GPUs would fill.
    nodes: int = 100
    hours: int = 48


class Outcome(NamedTuple):
    node_hours: float
    bound: float
    moves: int
    arrivals: int
    # The part of the pods' time for which they were pending.
    pending: float


def outcome(trial: Trial) -> Outcome:
    nodes = read_rows(trial.traces / "openb_node_list_gpu_node.csv", TraceNode)
    kinds = Counter(
        (n.cpu_milli, n.memory_mib, n.gpu, n.model) for n in nodes for _ in range(n.gpu)
    )
    machine = TraceNode("", *kinds.most_common(1)[0][0])
    listed = read_rows(trial.traces / "openb_pod_list_default.csv", TracePod)
    fitting = [pod for pod in listed if pod.num_gpu and _nodes_for([pod], machine) == 1]
    draw = Draw(fitting, trial.seed, lambda pod: pod.milli)
    pool, present = SimulatedPool(machine), dict[str, TracePod]()
    used = bound = pending = alive = arrivals = moves_before = 0
    for now in range(0, (_WARM_UP_HOURS + trial.hours) * _HOUR, _STEP_SECONDS):
        wave = (1 - math.cos(2 * math.pi * now / (24 * _HOUR))) / 2
        goal = trial.nodes * machine.gpu * 1000 * (_LOWEST_LOAD + (1 - _LOWEST_LOAD) * wave)
        for name in _departures(draw, present, goal):
            pool.remove(name)
        asked, is_counted = (
            sum(pod.milli for pod in present.values()),
            now >= _WARM_UP_HOURS * _HOUR,
        )
        while asked < goal:
            pool.submit(pod := draw.copy())
            present[pod.name], asked, arrivals = pod, asked + pod.milli, arrivals + is_counted
        pool.step(now)
        if trial.has_moves and now % _DEFRAG_SECONDS == 0:
            pool.defrag(now, Rules.moves_per_minute * _DEFRAG_SECONDS // 60)
        if is_counted:
            used, bound = used + pool.nodes, bound + _nodes_for([*present.values()], machine)
            pending, alive = pending + len(pool.pending), alive + len(present)
        else:
            moves_before = pool.moves
    hours = _STEP_SECONDS / _HOUR
    return Outcome(
        used * hours, bound * hours, pool.moves - moves_before, arrivals, pending / alive
    )


def _departures(draw: Draw, present: dict[str, TracePod], goal: float) -> Iterator[str]:
    """At random: those whose time is up, and as many more as the falling load takes."""
    names = list(present)
    due = draw.chance.binomial(len(names), _STEP_SECONDS / (_MEAN_LIFE_HOURS * _HOUR))
    asked = sum(pod.milli for pod in present.values())
    for count, index in enumerate(draw.chance.permutation(len(names))):
        if count >= due and asked <= goal:
            return
        asked -= present.pop(names[index]).milli
        yield names[index]


def _nodes_for(pods: Sequence[TracePod], machine: TraceNode) -> int:
    """The lower bound: as if pods could be cut up, and nodes came and went at once."""
    return math.ceil(
        max(
            sum(pod.milli for pod in pods) / (1000 * machine.gpu),
            sum(pod.cpu_milli for pod in pods) / machine.cpu_milli,
            sum(pod.memory_mib for pod in pods) / machine.memory_mib,
        )
    )
